"""What a derivation reads from a loss."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import cvxpy as cp

from cvxkernel._arrays import Array, Interval, RowData
from cvxkernel.functions.scalar import ScalarFunction


class Operation(Enum):
    CONJUGATE = auto()
    MOREAU_ENVELOPE = auto()
    TANGENT_EXTENSION = auto()


@dataclass(frozen=True, eq=False)
class DerivedFunction:
    """An operation on an expression in one variable. Calling it gives the numerical function.

    `value` is the envelope's mu or the tangent's slope.
    """

    read: Callable[[], ScalarFunction]
    operation: Operation
    expression: cp.Expression
    value: RowData | cp.Expression = 0.0

    def __call__(self) -> ScalarFunction:
        return self.read()


@dataclass(frozen=True)
class LossSource:
    """A loss. Both callables take y and all parameters; only `build_function` validates them.

    The parameters that are not in `fixed_params` may become symbols.
    """

    name: str
    targets: str
    parameter_names: list[str]
    defaults: dict[str, Any]
    fixed_params: dict[str, Any]
    ranges: dict[str, Interval]
    build_expression: Callable[[Array, dict[str, Any]], cp.Expression]
    build_function: Callable[[Array, dict[str, Any]], ScalarFunction]
