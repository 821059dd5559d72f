"""A router reaches rows that were added after it was fitted, by way of the cells that it knows.

Each cell of a later segment has a *host*, which is the router's best cell for each of its rows. A
query visits the cell whenever it visits the host. So the router and its calibration stay as they
are, and a query that equals an added row always finds it.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from lknn.kernels.parts import Route
from lknn.learned.router import Choice, Logits, Router


@dataclass(frozen=True, kw_only=True)
class HostingRouter(Router):
    """This router also has cells beyond those that it scores, which are numbered after them."""

    hosts: np.ndarray  # of each of those cells

    @classmethod
    def of(cls, router: Router, hosts: np.ndarray) -> "HostingRouter":
        return cls(**_own_fields(router), hosts=hosts)

    @property
    def cells(self) -> int:
        return len(self.cell_sizes) + len(self.hosts)

    def route(
        self, points: np.ndarray, threshold: Logits, at_least: int, cells: range | None = None
    ) -> Iterator[Choice]:
        """Yield the routes of `Router.route`, and before each those to the cells that it hosts."""
        scored = len(self.cell_sizes)
        cells = None if cells is None or cells.stop > scored else cells
        for choice in super().route(points, threshold, at_least, cells):
            first, which, visits, _ = choice.route
            for start, stop in self._ascending_runs:
                low, high = start + self.hosts[start:stop].searchsorted(
                    [first, first + len(visits)]
                )
                if low < high:
                    own = visits[self.hosts[low:high] - first]
                    yield Choice(Route(scored + int(low), which, own), None)
            yield choice

    def needed(self, points: np.ndarray, cells: np.ndarray) -> np.ndarray:
        return super().needed(points, self._scored_as[cells])

    def favouring(self, eligible: np.ndarray) -> Router:
        """Count each cell's eligible rows as its host's, and return a router with no hosts."""
        return Router(**_own_fields(self)).favouring(np.bincount(self._scored_as, eligible))

    @functools.cached_property
    def _scored_as(self) -> np.ndarray:
        return np.r_[np.arange(len(self.cell_sizes)), self.hosts]

    @functools.cached_property
    def _ascending_runs(self) -> list[tuple[int, int]]:
        """Cut the hosted cells where a new segment starts. Its cells are in their hosts' order."""
        edges = np.flatnonzero(np.diff(self.hosts) < 0) + 1
        return list(itertools.pairwise([0, *edges.tolist(), len(self.hosts)]))


def _own_fields(router: Router) -> dict[str, Any]:
    return {field.name: getattr(router, field.name) for field in fields(Router)}
