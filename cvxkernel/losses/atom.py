"""A loss applied to an expression: a tree of built-in cvxpy atoms with a readable name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, Matrix, flatten_column_major
from cvxkernel.functions.atoms import AtomDefinition, PartialMinimizationAtom, apply_chain_rule
from cvxkernel.functions.epigraph import EpigraphBuilder, broadcast_scalar
from cvxkernel.functions.scalar import ScalarFunction

# Relative distances from the domain within which a point is evaluated at its projection.
SOLVER_TOLERANCE = 1e-7  # the accuracy of an interior-point solver
_VALUE_TOLERANCE = 1e-4  # `.value` also accepts the results of first-order solvers


@dataclass(frozen=True, eq=False)
class LossCall:
    """How a loss was called. `function()` checks the parameters and gives v at their values."""

    name: str
    z: cp.Expression
    y: Array
    params: dict[str, Any]
    function: Callable[[], ScalarFunction]
    check: Callable[[], None]
    # (z, y, params) -> the loss's expression, for printing it in symbols. It is not pickled.
    definition: Callable[..., cp.Expression] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A parameter that is a function has been applied already, so only its name is needed."""
        params = {
            name: _format_parameter(value)
            if callable(value) and not isinstance(value, cp.Expression)
            else value
            for name, value in self.params.items()
        }
        return vars(self) | {"params": params, "definition": None}


class LossAtom(_cvxpy.TransparentAtom):
    """v(z, y), entry by entry."""

    def __init__(self, body: cp.Expression, call: LossCall) -> None:
        self.call = call
        super().__init__(body)

    def get_data(self) -> list[LossCall]:
        return [self.call]

    def copy(
        self, args: list[cp.Expression] | None = None, id_objects: object = None
    ) -> cp.Expression:
        if args is None or args[0] is self.args[0]:
            return type(self)(self.args[0], self.call)
        self.call.check()  # cvxpy copies when it compiles, when the Parameters have values
        return args[0]

    def name(self) -> str:
        params = "".join(
            f", {name}={_format_parameter(value)}" for name, value in self.call.params.items()
        )
        return f"{self.call.name}({self.call.z.name()}, y{params})"

    def compute_value(self) -> Array | None:
        z = self.call.z.value
        if z is None:
            return None
        values = evaluate_with_tolerance(
            self.call.function(), flatten_column_major(z), _VALUE_TOLERANCE
        )
        return values.reshape(self.shape, order="F")[()]

    @property
    def grad(self) -> dict[cp.Variable, Matrix]:
        return apply_chain_rule(self.call.function, self.call.z)


def _format_parameter(value: Any) -> str:
    if isinstance(value, _cvxpy.Leaf):
        return value.name()
    return getattr(value, "__name__", None) or ("[...]" if np.ndim(value) else str(value))


def wrap_as_atom(
    title: str,
    x: cp.Expression,
    parameters: list[cp.Parameter],
    function: Callable[[], ScalarFunction],
    increasing: bool = False,
) -> PartialMinimizationAtom:
    """A scalar function, which may depend on Parameters, as an elementwise cvxpy atom."""
    build, evaluate = (
        partial(_build_epigraph, function, parameters),
        partial(_evaluate_function, function),
    )
    return PartialMinimizationAtom(
        AtomDefinition(title, build, evaluate, function, increasing), x, parameters
    )


def _build_epigraph(
    function: Callable[[], ScalarFunction], parameters: list[cp.Parameter], argument: cp.Expression
) -> _cvxpy.CanonicalForm:
    builder = EpigraphBuilder()
    vector = builder.build_upper_bound(cp.vec(argument, order="F"))
    has_unset_parameter = any(parameter.value is None for parameter in parameters)
    cost = cp.abs(vector) if has_unset_parameter else function().build_epigraph(vector, builder)
    return cp.reshape(
        broadcast_scalar(cost, vector.shape), argument.shape, "F"
    ), builder.constraints


def _evaluate_function(function: Callable[[], ScalarFunction], values: Array) -> Array:
    return evaluate_with_tolerance(function(), values, SOLVER_TOLERANCE)


def evaluate_with_tolerance(function: ScalarFunction, z: Array, tolerance: float) -> Array:
    """f(z), where z may be outside the domain by the relative `tolerance`."""
    nearest = function.project_onto_domain(z)
    return function.evaluate(
        np.where(np.abs(nearest - z) <= tolerance * function.estimate_argument_scale(z), nearest, z)
    )
