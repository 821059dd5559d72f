"""This module reads the sparse matrices that `scipy.sparse.save_npz` writes."""

import functools
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from lknn.io.readers.npy import NpyArray
from lknn.io.records import BATCH_STORED
from lknn.kernels.sparse_rows import SparseRows

CSR_PARTS = {"format", "shape", "data", "indices", "indptr"}
_OTHER_PARTS = {"row", "col", "coords", "offsets"}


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
        self.parts = CSR_PARTS if self._is_csr else CSR_PARTS | _OTHER_PARTS
        self._held = 0, np.zeros(0, np.int64)  # a row, and the starts that have been read from it

    @functools.cached_property
    def _whole(self) -> SparseRows:
        from scipy.sparse import load_npz

        self._stream.seek(0)
        return SparseRows.of(load_npz(self._stream))

    def _starts(self, start: int, stop: int) -> np.ndarray:
        """Give where each of some rows begins among the values, and where the last ends."""
        if not self._is_csr:
            return self._whole.starts[start : stop + 1]
        # A step back, even by one entry, would decompress the member again from its start.
        first, held = self._held
        held = held[start - first :] if start >= first else held[:0]
        if len(held) <= stop - start:
            held = np.r_[held, self._members["indptr"][start + len(held) : stop + 1]]
        self._held = start, held
        return held[: stop - start + 1]

    def run_end(self, start: int, stop: int) -> int:
        """Say where, up to `stop`, the rows from `start` on come to fill a batch."""
        starts = self._starts(start, stop)
        return min(start + max(int(starts.searchsorted(starts[0] + BATCH_STORED)), 1), stop)

    def __getitem__(self, rows: slice) -> SparseRows:
        if not self._is_csr:
            return self._whole[rows]
        from scipy.sparse import csr_array

        starts = self._starts(*rows.indices(self.shape[0])[:2])
        values, columns = (self._members[n][starts[0] : starts[-1]] for n in ("data", "indices"))
        parts = values.astype(np.result_type(values, np.float32)), columns, starts - starts[0]
        return SparseRows.of(csr_array(parts, (len(starts) - 1, self.shape[1])))
