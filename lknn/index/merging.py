"""This module decides, from counted work, when an index's segments must be merged.

Deleted rows are still scanned, and each further segment adds a small cell to every visit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lknn.index.choosing import Chooser
from lknn.index.planner import Costs, Planner
from lknn.kernels.simd import LANES

MOST_SLOWDOWN = 1.2
MOST_SEGMENTS = 8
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
        first, (rows, live, cells) = segments[0], map(sum, zip(*segments, strict=True))
        chooser, growth = self.chooser, live / first.rows
        if chooser is None and self.costs.engine == "kdtree":
            return (1 + _TREE_SEGMENT * (len(segments) - 1)) * math.sqrt(rows / live)
        if chooser is None:
            return self._cost(rows, cells) / self._cost(live, first.cells * math.sqrt(growth))
        scanned, visited = chooser.calibration.work(chooser.stored_logit, chooser.short)
        further = visited * (cells / first.cells - 1)
        # A small cell is scanned in whole blocks, and a fresh index's cells grow as a square root.
        now = scanned * rows / first.rows * self.crowding + further * LANES, visited + further
        return self._cost(*now) / self._cost(scanned * max(math.sqrt(growth), growth / 2), visited)

    def first_to_merge(self, segments: Sequence[Segment]) -> int | None:
        """Return the first of the last segments that must become one, or None if none must.

        A segment is merged with the later ones only if it is no larger than they are, or if nothing
        less will do. So a row is rewritten few times. Zero means the whole index.
        """
        if len(segments) <= MOST_SEGMENTS and self.slowdown(segments) <= MOST_SLOWDOWN:
            return None
        for first in range(len(segments) - 1, 0, -1):
            _, live, cells = map(sum, zip(*segments[first:], strict=True))
            merged = [*segments[:first], Segment(live, live, min(cells, segments[0].cells))]
            is_settled = first == 1 or segments[first - 1].live > live
            if (
                is_settled
                and len(merged) <= MOST_SEGMENTS
                and self.slowdown(merged) <= MOST_SLOWDOWN
            ):
                return first
        return 0

    def _cost(self, rows: float, cells: float) -> float:
        routing, short = (self.chooser.routing, self.chooser.short) if self.chooser else (0, None)
        return self.planner.learned_cost(self.costs, routing, (rows, cells), self.k, short)
