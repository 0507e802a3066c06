"""A loss's expression as a scalar function.

Nothing here refers to the Python function that defined the loss, so a problem can be pickled
wherever its losses were defined.
"""

from dataclasses import dataclass
from functools import partial

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import flatten_column_major
from cvxkernel.errors import ModelError, NotConvexError
from cvxkernel.functions import calculus
from cvxkernel.functions.affine_composition import make_line
from cvxkernel.functions.elementwise import (
    ExpressionTooLargeError,
    NotElementwiseError,
    find_non_dcp_subexpression,
    parse_elementwise,
)
from cvxkernel.functions.expression_utils import format_expression
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.losses.arguments import LossParameter, Range, require_range
from cvxkernel.losses.dcp_forms import suggest_dcp_form
from cvxkernel.symbolic.source import DerivedFunction, Operation


@dataclass(frozen=True, eq=False)
class LossBody:
    """A loss's expression in a variable named z, and its parameters that have a valid range."""

    name: str
    expression: cp.Expression
    ranged_params: dict[str, tuple[LossParameter, Range]]

    def check_params(self) -> None:
        for name, (value, allowed) in self.ranged_params.items():
            require_range(name, value, allowed)

    def read_function(self) -> ScalarFunction:
        """v at the current values of its Parameters."""
        self.check_params()
        expression = self.expression
        if not expression.is_convex():
            raise NotConvexError(
                f"The loss {self.name} is not convex by the DCP rules: see "
                f"{format_expression(find_non_dcp_subexpression(expression))}."
                f"{suggest_dcp_form(expression)}"
            )
        if expression.is_constant():
            return make_line(0.0, flatten_column_major(expression.value))
        try:
            (function,), (constant,), base = parse_elementwise([expression])
            for _, node in base:
                if not isinstance(node, cp.Variable) or node.name() != "z":
                    raise NotElementwiseError(node)
        except ExpressionTooLargeError:
            raise
        except NotElementwiseError as error:
            if len(expression.variables()) > 1:
                raise ModelError(f"The loss {self.name} has variables besides z.") from None
            raise ModelError(f"The loss {self.name} is not elementwise: {error}.") from None
        return (
            calculus.add_functions(function, make_line(0.0, constant))
            if np.any(constant)
            else function
        )

    def derive_function(self, operation: Operation, value: LossParameter = 0.0) -> DerivedFunction:
        """The operation applied to v, at the values that the Parameters have when it is called."""
        read = partial(self._apply_operation, operation, value)
        return DerivedFunction(read, operation, self.expression, value)

    def _apply_operation(self, operation: Operation, value: LossParameter) -> ScalarFunction:
        function = self.read_function()
        value = value.value if isinstance(value, cp.Expression) else value
        if operation is Operation.CONJUGATE:
            return calculus.make_conjugate(function)
        if operation is Operation.MOREAU_ENVELOPE:
            return calculus.make_moreau_envelope(function, value)
        return calculus.extend_by_tangent(function, float(value))
