"""A kernel's arguments are passed as one table of 8-byte words, which this module packs.

An array takes the words of Numba's own array structure, and a number takes one. A named tuple's
fields follow each other, so inside a kernel the whole tuple is just a pointer into the table.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

# A named tuple's field of this type is a constant to the compiler, so that branches on it are
# settled at compile time. Each of its values gets machine code of its own.
Fixed = Annotated[int, "fixed"]


class ArrayKind(NamedTuple):
    dtype: str
    dimensions: int


class TupleKind(NamedTuple):
    names: tuple[str, ...]
    kinds: tuple["Kind", ...]


# A number's kind is the name of its type, and a `Fixed` field's is its value.
Kind = ArrayKind | TupleKind | str | int


def pack(arguments: Sequence[Any]) -> tuple[tuple[Kind, ...], bytes]:
    """Return the arguments' kinds, which choose the machine code, and their table."""
    words: list[bytes] = []
    return tuple(_pack(argument, words) for argument in arguments), b"".join(words)


def _pack(value: Any, words: list[bytes]) -> Kind:
    if isinstance(value, np.ndarray):
        if not (value.flags.c_contiguous and value.flags.aligned and value.dtype.isnative):
            raise TypeError("A kernel takes only aligned, C-ordered arrays. See `jit.plain`.")
        fields = 0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        words.append(struct.pack(f"{len(fields)}q", *fields))
        return ArrayKind(value.dtype.str, value.ndim)
    if isinstance(value, tuple):
        names, fixed = _fields(type(value))
        parts = zip(value, fixed, strict=True)
        return TupleKind(names, tuple(int(v) if f else _pack(v, words) for v, f in parts))
    is_float = isinstance(value, float | np.floating)
    words.append(struct.pack("d" if is_float else "q", value))
    return "float64" if is_float else "int64"


@functools.cache
def _fields(kind: Any) -> tuple[tuple[str, ...], list[bool]]:
    """Return a named tuple's field names, and whether each field is `Fixed`."""
    return kind._fields, [kind.__annotations__[name] == Fixed for name in kind._fields]


def size(kind: Kind) -> int:
    """Return the bytes that a value of this kind takes in the table."""
    if isinstance(kind, ArrayKind):
        return 8 * (5 + 2 * kind.dimensions)
    if isinstance(kind, TupleKind):
        return sum(map(size, kind.kinds))
    return 8 if isinstance(kind, str) else 0
