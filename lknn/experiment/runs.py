"""A run trains and measures the paper's model, which is lknn's index with one row in each cell.

Every search is for k = 1.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.spatial import cKDTree

from lknn.config import Training
from lknn.index.cells import Cells
from lknn.index.check import Request
from lknn.index.memory import Index
from lknn.index.queries import QueryBatch, SearchParams
from lknn.index.shard import SearchResult, Shard
from lknn.kernels.simd import LANES
from lknn.learned.router import Router, to_logit, to_threshold
from lknn.metrics import make_metric
from lknn.preprocessing.projection import Projection
from lknn.store.codec import load, save

THRESHOLDS = (0.001, 0.005, 0.01)
CELL_RECALL = 0.99
_TEST_QUERIES = 5000
_HIDDEN_LAYERS, _WIDTH = 3, 64  # with the code and the output, the paper's five layers
_ROWS, _TRAINING, _TEST = range(3)


@dataclass(frozen=True)
class Run:
    """A run is one repeat of the experiment, on `rows` random points in `width` dimensions."""

    rows: int
    width: int
    repeat: int
    training_queries: int
    steps: int

    def draw(self, purpose: int, count: int) -> np.ndarray:
        """Draw normal points from a separate stream for each purpose, so no test is trained on."""
        rng = np.random.default_rng([self.rows, self.width, self.repeat, purpose])
        return rng.standard_normal((count, self.width), np.float32)


@dataclass(frozen=True)
class Measured:
    """These are a run's results. Lists follow `THRESHOLDS`, and times are microseconds a query."""

    accuracy: list[float]
    candidates: list[float]
    times: list[float]
    ckdtree: float
    scan: float
    cells: float
    cell_accuracy: float


@dataclass(frozen=True)
class _Model:
    """A model is the part of a trained index that is stored between training and measuring."""

    projection: Projection
    cells: Cells
    router: Router

    @classmethod
    def of(cls, index: Index) -> "_Model":
        assert index.router is not None
        return cls(index.shard.projection, index.shard.cells, index.router)


@dataclass(frozen=True)
class _Models:
    paper: _Model
    usual: _Model
    usual_threshold: float


def train_models(folder: str, run: Run) -> str:
    """Train the paper's model and lknn's usual index on the same rows, and store them both."""
    rows, metric = run.draw(_ROWS, run.rows), make_metric("euclidean")
    training = Training(router_layers=_HIDDEN_LAYERS, router_width=_WIDTH, train_steps=run.steps)
    paper = Index.build(rows, metric, 1, "kdtree", seed=run.repeat, cell_rows=1)
    paper = paper.with_router(1, run.repeat, training, run.draw(_TRAINING, run.training_queries))
    usual = Index.build(rows, metric, 1, "learned", CELL_RECALL, run.repeat)
    request = Request(1, None, "learned", CELL_RECALL)
    logit = usual.plan(QueryBatch(run.draw(_TEST, _TEST_QUERIES)), request).params.logit
    return save(folder, _Models(_Model.of(paper), _Model.of(usual), to_threshold(logit)))


def measure(folder: str, run: Run, stored: str) -> Measured:
    """Measure the stored models' accuracy, and time them beside cKDTree and a full scan."""
    models, metric = load(stored, _Models), make_metric("euclidean")
    paper, usual = (
        Shard(metric, model.projection, model.cells) for model in (models.paper, models.usual)
    )
    queries, tree = run.draw(_TEST, _TEST_QUERIES), cKDTree(run.draw(_ROWS, run.rows))
    nearest, points = tree.query(queries)[1], paper.projection.points(metric, queries)

    # As in the paper, no best cell is added, so a query with no candidate is a miss.
    accuracy, candidates = [], []
    cells, turns = np.argsort(paper.cells.row_ids)[nearest], np.arange(len(queries))
    for logit in map(to_logit, THRESHOLDS):
        ((route, _),) = models.paper.router.route(points, logit, at_least=0)
        accuracy.append(float((route.visits[cells, turns // LANES] >> turns % LANES & 1).mean()))
        candidates.append(float(np.bitwise_count(route.visits).sum() / len(queries)))

    def learned(shard: Shard, router: Router, threshold: float) -> Callable[[], SearchResult]:
        params = SearchParams("learned", 1, logit=to_logit(threshold))
        return partial(shard.search, QueryBatch(queries), params, router)

    by_cells = learned(usual, models.usual.router, models.usual_threshold)
    searches = [learned(paper, models.paper.router, threshold) for threshold in THRESHOLDS]
    scanned = partial(usual.search, QueryBatch(queries), SearchParams("scan", 1))
    searches += [partial(tree.query, queries), scanned, by_cells]
    seconds = np.min([[_seconds(search) for search in searches] for _ in range(3)], axis=0)
    *times, ckdtree, scan, cell_time = (seconds * 1e6 / len(queries)).tolist()
    cell_accuracy = float((by_cells()[0].row_ids == nearest).mean())
    return Measured(accuracy, candidates, times, ckdtree, scan, cell_time, cell_accuracy)


def _seconds(search: Callable[[], object]) -> float:
    started = time.perf_counter()
    search()
    return time.perf_counter() - started
