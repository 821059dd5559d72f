"""This module decides, from counted work, when an index's segments must be merged.

Deleted rows are still scanned, and each further segment adds a small cell to every visit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lknn.index.choosing import Chooser
from lknn.index.planner import Costs, Planner

MOST_SLOWDOWN, _MERGED_SLOWDOWN = 1.25, 1.18
_MOST_SEGMENTS = 8
_CELL_EXTRA = 64  # Beyond its own rows and a visit, a small cell costs as much as so many rows.
_HANDLING = 3000  # nanoseconds to read a query and write its result, which no upkeep changes
_START_UP = 100_000  # and a query's share of those that a small job takes to start
_TREE_SEGMENT = 0.1  # what a segment adds to a kd-tree's search, which descends it apart


class Segment(NamedTuple):
    rows: int  # deleted or not
    live: int
    cells: int


@dataclass(frozen=True)
class Upkeep:
    """This estimates how much slower an index has become than a fresh one of the same rows."""

    planner: Planner
    costs: Costs
    k: int
    chooser: Chooser | None  # None if its searches are exact
    # How many times as many rows a row's own cell holds as it would if the added ones were spread
    # like the first segment's. Drifted rows pile up in a few hosts, where queries like them go too.
    crowding: float = 1.0

    def slowdown(self, segments: Sequence[Segment]) -> float:
        """Give the worse of the ratios for a routed search and for a small job's exact one."""
        first, (rows, live, cells) = segments[0], map(sum, zip(*segments, strict=True))
        # A fresh index's cells grow in size, and in number, as the square root of its rows.
        chooser, growth = self.chooser, math.sqrt(live / first.rows)
        fixed = _START_UP if chooser else 0  # With a router, only small jobs are exact.
        padded = rows + (cells - first.cells) * _CELL_EXTRA
        exact = (fixed + self._cost(padded, cells)) / (
            fixed + self._cost(live, first.cells * growth)
        )
        if self.costs.engine == "kdtree":
            exact = (1 + _TREE_SEGMENT * (len(segments) - 1)) * math.sqrt(rows / live)
        if chooser is None:
            return exact
        scanned, visited = chooser.calibration.work(chooser.stored_logit, chooser.short)
        further = visited * (cells / first.cells - 1)
        now = scanned * rows / first.rows * self.crowding + further * _CELL_EXTRA, visited + further
        return max(
            exact, self._cost(*now, chooser) / self._cost(scanned * growth, visited, chooser)
        )

    def first_to_merge(self, segments: Sequence[Segment]) -> int | None:
        """Return the first of the last segments that must become one, or None if none must.

        A merge must leave room for some more changes. It takes in each segment that is no larger
        than the later ones together, so that a row is rewritten few times. Zero means them all.
        """
        if len(segments) <= _MOST_SEGMENTS and self.slowdown(segments) <= MOST_SLOWDOWN:
            return None
        for first in range(min(len(segments), _MOST_SEGMENTS) - 1, 0, -1):
            _, live, cells = map(sum, zip(*segments[first:], strict=True))
            merged = [*segments[:first], Segment(live, live, min(cells, segments[0].cells))]
            is_settled = first == 1 or segments[first - 1].live > live
            if is_settled and self.slowdown(merged) <= _MERGED_SLOWDOWN:
                return first
        return 0

    def _cost(self, rows: float, cells: float, chooser: Chooser | None = None) -> float:
        routing, short = (chooser.routing, chooser.short) if chooser else (0, None)
        return _HANDLING + self.planner.learned_cost(
            self.costs, routing, (rows, cells), self.k, short
        )
