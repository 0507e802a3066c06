"""Every use of cvxpy's private API."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, ClassVar

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms import SOC_ATOMS
from cvxpy.atoms.affine.add_expr import AddExpression as Add
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.affine.binary_operators import DivExpression as Divide
from cvxpy.atoms.affine.binary_operators import MulExpression as MatMul
from cvxpy.atoms.affine.broadcast_to import broadcast_to as Broadcast
from cvxpy.atoms.affine.concatenate import Concatenate
from cvxpy.atoms.affine.hstack import Hstack
from cvxpy.atoms.affine.index import index as Index
from cvxpy.atoms.affine.index import special_index as FancyIndex
from cvxpy.atoms.affine.promote import Promote
from cvxpy.atoms.affine.sum import Sum
from cvxpy.atoms.affine.unary_operators import NegExpression as Negate
from cvxpy.atoms.affine.vstack import Vstack
from cvxpy.atoms.affine.wraps import Wrap
from cvxpy.atoms.atom import Atom
from cvxpy.atoms.elementwise.elementwise import Elementwise
from cvxpy.atoms.elementwise.huber import HuberAtom as Huber
from cvxpy.atoms.elementwise.power import Power, PowerApprox
from cvxpy.atoms.perspective import PerspectiveAtom as Perspective
from cvxpy.atoms.pnorm import Pnorm
from cvxpy.atoms.quad_form import QuadForm, SymbolicQuadForm
from cvxpy.atoms.suppfunc import SuppFuncAtom as SupportFunction
from cvxpy.constraints import Equality, Inequality, NonNeg, NonPos, Zero
from cvxpy.expressions.leaf import Leaf
from cvxpy.problems.problem import SolverStats
from cvxpy.reductions.cone2cone.approx import APPROX_CONE_CONVERSIONS, ApproxCone2Cone
from cvxpy.reductions.dcp2cone.canonicalizers import CANON_METHODS
from cvxpy.reductions.dcp2cone.canonicalizers.quad import QUAD_CANON_METHODS
from cvxpy.reductions.dcp2cone.dcp2cone import Dcp2Cone
from cvxpy.reductions.solution import Solution
from cvxpy.transforms.indicator import indicator as Indicator
from cvxpy.transforms.partial_optimize import PartialProblem
from cvxpy.utilities.power_tools import gm_constrs, is_power2
from cvxpy.utilities.scopes import dpp_scope_active
from cvxpy.utilities.solver_context import SolverInfo

__all__ = [
    "Add", "AffAtom", "Broadcast", "Concatenate", "Divide", "Elementwise", "Equality",
    "FancyIndex", "Hstack", "Huber", "Index", "Indicator", "Inequality", "Leaf", "MatMul",
    "Negate", "NonNeg", "NonPos", "PartialProblem", "Perspective", "Pnorm", "Power", "PowerApprox",
    "Promote", "QuadForm", "Sum", "SupportFunction", "Vstack", "Wrap", "Zero", "dpp_scope_active",
    "is_power2",
]  # fmt: skip

CanonicalForm = tuple[cp.Expression, list[cp.Constraint]]  # a cost and its auxiliary constraints
type Node = cp.Expression | cp.Constraint
_ALL_CONES = SolverInfo(
    solver=cp.CLARABEL,
    supported_constraints=frozenset([Zero, NonNeg, cp.SOC, cp.ExpCone, cp.PSD]),
    supports_bounds=False,
)


class RewrittenAtom(Atom):
    """An atom that cvxpy compiles as the built-in expression that `rewrite` gives.

    cvxpy looks rewriting rules up by exact type, so registering ours changes no other problem.
    """

    needs_cone: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        CANON_METHODS[cls] = _compile_rewritten
        if cls.needs_cone:
            SOC_ATOMS.append(cls)
        if cls.build_quadratic_matrix is not RewrittenAtom.build_quadratic_matrix:
            QUAD_CANON_METHODS[cls] = _compile_quadratic

    def rewrite(self, x: cp.Expression, power_cones: bool) -> CanonicalForm:
        """The atom at x as a built-in expression and constraints."""
        raise NotImplementedError

    def build_quadratic_matrix(self) -> np.ndarray:
        """M, if the atom is x'Mx: solvers with a quadratic objective are given it."""
        raise NotImplementedError

    def compute_jacobian(self, x: np.ndarray) -> Any:
        """The derivative at x, with one row per entry of x; None where there is none."""
        raise NotImplementedError

    def _grad(self, values: list[np.ndarray]) -> list[Any]:
        return [self.compute_jacobian(values[0])]

    def is_incr(self, idx: int) -> bool:
        return False

    def is_decr(self, idx: int) -> bool:
        return False

    def is_atom_convex(self) -> bool:
        return True

    def is_atom_concave(self) -> bool:
        return False

    def sign_from_args(self) -> tuple[bool, bool]:
        return True, False

    def shape_from_args(self) -> tuple[int, ...]:
        return self.args[0].shape


def _compile_rewritten(
    atom: Atom, args: list[cp.Expression], solver_context: SolverInfo | None = None
) -> CanonicalForm:
    power_cones = solver_context and cp.PowCone3D in solver_context.solver_supported_constraints
    expression, constraints = atom.rewrite(args[0], bool(power_cones))
    compiled, atom_constraints = Dcp2Cone(solver_context=solver_context).canonicalize_tree(
        expression, False
    )
    return compiled, constraints + atom_constraints


def _compile_quadratic(
    atom: Atom, args: list[cp.Expression], solver_context: SolverInfo | None = None
) -> CanonicalForm:
    x, equalities = args[0], []
    if not isinstance(x, cp.Variable) or x.ndim != 1 or x._has_dim_reducing_attr:
        x = cp.Variable(x.size)
        equalities = [x == cp.vec(args[0], order="F")]
    matrix = cp.psd_wrap(cp.Constant(atom.build_quadratic_matrix()))
    return SymbolicQuadForm(x, matrix, QuadForm(x, matrix)), equalities


class TransparentAtom(AffAtom):
    """An atom that solvers see as its first argument, with a `.value` and `.grad` of its own."""

    def compute_value(self) -> np.ndarray | None:
        raise NotImplementedError

    def _value_impl(self) -> np.ndarray | None:
        return self.compute_value()

    def numeric(self, values: list[np.ndarray]) -> np.ndarray:
        return values[0]

    def shape_from_args(self) -> tuple[int, ...]:
        return self.args[0].shape

    def sign_from_args(self) -> tuple[bool, bool]:
        return self.args[0].is_nonneg(), self.args[0].is_nonpos()

    def is_incr(self, idx: int) -> bool:
        return True

    def is_decr(self, idx: int) -> bool:
        return False

    def graph_implementation(
        self, arg_objs: list[Any], shape: tuple[int, ...], data: Any = None
    ) -> Any:
        return arg_objs[0], []

    def _supports_diffengine(self) -> bool:
        return False


def get_given_name(leaf: Leaf) -> str | None:
    """The name that the user gave to a variable, Parameter or constant."""
    name = leaf._name
    return (
        None
        if name in (f"var{getattr(leaf, 'id', '')}", f"param{getattr(leaf, 'id', '')}")
        else name
    )


def iterate_nodes(*roots: Node) -> Iterator[Node]:
    """Each distinct node of the given expressions and constraints, parents first."""
    seen, stack = set(), list(roots)[::-1]
    while stack:
        node = stack.pop()
        if id(node) not in seen:
            seen.add(id(node))
            yield node
            stack.extend(node.args[::-1] if not isinstance(node, PartialProblem) else [])


def normalize_index_keys(root: Node) -> None:
    """Store the key of each x[None] as the equivalent (None,), which cvxpy can format."""
    for node in iterate_nodes(root):
        if isinstance(node, FancyIndex) and node.key is None:
            node.key = (None,)


def substitute_nodes(root: Node, replacement: Callable[[Node], Node | None]) -> Node:
    """The tree with each node for which `replacement` gives another one replaced, top down."""
    replaced_nodes: dict[int, Node] = {}

    def visit_node(node: Node) -> Node:
        if id(node) not in replaced_nodes:
            new_node = replacement(node)
            if new_node is None:
                args = [] if isinstance(node, PartialProblem) else list(map(visit_node, node.args))
                changed = any(a is not b for a, b in zip(args, node.args, strict=False))
                new_node = node.copy(args) if changed else node
            replaced_nodes[id(node)] = new_node
        return replaced_nodes[id(node)]

    return visit_node(root)


def canonicalize_atom(atom: Atom, args: list[cp.Expression]) -> CanonicalForm:
    """A nonlinear atom at affine arguments, as an affine expression under cone constraints."""
    if isinstance(atom, RewrittenAtom):
        return atom.rewrite(args[0], True)

    def densify_value(node: Node) -> Node | None:  # cvxpy's rules index the current value
        is_sparse = isinstance(node, cp.Variable) and (
            node.attributes["diag"] or node.sparse_idx is not None
        )
        return Add([node, cp.Constant(np.zeros(node.shape))]) if is_sparse else None

    atom, *args = (substitute_nodes(node, densify_value) for node in (atom, *args))
    return CANON_METHODS[type(atom)](atom, args, solver_context=_ALL_CONES)


def build_geometric_mean_cones(
    x: cp.Expression, first: cp.Expression, second: cp.Expression, weight: Fraction
) -> list[cp.Constraint]:
    """Second-order cones for x <= first^weight * second^(1 - weight), for a `Fraction` weight."""
    return gm_constrs(x, [first, second], (weight, 1 - weight))


def has_cone_form(atom: Atom) -> bool:
    return type(atom) in CANON_METHODS


def get_own_domain(atom: Atom) -> list[cp.Constraint]:
    """The constraints that the atom itself puts on its arguments."""
    return atom._domain()


def is_approximated(constraint: cp.Constraint) -> bool:
    """Whether cvxpy defines the constraint's cone by simpler cones with hidden variables."""
    return type(constraint) in APPROX_CONE_CONVERSIONS and not isinstance(constraint, cp.PowCone3D)


def approximate_cone(constraint: cp.Constraint) -> list[cp.Constraint] | None:
    """The constraints by which cvxpy approximates this one, if it is of such a kind."""
    if type(constraint) not in APPROX_CONE_CONVERSIONS:
        return None
    first_constraint, others = ApproxCone2Cone.CANON_METHODS[type(constraint)](
        constraint, constraint.args
    )
    return [first_constraint, *others]


def build_dual_cone(constraint: cp.Constraint, args: Sequence[cp.Expression]) -> cp.Constraint:
    """The constraint that `args` lie in the dual of the constraint's cone."""
    return constraint._dual_cone(*args)


def compute_local_jacobians(atom: Atom) -> list[sp.sparray]:
    """For each argument of an affine atom, the matrix by which it enters the result."""
    matrices = atom._grad([np.zeros(arg.shape) for arg in atom.args])
    return [sp.csr_array(np.full((1, 1), m) if np.isscalar(m) else m).T for m in matrices]


def set_value(variable: cp.Variable, value: np.ndarray | None) -> None:
    """Give a variable a value without checking it against the variable's attributes."""
    variable.save_value(value)


def set_problem_value(problem: cp.Problem, value: float) -> None:
    problem._value = value


def record_result(
    problem: cp.Problem,
    status: str,
    value: float | None,
    values: dict[cp.Variable, np.ndarray],
    duals: dict[cp.Constraint, list[np.ndarray]],
    statistics: dict[str, Any],
) -> None:
    """Set the attributes that `problem.solve()` sets, without evaluating the objective again."""
    for variable in problem.variables():
        variable.save_value(values.get(variable))
    for constraint in problem.constraints:
        for index, dual_variable in enumerate(constraint.dual_variables):
            dual_variable.save_value(duals[constraint][index] if constraint in duals else None)
    by_id = {variable.id: array for variable, array in values.items()}
    problem._solution = Solution(status, value, by_id, {}, statistics)
    problem._status, problem._value = status, value
    problem._solver_stats = SolverStats(**statistics)


def reinitialize_problem(
    problem: cp.Problem, objective: cp.Minimize | cp.Maximize, constraints: list[cp.Constraint]
) -> None:
    """Replace the objective and constraints of `problem`, and clear its cached analysis."""
    for name in [name for name in vars(problem) if name.endswith("__cache__")]:
        delattr(problem, name)
    cp.Problem.__init__(problem, objective, constraints)
