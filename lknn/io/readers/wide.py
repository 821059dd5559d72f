"""The lines of a wide table of numbers are read as one matrix, and not column by column."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lknn.kernels.text import Cells, split_cells

FEWEST_COLUMNS = 32
_MOST_OTHER_COLUMNS = 8  # such as a label and an id, each of which is cut out as text


class WideColumns(Mapping[int, pa.Array]):
    """These are some lines' columns. Each can be had as text, and the plain ones as a matrix."""

    def __init__(self, block: bytes, cells: Cells, positions: Sequence[int]) -> None:
        self._positions, self._cells = positions, cells
        # Each of these texts ends with its cell's delimiter.
        buffers = pa.py_buffer(cells.starts), pa.py_buffer(block)
        self._texts = pa.StringArray.from_buffers(cells.numbers.size, *buffers)
        self.is_plain, self.rows = cells.is_plain, len(cells.numbers)

    @classmethod
    def of(
        cls,
        block: bytes,
        delimiter: str,
        width: int,
        positions: Sequence[int],
        numbers: Collection[int],
    ) -> "WideColumns | None":
        """Split a block of whole lines, or return None if it needs a reader that knows more.

        That is so if it has quotes, a line of another width or of empty cells, many columns of
        other text, or any such column among `numbers`.
        """
        if b'"' in block or delimiter not in ",;\t|":
            return None
        cells = split_cells(block, ord(delimiter), block.count(b"\n"), width)
        if cells is None or (~cells.is_plain).sum() > _MOST_OTHER_COLUMNS:
            return None
        first = cells.numbers[:, cells.is_plain.argmax()]
        may_be_blank = np.isnan(cells.numbers[np.isnan(first)][:, cells.is_plain]).all(axis=1).any()
        suits = cells.is_plain[list(numbers)].all() and not may_be_blank
        return cls(block, cells, positions) if suits else None

    def matrix(self, positions: Sequence[int]) -> np.ndarray:
        """Give some plain columns as (rows, columns) float64, with NaN for an empty cell."""
        return self._cells.numbers.take(positions, axis=1)

    def __getitem__(self, position: int) -> pa.Array:
        texts = self._texts.take(np.arange(position, len(self._texts), len(self.is_plain)))
        return pc.utf8_slice_codeunits(texts, 0, -1)

    def __iter__(self) -> Iterator[int]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)
