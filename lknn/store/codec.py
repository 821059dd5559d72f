"""The codec turns dataclasses into JSON and arrays, and back.

Nothing is pickled, so reading runs no code.
"""

import base64
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from lknn.io.records import TEXT
from lknn.store.disk_format import checked_part
from lknn.store.groups import Group, digest, write_group

T = TypeVar("T")
_ARRAY = "$array"


def save(location: str, value: Any) -> str:
    """Write a value as a Zarr group, and return its location.

    Each array is named by its dotted path of fields. Everything else goes in the group's
    attributes.
    """
    write_group(location, *take_apart(value, location))
    return location


def take_apart(value: Any, where: str) -> tuple[dict[str, np.ndarray], Any]:
    """Return a value's arrays by name, and the rest as JSON data. `where` is for error messages."""
    arrays: dict[str, np.ndarray] = {}

    def refer(path: str, array: np.ndarray) -> str:
        arrays[path] = array
        return path

    return arrays, checked_part(type(value), _flatten(value, "", refer), where)


def put_together(read: Callable[[str], np.ndarray], plain: Any, kind: type[T], where: str) -> T:
    """Undo `take_apart`, fetching each array with `read`."""
    return _validated(_restore(checked_part(kind, plain, where), read), kind)


def load(location: str, kind: type[T]) -> T:
    """Read a value of type `kind` from a group that `save` wrote."""
    group = Group(location)
    return put_together(group.read, group.value, kind, location)


def to_json(value: Any) -> Any:
    """Convert a value to plain JSON data, with any arrays written inline."""
    return _flatten(value, "", _inline)


def from_json(plain: Any, kind: type[T]) -> T:
    """Rebuild a value of type `kind` from the output of `to_json`."""
    return _validated(_restore(plain, _from_inline), kind)


def fingerprint(*values: Any) -> str:
    """Hash some values. Dataclasses of different types differ, even if their fields are equal."""
    return digest(_flatten(values, "", _inline, with_types=True))[:24]


def _validated(plain: Any, kind: Any) -> Any:
    return _adapter(kind).validate_python([plain])[0]


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    # Pydantic takes a config for a list of dataclasses, though not for a dataclass itself.
    return TypeAdapter(list[kind], config=ConfigDict(arbitrary_types_allowed=True))


def _flatten(
    value: Any, path: str, on_array: Callable[[str, np.ndarray], Any], with_types: bool = False
) -> Any:
    """Convert a value to plain JSON data, in which `on_array(path, array)` stands for an array."""

    def child(key: Any, item: Any) -> Any:
        return _flatten(item, f"{path}.{key}" if path else str(key), on_array, with_types)

    if isinstance(value, np.ndarray):
        return {_ARRAY: on_array(path, value)}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        value = fields | {"$type": type(value).__name__} if with_types else fields
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: child(key, item) for key, item in value.items()}
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, list | tuple):
        return [child(position, item) for position, item in enumerate(value)]
    if callable(value):
        return f"{value.__module__}.{value.__qualname__}"  # This is only ever hashed.
    return value.item() if isinstance(value, np.generic) else value


def _restore(plain: Any, to_array: Callable[[Any], np.ndarray]) -> Any:
    """Put the arrays back into flattened data, fetching each with `to_array`."""
    if isinstance(plain, list):
        return [_restore(item, to_array) for item in plain]
    if not isinstance(plain, dict):
        return plain
    if _ARRAY in plain:
        return to_array(plain[_ARRAY])
    return {key: _restore(item, to_array) for key, item in plain.items()}


def _inline(path: str, array: np.ndarray) -> list[Any]:
    if array.dtype.kind == "T":
        return ["text", array.shape, array.tolist()]
    return [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]


def _from_inline(plain: list[Any]) -> np.ndarray:
    kind, shape, content = plain
    if kind == "text":
        return np.array(content, TEXT)
    return np.frombuffer(base64.b64decode(content), kind).reshape(shape).copy()
