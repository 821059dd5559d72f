"""This module reads the sparse matrices that `scipy.sparse.save_npz` writes."""

import functools
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from lknn.io.readers.npy import NpyArray
from lknn.kernels.sparse_rows import SparseRows

PARTS = {"format", "shape", "data", "indices", "indptr", "row", "col", "coords", "offsets"}


def holds_sparse(members: Mapping[str, NpyArray]) -> bool:
    """Say whether an archive has a sparse matrix. One that was saved by hand may lack `format`."""
    return {"shape", "data"} <= members.keys() and bool({"format", "indptr"} & members.keys())


class SparseArray:
    """This gives `SparseRows` when it is sliced, and `stored` counts its values.

    A matrix in CSR form is read a slice at a time. No other has its rows in order, so any other is
    loaded whole.
    """

    def __init__(
        self, stream: IO[bytes], archive: zipfile.ZipFile, members: Mapping[str, NpyArray]
    ) -> None:
        def small(name: str) -> Any:
            with archive.open(f"{name}.npy") as member:
                return np.lib.format.read_array(member)

        self._stream, self._members = stream, members
        self._is_csr = "format" not in members or small("format").astype(str) == "csr"
        self.shape, self.dtype = tuple(small("shape").tolist()), members["data"].dtype
        self.stored = int(np.prod(members["data"].shape))
        if len(self.shape) != 2:
            raise ValueError(f"its sparse array has the shape {self.shape}, and not rows")
        if self._is_csr and members["indptr"].shape != (self.shape[0] + 1,):
            raise ValueError("its indptr does not have an entry for each row")
        self._next_row, self._next_entry = -1, np.zeros(1, np.int64)

    @functools.cached_property
    def _whole(self) -> SparseRows:
        from scipy.sparse import load_npz

        self._stream.seek(0)
        return SparseRows.of(load_npz(self._stream))

    def __getitem__(self, rows: slice) -> SparseRows:
        if not self._is_csr:
            return self._whole[rows]
        from scipy.sparse import csr_array

        (start, stop, _), pointers = rows.indices(self.shape[0]), self._members["indptr"]
        # A step back, even by one entry, would decompress the member again from its start.
        first = self._next_entry if start == self._next_row else pointers[start : start + 1]
        starts = np.r_[first, pointers[start + 1 : stop + 1]]
        self._next_row, self._next_entry = stop, starts[-1:]
        values, columns = (self._members[n][starts[0] : starts[-1]] for n in ("data", "indices"))
        values = values.astype(np.result_type(values, np.float32))
        return SparseRows.of(
            csr_array((values, columns, starts - starts[0]), (stop - start, self.shape[1]))
        )
