"""These outputs show a query's neighbours: a line for each, or columns beside its prediction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lknn.index.searcher import SearchedBlock
from lknn.outputs.base import Computed, Output, nearest_distances
from lknn.outputs.stored import StoredColumn, unused_name
from lknn.reports.tally import FileTally, Tally


@dataclass(frozen=True)
class _ShowsNeighbors(Output):
    shown: tuple[StoredColumn, ...]  # with any id first

    @property
    def payload(self) -> tuple[str, ...]:
        return tuple(column.array for column in self.shown)

    def _named(self, prefix: str) -> dict[str, StoredColumn]:
        named: dict[str, StoredColumn] = {}
        for column in self.shown:
            name = f"{prefix}_{'id' if column.array == 'ids' else column.name}"
            named[unused_name(name, [*named, f"{prefix}_distance"])] = column
        return named


class NeighborList(_ShowsNeighbors):
    """This output of `lknn neighbors` lists each neighbour's rank, row id, columns and distance."""

    @property
    def kinds(self) -> dict[str, str]:
        return {name: column.kind for name, column in self._named("neighbor").items()}

    def compute(self, block: SearchedBlock) -> Computed:
        found, fetched, _ = block.result
        columns = {"rank": pa.array(found.ranks), "neighbor": pa.array(found.row_ids)}
        columns |= {name: c.values(fetched[c.array]) for name, c in self._named("neighbor").items()}
        tally = Tally(neighbors=len(found.row_ids))
        return Computed(columns | {"distance": pa.array(found.distances)}, tally, found.counts)

    def figures(self, tally: Tally, rows: FileTally, note: Callable[[str], None]) -> dict[str, Any]:
        return {"neighbors": tally.neighbors}


@dataclass(frozen=True)
class Explanation(_ShowsNeighbors):
    """This output of `--explain` gives a query's nearest rows, and says whether they are far."""

    count: int
    far_distance: float | None = None

    @property
    def depth(self) -> int:
        return self.count

    @property
    def values_per_query(self) -> float:
        return self.count * (1 + len(self.shown)) / 4

    @property
    def kinds(self) -> dict[str, str]:
        each = (self._named(f"neighbor_{rank + 1}") for rank in range(self.count))
        return {name: column.kind for named in each for name, column in named.items()}

    def compute(self, block: SearchedBlock) -> Computed:
        (found, fetched, _), nearest = block.result, nearest_distances(block)
        is_unknown = np.full(len(nearest), self.far_distance is None)
        columns = {"far": pa.array(nearest > (self.far_distance or 0), mask=is_unknown)}
        distinct, places = _distinct(found.row_ids)
        shown = {c: c.values(fetched[c.array][distinct]).take(places) for c in self.shown}
        for rank in range(self.count):
            prefix = f"neighbor_{rank + 1}"
            own = {prefix: pa.array(found.row_ids), f"{prefix}_distance": pa.array(found.distances)}
            own |= {name: shown[column] for name, column in self._named(prefix).items()}
            pairs = pa.array(found.starts[:-1] + rank, mask=found.counts <= rank)
            columns |= {name: values.take(pairs) for name, values in own.items()}
        return Computed(columns)


def _distinct(row_ids: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray]:
    """Pick one pair for each row, and give every pair's place among those picked.

    The rows of a small index are found many times over, and their text is converted only once.
    """
    if (rows := row_ids.max(initial=0) + 1) >= len(row_ids):
        return slice(None), np.arange(len(row_ids))
    picked = np.zeros(rows, np.int64)
    picked[row_ids] = np.arange(len(row_ids))
    return picked, row_ids
