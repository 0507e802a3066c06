"""The standard forms that scikit-learn's kernel machines solve, built without cvxpy.

Each has the regulariser c'Kc / 2.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array
from cvxkernel.errors import InputError
from cvxkernel.functions.affine_composition import compose_affine
from cvxkernel.functions.minimizers import find_minimizers
from cvxkernel.functions.plq import PLQ
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.kernels.gram import Gram
from cvxkernel.problems.standard import Block, StandardForm

_POSITIVE_PART = PLQ.from_vertices([0, 0], [0, 1], [0, 0], [0, 0])


def build_weighted_loss_form(
    gram: Gram, function: ScalarFunction, weights: Array, has_bias: bool, C: float
) -> StandardForm:
    """C sum(weights * v(K c + b)). With C = inf, each row is constrained to minimise its v."""
    if np.isinf(C):
        block = Block("the hard constraints of C=inf", _build_argmin_indicator(function), gram.n)
    else:
        block = Block("the loss", compose_affine(function, C * weights), gram.n)
    return StandardForm(
        gram, 1.0, [block], None, np.ones((gram.n, has_bias * 1)), np.zeros(has_bias * 1)
    )


def _build_argmin_indicator(function: ScalarFunction) -> PLQ:
    """0 on the minimisers of v, and inf elsewhere."""
    interval = find_minimizers(function) if isinstance(function, ScalarFunction) else None
    if interval is None:
        raise InputError(
            "C=inf needs an elementwise loss that attains its minimum. Use a finite C."
        )
    return PLQ.from_interval(*interval)


def build_nu_classification_form(
    gram: Gram, y: Array, weights: Array, nu: float, has_bias: bool
) -> StandardForm:
    """sum(weights * ((rho - y (K c + b))_+ - nu rho)), in the variables (b, rho)."""
    lighter = min(weights[y > 0].sum(), weights[y < 0].sum())
    if has_bias and nu * weights.sum() > 2 * lighter * (1 + 1e-12):
        raise InputError(
            f"nu = {nu:g} is infeasible: it can be at most twice the smaller class's share, "
            f"{2 * lighter / weights.sum():.4g}."
        )
    block = Block("the margin", compose_affine(_POSITIVE_PART, weights, -y), gram.n)
    return _with_width(gram, [block], None, -y, -nu * weights.sum(), has_bias)


def build_nu_regression_form(
    gram: Gram, y: Array, weights: Array, nu: float, has_bias: bool
) -> StandardForm:
    """sum(weights * ((|K c + b - y| - eps)_+ + nu eps)), in the variables (b, eps)."""
    if np.isinf(weights).any():
        raise InputError("nu-regression needs a finite C. With C=inf, set epsilon instead of nu.")
    blocks = [
        Block(name, compose_affine(_POSITIVE_PART, weights, side, -side * y), gram.n)
        for name, side in (("the tube's lower side", 1.0), ("the tube's upper side", -1.0))
    ]
    A = sp.vstack([sp.eye_array(gram.n)] * 2, format="csr")
    return _with_width(
        gram, blocks, A, np.repeat([-1.0, 1.0], gram.n), nu * weights.sum(), has_bias
    )


def _with_width(
    gram: Gram, blocks: list[Block], A: Array | None, column: Array, price: float, has_bias: bool
) -> StandardForm:
    Z, q = np.column_stack([np.ones(column.size), column]), np.array([0.0, price])
    return StandardForm(gram, 1.0, blocks, A, Z[:, 1 - has_bias :], q[1 - has_bias :])


def build_one_class_form(gram: Gram, weights: Array, nu: float) -> StandardForm:
    """sum(weights * ((-K c - b)_+ + nu b))."""
    block = Block("the outliers", compose_affine(_POSITIVE_PART, weights, -1.0), gram.n)
    return StandardForm(
        gram, 1.0, [block], None, np.ones((gram.n, 1)), np.array([nu * weights.sum()])
    )


def index_class_pairs(labels: Array, count: int) -> tuple[Array, Array, Array]:
    """The one-against-one problems, in scikit-learn's order and signs, one after the other.

    Returns their rows, whether each row's sign is positive, and the offset of each problem.
    """
    if count == 2:
        return np.arange(labels.size), labels == 1, np.array([0, labels.size])
    class_sizes, order = np.bincount(labels, minlength=count), np.argsort(labels, kind="stable")
    classes = np.column_stack(np.triu_indices(count, 1)).ravel()  # two for each problem
    sizes = class_sizes[classes]
    ends = np.cumsum(sizes)
    rows = order[np.arange(ends[-1]) + np.repeat(np.cumsum(class_sizes)[classes] - ends, sizes)]
    return rows, np.repeat(np.arange(classes.size) % 2 == 0, sizes), np.append(0, ends[1::2])


def index_classes_against_rest(labels: Array, count: int) -> tuple[Array, Array, Array]:
    """The one-against-rest problems, as `index_class_pairs` describes its own."""
    is_positive = (labels == np.arange(count)[:, None]).ravel()
    return np.tile(np.arange(labels.size), count), is_positive, labels.size * np.arange(count + 1)


def list_class_pairs(labels: Array, count: int) -> Iterator[tuple[Array, Array]]:
    """The rows and the signs of each one-against-one problem."""
    rows, is_positive, offsets = index_class_pairs(labels, count)
    for start, stop in itertools.pairwise(offsets):
        yield rows[start:stop], np.where(is_positive[start:stop], 1.0, -1.0)


def compute_pair_indices(count: int) -> Array:
    """Entry [k, j] is the problem that row j of `dual_coef_` belongs to, for class k's vectors."""
    numbers = np.zeros((count, count), dtype=np.intp)
    numbers[np.triu_indices(count, 1)] = np.arange(count * (count - 1) // 2)
    return (numbers + numbers.T)[~np.eye(count, dtype=bool)].reshape(count, count - 1)
