"""A GPU takes a shard's rows from a `RowSource`, so that main memory need not hold them too."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from lknn.kernels.distances import Rows


class RowSource(NamedTuple):
    """`read` yields the values and the row ids at a span of positions, in consecutive runs."""

    outline: Rows  # This has no rows, but their type, their width and their cells' starts.
    read: Callable[[range], Iterable[tuple[np.ndarray, np.ndarray]]]

    @classmethod
    def of(cls, rows: Rows) -> "RowSource":
        """Wrap rows that are in memory."""
        return cls(
            rows._replace(values=rows.values[:0], row_ids=rows.row_ids[:0]),
            lambda span: [
                (rows.values[span.start : span.stop], rows.row_ids[span.start : span.stop])
            ],
        )

    @property
    def positions(self) -> range:
        return range(self.outline.cell_starts[-1])
