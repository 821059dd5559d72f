"""Whether one job's queries go through the router, in memory and on a stored index alike."""

import functools
from dataclasses import dataclass

from lknn.index.planner import Costs, Planner
from lknn.learned.calibration import Calibration, check_size
from lknn.learned.router import Router


@dataclass(frozen=True)
class Chooser:
    """For `auto` or `learned`, the `engine` that was asked for, and a recall under 1."""

    planner: Planner
    costs: Costs
    router: Router
    calibration: Calibration
    engine: str
    k: int
    recall: float

    @functools.cached_property
    def stored_logit(self) -> float:
        """Give the threshold from the build's calibration, which the job's check starts from."""
        return self.calibration.threshold(self.recall, self.k)

    def router_pays(self, queries: int, scan_on_gpu: bool) -> bool:
        if self.engine == "learned":
            return True
        # The check and the audit search their samples exactly.
        spared = (queries - 2 * check_size(self.recall)) * self.costs.exact
        if spared <= 0 or (scan_on_gpu and self.planner.gpu_scans_outright()):
            return False
        return queries * self.cost(self.stored_logit) < spared

    def keeps_router(self, logit: float) -> bool:
        """At the threshold that the check has found."""
        return self.engine == "learned" or self.cost(logit) < self.costs.exact

    def cost(self, logit: float) -> float:
        return self.planner.learned_cost(self.router, self.calibration, logit, self.k)
