"""Atoms that cvxpy does not provide."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, Matrix, RowData, flatten_column_major
from cvxkernel.functions.scalar import ScalarFunction

_MAX_SIMPLE_DENOMINATOR = 64  # fractions up to this denominator take few second-order cones
_MAX_DENOMINATOR = 2**20  # bounds the number of cones when the solver has no power cone
_FRACTION_TOLERANCE = 1e-15  # a fraction this close to the exponent equals it to rounding error
# The violation that `NonpositiveIndicator.value` accepts: the accuracy of a first-order solver.
_RELATIVE_VIOLATION, _ABSOLUTE_VIOLATION = 1e-4, 1e-7


def build_power(x: cp.Expression, exponent: float) -> cp.Expression:
    """x^exponent as `cp.power` defines it, but with the exponent as given."""
    if exponent in (0, 1, 2):
        return cp.power(x, int(exponent))
    return ExactPower(x, float(exponent))


class ExactPower(_cvxpy.RewrittenAtom):
    """A power that is exact on solvers with power cones, and very nearly so on the others."""

    needs_cone = True

    def __init__(self, x: cp.Expression, exponent: float) -> None:
        self.exponent = exponent
        super().__init__(x)

    def get_data(self) -> list[float]:
        return [self.exponent]

    def name(self) -> str:
        return f"power({self.args[0].name()}, {self.exponent:g})"

    def is_atom_convex(self) -> bool:
        return not self.is_atom_concave()

    def is_atom_concave(self) -> bool:
        return 0 < self.exponent < 1

    def is_incr(self, idx: int) -> bool:
        return self.exponent > 0

    def is_decr(self, idx: int) -> bool:
        return self.exponent < 0

    @np.errstate(all="ignore")
    def numeric(self, values: list[Array]) -> Array:
        return np.maximum(values[0], 0.0) ** self.exponent

    @np.errstate(all="ignore")
    def compute_jacobian(self, x: Array) -> Matrix:
        slopes = self.exponent * np.maximum(flatten_column_major(x), 0.0) ** (self.exponent - 1)
        return sp.diags_array(slopes, format="csc") if np.isfinite(slopes).all() else None

    def rewrite(self, x: cp.Expression, power_cones: bool) -> _cvxpy.CanonicalForm:
        u = self.exponent
        mean_weight = 1 / u if u > 1 else u if u > 0 else u / (u - 1)
        fraction = Fraction(mean_weight).limit_denominator(_MAX_SIMPLE_DENOMINATOR)
        if abs(fraction - mean_weight) > _FRACTION_TOLERANCE and power_cones:
            return _cvxpy.Power(x, u), [x >= 0]
        fraction = Fraction(mean_weight).limit_denominator(_MAX_DENOMINATOR)
        fraction = min(
            max(fraction, Fraction(1, _MAX_DENOMINATOR)), 1 - Fraction(1, _MAX_DENOMINATOR)
        )
        t, ones = cp.Variable(x.shape), cp.Constant(np.ones(x.shape))
        bounded, first, second = (x, t, ones) if u > 1 else (t, x, ones) if u > 0 else (ones, x, t)
        return t, [x >= 0, *_cvxpy.build_geometric_mean_cones(bounded, first, second, fraction)]


class NonpositiveIndicator(_cvxpy.RewrittenAtom):
    """0 where x <= 0 and inf elsewhere, elementwise.

    Solvers return points that are feasible only to their tolerance, so `.value` accepts a
    small violation, relative to the largest |x|. Certificates do not use `.value`.
    """

    def name(self) -> str:
        return f"indicator({self.args[0].name()} <= 0)"

    def is_incr(self, idx: int) -> bool:
        return True

    def is_pwl(self) -> bool:
        return bool(self.args[0].is_pwl())

    def numeric(self, values: list[Array]) -> Array:
        return np.where(
            values[0] <= _RELATIVE_VIOLATION * np.max(np.abs(values[0])) + _ABSOLUTE_VIOLATION,
            0.0,
            np.inf,
        )

    def compute_jacobian(self, x: Array) -> Matrix:
        return None if np.isinf(self.numeric([x])).any() else sp.csc_array((self.size, self.size))

    def rewrite(self, x: cp.Expression, power_cones: bool) -> _cvxpy.CanonicalForm:
        return cp.Constant(np.zeros(x.shape)), [x <= 0]


class LinearOperatorAtom(_cvxpy.RewrittenAtom):
    """A linear map whose matrix is formed only on demand. Parsers keep it symbolic."""

    @property
    def key(self) -> Hashable:
        """A value that identifies this map and its argument."""
        raise NotImplementedError

    def build_matrix(self) -> Array:
        """The matrix that acts on each column of the argument."""
        raise NotImplementedError

    def is_atom_concave(self) -> bool:
        return True

    def sign_from_args(self) -> tuple[bool, bool]:
        return False, False

    def compute_jacobian(self, x: Array) -> Matrix:
        return sp.csc_array(expand_to_columns(self.build_matrix().T, self.args[0]))

    def rewrite(self, x: cp.Expression, power_cones: bool) -> _cvxpy.CanonicalForm:
        return cp.Constant(self.build_matrix()) @ x, []

    def canonicalize(self) -> tuple[object, list[cp.Constraint]]:
        """cvxpy passes the argument of `quad_form` to its back end without rewriting it."""
        return self.rewrite(self.args[0], False)[0].canonical_form

    def _supports_diffengine(self) -> bool:
        return False


def expand_to_columns(matrix: Matrix, x: cp.Expression) -> Matrix:
    """The matrix that applies `matrix` to each column of x, on x's entries in cvxpy's order."""
    column_count = x.shape[1] if x.ndim == 2 else 1
    return (
        matrix if column_count == 1 else sp.kron(sp.eye_array(column_count), matrix, format="csr")
    )


@dataclass(frozen=True, eq=False)
class AtomDefinition:
    """How to build a `PartialMinimizationAtom` from the Parameters' current values.

    `build(x)` gives a cost and constraints, `evaluate` the value at a flattened x, and `function`
    the scalar function if the atom is elementwise.
    """

    title: str
    build: Callable[[cp.Expression], _cvxpy.CanonicalForm]
    evaluate: Callable[[Array], RowData]
    function: Callable[[], ScalarFunction] | None = None
    increasing: bool = False


class PartialMinimizationAtom(_cvxpy.TransparentAtom):
    """A convex function of x that is given by a minimisation over hidden variables.

    With Parameters it is not DPP: cvxpy substitutes them before each solve, and it is rebuilt.
    """

    def __init__(
        self, definition: AtomDefinition, x: cp.Expression, parameters: Sequence[cp.Parameter] = ()
    ) -> None:
        self.definition = definition
        cost, constraints = definition.build(x)
        super().__init__(
            cost + _cvxpy.Indicator([*constraints, cp.Constant(0) <= 1]), x, *parameters
        )

    def get_data(self) -> list[AtomDefinition]:
        return [self.definition]

    def copy(
        self, args: list[cp.Expression] | None = None, id_objects: object = None
    ) -> cp.Expression:
        args = self.args if args is None else args
        if _cvxpy.Indicator not in map(type, args[0].args):
            return args[0]  # cvxpy has compiled the body
        return PartialMinimizationAtom(
            self.definition, args[1], [arg for arg in args[2:] if arg.parameters()]
        )

    def name(self) -> str:
        return f"{self.definition.title}({self.args[1].name()})"

    def variables(self) -> list[cp.Variable]:
        return self.args[1].variables()

    def is_constant(self) -> bool:
        return False

    def is_convex(self) -> bool:
        x = self.args[1]
        is_parametrised = len(self.args) > 2 and _cvxpy.dpp_scope_active()
        return (
            x.is_convex() if self.definition.increasing else x.is_affine()
        ) and not is_parametrised

    def is_concave(self) -> bool:
        return False

    def compute_value(self) -> Array | None:
        x = self.args[1].value
        return (
            None
            if x is None
            else np.reshape(self.definition.evaluate(flatten_column_major(x)), self.shape, "F")[()]
        )

    @property
    def grad(self) -> dict[cp.Variable, Matrix]:
        if self.definition.function is None:
            return dict.fromkeys(self.variables())
        return apply_chain_rule(self.definition.function, self.args[1])


def apply_chain_rule(
    function: Callable[[], ScalarFunction], x: cp.Expression
) -> dict[cp.Variable, Matrix]:
    """cvxpy's `.grad` of a scalar function of x, by its subgradient of least magnitude."""
    if x.value is None:
        return dict.fromkeys(x.variables())
    derivatives = function().compute_subdifferential(flatten_column_major(x.value))
    slopes = np.clip(0.0, derivatives.left, derivatives.right)
    if not np.isfinite(slopes).all():
        return dict.fromkeys(x.variables())
    return cp.multiply(slopes.reshape(x.shape, order="F"), x).grad


def restore_exact_powers(expression: cp.Expression) -> cp.Expression:
    """The expression with the exponents as they were given: `cp.power` rounds them."""

    def replace_power(node: cp.Expression) -> cp.Expression | None:
        is_rounded = type(node) is _cvxpy.PowerApprox and node.p_used is not None
        if not is_rounded or node.p.value in (0, 1) or is_even_power(node):
            return None
        return ExactPower(restore_exact_powers(node.args[0]), float(node.p.value))

    return _cvxpy.substitute_nodes(expression, replace_power)


def is_even_power(node: cp.Expression) -> bool:
    """Whether cvxpy solves this power on all real x, and not only on x >= 0."""
    if not isinstance(node, _cvxpy.Power):
        return False
    u = float(node.p.value)
    return u > 1 and u % 2 == 0 and (_cvxpy.is_power2(int(u)) or type(node) is _cvxpy.Power)
