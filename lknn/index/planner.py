"""The planner estimates what each engine costs from counted work.

It never reads a clock, so runs repeat. Costs are in nanoseconds a query on the machine of
docs/performance.md, but only their ratios matter.
"""

import math
from dataclasses import dataclass

import numpy as np

from lknn.errors import InputError
from lknn.index.cells import TREE_COLUMNS
from lknn.index.codes import LEADING, SIGNS
from lknn.index.encoder import Encoder
from lknn.index.gpu_costs import GpuCosts
from lknn.index.probing import LABEL_RECALL, MOST_PROBES, probes_for
from lknn.index.queries import SearchParams
from lknn.kernels.blocks import padded
from lknn.kernels.screen import AXES_STEP
from lknn.kernels.tiles import DOT, EQUAL_WORDS, LARGEST, POWER, SHARED_BITS, SUM
from lknn.kernels.topk import LEFT_TO_CPU
from lknn.learned.calibration import LABEL_COLUMNS, ShortScan
from lknn.learned.schedule import gated_share, training_queries, training_work
from lknn.metrics import Metric

TRIAL_QUERIES = 64
_TRIAL_SCAN = ShortScan(1.0)
_ESTIMATES_GROWTH = 0.7, 0.75  # their power of k, and their logarithm's rise with the margin
_CHEAP = 10_000  # a saving on this would take a million queries to repay a training
_CHEAP_FOR_MANY, _MANY_ROWS = 2000, 100_000  # a large index can expect that many
_TILE_COST = {
    DOT: 0.005,
    SUM: 0.025,
    LARGEST: 0.025,
    POWER: 0.09,
    SHARED_BITS: 0.03,
    EQUAL_WORDS: 0.025,
}
_SCREEN_COST, _SIGN_COST = 0.0042, 0.00105
_INVERTED_COST = 0.5  # for each row, among short texts
_MANY_QUERIES = 5000
_MULTIPLICATION = 0.018
_CACHED_VALUES = 2 << 20
# The share of a linear router's cost that a network may save. The first is a generous one, and the
# second is high because the linear router knows nothing of the rows' lengths.
_NETWORK_GAIN, _NETWORK_GAIN_ON_PRODUCTS = 0.15, 0.7
_FEWEST_EXPECTED = 250_000  # queries of an index, over its life
_TORCH_IMPORT, _STEP, _TRAINING = 2e9, 1e6, 0.03  # the last is for each multiplication


@dataclass(frozen=True)
class Costs:
    """These are the exact engines' costs on an index. `kdtree` is None if it was not tried."""

    scan: float
    kdtree: float | None
    screen_axes: int = 0  # with which the scan costs least
    # A scan on short codes takes about so many estimates from bytes, and true distances, where k is
    # 1 and the margin is the trial's. They are None if it was not tried.
    estimates: float | None = None
    true_distances: float | None = None
    is_inverted: bool = False  # The rows are sparse, and the inverted index is their only engine.

    @property
    def engine(self) -> str:
        """Return the quicker exact engine for a large batch of queries."""
        return self.engine_for(_MANY_QUERIES)

    def engine_for(self, queries: int, asked: str = "auto") -> str:
        """Return the exact engine that was asked for, or else the quicker for so many queries."""
        if self.is_inverted:
            return "inverted"
        if asked in ("kdtree", "scan"):
            return asked
        return "kdtree" if self.of("kdtree", queries) < self.of("scan", queries) else "scan"

    def of(self, engine: str, queries: int) -> float:
        """Return the whole cost of some queries under an exact engine."""
        # A few queries share no nodes of the tree, so each waits on memory.
        tree = (self.kdtree or math.inf) * (1 if queries >= _MANY_QUERIES else 2.5)
        return max(queries, 1) * (tree if engine == "kdtree" else self.scan)

    def exact_search(self, k: int | None, engine: str | None = None) -> SearchParams:
        """Give the parameters of an exact search, by default under the quicker engine."""
        engine = engine or self.engine
        return SearchParams(engine, k, screen_axes=self.screen_axes * (engine == "scan"))

    @property
    def exact(self) -> float:
        """Return the cost of the quicker exact engine."""
        return min(self.scan, self.kdtree or math.inf)


@dataclass(frozen=True)
class Planner:
    """A planner is the cost model for an index of one shape and metric."""

    metric: Metric
    width: int  # of the encoded rows
    projected_width: int
    rows: int
    cells: int
    has_short_codes: bool = False
    screen_axes: int = 0  # that are stored

    @classmethod
    def of(cls, encoder: Encoder, rows: int, cells: int) -> "Planner":
        metric, projection = encoder.metric, encoder.projection
        widths = projection.row_width, projection.width
        screen_axes = projection.for_screen().width if LEADING.suits(metric, projection) else 0
        return cls(metric, *widths, rows, cells, SIGNS.suits(metric, projection), screen_axes)

    @property
    def label_columns(self) -> tuple[str, ...]:
        """Name what a search must fetch of its neighbours to calibrate a router."""
        return LABEL_COLUMNS if self.has_short_codes else LABEL_COLUMNS[:1]

    @property
    def trial_engines(self) -> tuple[str, ...]:
        """Return the exact engines that are worth a trial in the survey."""
        has_chance = self.width <= TREE_COLUMNS or self.cells == self.rows
        return ("scan", "kdtree") if self.metric.has_tree and has_chance else ("scan",)

    def trials(self, k: int, only_exact: bool) -> list[SearchParams]:
        """List the searches whose work the survey must count."""
        if self.metric.is_sparse:
            return []
        axes = {padded(self.screen_axes * quarters // 4, AXES_STEP) for quarters in range(1, 5)}
        trials = [SearchParams("scan", k, screen_axes=count) for count in sorted(axes)]
        trials += [SearchParams("kdtree", k)] * ("kdtree" in self.trial_engines)
        has_short = self.has_short_codes and not only_exact
        return trials + [SearchParams("scan", k, short=_TRIAL_SCAN)] * has_short

    def costs(self, work: dict[SearchParams, np.ndarray], k: int) -> Costs:
        """Turn each trial's mean counts of work for a query into its cost."""
        if self.metric.is_sparse:
            return Costs(self.rows * _INVERTED_COST, None, is_inverted=True)
        tree, scans, short = None, {}, (None, None)
        for params, counts in work.items():
            rows, cells, true_distances, estimates, screened = counts[:LEFT_TO_CPU].tolist()
            if params.short:
                short = estimates / k ** _ESTIMATES_GROWTH[0], true_distances / k
            elif params.engine == "kdtree":
                # Unlike the scan, the tree waits on memory once the rows outgrow the cache.
                waiting = 2.5 if self.rows * self.width > _CACHED_VALUES else 1.5
                tree = waiting * (cells * (30 + 2 * self.width) + rows * self._comparison) + 40 * k
            elif axes := params.screen_axes:
                screening = screened * (0.02 + axes * _SCREEN_COST) + 2.5 * self.cells
                screening += axes * self.width * _MULTIPLICATION
                scans[axes] = self._scan(rows, cells, true_distances) + screening
                scans[0] = self._scan(self.rows, self.cells, true_distances)
            else:
                centroids = self.cells * self.projected_width * _MULTIPLICATION
                scans[0] = self._scan(rows, cells, true_distances) + centroids
        axes = min(scans, key=scans.__getitem__)
        return Costs(scans[axes], tree, axes, *short)

    def router_pays(self, costs: Costs, ranks: np.ndarray, recall: float, k: int) -> bool:
        """Predict whether a router, which beats centroids by a little, would beat exact search.

        `ranks` comes from `probe_ranks`, on a sample of the rows.
        """
        probes = probes_for(ranks[:, :k], recall)
        if math.isinf(probes):
            # Centroids are blind to the rows' lengths, which decide products. A router learns them.
            hopeful = self.cells > 4 * MOST_PROBES or self.metric.is_signed
            probes = self.cells / 4 if hopeful else self.cells
        cheap = _CHEAP if self.rows < _MANY_ROWS else _CHEAP_FOR_MANY
        return recall < 1 and costs.exact > max(cheap, 1.3 * self.probing(0.8 * probes, k))

    def network_pays(self, costs: Costs, routed: float) -> bool:
        """Predict whether a network would save its index's jobs more than it costs to train.

        `routed` is the cost of a query under the linear router. An index can expect about as many
        queries as it has rows.
        """
        routed, routing = (
            min(routed, costs.exact),
            self.cells * self.projected_width * _MULTIPLICATION,
        )
        gain = _NETWORK_GAIN_ON_PRODUCTS if self.metric.is_signed else _NETWORK_GAIN
        saving = gain * routed + min(routing, routed) * (1 - gated_share(self.cells))
        training = _TORCH_IMPORT + training_work(self.cells, self.projected_width)[0] * self._step
        labels = training_queries(self.cells) * min(3 * routed, costs.exact)
        return saving * self._expected_queries > training + labels

    def step_price(self, routed: float) -> float:
        """Say what share of a query's cost under the linear router repays one step of training."""
        return self._step / (routed * self._expected_queries)

    @property
    def _step(self) -> float:
        return _STEP + training_work(self.cells, self.projected_width)[1] * _TRAINING

    @property
    def _expected_queries(self) -> int:
        return max(self.rows, _FEWEST_EXPECTED)

    @property
    def gpu(self) -> GpuCosts:
        return GpuCosts(self.rows, self.width)

    def full_scan(self, k: int) -> float:
        """Estimate the cost of a scan that skips no cell."""
        return self._scan(self.rows, self.cells, _candidates(k))

    def label_probes(self, costs: Costs, ranks: np.ndarray, gpu: bool) -> int | None:
        """Say how many cells to probe for a training query's label, or None to search exactly."""
        probes, k = int(min(probes_for(ranks, LABEL_RECALL), MOST_PROBES)), ranks.shape[1]
        wide, exact = self.probing(probes, k) + 150 * probes, costs.exact
        if gpu and self.metric.runs_on_gpu:
            exact = min(exact, self.gpu.query(k, self.rows, 0, 0))
        return probes if self.cells < self.rows and exact > max(_CHEAP, 1.5 * wide) else None

    def learned_cost(
        self,
        costs: Costs,
        routing: int,
        work: tuple[float, float],
        k: int,
        short: ShortScan | None,
    ) -> float:
        """Estimate the cost of `routing` multiplications, and of `work` in rows and cells."""
        scanning = (
            self.short_cost(costs, *work, k, short) if short else self._scan(*work, _candidates(k))
        )
        return scanning + routing * _MULTIPLICATION

    def short_cost(
        self, costs: Costs, rows: float, cells: float, k: int, short: ShortScan
    ) -> float:
        """Estimate the cost of scanning some rows and cells on short codes, down to the answer."""
        if costs.estimates is None or costs.true_distances is None:
            return math.inf
        is_full = rows >= self.rows
        margin = short.full_margin if is_full else short.margin
        power, rise = _ESTIMATES_GROWTH
        estimates = costs.estimates * k**power * math.exp(rise * (margin - _TRIAL_SCAN.full_margin))
        estimates *= 1 if is_full else 0.75  # The router's cells give a tight cut-off sooner.
        return (
            self.width * 1.5
            + rows * (0.15 + self.width * _SIGN_COST)
            + cells * (10 + 0.06 * self.width)
            + min(estimates, rows) * (18 + 0.04 * self.width)
            + k * costs.true_distances * (45 + self._comparison + k / 4)
        )

    def probing(self, probes: float, k: int) -> float:
        """Estimate the cost of scanning the cells of a query's nearest centroids."""
        scanning = self._scan(probes * self.rows / self.cells, probes, _candidates(k))
        return scanning + min(self.cells, 4096) * self.projected_width * _MULTIPLICATION

    @property
    def _comparison(self) -> float:
        """Estimate the cost of computing one true distance."""
        return 2 + self.width * (20 if self.metric.tile_kind == POWER else 0.25)

    def _scan(self, rows: float, cells: float, true_distances: float) -> float:
        """Estimate the cost of scanning some rows and cells, and re-ranking the candidates."""
        return (
            rows * (0.04 + self.width * _TILE_COST[self.metric.tile_kind])
            + cells * (10 + 0.15 * self.width)
            + true_distances * (45 + self._comparison)
        )


def _candidates(k: int) -> float:
    return 4.0 * k


def require_k(k: int, rows: int, itself_left_out: bool = False) -> None:
    """Raise `InputError` if a query has fewer than k rows to choose from."""
    if k > rows - itself_left_out:
        others = " other" if itself_left_out else ""
        raise InputError(
            f"k is {k}, but a query has only {rows - itself_left_out}{others} training rows to "
            "choose from. Use a smaller k, or more rows."
        )
