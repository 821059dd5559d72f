"""This module reads ranges of rows from arrays of plain bytes: .npy, .npz members and .fvecs."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO

import numpy as np

from lknn.errors import InputError

VECS_TYPES = {".fvecs": "<f4", ".bvecs": "u1", ".ivecs": "<i4"}


def _cut_short(where: str) -> InputError:
    return InputError(f"{where} is cut short: it ends inside its data. Save or copy it again.")


def _read(stream: IO[bytes], offset: int, count: int, dtype: np.dtype, where: str) -> np.ndarray:
    stream.seek(offset)
    data = np.empty(count * dtype.itemsize, np.uint8)
    if stream.readinto(data.data) < len(data):  # type: ignore[attr-defined]
        raise _cut_short(where)
    return data.view(dtype)


class NpyArray:
    """This is an .npy file or .npz member that reads only the rows for which it is sliced.

    `where` names it in messages, and `size` is its length in bytes.
    """

    def __init__(self, where: str, stream: IO[bytes], size: int, cleanup: ExitStack) -> None:
        self._where = where
        self._stream = stream
        self._cleanup = cleanup
        read_header: Callable = (
            np.lib.format.read_array_header_1_0
            if np.lib.format.read_magic(stream) == (1, 0)
            else np.lib.format.read_array_header_2_0
        )
        self.shape, self._by_column, self.dtype = read_header(stream)
        self._offset = stream.tell()
        needed = self._offset + math.prod(self.shape) * self.dtype.itemsize
        if size < needed and not self.dtype.hasobject:
            raise _cut_short(where)
        if size > needed and not self.dtype.hasobject:
            raise InputError(
                f"{where} goes on past the end of its array, as when several are saved to one "
                "file. Save each as a file of its own, or join them first."
            )

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self.dtype.hasobject:
            raise InputError(
                f"{self._where} holds pickled Python objects, which lknn never loads. "
                "Save it again after .astype(str) for text or .astype(float) for numbers."
            )
        start, stop, _ = rows.indices(self.shape[0])
        count, width = stop - start, math.prod(self.shape[1:])
        if not self._by_column:
            return self._values(start * width, count * width).reshape(count, *self.shape[1:])
        self._make_seekable()
        columns = [self._values(at * self.shape[0] + start, count) for at in range(width)]
        return np.concatenate(columns).reshape(count, *self.shape[1:], order="F")

    def offset_of(self, row: int) -> int | None:
        """Give the byte at which a row begins, if the rows are whole and need no converting."""
        if self._by_column or self.dtype not in (np.float32, np.float64, np.uint8, np.int8):
            return None
        return self._offset + row * math.prod(self.shape[1:]) * self.dtype.itemsize

    def _make_seekable(self) -> None:
        """Unpack a zip member to disk once, because each seek back would decompress it again."""
        if isinstance(self._stream, zipfile.ZipExtFile):
            unpacked = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._stream.seek(0)
            shutil.copyfileobj(self._stream, unpacked)
            self._stream = unpacked

    def _values(self, first: int, count: int) -> np.ndarray:
        offset = self._offset + first * self.dtype.itemsize
        return _read(self._stream, offset, count, self.dtype, self._where)


class VecsArray:
    """This is an .fvecs, .bvecs or .ivecs file. Each row is an int32 length, then its values."""

    def __init__(self, location: str, stream: IO[bytes], size: int, suffix: str) -> None:
        self._location = location
        self._stream = stream
        self.dtype = np.dtype(VECS_TYPES[suffix])
        width = int(_read(stream, 0, 1, np.dtype("<i4"), location)[0])
        row_bytes = 4 + width * self.dtype.itemsize
        if width <= 0 or size % row_bytes:
            raise InputError(
                f"{location}: its {size:,} bytes are not a whole number of vectors of length "
                f"{width}. It is cut short, or its vectors differ in length. Save it again."
            )
        self._row = np.dtype([("length", "<i4"), ("values", self.dtype, (width,))])
        self.shape = (size // row_bytes, width)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        offset = start * self._row.itemsize
        records = _read(self._stream, offset, stop - start, self._row, self._location)
        uneven = np.flatnonzero(records["length"] != self.shape[1])
        if len(uneven):
            raise InputError(
                f"{self._location}, row {start + uneven[0]}: the vector has "
                f"{records['length'][uneven[0]]} numbers, but the first has {self.shape[1]}. "
                "All vectors must be of one length."
            )
        return records["values"]
