"""The value of an expression as solvers see it, at values that we are given."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel._arrays import EPS, Array, compute_max_abs, flatten_column_major, to_dense
from cvxkernel._cvxpy_solvers import solve_unchecked
from cvxkernel._sparse import compute_group_maxima
from cvxkernel.errors import SolverError
from cvxkernel.functions.atoms import (
    ExactPower,
    LinearOperatorAtom,
    NonpositiveIndicator,
    PartialMinimizationAtom,
    is_even_power,
)
from cvxkernel.functions.cones import ConeSet, make_cone_set
from cvxkernel.functions.expression_utils import format_expression, get_constant_value, is_affine

_ROUNDING = 8 * EPS  # a violation up to this share of a row's addends is rounding error
_PROBE_STEP = 1e-10  # relative step of the difference quotient that gives an atom's sensitivity
_SOLVER_ACCURACY = 1e-8  # of the values that `least_value` gives
_PRODUCTS = _cvxpy.MatMul | cp.kron | cp.convolve | cp.conv
_IMPLICIT = (
    PartialMinimizationAtom | _cvxpy.Indicator | _cvxpy.PartialProblem | _cvxpy.SupportFunction
)


class _Change(Enum):
    """By how much the leaves of an expression change."""

    LENGTHS = auto()  # each variable by its length
    MAGNITUDES = auto()  # every number by its own magnitude: times EPS, that is rounding
    REMOTE = auto()  # each variable by the part of its magnitude that exceeds its extent


class ExpressionEvaluator:
    """Evaluates inside each atom's domain, and records how far outside the point lies.

    cvxpy's own `.value` is NaN there, and differs from the solved function for a power of a
    convex argument: `power(abs(x) - 1, 3)` is solved as `pos(abs(x) - 1)^3`.

    `violation` is 0 if all constraints hold to rounding. Otherwise it is relative to the change of
    the constraint when each variable changes by its entry of `lengths`, so that neither a factor
    on the constraint nor a translation of the variables alters it. The rounding of a
    variable excuses a violation only up to its entry of `extents`. Beyond that it counts against a
    curved constraint, because rounding there cannot tell a hyperbola from its asymptote.
    """

    def __init__(
        self,
        values: Mapping[Any, Any],
        lengths: Mapping[Any, Any] | None = None,
        extents: Mapping[Any, Any] | None = None,
    ) -> None:
        self._known = {id(variable): value for variable, value in values.items()}
        self._lengths, self._extents = lengths or {}, extents or {}
        self._nodes: list[Any] = []  # keeps the ids above from being reused
        self._changes: dict[tuple[int, _Change], Array] = {}
        self._is_remote = any(
            np.any(abs(values[x]) > extent) for x, extent in self._extents.items() if x in values
        )
        self.violation = 0.0

    def __call__(self, node: Any) -> Any:
        if id(node) not in self._known:
            with np.errstate(all="ignore"):
                self._known[id(node)] = self._evaluate(node)
            self._nodes.append(node)
        return self._known[id(node)]

    def _estimate_change(self, node: Any, kind: _Change) -> Array:
        """The node's change when its leaves change as `kind` says."""
        key, is_relative = (id(node), kind), kind is _Change.MAGNITUDES
        if key not in self._changes:
            own = np.abs(to_dense(self(node)))
            if node.is_constant():
                change = own if is_relative else np.zeros(node.shape)
            elif isinstance(node, cp.Variable) and is_relative:
                change = np.minimum(own, self._extents.get(node, np.inf))
            elif isinstance(node, cp.Variable) and kind is _Change.REMOTE:
                change = np.maximum(own - self._extents.get(node, np.inf), 0.0)
            elif isinstance(node, cp.Variable):
                change = self._lengths.get(node, own)
            elif isinstance(node, _IMPLICIT) or (
                isinstance(node, LinearOperatorAtom) and kind is _Change.LENGTHS
            ):
                change = np.full(node.shape, compute_max_abs(own) * (kind is not _Change.REMOTE))
            elif isinstance(node, _cvxpy.AffAtom):
                change = self._propagate_linearly(node, kind)
            else:
                change = self._propagate_by_differences(node, kind) + own * is_relative
            self._changes[key] = np.nan_to_num(np.abs(to_dense(change)), posinf=0.0).reshape(
                own.shape
            )
        return self._changes[key]

    def _propagate_linearly(self, node: Any, kind: _Change) -> Any:
        has_factor = isinstance(node, _PRODUCTS)
        return node.numeric([
            abs(self(arg))
            if arg.is_constant() and (has_factor or (index and isinstance(node, _cvxpy.Divide)))
            else self._estimate_change(arg, kind)
            for index, arg in enumerate(node.args)
        ])  # fmt: skip

    def _propagate_by_differences(self, node: Any, kind: _Change) -> Any:
        values, moved = self._clip_arguments(node), []
        for arg, value in zip(node.args, values, strict=True):
            # Unequal steps keep an atom such as max(x) - min(x) from cancelling them.
            step = self._estimate_change(arg, kind)
            step = _PROBE_STEP * step * np.random.default_rng(0).uniform(0.5, 1.0, step.shape)
            is_square = step.ndim >= 2 and step.shape[-1] == step.shape[-2]
            moved.append(
                value
                if arg.is_constant()
                else value + (np.minimum(step, step.mT) if is_square else step)
            )
        with np.errstate(all="ignore"):
            return (to_dense(node.numeric(moved)) - to_dense(node.numeric(values))) / _PROBE_STEP

    def require(self, constraint: Any) -> None:
        """Count the constraint's violation."""
        if isinstance(constraint, _cvxpy.Equality | _cvxpy.Zero):
            self._record(np.abs(flatten_column_major(self(constraint.expr))), constraint.expr)
        elif isinstance(constraint, _cvxpy.Inequality | _cvxpy.NonPos):
            self._record(self(constraint.expr), constraint.expr)
        elif isinstance(constraint, _cvxpy.NonNeg):
            self._record(-self(constraint.expr), constraint.expr)
        elif not _cvxpy.is_approximated(constraint):
            cone = make_cone_set(constraint)
            z = np.concatenate([flatten_column_major(self(arg)) for arg in constraint.args])
            margin = 2 * self._compute_margin(*constraint.args)  # for the bound and the bounded
            z = z - compute_group_maxima(margin, cone.groups) * cone.interior_direction
            excess = np.abs(cone.project(z) - z) if np.isfinite(z).all() else np.nan * z
            self._record(excess, *constraint.args, cone=cone)
        else:
            self._require_by_solving(constraint)

    def _require_by_solving(self, constraint: Any) -> None:
        """A cone that cvxpy defines by hidden variables: its last argument must be large enough."""
        *others, bound = (cp.Constant(self(arg)) for arg in constraint.args)
        is_matrix = isinstance(constraint, cp.constraints.OpRelEntrConeQuad)
        shift = cp.Variable()
        raised = bound + shift * (np.eye(bound.shape[0]) if is_matrix else 1.0)
        excess = compute_optimal_value(shift, [constraint.copy([*others, raised])])
        unit = max(compute_max_abs(arg.value) for arg in (*others, bound))
        self.violation = max(self.violation, excess / unit - _SOLVER_ACCURACY)

    def _stack_changes(self, nodes: tuple[Any, ...], kind: _Change) -> Array:
        return np.concatenate([flatten_column_major(self._estimate_change(x, kind)) for x in nodes])

    def _compute_margin(self, *nodes: Any) -> Array:
        """By how much a curved constraint must hold, for the rounding beyond the extents."""
        if not self._is_remote:
            return np.zeros(sum(node.size for node in nodes))
        return _ROUNDING * self._stack_changes(nodes, _Change.REMOTE)

    def _record(self, excess: Any, *nodes: Any, cone: ConeSet | None = None) -> None:
        excess = flatten_column_major(excess)
        if cone is None and not is_affine(nodes[0]):
            excess = excess + self._compute_margin(*nodes)
        excess = np.maximum(excess, 0.0)
        if excess.max(initial=0.0) <= 0:
            return
        magnitudes = self._stack_changes(nodes, _Change.MAGNITUDES)
        units = self._stack_changes(nodes, _Change.LENGTHS)
        if cone is not None:  # its entries share their rounding, and are scales for their own moves
            magnitudes = compute_group_maxima(magnitudes, cone.groups)
            z = np.concatenate([flatten_column_major(self(node)) for node in nodes])
            units = cone.compute_entry_scales(np.maximum(units, np.abs(z)))
        with np.errstate(all="ignore"):
            beyond_rounding = np.maximum(excess - _ROUNDING * (magnitudes + units), 0.0)
            relative = np.where(
                beyond_rounding == 0, 0.0, beyond_rounding / np.maximum(excess, units)
            )
        self.violation = max(self.violation, float(np.nan_to_num(relative, nan=1.0).max()))

    def _clip_arguments(self, node: Any) -> list[Any]:
        values = [self(arg) for arg in node.args]
        for index in _nonnegative_arguments(node):
            values[index] = np.maximum(values[index], 0.0)
        return values

    def _evaluate(self, node: Any) -> Any:
        if isinstance(node, _cvxpy.Leaf) or (node.is_constant() and not node.parameters()):
            return get_constant_value(node)
        if isinstance(node, PartialMinimizationAtom):
            return np.reshape(
                node.definition.evaluate(flatten_column_major(self(node.args[1]))),
                node.shape,
                order="F",
            )
        if isinstance(node, _cvxpy.Indicator):
            for constraint in node.args:
                self.require(constraint)
            return 0.0
        if isinstance(node, _cvxpy.PartialProblem):
            return self._minimised(node)
        if isinstance(node, _cvxpy.SupportFunction):
            return compute_optimal_value(
                *_cvxpy.canonicalize_atom(node, [cp.Constant(self(node.args[0]))])
            )
        if isinstance(node, NonpositiveIndicator):
            self._record(self(node.args[0]), node.args[0])
            return np.zeros(node.shape)
        for arg in map(node.args.__getitem__, _nonnegative_arguments(node)):
            if is_affine(arg) or not arg.is_convex():
                self._record(-self(arg), arg)
        if not (_nonnegative_arguments(node) or isinstance(node, _cvxpy.Power)):
            for constraint in _cvxpy.get_own_domain(node):
                self.require(constraint)
        result = node.numeric(self._clip_arguments(node))
        return result if np.shape(result) == node.shape else np.reshape(result, node.shape)

    def _minimised(self, node: Any) -> float:
        inner, sign = node.args[0], 1.0 if node.is_convex() else -1.0
        fixed = [x == self(x) for x in node.dont_opt_vars]
        return sign * compute_optimal_value(sign * inner.objective.expr, inner.constraints + fixed)


def compute_optimal_value(cost: Any, constraints: list[Any]) -> float:
    """The value of a function that is defined by an optimisation problem."""
    problem = cp.Problem(cp.Minimize(cost), constraints)
    for accuracy in (1e-2 * _SOLVER_ACCURACY, _SOLVER_ACCURACY):
        options = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], accuracy)
        result = solve_unchecked(problem, cp.CLARABEL, options)
        if result.status in (cp.INFEASIBLE, cp.UNBOUNDED):
            return np.inf if result.status == cp.INFEASIBLE else -np.inf
        if result.status == cp.OPTIMAL:
            return float(result.opt_val)
    raise SolverError(f"Clarabel reported {result.status} on evaluating {format_expression(cost)}.")


def _nonnegative_arguments(node: Any) -> range:
    if isinstance(node, _cvxpy.Power):
        return range(0 if is_even_power(node) or node.p.value in (0, 1) else 1)
    if isinstance(node, _cvxpy.Pnorm):
        return range(1 if node.p < 1 else 0)
    if isinstance(node, _cvxpy.Perspective):
        return range(1)
    kinds = cp.log | cp.entr | cp.kl_div | cp.rel_entr | ExactPower | cp.atoms.GeoMean
    return range(len(node.args) if isinstance(node, kinds) and type(node) is not cp.log1p else 0)
