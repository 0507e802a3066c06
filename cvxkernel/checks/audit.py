"""`ck.audit`: the certificate of a model that scikit-learn has fitted."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import (
    Array,
    Matrix,
    convert_to_array,
    convert_to_floats,
    convert_to_points,
    convert_to_vector,
    convert_to_weights,
    to_dense,
)
from cvxkernel._tables import align_columns
from cvxkernel.checks.certify import certify
from cvxkernel.duality.certificate import Certificate, combine_certificates
from cvxkernel.errors import InputError, InputTypeError, MissingExtraError, ModelError
from cvxkernel.kernels.gram import Gram
from cvxkernel.kernels.named import NAMES, make_named_kernel, resolve_gamma
from cvxkernel.losses.insensitive import epsilon_insensitive
from cvxkernel.losses.margin import generalized_hinge, hinge
from cvxkernel.losses.residual import squared
from cvxkernel.problems.svm_formulations import (
    build_nu_classification_form,
    build_nu_regression_form,
    build_one_class_form,
    build_weighted_loss_form,
    compute_pair_indices,
    list_class_pairs,
)
from cvxkernel.solvers.solve import require_tolerance
from cvxkernel.solvers.standard_completion import certify_partial_point

_PENALISED_INTERCEPT_NOTE = (
    "LinearSVC penalises its intercept, so this is not the problem that SVC solves."
)
_CONVERGENCE_NOTE = "To get closer, fit it with a lower tol or a higher max_iter."
_DATA_TOLERANCE = 1e-11  # `transform` and `fit_transform` may round differently
# (estimator, X, y, weights, tol) -> a certificate for each of the estimator's problems
_Certifier = Callable[..., Iterator[Certificate]]


class _DataMismatchError(InputError):
    """X differs from the rows that the estimator stored when it was fitted."""


def audit(
    estimator: Any, X: Any, y: Any = None, sample_weight: Any = None, tol: float = 1e-4
) -> Certificate:
    """How far from optimal a fitted scikit-learn kernel model is, on the data it was fitted to.

    It takes SVC, NuSVC, SVR, NuSVR, OneClassSVM, LinearSVC and KernelRidge, alone or at the end
    of a Pipeline. With several classes or targets the certificate covers all their problems.
    `tol` is looser than elsewhere because LIBSVM keeps its kernel in float32.

    Examples:
        >>> from sklearn.svm import SVC
        >>> X, y = [[0.0], [1.0], [3.0], [4.0]], [0, 0, 1, 1]
        >>> audit(SVC(tol=1e-8).fit(X, y), X, y).ok
        True
    """
    try:
        from sklearn import svm
        from sklearn.kernel_ridge import KernelRidge
        from sklearn.pipeline import Pipeline
    except ImportError:
        raise MissingExtraError("scikit-learn", "sklearn") from None
    require_tolerance(tol)
    X, steps = align_columns(X, getattr(estimator, "feature_names_in_", None)), []
    while isinstance(estimator, Pipeline) and estimator.steps:
        steps += [step for _, step in estimator.steps[:-1] if step not in (None, "passthrough")]
        estimator = estimator[-1]
    certifiers: dict[tuple[type, ...], _Certifier] = {
        (svm.SVC, svm.NuSVC): partial(_certify_svc, is_nu=isinstance(estimator, svm.NuSVC)),
        (svm.SVR, svm.NuSVR): partial(_certify_svr, is_nu=isinstance(estimator, svm.NuSVR)),
        (svm.OneClassSVM,): _certify_one_class_svm,
        (svm.LinearSVC,): _certify_linear_svc,
        (KernelRidge,): _certify_kernel_ridge,
    }
    certify_model = next(
        (certifier for classes, certifier in certifiers.items() if isinstance(estimator, classes)),
        None,
    )
    if certify_model is None:
        names = ", ".join(cls.__name__ for classes in certifiers for cls in classes)
        raise InputTypeError(f"audit takes {names}, not {type(estimator).__name__}.")
    if not (hasattr(estimator, "dual_coef_") or hasattr(estimator, "coef_")):
        raise ModelError(f"This {type(estimator).__name__} is not fitted yet.")
    audit_data = partial(_audit_data, estimator, certify_model, y, sample_weight, tol)
    if not steps:
        return audit_data(X)
    transformer = Pipeline([(f"step{index}", step) for index, step in enumerate(steps)])
    stores_rows = certify_model is not _certify_linear_svc and estimator.kernel != "precomputed"
    return _audit_pipeline(transformer, X, y, audit_data, stores_rows)


def _audit_pipeline(
    transformer: Any, X: Any, y: Any, audit_data: Callable[[Any], Certificate], stores_rows: bool
) -> Certificate:
    """Audit on the output of `transform`, or else on that of `fit_transform`, which the fit saw.

    An estimator that stores training rows shows which of the two is its data.
    """
    from sklearn.base import clone

    def apply_transform(method: Callable[..., Any], *arguments: Any) -> Matrix:
        try:
            return convert_to_points(method(*arguments))
        except (TypeError, ValueError) as error:
            raise InputError(f"The pipeline cannot transform X: {error}") from error

    transformed = apply_transform(transformer.transform, X)
    with suppress(_DataMismatchError):
        certificate = audit_data(transformed)
        if stores_rows or certificate.ok:
            return certificate
    refitted = clone(transformer)
    training_data = apply_transform(refitted.fit_transform, X, y)
    if _is_same_data(training_data, apply_transform(refitted.transform, X)):
        return audit_data(transformed)
    with suppress(_DataMismatchError):
        if stores_rows or _is_same_data(
            training_data, apply_transform(clone(transformer).fit_transform, X, y)
        ):
            return audit_data(training_data)
    raise InputError(
        "The pipeline's transform differs from its fit_transform, and fitting it again on this X "
        "and y does not reproduce the estimator's training data. Set each step's random_state, or "
        "audit the last step alone on the output of fit_transform."
    )


def _is_same_data(actual: Matrix, expected: Matrix) -> bool:
    """Whether they are equal to rounding, relative to each column's magnitude."""
    if actual.shape != expected.shape:
        return False
    actual, expected = sp.csc_array(actual), sp.csc_array(expected)
    difference, magnitude = (to_dense(abs(A).max(axis=0)) for A in (actual - expected, expected))
    return bool((difference <= _DATA_TOLERANCE * magnitude).all())


def _audit_data(
    estimator: Any, certify_model: _Certifier, y: Any, sample_weight: Any, tol: float, X: Any
) -> Certificate:
    X, y = convert_to_points(X), None if y is None else convert_to_array(y, "y")
    if X.shape[1] != getattr(estimator, "n_features_in_", X.shape[1]):
        raise InputError(f"X has {X.shape[1]} columns, but the fit had {estimator.n_features_in_}.")
    if (y is None and certify_model is not _certify_one_class_svm) or (
        y is not None and y.shape[:1] != X.shape[:1]
    ):
        raise InputError(f"y must have one entry for each of the {X.shape[0]} rows of X.")
    weights = convert_to_weights(sample_weight, X.shape[0])
    certificate = combine_certificates(list(certify_model(estimator, X, y, weights, tol)))
    notes = certificate.notes
    if certify_model is _certify_linear_svc:
        notes += (_PENALISED_INTERCEPT_NOTE,)
    if not certificate.ok and certify_model is not _certify_kernel_ridge:
        notes += (_CONVERGENCE_NOTE,)
    return replace(certificate, notes=notes)


def _read_libsvm_model(estimator: Any, X: Matrix, weights: Array) -> tuple[Gram, Array, Array]:
    """The kernel on the rows that have weight, those rows, and `dual_coef_` expanded to them."""
    rows = np.flatnonzero(weights > 0)
    if getattr(estimator, "shape_fit_", X.shape)[0] != X.shape[0]:
        raise InputError(f"X has {X.shape[0]} rows, but the fit had {estimator.shape_fit_[0]}.")
    if estimator.kernel == "precomputed":
        gram = Gram.from_matrix(X[rows][:, rows])
    else:
        gamma = resolve_gamma(estimator.gamma, X, np.ones(X.shape[0]))
        gram = Gram(
            X[rows], make_named_kernel(estimator.kernel, gamma, estimator.degree, estimator.coef0)
        )
    # LIBSVM drops the rows without weight, and `support_` indexes the remaining rows.
    support, vectors = estimator.support_, estimator.support_vectors_
    if support.max(initial=0) >= rows.size or (
        vectors.shape[0] and not _is_same_data(X[rows[support]], vectors)
    ):
        raise _DataMismatchError(
            "X and sample_weight are not those of the fit: its support vectors differ."
        )
    coefficients = np.zeros((rows.size, estimator.dual_coef_.shape[0]))
    coefficients[support] = to_dense(estimator.dual_coef_).T
    return gram, rows, coefficients


def _encode_labels(estimator: Any, y: Array) -> Array:
    if y.size != len(y):
        raise InputError(f"y must have one label for each row, but its shape is {y.shape}.")
    y = np.ravel(y)
    if not np.isin(y, estimator.classes_).all():
        raise InputError(
            f"y holds labels that the fit, with {list(estimator.classes_)}, did not have."
        )
    return np.searchsorted(estimator.classes_, y)


def _certify_svc(
    estimator: Any, X: Matrix, y: Array, weights: Array, tol: float, is_nu: bool
) -> Iterator[Certificate]:
    gram, rows, coefficients = _read_libsvm_model(estimator, X, weights)
    labels, weights, class_count = (
        _encode_labels(estimator, y)[rows],
        weights[rows],
        len(estimator.classes_),
    )
    pair_indices = compute_pair_indices(class_count)
    for pair, (pair_rows, signs) in enumerate(list_class_pairs(labels, class_count)):
        c, b = (
            coefficients[pair_rows][pair_indices[labels[pair_rows]] == pair],
            estimator.intercept_[pair],
        )
        if is_nu:  # it ignores class weights, and reports c and b divided by the margin
            form = build_nu_classification_form(
                gram.select_submatrix(pair_rows), signs, weights[pair_rows], estimator.nu, True
            )
            margin = estimator.nu * weights[pair_rows].sum() / np.abs(c).sum()
            c, beta = margin * c, margin * np.array([b, 1.0])
        else:
            function = hinge.build_function(signs.shape, signs)
            costs = (weights * estimator.class_weight_[labels])[pair_rows]
            form = build_weighted_loss_form(
                gram.select_submatrix(pair_rows), function, costs, True, estimator.C
            )
            beta = np.array([b])
        yield certify_partial_point(form, c, beta, -c, tol).certificate


def _certify_svr(
    estimator: Any, X: Matrix, y: Array, weights: Array, tol: float, is_nu: bool
) -> Iterator[Certificate]:
    gram, rows, coefficients = _read_libsvm_model(estimator, X, weights)
    y = convert_to_vector(y, "y", X.shape[0])[rows]
    c, beta = coefficients[:, 0], np.ravel(estimator.intercept_)
    if is_nu:  # it does not report the tube's width
        form = build_nu_regression_form(gram, y, estimator.C * weights[rows], estimator.nu, True)
        slack = estimator.C * weights[rows] - np.abs(c)
        overlap = max(form.q[1] - np.abs(c).sum(), 0.0) / 2 * slack / (slack.sum() or 1.0)
        beta = np.append(beta, np.nan)
        P = np.concatenate([np.maximum(-c, 0) + overlap, np.minimum(-c, 0) - overlap])
    else:
        function = epsilon_insensitive.build_function(y.shape, y, eps=estimator.epsilon)
        form, P = build_weighted_loss_form(gram, function, weights[rows], True, estimator.C), -c
    yield certify_partial_point(form, c, beta, P, tol).certificate


def _certify_one_class_svm(
    estimator: Any, X: Matrix, y: Array, weights: Array, tol: float
) -> Iterator[Certificate]:
    gram, rows, coefficients = _read_libsvm_model(estimator, X, weights)
    form, c = build_one_class_form(gram, weights[rows], estimator.nu), coefficients[:, 0]
    yield certify_partial_point(form, c, np.ravel(estimator.intercept_), -c, tol).certificate


def _certify_kernel_ridge(
    estimator: Any, X: Matrix, y: Array, weights: Array, tol: float
) -> Iterator[Certificate]:
    """sum(weights * (z - y)^2) + alpha c'Kc, halved and divided by alpha."""
    from sklearn.metrics.pairwise import pairwise_kernels

    name, row_count = estimator.kernel, X.shape[0]
    params = {"gamma": estimator.gamma, "degree": estimator.degree, "coef0": estimator.coef0}
    if name == "precomputed":
        gram = Gram.from_matrix(X)
    elif name in NAMES:
        gamma = 1 / X.shape[1] if estimator.gamma is None else estimator.gamma
        gram = Gram(X, make_named_kernel(name, **params | {"gamma": gamma}))
    else:
        params = (
            estimator.kernel_params or {}
            if callable(name)
            else {k: v for k, v in params.items() if v is not None}
        )
        gram = Gram(X, partial(pairwise_kernels, metric=name, filter_params=True, **params))
    if len(estimator.dual_coef_) != row_count:
        raise InputError(f"X has {row_count} rows, but the fit had {len(estimator.dual_coef_)}.")
    if not _is_same_data(X, estimator.X_fit_):
        raise _DataMismatchError("X is not that of the fit: it differs from X_fit_.")
    if y.size != estimator.dual_coef_.size:
        raise InputError(
            f"y has the shape {y.shape}, but the fit had {estimator.dual_coef_.shape}."
        )
    targets = convert_to_floats(y, "y").reshape(row_count, -1).T
    coefficients = estimator.dual_coef_.reshape(row_count, -1).T.astype(float)
    alphas = np.broadcast_to(estimator.alpha, len(targets))
    for y, c, alpha in zip(targets, coefficients, alphas, strict=True):
        if alpha <= 0:
            raise InputError("audit needs alpha > 0.")
        form = build_weighted_loss_form(
            gram, squared.build_function(y.shape, y), weights, False, 1 / alpha
        )
        yield certify_partial_point(form, c, np.zeros(0), -c, tol).certificate


def _certify_linear_svc(
    estimator: Any, X: Matrix, y: Array, weights: Array, tol: float
) -> Iterator[Certificate]:
    """liblinear penalises the intercept too, as the weight of one more feature."""
    from sklearn.utils.class_weight import compute_class_weight

    labels, classes, W = _encode_labels(estimator, y), estimator.classes_, to_dense(estimator.coef_)
    class_weights = compute_class_weight(
        estimator.class_weight, classes=classes, y=classes[labels], sample_weight=weights
    )
    if estimator.fit_intercept:
        ones = np.full((X.shape[0], 1), float(estimator.intercept_scaling))
        X = sp.hstack([X, ones], format="csr") if sp.issparse(X) else np.hstack([X, ones])
        W = np.column_stack([W, estimator.intercept_ / estimator.intercept_scaling])
    if estimator.multi_class == "crammer_singer":
        W = np.vstack([-W, W]) / 2 if len(W) == 1 else W
        w, one_hot = cp.Variable(W.T.shape), np.eye(len(classes))[labels]
        losses = cp.max(X @ w + 1 - one_hot, axis=1) - cp.sum(cp.multiply(one_hot, X @ w), axis=1)
        cost = estimator.C * (weights * class_weights[labels]) @ losses + cp.sum_squares(w) / 2
        yield certify(cp.Problem(cp.Minimize(cost)), values={w: W.T}, tol=tol)
        return
    loss = hinge if estimator.loss == "hinge" else generalized_hinge
    for k, row in enumerate(W, start=1 if len(W) == 1 else 0):
        # In one-vs-rest, only the class's own rows get its weight.
        costs = weights * np.where((labels == k) | (len(W) == 1), class_weights[labels], 1.0)
        w = cp.Variable(row.size)
        penalty = cp.norm1(w) if estimator.penalty == "l1" else cp.sum_squares(w) / 2
        cost = estimator.C * costs @ loss(X @ w, np.where(labels == k, 1, -1)) + penalty
        yield certify(cp.Problem(cp.Minimize(cost)), values={w: row}, tol=tol)
