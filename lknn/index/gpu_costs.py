"""These are the planner's costs on a GPU, in nanoseconds of one H100 and the threads that feed it.

They were fitted at k = 10, on 64 and 128 columns. `make gpu-check` sets each beside what it
measures.
"""

from dataclasses import dataclass

_BATCH = 8e6  # for launching a search's few hundred kernels, however few its queries
CHECK = 3e8  # for the check's and the audit's work on CPUs, which a GPU does not shorten


@dataclass(frozen=True)
class GpuCosts:
    """This is the cost model for an index of one shape. Unlike a CPU, a GPU skips no cell."""

    rows: int
    width: int

    @property
    def loading(self) -> float:
        """Estimate the cost of reading the rows, copying them to the GPU and rounding them."""
        return self.rows * self.width * 3.0

    def scan(self, k: int, queries: int) -> float:
        """Estimate the whole cost of scanning every row for some queries."""
        return _BATCH + queries * self.query(k, self.rows, 0, 0)

    def query(self, k: int, rows: float, cells: float, routing: int) -> float:
        """Estimate a query's `routing` multiplications, its scan, and its choice of k rows."""
        scanning = rows * (2e-4 + 3e-6 * self.width) + cells * (1 + 0.01 * self.width)
        choosing = (k + 8) * (8 + 0.03 * self.width) + self.width * 0.5
        return routing * 4e-4 + scanning + choosing
