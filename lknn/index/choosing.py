"""Whether one job's queries go through the router, in memory and on a stored index alike."""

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

    def stored_threshold(self, queries: int, scan_on_gpu: bool) -> float | None:
        """The logit for the job's check to start from; None if exact search is the quicker."""
        if self.engine == "learned":
            return self.calibration.threshold(self.recall, self.k)
        # The check and the audit search their samples exactly.
        spared = (queries - 2 * check_size(self.recall)) * self.costs.exact
        if spared <= 0 or (scan_on_gpu and self.planner.gpu_scans_outright()):
            return None
        logit = self.calibration.threshold(self.recall, self.k)
        return logit if queries * self.cost(logit) < spared else None

    def keeps_router(self, logit: float) -> bool:
        """At the threshold that the check has found."""
        return self.engine == "learned" or self.cost(logit) < self.costs.exact

    def cost(self, logit: float) -> float:
        return self.planner.learned_cost(self.router, self.calibration, logit, self.k)
