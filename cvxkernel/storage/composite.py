"""Pipelines, searches and other scikit-learn estimators around ours, stored through skops.

skops stores scikit-learn's objects and checks their types on loading. Each of our objects inside
them is replaced by a `Reference`, and is stored and validated by our own codec.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any, Self

from cvxkernel.errors import MissingExtraError, StorageError
from cvxkernel.storage.schema import TRUSTED_NAMES

TrustedNames = Sequence[str]
_referenced_objects: ContextVar[Sequence[object]] = ContextVar("referenced_objects")


class Reference:
    """The index of an object that is stored outside the skops archive.

    skops loads it by calling `Reference(index)`, which returns that object. The module and name of
    this class are part of the file format.
    """

    index: int

    def __new__(cls, index: int) -> Any:
        return _referenced_objects.get()[index]

    @classmethod
    def make_placeholder(cls, index: int) -> Self:
        placeholder = object.__new__(cls)
        placeholder.index = index
        return placeholder

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Reference, (self.index,)


def dump_composite(
    model: object, is_ours: Callable[[object], bool], trusted: TrustedNames
) -> tuple[bytes, list[object]]:
    """The skops archive of `model`, and the objects that its references index."""
    skops_io = _import_skops()
    try:
        skeleton, objects = _replace_by_references(model, is_ours)
        content = skops_io.dumps(skeleton)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise StorageError(f"The {type(model).__name__} cannot be stored: {error}") from error
    _require_trusted(content, trusted)
    return content, objects


def load_composite(content: bytes, objects: Sequence[object], trusted: TrustedNames) -> Any:
    """The inverse of `dump_composite`."""
    _require_trusted(content, trusted)
    token = _referenced_objects.set(objects)
    try:
        return _import_skops().loads(content, trusted=[*TRUSTED_NAMES, *trusted])
    finally:
        _referenced_objects.reset(token)


def _import_skops() -> Any:
    try:
        import skops.io
    except ImportError:
        raise MissingExtraError("skops", "sklearn") from None
    return skops.io


def _require_trusted(content: bytes, trusted: TrustedNames) -> None:
    names = set(_import_skops().get_untrusted_types(data=content)) - {*TRUSTED_NAMES, *trusted}
    if names:
        raise StorageError(
            f"The model refers to code that is not known to be safe to load. If you trust it, "
            f"pass trusted={sorted(names)} to both ck.save and ck.load, which imports those names."
        )


def _replace_by_references(
    model: object, is_ours: Callable[[object], bool]
) -> tuple[object, list[object]]:
    """A deep copy of `model` with a `Reference` for each of our objects, and those objects.

    pickle is only the traversal, since `copy.deepcopy` has no such hook. Its bytes stay in memory.
    """
    objects: list[object] = []
    references: dict[int, Reference] = {}

    class Writer(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            if isinstance(value, FunctionType | type) and "<" in value.__qualname__:
                raise StorageError(
                    f"The model holds {value.__qualname__}, which is code that cannot be imported "
                    f"by name. Define it at the top level of a module, and list it in trusted=."
                )
            if not is_ours(value):
                return None
            if id(value) not in references:
                references[id(value)] = Reference.make_placeholder(len(objects))
                objects.append(value)
            return id(value)

    class Reader(pickle.Unpickler):
        def persistent_load(self, object_id: int) -> Reference:
            return references[object_id]

    buffer = io.BytesIO()
    Writer(buffer).dump(model)
    buffer.seek(0)
    return Reader(buffer).load(), objects
