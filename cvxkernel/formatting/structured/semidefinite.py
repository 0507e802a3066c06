"""The rules for semidefinite constraints, and for atoms of a matrix's spectrum."""

import cvxpy as cp
import sympy

from cvxkernel.formatting.structured import algebra
from cvxkernel.formatting.structured.algebra import Formula, NamedArray, UnsupportedError
from cvxkernel.formatting.structured.conversion import Converter
from cvxkernel.formatting.structured.selections import split_selections
from cvxkernel.formatting.structured.system import Entries, FenchelYoung, System

_ZERO = sympy.S.Zero


def derive_cone_slope(system: System, convert: Converter, x: cp.Expression) -> Formula:
    """The weight of x in the Lagrangian, for the constraint x >> 0 on its symmetric part."""
    if x.ndim != 2:
        raise UnsupportedError
    matrix = algebra.Symmetric(convert(x), x.shape)
    M = _add_semidefinite_multiplier(system, "M", x, algebra.Semidefinite(matrix))
    system.primal_semidefinite.append(Entries(matrix, x.shape))
    product = algebra.Total(M * convert(x), x.shape, algebra.ALL_AXES)
    system.fenchel_young.append(FenchelYoung(product, _ZERO, _ZERO, ()))
    return -M


def derive_spectral_slope(
    system: System, convert: Converter, node: cp.Expression, weight: Formula
) -> Formula:
    """The weight of the argument in the conjugate form of weight * node."""
    x, value, cost = node.args[0], convert(node), _ZERO
    if isinstance(node, cp.log_det):
        Q = _add_semidefinite_multiplier(system, "Q", x, value)
        slope, cost = -Q, weight * (algebra.LogDet(-Q / weight, x.shape) + x.shape[0])
        system.costs.append(Entries(cost, ()))
        system.primal_semidefinite.append(Entries(value.args[0], x.shape))
    elif isinstance(node, cp.lambda_max):
        if not algebra.is_symmetric(convert(x)):
            raise UnsupportedError  # cvxpy then adds the constraint that it is
        slope = _add_semidefinite_multiplier(system, "Q", x, value)
        (trace,) = split_selections(cp.trace(cp.Variable(x.shape)))
        system.require_zero((), algebra.Apply(convert.convert_selection(trace, ()), slope) - weight)
    else:
        slope = system.add_multiplier("Q", x.shape, value)
        dual_norm = algebra.SigmaMax if isinstance(node, cp.normNuc) else algebra.NuclearNorm
        system.require_nonnegative((), weight - dual_norm(slope, x.shape))
    product = algebra.Total(slope * convert(x), x.shape, algebra.ALL_AXES)
    system.fenchel_young.append(FenchelYoung(weight * value, cost, product, ()))
    return slope


def _add_semidefinite_multiplier(
    system: System, stem: str, x: cp.Expression, context: Formula
) -> NamedArray:
    multiplier = system.add_multiplier(stem, x.shape, context)
    multiplier.is_symmetric = True
    system.semidefinite.append(Entries(multiplier, x.shape))
    return multiplier
