"""A `Chooser` decides how one job's queries are searched: exactly, or routed and by which code."""

import functools
import math
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from lknn.index import gpu_costs
from lknn.index.planner import Costs, Planner
from lknn.index.selection import Selection
from lknn.learned.calibration import (
    CHECK_MARGIN,
    Calibration,
    ShortScan,
    check_size,
    entries_per_row,
)

_SIGNS_SHARE = 0.35  # of the misses that a recall allows, which the signs make at the very worst
# A sample of under CHECK_MARGIN ** 2 / (1 - recall) queries cannot vouch for the recall even with
# no miss, and the job would then be searched exactly. So a check takes at least this multiple.
_CHECK_ROOM = 1.9
# Among a share s of the rows a query's neighbours lie farther off, and its route holds about s to
# this power times as many rows.
_FILTERED_GROWTH = -0.5
_SURELY_ROUTED = 1 / 16  # of the rows, if the learned engine is asked for


@dataclass(frozen=True)
class Chooser:
    """It compares the estimated costs of the ways to search, for a recall under 1.

    `engine` is the one that was asked for, `auto` or `learned`. The latter always gets the router.
    A search `on_gpu` has that device's costs, and no use for short codes.
    """

    planner: Planner
    costs: Costs
    routing: int  # the router's multiplications for a query
    calibration: Calibration
    engine: str
    k: int
    recall: float
    on_gpu: bool = False
    # Under a filter only these keys are routed, and such a query has about this share of the rows.
    routed_keys: tuple[int, ...] | None = None
    share: float = 1.0

    def under(self, selection: Selection | None) -> "Chooser":
        """Decide which keys of a filter have so many rows that routing beats scanning them all."""
        if selection is None:
            return self
        shares, cost = selection.key_rows / self.planner.rows, self.cost(self.stored_logit)
        pays = cost * shares**_FILTERED_GROWTH < self.costs.exact * shares
        pays |= (self.engine == "learned") & (shares >= _SURELY_ROUTED)
        share = float(np.average(shares[pays], weights=shares[pays])) if pays.any() else 1.0
        return replace(self, routed_keys=tuple(selection.keys[pays].tolist()), share=share)

    @property
    def exact_cost(self) -> float:
        if self.on_gpu:
            return self.planner.gpu.query(self.k, self.planner.rows, 0, 0)
        return self.costs.exact * self.share

    @functools.cached_property
    def _cheapest(self) -> tuple[ShortScan | None, float]:
        """Find the way to scan that reaches the recall with least work, and its threshold."""
        ways: list[ShortScan | None] = [None]
        if self.calibration.estimates is not None and self.recall < 1 and not self.on_gpu:
            margin = NormalDist().inv_cdf(1 - _SIGNS_SHARE * min(1 - self.recall, 0.1))
            ways += [ShortScan(margin, guests) for guests in (False, True)]
        plans = [(way, self.calibration.threshold(self.recall, self.k, way)) for way in ways]
        return min(plans, key=lambda plan: self._cost(*plan))

    @property
    def short(self) -> ShortScan | None:
        """Return the settings of the scan on short codes, or None if the exact one is quicker."""
        return self._cheapest[0]

    @property
    def stored_logit(self) -> float:
        """Return the threshold from the build's calibration, which the job's check starts from."""
        return self._cheapest[1]

    @functools.cached_property
    def truth(self) -> tuple[ShortScan | None, float]:
        """Say how the check scans all the rows for true neighbours, and what that costs a query."""
        planner, exact = self.planner, (None, self.exact_cost if self.on_gpu else self.costs.exact)
        if self.short is None:
            return exact
        wide = ShortScan(self.short.margin)
        cost = planner.short_cost(self.costs, planner.rows, planner.cells, self.k, wide)
        return (wide, cost) if cost < self.costs.exact else exact

    def check_size(self, queries: int) -> int:
        """Choose how many of a job's queries to check, so that the whole job costs least.

        A smaller sample vouches for the recall just as surely, but only at a lower threshold.
        """

        def total(size: int) -> float:
            logit = self.calibration.threshold(self.recall, self.k, self.short, size)
            return size * self.truth[1] + queries * self.cost(min(logit, self.stored_logit))

        full = check_size(self.recall)
        least = np.clip(_CHECK_ROOM * CHECK_MARGIN**2 / (1 - self.recall), full / 8, full)
        return min(np.geomspace(least, full, 4).round().astype(int).tolist(), key=total)

    def router_pays(self, queries: int) -> bool:
        """Say whether routing this many queries at the stored threshold beats exact search."""
        return self.engine == "learned" or self.routed_job(queries) < queries * self.exact_cost

    def routed_job(self, queries: int, logit: float | None = None) -> float:
        """Estimate a whole routed job, with the exact samples of its check and its audit."""
        each = self.cost(self.stored_logit if logit is None else logit)
        samples = 2 * check_size(self.recall) * self.exact_cost + gpu_costs.CHECK * self.on_gpu
        return queries * each * self.share**_FILTERED_GROWTH + samples

    def keeps_router(self, logit: float) -> bool:
        """Say whether the router is still worth using at the threshold that the check found."""
        return self.engine == "learned" or self.cost(logit) < self.exact_cost

    def cost(self, logit: float) -> float:
        """Estimate the nanoseconds that a learned search takes for a query at this threshold."""
        return self._cost(self.short, logit)

    def _cost(self, short: ShortScan | None, logit: float) -> float:
        planner = self.planner
        everything = planner.rows * entries_per_row(short), planner.cells
        work = self.calibration.work(logit, short) if logit > -math.inf else everything
        if self.on_gpu:
            return planner.gpu.query(self.k, work[0], work[1], self.routing)
        return planner.learned_cost(self.costs, self.routing, work, self.k, short)
