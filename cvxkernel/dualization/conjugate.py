"""`ck.conjugate`: the Fenchel conjugate of any convex expression."""

from dataclasses import replace
from functools import partial

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from cvxkernel import _cvxpy
from cvxkernel._arrays import (
    Array,
    convert_to_floats,
    flatten_column_major,
    require_type,
)
from cvxkernel.duality.programs import DualProgram, build_general_dual
from cvxkernel.errors import InputError, InputTypeError, NotConvexError
from cvxkernel.functions.affine_composition import compose_affine, make_line
from cvxkernel.functions.atoms import AtomDefinition, PartialMinimizationAtom
from cvxkernel.functions.calculus import add_functions, make_conjugate
from cvxkernel.functions.evaluator import compute_optimal_value
from cvxkernel.functions.expression_utils import format_expression
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.losses.atom import SOLVER_TOLERANCE, evaluate_with_tolerance
from cvxkernel.parsing.general import parse_general_form
from cvxkernel.parsing.general_recovery import GeneralRecovery
from cvxkernel.parsing.parser import parse_problem


def conjugate(expr: cp.Expression, x: cp.Variable, p: cp.Expression | ArrayLike) -> cp.Expression:
    """sup over x of <p, x> - expr, as a convex expression in p.

    An expression with several entries is summed, and any other variable in it is minimised over.
    `.value` is inf outside the domain. It needs no solver if the expression is separable in x.

    Examples:
        >>> x = cp.Variable(2)
        >>> float(conjugate(cp.sum_squares(x) / 2, x, [3.0, 4.0]).value)
        12.5
    """
    require_type("expr", expr, cp.Expression, "a cvxpy expression")
    if not isinstance(x, cp.Variable):
        raise InputTypeError(f"x must be a cp.Variable, not {type(x).__name__}.")
    p = p if isinstance(p, cp.Expression) else cp.Constant(convert_to_floats(p, "p"))
    if p.shape != x.shape:
        raise InputError(f"p must have the shape of x, {x.shape}, but it has {p.shape}.")
    if not p.is_affine() or not expr.is_convex():
        raise NotConvexError(
            f"{format_expression(expr)} must be convex, and p affine, by the DCP rules."
        )
    # The second addend is zero, but prevents x from being replaced by a kernel's factor.
    problem = cp.Problem(cp.Minimize(cp.sum(expr) + cp.sum(cp.multiply(np.zeros(x.shape), x))))
    definition = AtomDefinition(
        "conjugate", partial(_build_conjugate, problem, x), partial(_evaluate_conjugate, problem, x)
    )
    return PartialMinimizationAtom(definition, p, problem.parameters())


def _build_conjugate(
    problem: cp.Problem, x: cp.Variable, slope: cp.Expression
) -> _cvxpy.CanonicalForm:
    if any(parameter.value is None for parameter in problem.parameters()):
        return cp.sum(cp.abs(slope)), []  # a placeholder: cvxpy rebuilds it before a solve
    program = _build_dual_program(
        parse_general_form(parse_problem(problem).statement), x, cp.vec(slope, order="F")
    )
    return program.cost, program.constraints


def _evaluate_conjugate(problem: cp.Problem, x: cp.Variable, slope: Array) -> float:
    form = parse_problem(problem).general
    if (function := _find_separable_function(form, x)) is not None:
        return float(
            evaluate_with_tolerance(make_conjugate(function), slope, SOLVER_TOLERANCE).sum()
            - form.constant
        )
    return compute_optimal_value(*_build_conjugate(problem, x, cp.Constant(slope)))


def _build_dual_program(form: GeneralRecovery, x: cp.Variable, slope: cp.Expression) -> DualProgram:
    """The dual of min expr - <slope, x>."""
    program = build_general_dual(form)
    balance = program.balances[x]
    shifted = [balance.args[0] == slope if k is balance else k for k in program.constraints]
    return replace(program, constraints=shifted)


def _find_separable_function(form: GeneralRecovery, x: cp.Variable) -> ScalarFunction | None:
    """The expression as one scalar function of each entry of x, if it is that."""
    if len(form.variables) != 1:
        return None
    function: ScalarFunction = make_line(form.cost[x], 0.0)
    for term in form.terms:
        block = term.blocks.get(x)
        if block is None or not isinstance(term.function, ScalarFunction):
            return None
        if term.size != x.size or (block != 0).sum() != np.count_nonzero(block.diagonal()):
            return None
        function = add_functions(
            function,
            compose_affine(term.function, 1.0, flatten_column_major(block.diagonal()), term.offset),
        )
    return function
