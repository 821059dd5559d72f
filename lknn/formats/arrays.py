"""Files of arrays: one bare array, or several under names."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np
import pyarrow as pa

from lknn import paths
from lknn.errors import InputError
from lknn.formats import cells
from lknn.formats.names import Names
from lknn.formats.npy import NpyArray, NpzMember, VecsArray
from lknn.formats.problems import check_width, import_extra, no_rows, shown
from lknn.formats.records import ValueType
from lknn.formats.suffixes import format_of, split_name

FEATURES = "X"
Array = Any  # has `shape` and `dtype`, and gives a NumPy array when sliced


class Arrays:
    """The arrays of an open file. A bare array goes by the name X."""

    def __init__(self, location: str, members: dict[str, Array]) -> None:
        self._location = location
        self.members = members
        self._listed = list(members)
        self._names = Names(location, self._listed, "array")

    def features(self, wanted: str | None, training: bool, required: bool = False) -> str:
        """The name of the array that holds the rows."""
        if wanted is not None and required:
            return self._listed[self._names.require(wanted, "--features")]
        candidates = [wanted or FEATURES, FEATURES]
        if wanted in (None, FEATURES, "train"):  # the layout of ann-benchmarks
            candidates.insert(0 if wanted == "train" else 1, "train" if training else "test")
        for candidate in candidates:
            if (position := self._names.find(candidate)) is not None:
                return self._listed[position]
        matrices = [name for name, array in self.members.items() if len(array.shape) > 1]
        if len(matrices) == 1:
            return matrices[0]
        purpose = "the features; --features names another array"
        return self._listed[self._names.require(wanted or FEATURES, purpose)]

    def shape(self, name: str) -> tuple[int, int]:
        """Rows and width. An array of more dimensions, such as images, is flattened by row."""
        array = self.members[name]
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"{self._location}: array {shown(name)} holds {array.dtype} values, not real "
                "numbers (pickled objects are never loaded). Save it again after .astype(float)."
            )
        if not array.shape or array.shape[0] == 0:
            raise no_rows(self._location)
        width = math.prod(array.shape[1:])
        check_width(self._location, width)
        return array.shape[0], width

    def role(self, wanted: str | None, option: str, required: bool, rows: int) -> str | None:
        """The name of the label, target or id array, checked to hold one value a row."""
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
        return name

    def vectors(self, name: str, start: int, stop: int) -> np.ndarray:
        values = np.asarray(self.members[name][start:stop]).reshape(stop - start, -1)
        dtype = values.dtype.newbyteorder("=")
        if dtype.kind == "b":
            dtype = np.dtype(np.uint8)
        elif dtype.kind == "f":
            dtype = np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
        return np.require(values, dtype, ["C", "W", "A"])

    def column(self, name: str, start: int, stop: int) -> pa.Array:
        values = np.asarray(self.members[name][start:stop]).reshape(-1)
        if values.dtype.kind in "OSTU":
            return cells.decoded(pa.array(values.tolist()))
        return pa.array(values.astype(values.dtype.newbyteorder("=")))

    def value_type(self, name: str | None) -> ValueType:
        return cells.value_type(self.column(name, 0, 1).type) if name else "string"

    def chunk_rows(self, name: str) -> int:
        """The rows that are decompressed together."""
        chunks = getattr(self.members[name], "chunks", None)
        return chunks[0] if chunks else 1


@contextmanager
def open_arrays(location: str) -> Iterator[Arrays]:
    with ExitStack() as cleanup:
        yield Arrays(location, _members(location, cleanup))


def _members(location: str, cleanup: ExitStack) -> dict[str, Array]:
    kind = format_of(location)
    if kind == "zarr":
        return _zarr_members(location)
    fs = paths.filesystem(location)
    size = fs.size(location)
    if size == 0:
        raise no_rows(location)
    stream = cleanup.enter_context(fs.open(location, "rb", block_size=1 << 20))
    if kind == "npy":
        return {FEATURES: NpyArray(location, stream, size)}
    if kind == "vecs":
        return {FEATURES: VecsArray(location, stream, size, split_name(location)[1])}
    members: dict[str, Array] = {}
    if kind == "npz":
        archive = cleanup.enter_context(_open_archive(stream))
        for entry in archive.infolist():
            if (name := entry.filename.removesuffix(".npy")) != entry.filename:
                member = cleanup.enter_context(archive.open(entry))
                where = f"{location}: array {shown(name)}"
                members[name] = NpzMember(where, member, entry.file_size, cleanup)
        return members
    h5py = import_extra("h5py", "hdf5", location)
    file = cleanup.enter_context(h5py.File(stream, "r"))
    file.visititems(members.__setitem__)
    return {name: member for name, member in members.items() if isinstance(member, h5py.Dataset)}


def _open_archive(stream: IO[bytes]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(stream)
    except zipfile.BadZipFile as error:
        if isinstance(error.__context__, OSError):  # zipfile blames the file for a failed read
            raise error.__context__ from None
        raise


def zarr_store(location: str, read_only: bool) -> Any:
    import zarr.storage
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

    if paths.is_remote(location):
        # Given the URL, Zarr would open an S3 session of its own and never close it.
        shared = AsyncFileSystemWrapper(paths.filesystem(location), asynchronous=True)
        return zarr.storage.FsspecStore(shared, read_only, location.removeprefix("s3://"))
    return zarr.storage.LocalStore(location, read_only=read_only)


def _zarr_members(location: str) -> dict[str, Array]:
    import zarr

    root = zarr.open(zarr_store(location, read_only=True), mode="r")
    if isinstance(root, zarr.Array):
        return {FEATURES: root}
    # Zarr's own listing takes an S3 folder's marker for a member that holds itself, without end.
    arrays, groups = dict[str, Array](), [root]
    while groups:
        group = groups.pop()
        for name in paths.children(f"{location}/{group.path}"):
            if isinstance(member := group.get(name), zarr.Group):
                groups.append(member)
            elif member is not None:
                arrays[member.path] = member
    return dict(sorted(arrays.items()))
