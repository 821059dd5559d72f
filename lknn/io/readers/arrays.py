"""This module reads files that hold one bare array, or several arrays under names."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa

from lknn import paths
from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.io.errors import no_rows, shown
from lknn.io.folder_keys import folder_keys
from lknn.io.readers import cells, hdf5, zarr_arrays
from lknn.io.readers.names import Names
from lknn.io.readers.npy import NpyArray, VecsArray
from lknn.io.readers.sparse_npz import SparseArray, holds_sparse
from lknn.io.records import BATCH_VALUES, ValueType
from lknn.io.suffixes import format_of, suffix_of

FEATURES = "X"
Array = Any  # has `shape` and `dtype`, and gives a NumPy array when sliced
IsStored = Callable[[Array, int], bool]  # whether any of that row of the array was written


class Arrays:
    """This gives checked access to the arrays of an open file. A bare array is named X."""

    def __init__(
        self, location: str, members: dict[str, Array], is_stored: IsStored | None
    ) -> None:
        self._location = location
        self._is_stored = is_stored
        self._keys = folder_keys(location)
        self.members = members
        self._listed = list(members)
        self._names = Names(location, self._listed, "array")

    def features(self, wanted: str | None, training: bool, required: bool = False) -> str:
        """Return the name of the array that holds the feature vectors.

        If `required` is set, a `wanted` array must exist. Otherwise the fallbacks are X, the train
        or test array of ann-benchmarks, and the only array of two or more dimensions.
        """
        if wanted is not None and required:
            return self._listed[self._names.require(wanted, "--features")]
        candidates = [wanted or FEATURES, FEATURES]
        if wanted in (None, FEATURES, "train"):  # the layout of ann-benchmarks
            candidates.insert(0 if wanted == "train" else 1, "train" if training else "test")
        for candidate in candidates:
            if (position := self._names.find(candidate)) is not None:
                return self._listed[position]
        # Links can give one HDF5 dataset, which has an `id`, several names.
        matrices = {getattr(a, "id", n): n for n, a in self.members.items() if len(a.shape) > 1}
        if len(matrices) == 1:
            return matrices.popitem()[1]
        purpose = "the features; --features names another array"
        return self._listed[self._names.require(wanted or FEATURES, purpose)]

    def shape(self, name: str) -> tuple[int, int]:
        """Return a feature array's rows and width, flattening further dimensions as of images."""
        array = self.members[name]
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"{self._location}: array {shown(name)} holds {array.dtype} values, not real "
                "numbers (pickled objects are never loaded). Save it again after .astype(float); "
                "or, if it is a sparse matrix, with scipy.sparse.save_npz."
            )
        if not array.shape or array.shape[0] == 0:
            raise no_rows(self._location)
        return array.shape[0], math.prod(array.shape[1:])

    def role(self, wanted: str | None, option: str, required: bool, rows: int) -> str | None:
        """Return the name of the label, target or id array, which must have one value a row.

        A folder key can stand in for the array. The result is None if none is wanted, or if it is
        absent and not `required`.
        """
        if wanted in self._keys and self._names.find(wanted) is None:
            return wanted
        position = self._names.find_role(wanted, option, required)
        if position is None:
            return None
        name = self._listed[position]
        shape = tuple(self.members[name].shape)
        if shape not in ((rows,), (rows, 1)):
            raise InputError(
                f"{self._location}: array {shown(name)} ({option}) has shape {shape}. "
                f"It must hold one value for each of the {rows:,} rows."
            )
        self._require_finished(name, rows)
        return name

    def vectors(self, name: str, start: int, stop: int) -> np.ndarray:
        """Read a range of rows as a writable, C-ordered, native-endian (rows, width) array.

        Those of a sparse matrix are `SparseRows`.
        """
        if isinstance(self.members[name], SparseArray):
            return self.members[name][start:stop]
        values = np.asarray(self.members[name][start:stop]).reshape(stop - start, -1)
        self._require_stored(name, start, values)
        dtype = values.dtype.newbyteorder("=")
        if dtype.kind == "b":
            dtype = np.dtype(np.uint8)
        elif dtype.kind == "f":
            dtype = np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
        return np.require(values, dtype, ["C", "W", "A"])

    def run_end(self, name: str, start: int, stop: int) -> int:
        """Say how many of rows `start:stop` to read at once, for a batch that will be sparse."""
        if isinstance(array := self.members[name], SparseArray):
            return array.run_end(start, stop)
        return min(stop, start + max(BATCH_VALUES // self.shape(name)[1], self.chunk_rows(name)))

    def _require_stored(self, name: str, start: int, values: np.ndarray) -> None:
        """Refuse rows that were never written, which would otherwise read as the fill value.

        Only rows that hold nothing but that value are looked up in the store.
        """
        if self._is_stored is None:
            return
        array, step = self.members[name], self.chunk_rows(name)
        fill = _fill_value(array)
        is_fill = np.isnan if fill != fill else partial(np.equal, fill)
        suspects = np.flatnonzero(is_fill(values[:, 0]))
        blank = start + suspects[is_fill(values[suspects]).all(axis=1)]
        for row in blank[np.unique(blank // step, return_index=True)[1]].tolist():
            if not self._is_stored(array, row):
                raise self._absent(name, row)

    def _require_finished(self, name: str, rows: int) -> None:
        """Refuse a label, target or id array whose last chunks were never written.

        Labels often have chunks of nothing but class 0, which Zarr does not store. So absent chunks
        at the end count as unwritten only if the last stored chunk has no such value.
        """
        array, step = self.members[name], self.chunk_rows(name)
        if self._is_stored is None or array.dtype.kind not in "iuf" or not array.chunks:
            return
        starts = range((rows - 1) // step * step, -1, -step)
        last = next((start for start in starts if self._is_stored(array, start)), starts[0])
        if last < starts[0] and not (array[last : last + step] == _fill_value(array)).any():
            raise self._absent(name, last + step)

    def _absent(self, name: str, row: int) -> InputError:
        fill = _fill_value(self.members[name])
        return InputError(
            f"{self._location}: array {shown(name)} has no stored chunk for row {row}, so it would "
            f"read as {fill}. Its writer may have stopped early.\nWrite it again; or, if such "
            f"rows of {fill} are meant, give --allow-absent-chunks."
        )

    def column(self, name: str, start: int, stop: int) -> pa.Array:
        """Read a range of a label, target or id array, or of a folder key, as an Arrow array."""
        if name not in self.members:
            return pa.repeat(pa.scalar(self._keys[name], pa.string()), stop - start)
        values = np.asarray(self.members[name][start:stop]).reshape(-1)
        if values.dtype.kind in "OSTU":
            return cells.decoded(pa.array(values.tolist()))
        return pa.array(values.astype(values.dtype.newbyteorder("=")))

    def value_type(self, name: str | None) -> ValueType:
        return cells.value_type(self.column(name, 0, 1).type) if name else "string"

    def chunk_rows(self, name: str) -> int:
        """Return the number of rows that are decompressed together."""
        chunks = getattr(self.members[name], "chunks", None)
        return chunks[0] if chunks else 1


def _fill_value(array: Array) -> Any:
    return getattr(array, "fillvalue", None) or getattr(array, "fill_value", None) or 0


@contextmanager
def open_arrays(location: str, options: ReadOptions) -> Iterator[Arrays]:
    """Open a Zarr, HDF5, npy, npz or vecs input, and close it when the block ends."""
    kind = format_of(location, options.input_format)
    if kind != "zarr" and paths.filesystem(location).size(location) == 0:
        raise no_rows(location)
    with ExitStack() as cleanup:
        is_stored: IsStored | None = None
        if kind == "zarr":
            members = zarr_arrays.open_members(location, FEATURES)
            is_stored = partial(zarr_arrays.has_stored_row, location)
        elif kind == "hdf5":
            members, is_stored = hdf5.open_datasets(location, cleanup), hdf5.has_stored_row
        else:
            members = _plain_members(location, suffix_of(location, options.input_format), cleanup)
        yield Arrays(location, members, None if options.allow_absent_chunks else is_stored)


def _plain_members(location: str, suffix: str, cleanup: ExitStack) -> dict[str, Array]:
    """Open the arrays of an npy, npz or vecs file by name. `cleanup` closes their streams."""
    fs = paths.filesystem(location)
    stream = cleanup.enter_context(fs.open(location, "rb", block_size=1 << 20))
    if suffix == ".npy":
        return {FEATURES: NpyArray(location, stream, fs.size(location), cleanup)}
    if suffix != ".npz":
        return {FEATURES: VecsArray(location, stream, fs.size(location), suffix)}
    members: dict[str, Array] = {}
    archive = cleanup.enter_context(_open_archive(stream))
    for entry in archive.infolist():
        if (name := entry.filename.removesuffix(".npy")) != entry.filename:
            member = cleanup.enter_context(archive.open(entry))
            where = f"{location}: array {shown(name)}"
            members[name] = NpyArray(where, member, entry.file_size, cleanup)
    if not holds_sparse(members):
        return members
    matrix = SparseArray(stream, archive, members)
    return {n: array for n, array in members.items() if n not in matrix.parts} | {FEATURES: matrix}


def _open_archive(stream: IO[bytes]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(stream)
    except zipfile.BadZipFile as error:
        # zipfile blames the file for a failed read, which may be the network's fault.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
