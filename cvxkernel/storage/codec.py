"""Values to JSON and back. Any type that JSON lacks is encoded as {tag: data}."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import scipy  # `scipy.stats` is imported on first use, since that is slow
import scipy.sparse as sp

from cvxkernel._arrays import Array
from cvxkernel.duality.certificate import Conditions
from cvxkernel.errors import ModelError, StorageError
from cvxkernel.kernels.derivative import DerivativeKernel
from cvxkernel.kernels.expansion import Expansion
from cvxkernel.losses.builtin import NAMED_LOSSES
from cvxkernel.losses.definition import Loss
from cvxkernel.operators.derivative import TAG_COUNT
from cvxkernel.storage.archive import ArchiveReader
from cvxkernel.storage.schema import RECORDS


def encode_value(value: object, arrays: list[Array]) -> Any:
    """The JSON for `value`. Its arrays are appended to `arrays` and referenced by index."""
    encode = partial(encode_value, arrays=arrays)
    match value:
        case np.generic() if not isinstance(value.item(), np.generic):
            return encode(value.item())
        case float() if not np.isfinite(value):
            return {"float": str(value)}
        case None | str() | int() | float():
            return value
        case list() | range():
            return list(map(encode, value))
        case tuple():
            return {"conditions" if isinstance(value, Conditions) else "tuple": encode(list(value))}
        case dict():
            return {"dict": [[encode(key), encode(entry)] for key, entry in value.items()]}
        case sp.sparray() | sp.spmatrix():
            matrix = sp.csr_array(value)
            return {"csr": encode([matrix.data, matrix.indices, matrix.indptr, matrix.shape])}
        case np.ma.MaskedArray():
            return {"masked": encode([value.data, np.ma.getmaskarray(value)])}
        case np.ndarray() if value.dtype == object:
            return {"objects": encode(value.tolist())}
        case np.ndarray():
            arrays.append(value)
            return {"array": len(arrays) - 1}
        case Loss():
            params = {name: entry for name, entry in value.params.items() if not callable(entry)}
            is_builtin = (
                getattr(NAMED_LOSSES.get(value.name), "definition", None) is value.definition
            )
            is_restorable = is_builtin and len(params) == len(value.params)
            return {"loss" if is_restorable else "own loss": [value.name, encode(params)]}
    for tag, (cls, attributes) in RECORDS.items():
        if type(value) is cls:
            return {tag: {key: encode(getattr(value, name)) for key, name in attributes.items()}}
    if is_distribution(value):
        return {"distribution": encode([value.dist.name, value.args, value.kwds])}  # type: ignore[attr-defined]
    if callable(value):
        raise StorageError(
            "A kernel of your own is code, and a saved model holds none. Build it from the "
            "built-in kernels, fit on a precomputed matrix, or pickle the model instead."
        )
    raise StorageError(f"The model holds a {type(value).__name__}, which cannot be stored.")


def decode_value(value: Any, archive: ArchiveReader, user_losses: Sequence[Loss]) -> Any:
    """The inverse of `encode_value`. `user_losses` replace those whose code is not in the file."""
    decode = partial(decode_value, archive=archive, user_losses=user_losses)
    if not isinstance(value, dict):
        return list(map(decode, value)) if isinstance(value, list) else value
    ((tag, data),) = value.items()
    if tag in RECORDS:
        cls, attributes = RECORDS[tag]
        record = cls(**{attributes[key]: decode(entry) for key, entry in data.items()})
        return _validate_expansion(record) if cls is Expansion else record
    constructors: dict[str, Callable[[Any], object]] = {
        "array": lambda index: archive.read_array(f"{index}.npy"),
        "float": float,
        "tuple": tuple,
        "conditions": Conditions,
        "dict": dict,
        "objects": partial(np.array, dtype=object),
        "csr": lambda parts: _build_csr_array(*parts),
        "loss": lambda parts: NAMED_LOSSES[parts[0]].with_params(**parts[1]),
        "own loss": lambda parts: _restore_user_loss(parts[0], parts[1], user_losses),
        "distribution": lambda parts: _build_distribution(*parts),
        "masked": lambda parts: np.ma.MaskedArray(*parts),
    }
    return constructors[tag](decode(data))


def is_distribution(value: object) -> bool:
    """Whether it is one of SciPy's own frozen distributions, which a randomised search samples."""
    if not isinstance(value, scipy.stats.distributions.rv_frozen):
        return False
    return type(value.dist) is type(getattr(scipy.stats, value.dist.name, None))


def _build_distribution(name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> object:
    family = getattr(scipy.stats, name)
    if not isinstance(family, scipy.stats.rv_continuous | scipy.stats.rv_discrete):
        raise ValueError(f"{name!r} is not a distribution")
    return family(*args, **keywords)


def _validate_expansion(expansion: Expansion) -> Expansion:
    """Compiled loops index these arrays by each other's shapes, without bounds checks."""
    centres, weights, width = expansion.centres, expansion.weights, expansion.column_count
    if expansion.kernel is None:
        is_valid = centres.ndim == 1 and centres.dtype.kind in "iu"
        is_valid = is_valid and ((centres >= 0) & (centres < width)).all()
    else:
        expansion.kernel.resolve_columns(None, width)
        has_tags = isinstance(expansion.kernel, DerivativeKernel)
        is_valid = (
            centres.shape[1:] == (width + has_tags * TAG_COUNT,) and centres.dtype.kind == "f"
        )
        if is_valid and isinstance(expansion.kernel, DerivativeKernel):
            expansion.kernel.validate_tags(centres)
    is_valid = is_valid and weights.ndim in (1, 2) and weights.dtype.kind == "f"
    if not is_valid or len(weights) != centres.shape[0]:
        raise ValueError(
            f"centres of shape {centres.shape} and weights of shape {weights.shape} do not "
            f"define a function of {width} columns"
        )
    return expansion


def _build_csr_array(
    data: Array, indices: Array, row_starts: Array, shape: tuple[int, int]
) -> sp.csr_array:
    matrix = sp.csr_array((data, indices, row_starts), shape=shape)
    matrix.check_format(full_check=True)
    return matrix


def _restore_user_loss(name: str, params: dict[str, Any], user_losses: Sequence[Loss]) -> Loss:
    if not user_losses:
        placeholder = Loss(partial(_raise_missing_loss, name))
        placeholder.name, placeholder.parameter_names, placeholder.params = (
            name,
            list(params),
            params,
        )
        return placeholder
    by_name = {loss.name: loss for loss in user_losses}
    if name not in by_name:
        raise StorageError(f"The model was fitted with the loss {name}, not {', '.join(by_name)}.")
    return by_name[name].with_params(**params)


def _raise_missing_loss(name: str, z: object, y: object, **params: object) -> NoReturn:
    raise ModelError(f"The loss {name} is not in the file. Pass it: ck.load(file, loss={name}).")
