"""A `Solution`, an estimator or a composite to the dict that a file stores, and back."""

from functools import partial
from importlib import import_module
from typing import Any

import cvxpy as cp
import numpy as np

from cvxkernel.errors import InputTypeError, ModelError, StorageError
from cvxkernel.kernels.base import Kernel
from cvxkernel.kernels.expansion import ExpansionSum
from cvxkernel.losses.definition import Loss
from cvxkernel.parsing.predictor import Predictor
from cvxkernel.solvers.solution import Solution
from cvxkernel.storage.archive import ArchiveReader
from cvxkernel.storage.codec import is_distribution
from cvxkernel.storage.composite import TrustedNames, dump_composite, load_composite
from cvxkernel.storage.schema import (
    ADDED_PARAMETERS,
    COMPOSITE_VERSION,
    ESTIMATOR_KINDS,
    MULTIOUTPUT_VERSION,
    SOLUTION_FIELDS,
    get_kernel_version,
)

# These may be splitter, scorer or generator objects, which are code that prediction does not use.
_FIT_ONLY_PARAMETERS = {"cv", "scoring", "random_state"}
_LOCATION_PARAMETERS = {"device", "client"}  # a loaded model runs on the local CPU


def describe_model(
    model: Any, expr: cp.Expression | None, trusted: TrustedNames
) -> tuple[dict[str, Any], int]:
    """The contents to store, and the lowest format version that can hold them."""
    if isinstance(model, Solution):
        contents = _describe_solution(model, expr)
        expansions = contents["predictor"].expansions if contents["predictor"] else []
        return contents, max((get_kernel_version(f.kernel) for f in expansions), default=1)
    if not hasattr(model, "__sklearn_tags__") or isinstance(model, type):
        raise InputTypeError(
            f"save takes a Solution, or a fitted estimator, Pipeline or search, not a "
            f"{type(model).__name__}."
        )
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        check_is_fitted(model)
    except NotFittedError:
        raise ModelError(
            f"This {type(model).__name__} is not fitted yet, so there is nothing to save."
        ) from None
    kinds = {cls: kind for kind, cls in _import_estimator_classes().items()}
    if type(model) in kinds:
        return _describe_estimator(model, kinds[type(model)])
    return _describe_composite(model, kinds, trusted), COMPOSITE_VERSION


def _describe_composite(
    model: object, kinds: dict[type, str], trusted: TrustedNames
) -> dict[str, Any]:
    def is_ours(value: object) -> bool:
        return isinstance(value, (Kernel, Loss, *kinds)) or is_distribution(value)

    def describe_object(value: Any) -> dict[str, Any]:
        if type(value) in kinds:
            return _describe_estimator(value, kinds[type(value)])[0]
        return {"kind": "Value", "value": value}

    content, objects = dump_composite(model, is_ours, trusted)
    return {
        "kind": "Composite",
        "skops": np.frombuffer(content, np.uint8),
        "objects": list(map(describe_object, objects)),
    }


def _describe_estimator(model: Any, kind: str) -> tuple[dict[str, Any], int]:
    params, version = {}, 1
    for name, value in model.get_params(deep=False).items():
        if name in _LOCATION_PARAMETERS:
            continue
        if name in ADDED_PARAMETERS:
            first_version, default = ADDED_PARAMETERS[name]
            if value == default:
                continue
            version = max(version, first_version)
        is_code = name in _FIT_ONLY_PARAMETERS and not isinstance(value, int | str)
        params[name] = None if is_code else value
    fitted = {
        name: value
        for name, value in vars(model).items()
        if name.endswith("_") and not name.startswith("_")
    }
    # A search keeps the unfitted estimator that it was given.
    parts = model._function.parts if model.__sklearn_is_fitted__() else None
    version = max(version, get_kernel_version(parts[0][0].kernel if parts else None))
    has_outputs = kind.startswith("KernelRegressor") and np.size(fitted.get("intercept_", 0)) > 1
    if has_outputs or "is_rowwise_" in fitted:
        version = max(version, MULTIOUTPUT_VERSION)
    return {"kind": kind, "params": params, "fitted": fitted, "parts": parts}, version


def restore_model(contents: dict[str, Any], archive: ArchiveReader, trusted: TrustedNames) -> Any:
    """The model whose contents `describe_model` returned."""
    if contents["kind"] == "Composite":
        objects = [
            entry["value"] if entry["kind"] == "Value" else _restore_estimator(entry)
            for entry in contents["objects"]
        ]
        content = contents["skops"].tobytes()
        archive.validate_nested_archive(content)
        return load_composite(content, objects, trusted)
    if contents["kind"] == "Solution":
        fields = contents["fields"]
        return Solution(
            **{name: fields[key] for key, name in SOLUTION_FIELDS.items()},
            bias=fields["bias"],
            find_support=partial(tuple, (fields["support"], fields["margin"], None)),
            make_predictor=partial(_get_stored_predictor, contents["predictor"]),
        )
    return _restore_estimator(contents)


def _restore_estimator(contents: dict[str, Any]) -> Any:
    if contents["kind"] not in ESTIMATOR_KINDS:
        raise ValueError(f"it holds an unknown kind of model, {contents['kind']!r}")
    estimator = _import_estimator_classes()[contents["kind"]](**contents["params"])
    if contents["parts"] is None:
        return estimator
    output_count = len(contents["fitted"]["intercept_"])
    for expansion, columns in contents["parts"]:
        if expansion.weights.shape[1:] != np.arange(output_count)[columns].shape:
            raise ValueError("its coefficients and intercepts have different lengths")
    function = ExpansionSum(contents["parts"], output_count)
    vars(estimator).update(contents["fitted"], _function=function)
    return estimator


def _import_estimator_classes() -> dict[str, type]:
    module = import_module("cvxkernel.estimators")  # on demand, since scikit-learn is optional
    return {kind: getattr(module, name) for kind, name in ESTIMATOR_KINDS.items()}


def _describe_solution(solution: Solution, expr: cp.Expression | None) -> dict[str, Any]:
    fields = {
        key: _replace_keys_by_names(getattr(solution, name))
        for key, name in SOLUTION_FIELDS.items()
    }
    try:
        predictor = solution.function(expr)
    except ModelError as error:
        if solution.c is not None or expr is not None:
            raise StorageError(f"{error} ck.save takes expr= too.") from error
        predictor = None
    fields |= {
        "support": _replace_keys_by_names(solution.support),
        "margin": solution.margin,
        "bias": solution.b,
    }
    return {"kind": "Solution", "fields": fields, "predictor": predictor}


def _replace_keys_by_names(value: object) -> object:
    """Key a dict by its variables' names, with an index appended to a duplicate name."""
    if not isinstance(value, dict):
        return value
    by_name: dict[str, object] = {}
    for key, entry in value.items():
        name = key if isinstance(key, str) else key.name()
        by_name[f"{name} ({len(by_name)})" if name in by_name else name] = entry
    return by_name


def _get_stored_predictor(predictor: Predictor | None, expr: cp.Expression | None) -> Predictor:
    if predictor is None:
        raise ModelError("The solution that was saved has no fitted function.")
    if expr is not None:
        raise ModelError("A loaded solution holds one function, so predict takes no expr.")
    return predictor
