"""The dual of each form, as a cvxpy objective and constraints."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array, Matrix, flatten_column_major
from cvxkernel._cvxpy import Add
from cvxkernel.duality.dual_projection import compute_optimal_bias
from cvxkernel.errors import ModelError
from cvxkernel.functions.epigraph import (
    EpigraphBuilder,
    Expression,
    add_expressions,
    broadcast_scalar,
    is_zero,
    scale_expression,
)
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.functions.vector import VectorFunction
from cvxkernel.kernels.atoms import FactorProduct, KernelQuad
from cvxkernel.parsing.general_recovery import GeneralRecovery
from cvxkernel.problems.standard import Point, StandardForm

VariableFactory = Callable[[str, int], cp.Variable]


def _make_variable(name: str, size: int) -> cp.Variable:
    return cp.Variable(size, name=name)


@dataclass(frozen=True, eq=False)
class DualProgram:
    """min cost under the constraints, which is the negative of the dual.

    `balances` holds, for each primal variable that is not eliminated, the equation of which it is
    the multiplier. `P` is the multiplier of K c for each kernel variable c; the standard form
    has only one, under the key None.
    """

    cost: Expression
    constraints: list[cp.Constraint]
    multipliers: list[cp.Variable]
    balances: dict[Any, Any]
    P: dict[Any, Any]


def sum_rows(cost: Expression, size: int) -> Expression:
    """The sum over a term's rows; a number stands for the same in each of them."""
    if is_zero(cost):
        return add_expressions()
    if isinstance(cost, cp.Constant):
        return cp.Constant(np.broadcast_to(cost.value, size).sum())
    return cp.sum(broadcast_scalar(cost, (size,)) if cost.shape == () else cost)


def build_standard_dual(
    form: StandardForm,
    make_variable: VariableFactory = _make_variable,
    build_quadratic: Callable[[StandardForm, Expression], Expression] | None = None,
) -> DualProgram:
    """sum v*(p) + P'KP / (2 lam), with P = A'p and Z'p + q = 0.

    `build_quadratic` replaces the last term.
    """
    builder, gram = EpigraphBuilder(), form.gram
    P = make_variable("P", gram.n)
    multipliers = [P]
    if form.A is not None:
        multipliers = [
            make_variable(f"p{k + 1}", block.size) for k, block in enumerate(form.blocks)
        ]
    pairs = list(zip(form.blocks, form.rows, multipliers, strict=True))
    costs = [
        sum_rows(b.function.build_conjugate_epigraph(p, None, builder), b.size) for b, _, p in pairs
    ]
    if form.A is not None:
        builder.require(
            add_expressions(*(_multiply_transposed(form.A[rows], p) for _, rows, p in pairs)) == P
        )
    balances = {}
    if form.Z.shape[1]:
        addends = _add_all([_multiply_transposed(form.Z[rows], p) for _, rows, p in pairs])
        balances["beta"] = _add_all([addends, cp.Constant(form.q)]) == 0
        builder.require(balances["beta"])
    cost = add_expressions(
        *costs, (build_quadratic or _build_quadratic)(form, P), cp.Constant(-form.constant)
    )
    return DualProgram(cost, builder.constraints, multipliers, balances, {None: P})


def _build_quadratic(form: StandardForm, P: Expression) -> Expression:
    gram = form.gram
    factored = gram.features is not None and 2 * gram.features.shape[1] < gram.n
    square = cp.sum_squares(FactorProduct(P, gram)) if factored else KernelQuad(P, gram)
    return Coefficient(0.5 / form.lam) * square


class Coefficient(cp.Constant):
    """1 / (2 lam), which prints as such."""


def get_solved_multiplier(constraint: cp.Constraint) -> Array:
    if constraint.dual_value is None:
        raise ModelError("Recovering this primal needs the dual's own multipliers: solve it first.")
    return flatten_column_major(constraint.dual_value)


def recover_standard_point(
    form: StandardForm,
    program: DualProgram,
    get_multiplier: Callable[[cp.Constraint], Array] = get_solved_multiplier,
    get_value: Callable[[cp.Variable], Array] = lambda x: flatten_column_major(x.value),
) -> tuple[Point, Array]:
    """The primal point, and its rows z, that a solution of the dual implies."""
    p = np.concatenate([*map(get_value, program.multipliers)])
    c = -form.apply_row_map_transpose(p) / form.lam
    Kc = form.gram.multiply(c)
    if form.q.size > 1:
        beta = -get_multiplier(program.balances["beta"])
    else:
        beta = np.array([compute_optimal_bias(form, form.apply_row_map(Kc)) for _ in form.q])
    return Point(c, beta, p), form.compute_rows(Kc, beta)


def build_conjugate_cost(
    function: ScalarFunction | VectorFunction,
    offset: Array,
    p: Expression,
    builder: EpigraphBuilder,
) -> list[Expression]:
    """The two addends of f*(p) - p'offset."""
    cost = function.build_conjugate_epigraph(p, None, builder)
    cost = sum_rows(cost, p.size) if isinstance(function, ScalarFunction) else cost
    return [cost, sum_rows(scale_expression(-offset, p), p.size)]


def build_general_dual(
    form: GeneralRecovery, make_variable: VariableFactory = _make_variable
) -> DualProgram:
    """sum f*(p) - p'offset, with sum(A'p) + q = 0 for each variable."""
    builder, costs, multipliers = EpigraphBuilder(), [], []
    addends = {variable: [cp.Constant(cost)] for variable, cost in form.cost.items()}
    kernel_addends = {c: [cp.Constant(cost)] for c, cost in form.kernel_cost.items()}
    for index, term in enumerate(form.terms):
        p = make_variable(f"p{index + 1}", term.size)
        costs += build_conjugate_cost(term.function, term.offset, p, builder)
        multipliers.append(p)
        for variable, block in term.blocks.items():
            addends.setdefault(variable, []).append(_multiply_transposed(block, p))
        for c, block in term.on_kernel.items():
            kernel_addends.setdefault(c, []).append(_multiply_transposed(block, p))
    balances = {x: _add_all(parts) == np.zeros(parts[0].shape) for x, parts in addends.items()}
    P = {c: cp.reshape(_add_all(parts), c.shape, order="F") for c, parts in kernel_addends.items()}
    cost = _add_all([*costs, scale_expression(-form.constant, None)])
    return DualProgram(cost, [*balances.values(), *builder.constraints], multipliers, balances, P)


def _add_all(parts: list[Expression]) -> Expression:
    """The sum, in time that is linear in the number of addends."""
    nonzero = [x for x in parts if not is_zero(x)] or parts[:1]
    return nonzero[0] if len(nonzero) == 1 else Add(nonzero)


def _multiply_transposed(block: Matrix, p: Expression) -> Expression:
    """block' p, in the simplest form that says so."""
    rows, columns = block.shape
    entries = block.data if sp.issparse(block) else block
    if rows == columns and np.count_nonzero(entries) == np.count_nonzero(
        diagonal := block.diagonal()
    ):
        return scale_expression(diagonal, p) if diagonal.any() else cp.Constant(np.zeros(columns))
    if columns == 1 and isinstance(block, np.ndarray):
        return (
            cp.reshape(sum_rows(scale_expression(block[:, 0], p), rows), (1,), "F")
            if block.any()
            else cp.Constant(np.zeros(1))
        )
    return cp.Constant(block.T) @ p
