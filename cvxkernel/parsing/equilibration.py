"""Scaling constraint rows, so that a factor on a constraint changes no verdict."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array, Matrix
from cvxkernel.functions.affine_composition import compose_affine
from cvxkernel.functions.expression_utils import are_structurally_equal
from cvxkernel.kernels.atoms import KernelProduct
from cvxkernel.kernels.derivative import DerivativeKernel
from cvxkernel.parsing.standard_recovery import ParsedBlock

_MAX_UNSCALED_EXPONENT = 3  # rows within this power of two of a loss's rows stay as declared


def equilibrate_constraints(
    blocks: list[ParsedBlock], maps: list[Matrix], Z: Array, leaves: list[cp.Expression]
) -> tuple[list[ParsedBlock], list[Matrix], Array]:
    """The terms with each constraint row scaled, by a power of two, to the size of the losses'.

    `maps` holds each block's coefficients of the penalised `leaves`: a matrix, a number or None.
    """
    is_constraint = [bool(block.duals) and block.slack is None for block in blocks]
    if not any(is_constraint):
        return blocks, maps, Z
    units = np.concatenate([_compute_entry_units(leaf) for leaf in leaves])
    loss_maps = [m for m, skip in zip(maps, is_constraint, strict=True) if not skip]
    reference = max((np.median(_compute_row_sizes(m, units)) for m in loss_maps), default=0.0)
    blocks, maps, Z_parts = [*blocks], [*maps], np.split(Z, np.cumsum([b.size for b in blocks]))
    for index in np.flatnonzero(is_constraint):
        block, matrix = blocks[index], maps[index]
        if np.ndim(matrix) and any(
            np.ndim(m) and are_structurally_equal(matrix, m) for m in loss_maps
        ):
            continue
        sizes = _compute_row_sizes(matrix, units) / (reference or 1.0)
        # A large entry of Z is no factor on the row: it may be a timestamp.
        unpenalised_sizes = np.minimum(np.abs(Z_parts[index]).max(axis=1, initial=0.0), 1.0)
        exponents = np.frexp(np.maximum(sizes, unpenalised_sizes))[1]
        factors = np.ldexp(1.0, np.where(abs(exponents) > _MAX_UNSCALED_EXPONENT, -exponents, 0))
        if (factors == 1).all():
            continue
        duals = {k: partial(_unscale_dual, dual, factors) for k, dual in block.duals.items()}
        blocks[index] = replace(
            block,
            function=compose_affine(block.function, a=1 / factors),
            duals=duals,
            row_factors=factors,
        )
        Z_parts[index] = factors[:, None] * Z_parts[index]
        if np.isscalar(matrix) and np.ptp(factors) == 0:
            maps[index] = factors[0] * matrix
        elif matrix is not None:
            scaling = sp.diags_array(factors, format="csr")
            maps[index] = scaling @ matrix if np.ndim(matrix) else scaling * matrix
    return blocks, maps, np.vstack(Z_parts)


def _compute_entry_units(leaf: cp.Expression) -> Array:
    """The size of each entry relative to the function's values: a derivative's depends on X's."""
    if isinstance(leaf, KernelProduct) and isinstance(leaf.gram.kernel, DerivativeKernel):
        return np.resize(leaf.gram.kernel.compute_row_units(leaf.gram.X), leaf.size)
    return np.ones(leaf.size)


def _compute_row_sizes(matrix: Matrix, units: Array) -> Array:
    if np.ndim(matrix) == 0:
        return abs(matrix) * units if matrix else np.zeros(1)
    sizes = abs(matrix if (units == 1).all() else matrix @ sp.diags_array(units)).max(axis=1)
    return sizes.toarray().ravel() if sp.issparse(sizes) else sizes


def _unscale_dual(
    dual: Callable[[Array, Array], Array], factors: Array, z: Array, p: Array
) -> Array:
    return dual(z / factors, p * factors)
