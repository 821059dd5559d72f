"""Wide rows that are mostly zeros are kept as their other values alone, in compressed rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lknn.errors import InputError
from lknn.kernels.columns import as_floats
from lknn.kernels.jit import kernel, plain
from lknn.kernels.simd import I32, I64, Array, Code, Value, Variable, vectorized
from lknn.limits import MAX_COLUMNS, MAX_SPARSE_COLUMNS

# The dense scan is the quicker up to so many columns, or so many for each value that is not zero.
_ALWAYS_DENSE, _COLUMNS_PER_VALUE = 128, 16
_LANES, _LONGEST_RANKED = 16, 1024


def stays_sparse(width: int, stored: float) -> bool:
    """Say whether rows that have `stored` nonzero values each, on average, are best kept sparse."""
    return width > min(max(_ALWAYS_DENSE, _COLUMNS_PER_VALUE * stored), MAX_COLUMNS)


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Row i has `values[starts[i]:starts[i + 1]]`, none zero, in the ascending `columns` there.

    It can be measured, indexed by rows and passed to `np.concatenate` as a (rows, width) array can.
    So code that only moves rows about takes either, though its annotations name an array. Rows
    from LIBSVM text, which has no width, may have columns past that of their index.
    """

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    width: int

    @classmethod
    def of(cls, matrix: Any) -> Any:
        """Copy a dense array, or any of SciPy's sparse ones. Values in one place are added up."""
        if isinstance(matrix, cls):
            return matrix
        from scipy.sparse import csr_array  # A job on dense rows is spared this import.

        if matrix.shape[1] > MAX_SPARSE_COLUMNS:
            raise InputError(f"Sparse rows may have at most {MAX_SPARSE_COLUMNS:,} columns.")
        given = csr_array(as_floats(matrix) if isinstance(matrix, np.ndarray) else matrix)
        given.check_format()  # The kernels trust these arrays.
        arrays = (
            plain(given.indptr, np.int64),
            plain(given.indices, np.int32),
            as_floats(given.data),
        )
        if (ordered := None if given.has_sorted_indices else _sorted_rows(*arrays)) is None:
            given = csr_array((arrays[2], given.indices, given.indptr), given.shape, copy=True)
            given.sum_duplicates()
            ordered = plain(given.indices, np.int32), given.data
        rows = cls(given.indptr.astype(np.int64), *ordered, given.shape[1])
        return rows.keep(rows.values != 0)

    @classmethod
    def joined(cls, parts: Sequence["SparseRows"]) -> "SparseRows":
        if len(parts) == 1:
            return parts[0]
        counts, columns, values = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("counts", "columns", "values")
        )
        return cls(np.r_[0, np.cumsum(counts)], columns, values, parts[0].width)

    def __array_function__(self, function: Any, _: Any, given: Any, __: Any) -> Any:
        return self.joined(*given) if function is np.concatenate else NotImplemented

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: slice | np.ndarray) -> "SparseRows":
        """Take a run of rows without copying it, or copy those at some positions or in a mask."""
        entries: slice | np.ndarray
        if isinstance(rows, slice):
            run = range(len(self))[rows]
            starts = self.starts[run.start : run.start + len(run) + 1]
            entries, starts = slice(starts[0], starts[-1]), starts - starts[0]
        else:
            firsts = self.starts[:-1][rows]
            starts = np.r_[0, np.cumsum(counts := self.starts[1:][rows] - firsts)]
            entries = np.repeat(firsts - starts[:-1], counts) + np.arange(starts[-1])
        return SparseRows(starts, self.columns[entries], self.values[entries], self.width)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.columns.nbytes + self.values.nbytes

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def entry_rows(self) -> np.ndarray:
        """Give the row of each stored value."""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.counts)

    def keep(self, wanted: np.ndarray) -> Any:
        """Make zeros of the stored values outside a mask."""
        if wanted.all():
            return self
        starts = np.r_[0, np.cumsum(wanted)][self.starts]
        return SparseRows(starts, self.columns[wanted], self.values[wanted], self.width)


def as_dense(rows: np.ndarray | SparseRows) -> np.ndarray:
    """Give rows of either kind as a C-ordered array."""
    if not isinstance(rows, SparseRows):
        return np.ascontiguousarray(rows)
    dense = np.zeros(rows.shape, rows.dtype)
    dense[rows.entry_rows, rows.columns] = rows.values
    return dense


def _sorted_rows(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Sort each row by column, or give None if any is long or has a column twice.

    TF-IDF leaves rows unsorted, and SciPy takes longer to sort them than a query takes.
    """
    if np.diff(starts).max() > _LONGEST_RANKED:
        return None
    out, repeats = (np.empty_like(columns), np.empty_like(values)), np.zeros(1, bool)
    _place_by_rank(starts, np.r_[columns, np.zeros(_LANES, np.int32)], values, *out, repeats)
    return None if repeats[0] else out


@vectorized(I64)
def _count_lower(code: Code, columns: Array, start: Value, stop: Value, own: Value) -> Value:
    """Count those of `columns[start:stop]` that are under `own`. The array has lanes to spare."""
    count = Variable(code.constant(0, I32))
    with code.loop(start, stop, _LANES) as at:
        is_inside = code.vector(range(_LANES), I32).compare("<", (stop - at).to(I32))
        is_lower = columns.load(at, _LANES).compare("<", own) & is_inside
        count.value = count.value + is_lower.mask().call("llvm.ctpop")
    return count.value.to(I64)


@kernel
def _place_by_rank(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    out_columns: np.ndarray,
    out_values: np.ndarray,
    repeats: np.ndarray,
) -> None:
    for row in range(len(starts) - 1):
        start, stop, ranks = starts[row], starts[row + 1], 0
        for entry in range(start, stop):
            rank = _count_lower(columns, start, stop, columns[np.uint64(entry)])
            out_columns[np.uint64(start + rank)] = columns[np.uint64(entry)]
            out_values[np.uint64(start + rank)] = values[np.uint64(entry)]
            ranks += rank
        # Equal columns share a rank, which makes the ranks' sum too small.
        repeats[0] |= 2 * ranks != (stop - start) * (stop - start - 1)
