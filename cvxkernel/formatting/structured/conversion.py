"""cvxpy expressions as formulas, with a symbol for each variable, Parameter, kernel and array."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
import sympy

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, to_dense
from cvxkernel.formatting.notation import fit_affine
from cvxkernel.formatting.structured import algebra
from cvxkernel.formatting.structured.algebra import (
    Formula,
    NamedArray,
    Role,
    Shape,
    UnsupportedError,
    convert_number,
    make_symbol,
)
from cvxkernel.formatting.structured.selections import Selection, distribute_sum, split_selections
from cvxkernel.functions.atoms import (
    ExactPower,
    NonpositiveIndicator,
    PartialMinimizationAtom,
    is_even_power,
)
from cvxkernel.functions.expression_utils import get_constant_value
from cvxkernel.kernels.atoms import KernelNorm, KernelProduct, KernelQuad
from cvxkernel.kernels.gram import Gram
from cvxkernel.losses.atom import LossAtom, LossCall
from cvxkernel.parsing.parser import Model
from cvxkernel.parsing.pattern_matching import KernelAtomRewriter
from cvxkernel.symbolic.source import DerivedFunction, Operation

_KERNEL_ATOMS = KernelProduct | KernelQuad | KernelNorm
_ENTRYWISE = {
    _cvxpy.Add: sympy.Add,
    _cvxpy.Negate: lambda x: -x,
    cp.multiply: sympy.Mul,
    _cvxpy.Divide: lambda x, y: x / y,
    cp.abs: sympy.Abs,
    cp.exp: sympy.exp,
    cp.log: sympy.log,
    cp.log1p: lambda x: sympy.log(1 + x),
    cp.logistic: lambda x: sympy.log(1 + sympy.exp(x)),
    cp.entr: lambda x: -algebra.RelativeEntropy(x, 1),
    cp.rel_entr: algebra.RelativeEntropy,
    cp.kl_div: lambda x, y: algebra.RelativeEntropy(x, y) - x + y,
    cp.maximum: algebra.Maximum,
    cp.minimum: lambda *args: -algebra.Maximum(*(-x for x in args)),
}
SPECTRAL_ATOMS = {
    cp.log_det: algebra.LogDet,
    cp.lambda_max: algebra.LambdaMax,
    cp.sigma_max: algebra.SigmaMax,
    cp.normNuc: algebra.NuclearNorm,
}


def get_broadcast_operand(node: cp.Expression) -> cp.Expression | None:
    """x, if the node only repeats or wraps x. cvxpy repeats a row by a product with ones."""
    if isinstance(node, _cvxpy.Promote | _cvxpy.Broadcast | _cvxpy.Wrap):
        return node.args[0]
    if isinstance(node, cp.reshape):
        operand = node.args[0]
        is_trivial = node.size == 1 or node.shape in (operand.shape, (1, *operand.shape))
        return operand if is_trivial else None
    if type(node) is _cvxpy.MatMul and node.ndim == 2 and node.args[0].shape[1:] == (1,):
        for ones, operand in (node.args, node.args[::-1]):
            if isinstance(ones, cp.Constant) and (to_dense(ones.value) == 1).all():
                return operand
    return None


def is_declared_symmetric(variable: cp.Variable) -> bool:
    return variable.ndim == 2 and any(variable.attributes[x] for x in ("symmetric", "PSD", "NSD"))


def get_exponent(node: cp.Expression) -> float:
    return float(node.exponent if isinstance(node, ExactPower) else node.p.value)


def get_envelope(node: cp.Expression) -> DerivedFunction | None:
    """The function that the node smooths, and its mu, if the node is a Moreau envelope."""
    function = node.definition.function if isinstance(node, PartialMinimizationAtom) else None
    if isinstance(function, DerivedFunction) and function.operation is Operation.MOREAU_ENVELOPE:
        return function if function.expression.variables() else None
    return None


def get_norm_order(node: cp.Expression) -> Formula:
    if isinstance(node, _cvxpy.Pnorm):
        return convert_number(float(node.original_p))
    return sympy.S.One if isinstance(node, cp.norm1) else sympy.oo


class Converter:
    """`domain` collects the pairs (g, shape) with g >= 0 that the converted atoms require."""

    def __init__(self, problem: cp.Problem, model: Model) -> None:
        nodes = list(_cvxpy.iterate_nodes(problem.objective.expr, *problem.constraints))
        self._rewrite = KernelAtomRewriter(nodes, model.grams)
        self._formulas: dict[int, tuple[cp.Expression, Formula]] = {}
        self._exponents: dict[int, tuple[cp.Expression, Formula]] = {}
        self._symbols: dict[Hashable, NamedArray] = {}
        self._data: list[NamedArray] = []
        self.domain: list[tuple[Formula, Shape]] = []
        atoms = [node for node in nodes if isinstance(node, _KERNEL_ATOMS)]
        atoms += [self._rewrite(node) for node in nodes if type(node) is _cvxpy.MatMul]
        atoms = [x for x in _cvxpy.iterate_nodes(*atoms) if isinstance(x, _KERNEL_ATOMS)]
        self._kernel_ids = {id(self._rewrite(atom).gram) for atom in atoms}
        self._coefficient_ids = {id(x.args[0]) for x in atoms if isinstance(x, KernelProduct)}
        repeated = (get_broadcast_operand(node) for node in nodes)
        self._bias_ids = {id(x) for x in repeated if isinstance(x, cp.Variable) and atoms}
        self._targets = {self.convert_targets(x.call) for x in nodes if isinstance(x, LossAtom)}
        for targets in () if self._data else self._find_subtracted_arrays(nodes):
            self.name_value("Y" if targets.ndim == 2 else "y", targets, Role.DATA)
        if "w" in model.statement.symbols:
            self.name_value("w", model.statement.symbols["w"], Role.DATA)

    @staticmethod
    def _find_subtracted_arrays(nodes: list[_cvxpy.Node]) -> Iterator[Array]:
        """Each unnamed y in K @ c - y."""
        for node in nodes:
            if isinstance(node, _cvxpy.Add) and any(
                isinstance(x, KernelProduct) for x in node.args
            ):
                for y in (x.args[0] for x in node.args if isinstance(x, _cvxpy.Negate)):
                    is_unnamed = isinstance(y, cp.Constant) and not _cvxpy.get_given_name(y)
                    if is_unnamed and np.ptp(value := to_dense(y.value)) > 0:
                        yield value

    def resolve_kernel(self, node: cp.Expression) -> cp.Expression:
        """A product or quadratic form with a kernel's NumPy matrix, as a kernel atom."""
        if isinstance(node, _KERNEL_ATOMS) or type(node) is _cvxpy.MatMul:
            return self._rewrite.replace_node(node)
        if isinstance(node, _cvxpy.QuadForm) and not node.args[1].parameters():
            rewritten = self._rewrite.replace_node(node)
            atoms = (x for x in _cvxpy.iterate_nodes(rewritten) if isinstance(x, KernelQuad))
            if any(id(atom.gram) in self._kernel_ids for atom in atoms):
                return rewritten
        return node

    def bind(self, node: cp.Expression, formula: Formula) -> None:
        self._formulas[id(node)] = node, formula

    def bind_exponent(self, power: cp.Expression, formula: Formula) -> None:
        self._exponents[id(power)] = power, formula

    def convert_exponent(self, power: cp.Expression) -> Formula:
        is_bound = id(power) in self._exponents
        return self._exponents[id(power)][1] if is_bound else convert_number(get_exponent(power))

    def name_identity(self, size: int) -> NamedArray:
        return self.name_value("I", np.eye(size), Role.DATA)

    def __call__(self, node: cp.Expression) -> Formula:
        if id(node) not in self._formulas:
            if node.ndim > 2:
                raise UnsupportedError
            formula = self._convert_node(distribute_sum(self.resolve_kernel(node)))
            self.bind(node, formula)
            for symbol in formula.free_symbols if self._is_context(node) else ():
                if (
                    symbol.role is Role.DATA
                    and symbol.context is None
                    and symbol not in self._targets
                ):
                    symbol.context = formula
        return self._formulas[id(node)][1]

    @staticmethod
    def _is_context(node: cp.Expression) -> bool:
        return not node.is_constant() and any(arg.is_constant() for arg in node.args)

    def convert_gram(self, gram: Gram) -> NamedArray:
        return self._get_symbol(id(gram), "K", Role.KERNEL, gram.shape, origin=gram)

    def convert_selection(self, selection: Selection, dims: Shape) -> NamedArray:
        input_dims = selection.operand.shape
        key = selection.template, selection.key, input_dims
        return self._get_symbol(
            key, "E", Role.OPERATOR, dims, origin=selection, input_dims=input_dims
        )

    def convert_targets(self, call: LossCall) -> NamedArray:
        y = call.y.reshape(call.z.shape, order="F") if call.y.size == call.z.size else call.y
        return self.name_value("Y" if y.ndim == 2 else "y", y, Role.DATA)

    def name_value(
        self, stem: str, value: Any, role: Role = Role.PARAMETER, is_user_named: bool = False
    ) -> NamedArray:
        """The symbol with this stem and value."""
        value = np.asarray(value, dtype=float)
        key = stem, value.shape, value.tobytes()
        if key not in self._symbols and role is Role.DATA:
            self._data.append(self._get_symbol(key, stem, role, value.shape, value=value))
        return self._get_symbol(
            key, stem, role, value.shape, value=value, is_user_named=is_user_named
        )

    def _get_symbol(
        self, key: Hashable, stem: str, role: Role, dims: Shape, **fields: Any
    ) -> NamedArray:
        if key not in self._symbols:
            self._symbols[key] = make_symbol(stem, role, dims, **fields)
        return self._symbols[key]

    def _convert_leaf(self, node: cp.Expression) -> Formula:
        if hasattr(node, "transform"):  # a function of a loss's parameter
            return sympy.sympify(node.transform(self(node.source)))
        name = _cvxpy.get_given_name(node)
        if isinstance(node, cp.Variable):
            is_bias = id(node) in self._bias_ids
            stem = name or ("c" if id(node) in self._coefficient_ids else "b" if is_bias else "x")
            fields = {"is_user_named": bool(name), "is_symmetric": is_declared_symmetric(node)}
            return make_symbol(stem, Role.VARIABLE, node.shape, origin=node, **fields)
        value = get_constant_value(node)
        value = value if sp.issparse(value) else np.asarray(value, dtype=float)
        if isinstance(node, cp.Parameter) or name:
            role = Role.PARAMETER if isinstance(node, cp.Parameter) else Role.DATA
            return make_symbol(name or "theta", role, node.shape, value, is_user_named=bool(name))
        return self._convert_array(value)

    def _convert_array(self, value: Any) -> Formula:
        if sp.issparse(value):
            return self._get_symbol(id(value), "A", Role.DATA, value.shape, value=value)
        if not np.isfinite(value).all():
            raise UnsupportedError
        if np.ptp(value) == 0:
            return convert_number(float(value.flat[0]))
        is_square = value.ndim == 2 and len(value) == value.shape[1]
        if is_square and np.array_equal(value, value[0, 0] * np.eye(len(value))):
            return convert_number(float(value[0, 0])) * self.name_identity(len(value))
        for known in self._data:
            if known.dims == value.shape:
                fit = fit_affine(known.value.ravel(), value.ravel(), with_constant=True)
                if fit and (abs(fit[0]) == 1 or fit[1] == 0):
                    return convert_number(fit[0]) * known + convert_number(fit[1])
        if value.ndim == 1:
            return self.name_value("y" if (np.abs(value) == 1).all() else "a", value, Role.DATA)
        is_one_hot = np.isin(value, (0, 1)).all() and (value.sum(axis=1) == 1).all()
        is_label_matrix = is_one_hot and len(value) > value.shape[1]
        return self.name_value("Y" if is_label_matrix else "A", value, Role.DATA)

    def _convert_node(self, node: cp.Expression) -> Formula:
        if isinstance(node, _cvxpy.Leaf):
            return self._convert_leaf(node)
        if (operand := get_broadcast_operand(node)) is not None:
            return self(operand)
        if isinstance(node, PartialMinimizationAtom):
            return algebra.Call(self.name_function(node.definition.title), self(node.args[1]))
        if isinstance(node, LossAtom) and get_envelope(node.args[0]):
            return algebra.Call(self.name_function(node.call.name), self(node.call.z))
        if isinstance(node, _cvxpy.TransparentAtom):
            return self(node.args[0])
        if selections := split_selections(node):
            if node.is_constant() and not node.parameters():
                return self._convert_array(to_dense(node.value))
            operators = (self.convert_selection(part, node.shape) for part in selections)
            operands = (self(part.operand) for part in selections)
            return sympy.Add(*map(algebra.Apply, operators, operands))
        if isinstance(node, _cvxpy.Indicator):
            for constraint in node.args:
                self.domain += self.convert_constraint(constraint)
            return sympy.S.Zero
        args = [self(arg) for arg in node.args]
        if type(node) in _ENTRYWISE:
            return _ENTRYWISE[type(node)](*args)
        if isinstance(node, _cvxpy.Elementwise | ExactPower | NonpositiveIndicator):
            return self._convert_elementwise(node, args)
        return self._convert_structured(node, args)

    def _convert_elementwise(self, node: cp.Expression, args: list[Formula]) -> Formula:
        if isinstance(node, NonpositiveIndicator):
            self.domain.append((-args[0], node.shape))
            return sympy.S.Zero
        if isinstance(node, ExactPower | _cvxpy.Power):
            base, operand, exponent = args[0], node.args[0], get_exponent(node)
            if not (is_even_power(node) or exponent in (0, 1) or operand.is_nonneg()):
                if operand.is_concave():
                    self.domain.append((base, node.shape))
                else:  # as solvers see it
                    base = algebra.Maximum(base, sympy.S.Zero)
            return base ** self.convert_exponent(node)
        if isinstance(node, _cvxpy.Huber):
            return algebra.Call(self.name_function("huber"), args[0], self(node.M))
        return algebra.Call(self.name_function(type(node).__name__), *args)

    def _convert_structured(self, node: cp.Expression, args: list[Formula]) -> Formula:
        x, shape = args[0], node.args[0].shape
        if isinstance(node, KernelProduct):
            return algebra.Product(self.convert_gram(node.gram), x, node.gram.shape, shape)
        if isinstance(node, KernelQuad | KernelNorm):
            square = algebra.Quadratic(self.convert_gram(node.gram), x, shape)
            return square if isinstance(node, KernelQuad) else sympy.sqrt(square)
        if isinstance(node, _cvxpy.QuadForm):
            sign = 1 if node.is_convex() else -1
            return sign * algebra.Quadratic(sign * args[1], x, shape)
        if type(node) is _cvxpy.MatMul:
            if node.args[0].ndim == node.args[1].ndim == 1:
                return algebra.Total(x * args[1], shape, algebra.ALL_AXES)
            return algebra.Product(*args, shape, node.args[1].shape)
        if type(node) in SPECTRAL_ATOMS:
            matrix = algebra.Symmetric(x, shape) if isinstance(node, cp.log_det) else x
            return SPECTRAL_ATOMS[type(node)](matrix, shape)
        if isinstance(node, cp.transpose):
            return algebra.Transpose(x, shape)
        axis = algebra.normalize_axis(getattr(node, "axis", None), shape)
        if isinstance(node, _cvxpy.Sum):
            result = algebra.Total(x, shape, axis)
        elif isinstance(node, cp.quad_over_lin):
            result = algebra.Total(x**2, shape, axis) / args[1]
        elif isinstance(node, _cvxpy.Pnorm | cp.norm1 | cp.norm_inf):
            result = algebra.Norm(x, shape, axis, get_norm_order(node))
        elif isinstance(node, cp.max | cp.sum_largest):
            result = algebra.Largest(x, shape, axis, convert_number(getattr(node, "k", 1)))
        elif isinstance(node, cp.min):
            result = -algebra.Largest(-x, shape, axis, 1)
        elif isinstance(node, cp.log_sum_exp):
            result = algebra.LogSumExp(x, shape, axis)
        else:
            raise UnsupportedError
        return algebra.restore_axis(result, axis) if node.ndim == 2 else result

    def name_function(self, name: str) -> NamedArray:
        stem = re.sub(r"\s", "_", name)
        return self._get_symbol(("function", stem), stem, Role.OPERATOR, (), is_user_named=True)

    def convert_constraint(self, constraint: cp.Constraint) -> list[tuple[Formula, Shape]]:
        """Pairs (g, shape) such that the constraint is g >= 0 for each."""
        if isinstance(constraint, _cvxpy.Equality | _cvxpy.Zero):
            signs = [1, -1]
        elif isinstance(constraint, _cvxpy.Inequality | _cvxpy.NonPos | _cvxpy.NonNeg):
            signs = [1 if isinstance(constraint, _cvxpy.NonNeg) else -1]
        else:
            raise UnsupportedError
        return [(sign * self(constraint.expr), constraint.shape) for sign in signs]
