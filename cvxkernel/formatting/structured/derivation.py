"""The dual of a problem, by one pass over the user's expressions.

Each subexpression receives the weight with which it enters the Lagrangian. An affine atom passes
its adjoint on, a convex atom is replaced by its conjugate form, and the weights that reach a
variable must add up to zero.
"""

from collections import defaultdict
from typing import Any

import cvxpy as cp
import sympy

from cvxkernel import _cvxpy
from cvxkernel.formatting.structured import algebra
from cvxkernel.formatting.structured.algebra import (
    Formula,
    NamedArray,
    Role,
    Shape,
    UnsupportedError,
)
from cvxkernel.formatting.structured.closed_forms import find_closed_form
from cvxkernel.formatting.structured.conversion import (
    SPECTRAL_ATOMS,
    Converter,
    get_broadcast_operand,
    get_envelope,
    is_declared_symmetric,
)
from cvxkernel.formatting.structured.elimination import simplify_system
from cvxkernel.formatting.structured.evaluation import evaluate_constant, get_constant_sign
from cvxkernel.formatting.structured.loss_bodies import build_symbolic_body
from cvxkernel.formatting.structured.rules import derive_conjugate
from cvxkernel.formatting.structured.selections import distribute_sum, split_selections
from cvxkernel.formatting.structured.semidefinite import derive_cone_slope, derive_spectral_slope
from cvxkernel.formatting.structured.system import Entries, Equation, FenchelYoung, System
from cvxkernel.functions.atoms import ExactPower, NonpositiveIndicator, PartialMinimizationAtom
from cvxkernel.kernels.atoms import KernelNorm, KernelProduct, KernelQuad
from cvxkernel.losses.atom import LossAtom, LossCall
from cvxkernel.parsing.parser import Model
from cvxkernel.parsing.statement import Constraint, list_implied_constraints, normalize_constraint
from cvxkernel.symbolic.source import DerivedFunction

_MAX_VISIT_COUNT = 5000  # of subexpressions; more would take SymPy over ten seconds
_MAX_SCALAR_COUNT = 6  # more scalar terms that were written in a loop read better as one vector
_MAX_TERM_COUNT = 50  # of like vector terms; elimination takes quadratic time in them
_ZERO = sympy.S.Zero


def derive_system(problem: cp.Problem, model: Model, uses_closed_forms: bool) -> System:
    """With `uses_closed_forms`, it may take seconds for a loss of several atoms."""
    statement = model.statement
    loops = [(term.count, term.expression.size) for term in statement.terms]
    loops += [
        (len(k.sources), k.expression.size)
        for k in statement.normalized_constraints
        if k.kind != "cone"
    ]
    if any(
        count > (_MAX_SCALAR_COUNT if count == size else _MAX_TERM_COUNT) for count, size in loops
    ):
        raise UnsupportedError
    derivation = _Derivation(Converter(problem, model), set())
    system = _build_system(derivation, problem)
    calls = {derivation.owners[x] for x in system.multipliers if x in derivation.owners}
    if uses_closed_forms and calls:
        return _build_system(_Derivation(Converter(problem, model), calls), problem)
    return system


def _build_system(derivation: "_Derivation", problem: cp.Problem) -> System:
    sense = 1 if isinstance(problem.objective, cp.Minimize) else -1
    derivation.add_term(sympy.Integer(sense), problem.objective.expr)
    for constraint in problem.constraints:
        derivation.add_constraint(normalize_constraint(constraint, []))
    nodes = _cvxpy.iterate_nodes(problem.objective.expr, *problem.constraints)
    definite_ids = {id(x.args[0]) for x in nodes if isinstance(x, cp.log_det)}
    for variable in problem.variables():
        for constraint in list_implied_constraints(variable):
            # Stationarity is taken over symmetric matrices, and log_det implies X >> 0.
            is_symmetry = isinstance(constraint.expression.args[0], cp.upper_tri)
            is_implied = variable.attributes["PSD"] and id(variable) in definite_ids
            if not is_symmetry and not (is_implied and constraint.kind == "cone"):
                derivation.add_constraint(constraint)
    system = derivation.finish()
    simplify_system(system)
    return system


class _Derivation:
    def __init__(self, convert: Converter, closed_form_calls: set[LossCall]) -> None:
        # The losses to try in closed form, and the loss that each inner multiplier is from.
        self.closed_form_calls = closed_form_calls
        self.owners: dict[NamedArray, LossCall] = {}
        self.convert, self.system, self.visit_count = convert, System(), 0
        # The weights that have reached a variable, by the shape to which it was broadcast.
        self.slopes: dict[cp.Variable, dict[Shape, list[Formula]]] = defaultdict(dict)
        # Those of K c, and of the penalties on c, by (c, K).
        self.kernel_slopes: dict[tuple[cp.Variable, NamedArray], list[Formula]] = defaultdict(list)
        self.penalties: dict[tuple[cp.Variable, NamedArray], dict[bool, Formula]] = defaultdict(
            dict
        )

    def add_constraint(self, constraint: Constraint) -> None:
        if constraint.kind == "cone":
            self._add_cone(constraint.expression)
            return
        node, system = constraint.expression, self.system
        g = self.convert(node)
        if constraint.kind == "==":
            multiplier = system.add_multiplier("nu", node.shape, sympy.Eq(g, 0, evaluate=False))
            system.primal_equations.append(Equation(g, _ZERO, node.shape))
        else:
            multiplier = system.add_multiplier("mu", node.shape, sympy.Le(g, 0, evaluate=False))
            system.require_nonnegative(node.shape, multiplier)
            system.primal_inequalities.append(Entries(-g, node.shape))
            system.fenchel_young.append(FenchelYoung(multiplier * g, _ZERO, _ZERO, node.shape))
        self.add_term(multiplier, node)

    def _add_cone(self, cone: cp.Constraint) -> None:
        if isinstance(cone, cp.PSD):
            self.add_term(derive_cone_slope(self.system, self.convert, cone.expr), cone.expr)
        elif isinstance(cone, cp.SOC):
            t, x = cone.args
            norm = cp.norm(x, 2, axis=cone.axis if x.ndim == 2 else None)
            self.add_constraint(normalize_constraint(norm <= cp.reshape(t, norm.shape, "F"), []))
        else:
            raise UnsupportedError

    def add_term(self, weight: Formula, node: cp.Expression, dims: Shape | None = None) -> None:
        """Add the sum of weight * node over an array of the shape `dims` to the Lagrangian."""
        self.visit_count += 1
        if self.visit_count > _MAX_VISIT_COUNT or node.ndim > 2:
            raise UnsupportedError
        node = distribute_sum(self.convert.resolve_kernel(node))
        dims = node.shape if dims is None else dims
        if isinstance(node, _cvxpy.Indicator):
            for constraint in node.args:
                self.add_constraint(normalize_constraint(constraint, []))
        elif node.is_constant():
            self.system.costs.append(Entries(-weight * self.convert(node), dims))
        elif isinstance(node, cp.Variable):
            self.slopes[node].setdefault(dims, []).append(weight)
        elif (operand := get_broadcast_operand(node)) is not None:
            self.add_term(weight, operand, dims)
        else:
            self._add_atom(algebra.reduce_broadcast(weight, dims, node.shape), node)

    def _add_atom(self, weight: Formula, node: cp.Expression) -> None:
        if (evaluate_constant(weight) == 0).any() and _has_domain(node):
            raise UnsupportedError  # the numerical form decides whether a weight of 0 lifts it
        if weight == 0:
            return
        if isinstance(node, LossAtom):
            self._add_loss(weight, node)
        elif isinstance(node, KernelProduct | KernelQuad | KernelNorm | _cvxpy.QuadForm):
            self._add_kernel_atom(weight, node)
        elif type(node) in SPECTRAL_ATOMS:
            slope = derive_spectral_slope(self.system, self.convert, node, weight)
            self.add_term(slope, node.args[0])
        elif isinstance(node, cp.Trace) and node.shape == ():
            self.add_term(weight * self.convert.name_identity(node.args[0].shape[0]), node.args[0])
        elif envelope := get_envelope(node):
            self._add_envelope(weight, node, envelope)
        elif selections := split_selections(node):
            for selection in selections:
                operator = self.convert.convert_selection(selection, node.shape)
                self.add_term(algebra.Adjoint(operator, weight), selection.operand)
        elif isinstance(node, _cvxpy.AffAtom) and not isinstance(node, PartialMinimizationAtom):
            self._add_affine_atom(weight, node)
        elif isinstance(node, _cvxpy.Power) and node.p.value == 1:
            self.add_term(weight, node.args[0])
        elif _is_squared_kernel_norm(node):
            self.add_term(weight, KernelQuad(node.args[0].args[0], node.args[0].gram))
        elif isinstance(node, _cvxpy.PartialProblem):
            raise UnsupportedError
        else:
            self._add_nonlinear_atom(weight, node)

    def _add_affine_atom(self, weight: Formula, node: cp.Expression) -> None:
        first, last = node.args[0], node.args[-1]
        if isinstance(node, _cvxpy.Add | _cvxpy.TransparentAtom):
            for arg in node.args:
                self.add_term(weight, arg, node.shape)
        elif isinstance(node, _cvxpy.Negate):
            self.add_term(-weight, first)
        elif isinstance(node, _cvxpy.Divide):
            self.add_term(weight / self.convert(last), first, node.shape)
        elif isinstance(node, _cvxpy.Sum):
            axis = algebra.normalize_axis(node.axis, first.shape)
            self.add_term(algebra.restore_axis(weight, axis), first)
        elif isinstance(node, cp.transpose):
            self.add_term(algebra.Transpose(weight, node.shape), first)
        elif isinstance(node, _cvxpy.MatMul):
            self._add_product(weight, node)
        else:
            raise UnsupportedError

    def _add_product(self, weight: Formula, node: cp.Expression) -> None:
        is_left_constant = node.args[0].is_constant()
        factor, x = node.args if is_left_constant else node.args[::-1]
        matrix = self.convert(factor)
        if x.is_affine() and factor.ndim == 2:
            self.convert(node)  # the legend defines a matrix by this product
        if isinstance(node, cp.multiply) or factor.ndim == x.ndim == 1:
            self.add_term(weight * matrix, x, x.shape if node.shape == () else node.shape)
        elif factor.ndim == 1:  # an outer product
            column, row = (matrix, weight) if is_left_constant else (weight, matrix)
            self.add_term(algebra.Column(column) * row, x)
        elif x.ndim == 1 and not is_left_constant:
            self.add_term(algebra.Product(matrix, weight, factor.shape, node.shape), x)
        else:
            transposed, shape = algebra.Transpose(matrix, factor.shape), factor.shape[::-1]
            if is_left_constant:
                self.add_term(algebra.Product(transposed, weight, shape, node.shape), x)
            else:
                self.add_term(algebra.Product(weight, transposed, node.shape, shape), x)

    def _add_nonlinear_atom(self, weight: Formula, node: cp.Expression) -> None:
        is_convex = isinstance(node, PartialMinimizationAtom) or node.is_atom_convex()
        sign = 1 if is_convex else -1
        slopes, cost, dims = derive_conjugate(self.system, self.convert, node, sign * weight, sign)
        self.system.costs.append(Entries(cost, dims))
        product = sympy.Add(*(slope * self.convert(arg) for slope, arg in slopes))
        if dims != node.shape:
            axis = algebra.normalize_axis(getattr(node, "axis", None), dims)
            cost, product = (algebra.Total(x, dims, axis) for x in (cost, product))
            if node.ndim == 2:
                cost, product = (algebra.restore_axis(x, axis) for x in (cost, product))
        self.system.fenchel_young.append(
            FenchelYoung(weight * self.convert(node), cost, product, node.shape)
        )
        for slope, arg in slopes:
            self.add_term(slope, arg, dims)

    def _add_loss(self, weight: Formula, node: LossAtom) -> None:
        """A loss has one multiplier and one Fenchel-Young equality, whatever its atoms are."""
        symbolic, system, argument = (
            build_symbolic_body(self.convert, node),
            self.system,
            node.call.z,
        )
        if symbolic is None:
            self.add_term(weight, node.args[0])
            return
        (z, body, has_all_symbols), dims = symbolic, argument.shape
        context = algebra.Call(self.convert.name_function(node.call.name), self.convert(argument))
        if get_envelope(body):
            self.convert.bind(body, context)
        p = system.add_multiplier("p", dims, context)
        cost_count, condition_count = len(system.costs), len(system.fenchel_young)
        is_eligible = node.call in self.closed_form_calls and get_constant_sign(weight) > 0
        # A parameter that is a number in the loss cannot be a symbol in its conjugate.
        if (
            is_eligible
            and has_all_symbols
            and (closed_form := find_closed_form(self.convert, node.call))
        ):
            scaled = {closed_form.p: p / weight}
            system.costs.append(Entries(weight * closed_form.value.xreplace(scaled), dims))
            system.require_nonnegative(dims, *(g.xreplace(scaled) for g in closed_form.bounds))
        else:
            multiplier_count = len(system.multipliers)
            self.add_term(weight, body)
            for multiplier in system.multipliers[multiplier_count:]:
                multiplier.context, self.owners[multiplier] = context, node.call
            self._define_slope(p, z)
        shapes = {cost.dims for cost in system.costs[cost_count:]}
        if shapes <= {dims, node.shape}:

            def sum_row(formula: Formula, shape: Shape) -> Formula:
                return formula if shape == node.shape else algebra.Total(formula, shape, 1)

            costs = system.costs[cost_count:]
            totals = {k: sympy.Add(*(x for x, shape in costs if shape == k)) for k in shapes}
            cost = sympy.Add(*(sum_row(total, shape) for shape, total in totals.items()))
            value, product = weight * self.convert(body), sum_row(p * self.convert(argument), dims)
            system.fenchel_young[condition_count:] = [
                FenchelYoung(value, cost, product, node.shape)
            ]
        self.convert.bind(node, self.convert(body))
        self.add_term(p, argument)

    def _define_slope(self, p: NamedArray, z: cp.Variable) -> None:
        """p is the sum of the weights that have reached z, which stands for an expression."""
        slopes = self.slopes.pop(z, {}).items()
        addends = (algebra.reduce_broadcast(sympy.Add(*x), k, p.dims) for k, x in slopes)
        self.system.equations.append(Equation(p, sympy.Add(*addends), p.dims))

    def _add_envelope(
        self, weight: Formula, node: cp.Expression, envelope: DerivedFunction
    ) -> None:
        """Its conjugate is that of the function that it smooths, plus mu p^2 / 2."""
        system, convert, x = self.system, self.convert, node.args[1]
        (z,), value = envelope.expression.variables(), convert(node)
        p = system.add_multiplier("q", x.shape, value)
        # The function's own conditions hold at the proximal point, and not at x.
        conditions: list[list[Any]] = [
            system.fenchel_young,
            system.primal_inequalities,
            system.primal_equations,
            convert.domain,
        ]
        counts, cost_count = list(map(len, conditions)), len(system.costs)
        convert.bind(z, convert(x))
        self.add_term(weight, envelope.expression)
        self._define_slope(p, z)
        for items, count in zip(conditions, counts, strict=True):
            del items[count:]
        mu = convert(cp.Expression.cast_to_const(envelope.value))
        system.costs.append(Entries(mu * p**2 / (2 * weight), x.shape))
        costs = (algebra.reduce_broadcast(*cost, x.shape) for cost in system.costs[cost_count:])
        equality = FenchelYoung(weight * value, sympy.Add(*costs), p * convert(x), x.shape)
        system.fenchel_young.append(equality)
        self.add_term(p, x)

    def _add_kernel_atom(self, weight: Formula, node: cp.Expression) -> None:
        x = node.args[0]
        if isinstance(node, _cvxpy.QuadForm):
            self.convert(node)
            sign = 1 if node.is_convex() else -1
            self._add_quadratic(sign * weight, x, sign * self.convert(node.args[1]), True)
            return
        K, is_squared = self.convert.convert_gram(node.gram), isinstance(node, KernelQuad)
        if isinstance(node, KernelProduct):
            if isinstance(x, cp.Variable):
                self.kernel_slopes[x, K].append(weight)
            else:
                self.add_term(algebra.Product(K, weight, K.dims, x.shape), x)
        elif isinstance(x, cp.Variable):
            penalties = self.penalties[x, K]
            penalties[is_squared] = penalties.get(is_squared, _ZERO) + weight
        else:
            self._add_quadratic(weight, x, K, is_squared)

    def _add_quadratic(
        self, weight: Formula, x: cp.Expression, matrix: Formula, is_squared: bool
    ) -> None:
        """weight x'Kx, or weight times its root, as a maximum over u of (K u)'x."""
        square = algebra.Quadratic(matrix, self.convert(x), x.shape)
        u = self.system.add_multiplier("u", x.shape, square if is_squared else sympy.sqrt(square))
        self._add_kernel_conjugate(weight, x, matrix, is_squared, -u)
        self.add_term(algebra.Product(matrix, u, (x.shape[0],) * 2, x.shape), x)

    def _add_kernel_conjugate(
        self, weight: Formula, x: cp.Expression, matrix: Formula, is_squared: bool, P: Formula
    ) -> None:
        """Minimise the penalty plus P'Kx over x."""
        system, shape, value = self.system, x.shape, self.convert(x)
        square, matrix_shape = algebra.Quadratic(matrix, P, shape), (shape[0],) * 2
        if is_squared:
            if weight.is_Number and matrix in {K for _, K in self.kernel_slopes}:
                weight = self.convert.name_value("lam", float(2 * weight)) / 2
            system.costs.append(Entries(square / (4 * weight), ()))
            residual = algebra.Product(matrix, 2 * weight * value + P, matrix_shape, shape)
            system.stationarity.append(Equation(residual, _ZERO, shape))
        else:
            system.require_nonnegative((), weight - sympy.sqrt(square))
            product = P * algebra.Product(matrix, value, matrix_shape, shape)
            norm = weight * sympy.sqrt(algebra.Quadratic(matrix, value, shape))
            system.stationarity.append(
                Equation(norm + algebra.Total(product, shape, algebra.ALL_AXES), _ZERO, ())
            )

    def finish(self) -> System:
        """Minimise the Lagrangian over the variables."""
        system, named_slopes = self.system, {}
        keys = list(dict.fromkeys([*self.kernel_slopes, *self.penalties]))
        for c, K in keys:
            P, penalties = sympy.Add(*self.kernel_slopes.get((c, K), ())), self.penalties[c, K]
            if P != 0 and (P, c.shape) not in named_slopes:
                context = algebra.Product(K, self.convert(c), K.dims, c.shape)
                symbol = system.add_multiplier("P", c.shape, context, Role.KERNEL_MULTIPLIER)
                named_slopes[P, c.shape] = symbol
                system.equations.append(Equation(symbol, P, c.shape))
            P = named_slopes.get((P, c.shape), _ZERO)
            is_isolated = c not in self.slopes and sum(x is c for x, _ in keys) == 1
            if is_isolated and len(penalties) == 1:
                ((is_squared, weight),) = penalties.items()
                self._add_kernel_conjugate(weight, c, K, is_squared, P)
                continue
            self.add_term(algebra.Product(K, P, K.dims, c.shape), c)
            for is_squared, weight in penalties.items():
                self._add_quadratic(weight, c, K, is_squared)
        for variable, slopes in self.slopes.items():
            totals = [(sympy.Add(*weights), dims) for dims, weights in slopes.items()]
            addends = [
                algebra.reduce_broadcast(
                    named_slopes.get(total, total[0]), total[1], variable.shape
                )
                for total in totals
            ]
            slope = sympy.Add(*addends)
            if is_declared_symmetric(variable):
                slope = algebra.Symmetric(slope, variable.shape)
            system.require_zero(variable.shape, slope)
        system.primal_inequalities += [Entries(*entries) for entries in self.convert.domain]
        return system


def _is_squared_kernel_norm(node: cp.Expression) -> bool:
    is_square = isinstance(node, _cvxpy.Power) and node.p.value == 2
    return is_square and isinstance(node.args[0], KernelNorm)


def _has_domain(node: cp.Expression) -> bool:
    """Whether the expression may be infinite anywhere."""
    if isinstance(node, PartialMinimizationAtom):
        return node.definition.function is None or not node.definition.function().is_finite
    return isinstance(node, NonpositiveIndicator | ExactPower) or bool(node.domain)
