"""Groups are Zarr groups that are written once, by one writer, and checked at every read."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.codecs import Crc32cCodec
from zarr.storage import WrapperStore

from lknn import paths
from lknn.errors import DamagedStoreError
from lknn.index.ranges import Range
from lknn.io.readers.zarr_arrays import zarr_store
from lknn.io.records import TEXT

_CHUNK_BYTES = 2 << 20
_CHUNKS_AT_ONCE = 8


def digest(value: Any) -> str:
    """Return the SHA-256 of a value's JSON form, with its keys sorted."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class _StrictStore(WrapperStore[Store]):
    """This store raises an error for a missing chunk, which Zarr would read as zeros."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        content = await super().get(key, prototype, byte_range)
        if content is None and "/c/" in key:
            raise ValueError("it is missing")
        return content


def _describe(array: Any) -> list[Any]:
    return ["text" if array.dtype.kind == "T" else array.dtype.name, *array.shape]


def write_group(location: str, arrays: Mapping[str, np.ndarray], value: Any = None) -> None:
    """Write arrays in chunks of whole rows, and then the metadata that makes the group valid.

    `value` is any JSON data to keep with them. An empty array is only listed in the metadata.
    """
    store = zarr_store(location, read_only=False)
    content = {"arrays": {name: _describe(a) for name, a in arrays.items()}, "value": value}
    for name, array in arrays.items():
        if array.size:
            count = -(-array.nbytes // _CHUNK_BYTES)
            stored = zarr.create_array(
                zarr.storage.StorePath(store, name),
                shape=array.shape,
                dtype=str if array.dtype.kind == "T" else array.dtype,
                chunks=(-(-len(array) // count), *array.shape[1:]),
                compressors=Crc32cCodec(),
                config={"write_empty_chunks": True},
            )
            step = stored.chunks[0] * _CHUNKS_AT_ONCE
            for start in range(0, len(array), step):
                stored[start : start + step] = array[start : start + step]
    attributes = {"lknn": content, "sha256": digest(content)}
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    paths.write_json(f"{location}/zarr.json", metadata, durable=False)


class Group:
    """A group reads what `write_group` wrote, and raises `DamagedStoreError` at any damage.

    `arrays` maps each array's name to a list of its type and then its dimensions.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        try:
            attributes = paths.read_json(f"{location}/zarr.json")["attributes"]
            if digest(attributes["lknn"]) != attributes["sha256"]:
                raise ValueError("its checksum is wrong")
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise damaged(f"{location}/zarr.json", error) from None
        self.value: Any = attributes["lknn"]["value"]
        self.arrays: dict[str, list[Any]] = attributes["lknn"]["arrays"]

    def empty(self, name: str, rows: int) -> np.ndarray:
        """Allocate room for `rows` rows of the named array."""
        kind, _, *others = self.arrays[name]
        return np.empty((rows, *others), TEXT if kind == "text" else kind)

    def read(
        self, name: str, start: int = 0, stop: int | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Read rows `start:stop` of the named array, into `out` if that is given."""
        stop = self.arrays[name][1] if stop is None else stop
        out = self.empty(name, stop - start) if out is None else out
        if out.size:
            for first, slab in self._slabs(name, start, stop):
                out[first - start : first - start + len(slab)] = slab
        return out

    def verify(self) -> None:
        """Read every chunk, so that any damage raises an error."""
        for name, (_, *shape) in self.arrays.items():
            for _ in self._slabs(name, 0, shape[0]) if all(shape) else ():
                pass

    def _slabs(self, name: str, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield rows `start:stop` a few chunks at a time, each slab with its first row."""
        array = self._open(name)
        chunk = array.chunks[0]
        step = chunk * _CHUNKS_AT_ONCE
        for edge in range(start - start % chunk, stop, step):
            first, last = max(edge, start), min(edge + step, stop)
            try:
                yield first, np.asarray(array[first:last])
            except ValueError:
                # Zarr's error does not name the bad chunk, so each is read alone to find it.
                for row in range(edge, last, chunk):
                    self._read_chunk(array, name, row // chunk)
                raise

    def _open(self, name: str) -> Any:
        try:
            store = _StrictStore(zarr_store(self.location, read_only=True))
            array = zarr.open_array(store, path=name, zarr_format=3, mode="r")
            if _describe(array) != self.arrays[name]:
                raise ValueError("its shape or type has changed")
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise damaged(f"{self.location}/{name}/zarr.json", error) from None
        return array

    def _read_chunk(self, array: Any, name: str, chunk: int) -> None:
        try:
            array.blocks[chunk]
        except ValueError as error:
            key = "/".join(["c", str(chunk), *"0" * (array.ndim - 1)])
            raise damaged(f"{self.location}/{name}/{key}", error) from None


def damaged(location: str, cause: Exception) -> DamagedStoreError:
    """Make the error that names a damaged file, the cause and the remedy."""
    reason = "it is missing" if isinstance(cause, FileNotFoundError) else str(cause).split(". ")[0]
    return DamagedStoreError(
        f"{location} is damaged: {reason}.\nRestore it from a copy, or build the index again."
    )


def write_range(location: str, arrays: Mapping[str, np.ndarray]) -> Range:
    """Write a group whose arrays all have one length, and return the range of all its rows."""
    write_group(location, arrays)
    return Range(location, 0, len(next(iter(arrays.values()))))


def read_ranges(ranges: Sequence[Range], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Read the named arrays over the ranges, and join each array's rows end to end.

    A name that no group has is left out. Rows from a group that lacks the array are zero.
    """
    total, at = sum(stop - start for _, start, stop in ranges), 0
    arrays: dict[str, np.ndarray] = {}
    for location, start, stop in ranges:
        group = Group(location)
        for name in group.arrays.keys() & set(names):
            dtype = group.empty(name, 0).dtype
            if name not in arrays:
                arrays[name] = np.zeros((total, *group.arrays[name][2:]), dtype)
            elif not np.can_cast(dtype, arrays[name].dtype):
                arrays[name] = arrays[name].astype(np.promote_types(dtype, arrays[name].dtype))
            group.read(name, start, stop, arrays[name][at : at + stop - start])
        at += stop - start
    return arrays
