"""Recognition of kernel models that are written with built-in cvxpy atoms."""

from collections.abc import Sequence

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, RowData, collapse_constant_array, to_dense
from cvxkernel.functions.expression_utils import get_constant_value
from cvxkernel.kernels.atoms import KernelNorm, KernelProduct, KernelQuad
from cvxkernel.kernels.definiteness import check_sparse
from cvxkernel.kernels.gram import Gram
from cvxkernel.operators.base import ALL
from cvxkernel.parsing.sparse_quadratic import compute_edge_factor

_MAX_DENSIFIED_ORDER = 2000  # a larger sparse matrix is not converted to a dense Gram
_MATCH_TOLERANCE = 1e-12  # relative rounding error between two computations of one kernel matrix


class KernelAtomRewriter:
    """Turns `quad_form(c, K)` into `kernel_quad`, and `K[rows] @ c` into `(K @ c)[rows]`.

    It also makes the atoms on one variable share one `Gram` where their matrices are equal, and
    turns `quad_form(f, L)` of a function f and a graph Laplacian into a sum over the edges.
    """

    def __init__(self, nodes: Sequence[_cvxpy.Node], gram_cache: dict[int, Gram]) -> None:
        self.grams: dict[int, Gram] = {}
        self.gram_cache = gram_cache
        kernel_atoms = [
            node for node in nodes if isinstance(node, KernelProduct | KernelQuad | KernelNorm)
        ]
        for node in sorted(kernel_atoms, key=lambda node: node.gram.kernel is None):
            self._get_shared_gram(node.args[0], node.gram)
        self.edge_factors: dict[int, tuple[float, sp.csr_array]] = {}
        self.quadratic_forms: dict[int, tuple[float, Gram]] = {}
        for node in nodes:
            if isinstance(node, _cvxpy.QuadForm) and not node.is_constant():
                self._register_quadratic_form(node)
        self.products: dict[int, cp.Expression] = {}
        for node in nodes:
            if (
                type(node) is _cvxpy.MatMul
                and (product := self._match_kernel_product(node)) is not None
            ):
                self.products[id(node)] = product
        self.merged_atoms = {
            id(node): type(node)(node.args[0], gram)
            for node in kernel_atoms
            if (gram := self._get_shared_gram(node.args[0], node.gram)) is not node.gram
        }

    def __call__(self, root: _cvxpy.Node) -> _cvxpy.Node:
        if not (self.quadratic_forms or self.edge_factors or self.products or self.merged_atoms):
            return root
        return _cvxpy.substitute_nodes(root, self._get_replacement)

    def replace_node(self, node: cp.Expression) -> cp.Expression:
        """The kernel atom for this node alone, or else the node."""
        replacement = self._get_replacement(node)
        return node if replacement is None else replacement

    def _get_replacement(self, node: cp.Expression) -> cp.Expression | None:
        if id(node) in self.edge_factors:
            sign, factor = self.edge_factors[id(node)]
            return sign * cp.sum(cp.square(factor @ cp.vec(self(node.args[0]), order="F")))
        if id(node) in self.quadratic_forms:
            sign, gram = self.quadratic_forms[id(node)]
            return sign * KernelQuad(self(node.args[0]), gram)
        return self.products.get(id(node), self.merged_atoms.get(id(node)))

    def _get_shared_gram(self, c: cp.Expression, gram: Gram) -> Gram:
        first = self.grams.setdefault(id(c), gram)
        return first if first is gram or _are_equal(first, gram) else gram

    def _register_quadratic_form(self, node: cp.Expression) -> None:
        x, matrix = node.args
        while isinstance(matrix, _cvxpy.Wrap):
            matrix = matrix.args[
                0
            ]  # psd_wrap is no evidence: it is often used to bypass cvxpy's check
        value = get_constant_value(matrix)
        sign = -1.0 if value.trace() < 0 else 1.0
        is_function = any(
            isinstance(part, KernelProduct) or type(part) is _cvxpy.MatMul
            for part in _cvxpy.iterate_nodes(x)
        )
        if is_function and (factor := compute_edge_factor(sign * value)) is not None:
            self.edge_factors[id(node)] = sign, factor
            return
        if sp.issparse(value) and matrix.shape[0] > _MAX_DENSIFIED_ORDER:
            check_sparse(sign * (value + value.T) / 2)
            return
        gram = None if matrix.parameters() else self.gram_cache.get(id(matrix))
        self.gram_cache[id(matrix)] = gram = gram or Gram.from_matrix(sign * value)
        self.quadratic_forms[id(node)] = sign, self._get_shared_gram(x, gram)

    def _match_kernel_product(self, node: cp.Expression) -> cp.Expression | None:
        left, right = node.args
        if id(right) in self.grams and left.is_constant():
            c, rows = right, to_dense(get_constant_value(left))
        elif id(left) in self.grams and left.ndim == 1 and right.is_constant():
            c, rows = left, to_dense(get_constant_value(right)).T
        else:
            return None
        gram = self.grams[id(c)]
        if gram.kernel is not None and rows.size < gram.n**2 // 4:
            return None  # the comparison would cost more than the product
        match = _match_signed_rows(np.atleast_2d(rows), gram.unrepaired_matrix)
        if match is None:
            return None
        indices, factors = match
        product = KernelProduct(c, gram)
        if not np.array_equal(indices, np.arange(gram.n)):
            product = product[indices if rows.ndim == 2 else int(indices[0])]
        if np.any(factors != 1):
            factors = (
                factors if c.ndim == 1 or np.ndim(factors) == 0 else np.reshape(factors, (-1, 1))
            )
            product = cp.multiply(factors, product)
        return product


def _are_equal(a: Gram, b: Gram) -> bool:
    if a.shape != b.shape:
        return False
    if a.X is not None and b.X is not None:
        alike = (a.kernel, a.rank, a.seed, a.X.shape) == (b.kernel, b.rank, b.seed, b.X.shape)
        return alike and type(a.X) is type(b.X) and (a.X != b.X).sum() == 0
    first = np.arange(1)
    return _are_close(
        a.operator.compute_block(first, ALL), b.operator.compute_block(first, ALL)
    ) and _are_close(a.matrix, b.matrix)


def _are_close(rows: Array, expected: Array) -> bool:
    return bool(np.abs(rows - expected).max() <= _MATCH_TOLERANCE * np.abs(expected).max())


def has_proportional_rows(matrix: Array, K: Array) -> bool:
    """Whether each row of `matrix` is a multiple of a row of K."""

    def normalize_rows(rows: Array) -> Array:
        rows = rows[rows.any(axis=1)]
        return rows / np.abs(rows).max(axis=1, keepdims=True)

    rows, kernel_rows = normalize_rows(matrix), normalize_rows(K)
    return (
        bool(rows.size and kernel_rows.size) and _match_signed_rows(rows, kernel_rows) is not None
    )


def _match_signed_rows(rows: Array, K: Array) -> tuple[Array, RowData] | None:
    """(indices, signs) such that rows = signs * K[indices]; None if there are none."""
    if rows.shape == K.shape and _are_close(rows, K):
        return np.arange(len(K)), 1.0
    probe = np.random.default_rng(0).standard_normal(K.shape[1])
    kernel_keys, row_keys = K @ probe, rows @ probe
    order = np.argsort(np.abs(kernel_keys), kind="stable")
    sorted_keys = np.abs(kernel_keys)[order]
    indices = order[np.searchsorted(0.5 * (sorted_keys[1:] + sorted_keys[:-1]), np.abs(row_keys))]
    if rows.shape == K.shape and _are_close(np.abs(row_keys), np.abs(kernel_keys)):
        indices = np.arange(len(K))
    signs = np.where(row_keys * kernel_keys[indices] < 0, -1.0, 1.0)
    return (
        (indices, collapse_constant_array(signs))
        if _are_close(rows, signs[:, None] * K[indices])
        else None
    )
