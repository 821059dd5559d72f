"""A scan reads a shard in parts, which are runs of consecutive cells, and follows routes there."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from lknn.kernels.distances import Rows

Codes = TypeVar("Codes")
RUN_ROWS = 64


class Route(NamedTuple):
    """A route says which queries visit which cells.

    Bit b of `visits[c, w]` sends query `queries[w * LANES + b]` to cell `first_cell + c`.
    """

    first_cell: int
    queries: np.ndarray
    visits: np.ndarray
    is_first: bool = False  # Each query visits only its best cell, and may have no cut-off yet.


class Reads(NamedTuple):
    """These masks say what a scan has read of a part. A run is RUN_ROWS consecutive rows."""

    cells: np.ndarray  # whose blocks were read
    coded_runs: np.ndarray  # whose codes were, if those are kept by row
    runs: np.ndarray  # whose true rows were


@dataclass(frozen=True)
class Part(Generic[Codes]):
    """A part has the rows of a shard's cells from `first_cell` on, and one kind of their codes.

    Arrays that are mapped from files are checked only when they have been used. So a scan marks
    what it reads, for `after_use`. That raises an error at any damage, and may give the pages'
    memory back.
    """

    rows: Rows
    codes: Codes
    first_cell: int = 0
    after_use: Callable[[Reads], None] = lambda reads: None

    @property
    def cells(self) -> int:
        return len(self.rows.cell_starts) - 1

    @contextlib.contextmanager
    def reading(self) -> Iterator[Reads]:
        """Yield empty masks for a kernel to mark, and call `after_use` with them."""
        runs = np.zeros((2, -(-len(self.rows.values) // RUN_ROWS)), bool)
        yield (reads := Reads(np.zeros(self.cells, bool), *runs))
        self.after_use(reads)


def routes_by_part(
    parts: Sequence[Part[Codes]], routes: Iterable[Route]
) -> Iterator[tuple[int, Route]]:
    """Cut routes at the edges of the parts, and yield each piece with the position of its part.

    A piece counts cells from its part's first. Cells that no part has are left out.
    """
    for route in routes:
        for at, part in enumerate(parts):
            offset = route.first_cell - part.first_cell
            if len(own := route.visits[max(-offset, 0) : max(part.cells - offset, 0)]):
                yield at, route._replace(first_cell=max(offset, 0), visits=own)
