"""Groups are Zarr groups that are written once, by one writer, and checked at every read."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from lknn import paths
from lknn.index.ranges import Range
from lknn.io.records import TEXT
from lknn.kernels.sparse_rows import SparseRows
from lknn.store.arrays import StoredArray, damaged, describe, write_array

_CSR = "starts", "columns", "values"


def digest(value: Any) -> str:
    """Return the SHA-256 of a value's JSON form, with its keys sorted."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write_group(
    location: str, arrays: Mapping[str, np.ndarray], value: Any = None, spend: bool = False
) -> None:
    """Write the arrays, and then the metadata that makes the group valid.

    `value` is any JSON data to keep with them. An empty array is only listed in the metadata.
    `SparseRows` become three arrays, as in CSR. For `spend`, see `write_array`.
    """
    sparse = {name: rows for name, rows in arrays.items() if isinstance(rows, SparseRows)}
    arrays = {
        name: array.astype(TEXT) if array.dtype == object else array
        for name, array in arrays.items()
        if name not in sparse
    } | {f"{n}.{part}": getattr(rows, part) for n, rows in sparse.items() for part in _CSR}
    content = {
        "arrays": {name: describe(array) for name, array in arrays.items()},
        "checksums": {
            n: write_array(f"{location}/{n}", a, spend) for n, a in arrays.items() if a.size
        },
        "value": value,
        "sparse": {name: rows.shape[1] for name, rows in sparse.items()},
    }
    attributes = {"lknn": content, "sha256": digest(content)}
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    paths.write_json(f"{location}/zarr.json", metadata, durable=False)


class Group:
    """A group reads what `write_group` wrote, and raises `DamagedStoreError` at any damage.

    `arrays` maps each array's name to a list of its type and then its dimensions. `sparse` maps
    the name of any sparse rows to their width.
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
        self._checksums = attributes["lknn"].get("checksums", {})  # Format 1 has none here.
        self.sparse: dict[str, int] = attributes["lknn"].get("sparse", {})

    def array(self, name: str) -> StoredArray:
        return StoredArray(f"{self.location}/{name}", self.arrays[name], self._checksums.get(name))

    def empty(self, name: str, rows: int) -> np.ndarray:
        """Allocate room for `rows` rows of the named array."""
        array = self.array(name)
        return np.empty((rows, *array.shape[1:]), array.dtype)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Read rows `start:stop` of the named array, or of the sparse rows of that name."""
        if name in self.sparse:
            starts = self.read(f"{name}.starts", start, None if stop is None else stop + 1)
            columns, values = (
                self.read(f"{name}.{part}", *starts[[0, -1]].tolist()) for part in _CSR[1:]
            )
            return cast(
                np.ndarray, SparseRows(starts - starts[0], columns, values, self.sparse[name])
            )
        out = self.empty(name, (self.arrays[name][1] if stop is None else stop) - start)
        self.array(name).read_into(out, start)
        return out

    def verify(self) -> None:
        """Read every array, so that any damage raises an error."""
        for name in self.arrays:
            self.array(name).verify()


def write_range(location: str, arrays: Mapping[str, np.ndarray]) -> Range:
    """Write a group whose arrays all have one length, and return the range of all its rows."""
    write_group(location, arrays)
    return Range(location, 0, len(next(iter(arrays.values()))))


def read_ranges(
    ranges: Sequence[Range], names: Sequence[str], mapped: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Read the named arrays over the ranges, and join each array's rows end to end.

    A name that no group has is left out. Rows from a group that lacks the array are zero. The
    arrays in `mapped` may come as read-only mappings of their files, and must not outlast the task.
    """
    total, at = sum(stop - start for _, start, stop in ranges), 0
    arrays: dict[str, np.ndarray] = {}
    sparse: dict[str, list[np.ndarray]] = {}
    for location, start, stop in ranges:
        group = Group(location)
        for name in group.sparse.keys() & set(names):
            sparse.setdefault(name, []).append(group.read(name, start, stop))
        for name in group.arrays.keys() & set(names):
            array = group.array(name)
            if name in mapped and len(ranges) == 1 and array.can_be_mapped:
                array.check(whole := array.mapped(), np.array([start]), np.array([stop]))
                arrays[name] = whole[start:stop]
                continue
            dtype = array.dtype
            if name not in arrays:
                arrays[name] = np.zeros((total, *group.arrays[name][2:]), dtype)
            elif not np.can_cast(dtype, arrays[name].dtype):
                arrays[name] = arrays[name].astype(np.promote_types(dtype, arrays[name].dtype))
            array.read_into(arrays[name][at : at + stop - start], start)
        at += stop - start
    return arrays | {name: np.concatenate(parts) for name, parts in sparse.items()}
