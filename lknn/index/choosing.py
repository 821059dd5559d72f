"""A `Chooser` decides whether one job's queries go through the router or are searched exactly."""

import functools
from dataclasses import dataclass

from lknn.index.planner import Costs, Planner
from lknn.learned.calibration import Calibration, check_size
from lknn.learned.router import Router


@dataclass(frozen=True)
class Chooser:
    """It compares the estimated costs of learned and exact search, for a recall under 1.

    `engine` is the one that was asked for, `auto` or `learned`. The latter always gets the router.
    """

    planner: Planner
    costs: Costs
    router: Router
    calibration: Calibration
    engine: str
    k: int
    recall: float

    @functools.cached_property
    def stored_logit(self) -> float:
        """Return the threshold from the build's calibration, which the job's check starts from."""
        return self.calibration.threshold(self.recall, self.k)

    def router_pays(self, queries: int, scan_on_gpu: bool) -> bool:
        """Say whether routing this many queries at the stored threshold beats exact search."""
        if self.engine == "learned":
            return True
        # The check and the audit search their samples exactly.
        spared = (queries - 2 * check_size(self.recall)) * self.costs.exact
        if spared <= 0 or (scan_on_gpu and self.planner.gpu_scans_outright()):
            return False
        return queries * self.cost(self.stored_logit) < spared

    def keeps_router(self, logit: float) -> bool:
        """Say whether the router is still worth using at the threshold that the check found."""
        return self.engine == "learned" or self.cost(logit) < self.costs.exact

    def cost(self, logit: float) -> float:
        """Estimate the nanoseconds that a learned search takes for a query at this threshold."""
        return self.planner.learned_cost(self.router, self.calibration, logit, self.k)
