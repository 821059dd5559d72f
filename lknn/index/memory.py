"""An `Index` is built and searched in one process, by the same functions that jobs use."""

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lknn.config import Training
from lknn.gpu.devices import SEARCHING, TRAINING
from lknn.gpu.pool import OwnGpu
from lknn.index import learning, partitioning
from lknn.index.cells import Cells, default_cell_rows, make_cells
from lknn.index.check import Request, check, require_engine
from lknn.index.encoder import Encoder
from lknn.index.queries import QueryBatch, RangeQueries, Thresholds
from lknn.index.ranges import ROW_IDS, Range
from lknn.index.sampling import disjoint_samples
from lknn.index.searcher import IndexView, SearchedBlock, Searcher, SearchTask
from lknn.index.selection import Selection
from lknn.index.shard import SearchResult, Shard
from lknn.index.survey import Survey, survey
from lknn.index.thresholds import Plan
from lknn.learned.calibration import Calibration
from lknn.learned.linear import CellShapes
from lknn.learned.router import Router
from lknn.learned.schedule import make_schedule
from lknn.metrics import Metric
from lknn.preprocessing.projection import fit_projection
from lknn.tasks import T, Task
from lknn.threads import using_threads

own_gpu = functools.cache(OwnGpu)  # All of a process's searches help to repay its GPU's start.


class LocalSearcher(Searcher):
    """This searcher runs tasks in the calling process, on an index that is one shard.

    Its scratch space is a dictionary, which lasts as long as the searcher does.
    """

    memory = sys.maxsize

    def __init__(self, shard: Shard, router: Router | None, threads: int, device: str) -> None:
        self.encoder = Encoder.of(shard.metric, shard.projection)
        self.router, self.partition_cells, self.threads = router, shard.partition_cells, threads
        self._shard, self.gpus = shard, own_gpu(device)
        self._groups: dict[str, Mapping[str, np.ndarray]] = {}
        self.rows = self.keep(QueryBatch(shard.cells.values, shard.cells.row_ids))
        self.row_count = len(self.rows)

    def keep(self, batch: QueryBatch) -> RangeQueries:
        """Put a batch in the scratch space, and return it as queries that tasks can load."""
        return RangeQueries((self.write(batch.arrays),), own_rows=batch.row_ids is not None)

    def cell_shapes(self) -> CellShapes:
        return self._shard.cells.shapes

    def read(self, ranges: Sequence[Range], names: Sequence[str]) -> dict[str, np.ndarray]:
        arrays = {}
        for name in self._groups[ranges[0].location].keys() & set(names):
            parts = [self._groups[group][name][start:stop] for group, start, stop in ranges]
            arrays[name] = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return arrays

    def write(self, arrays: Mapping[str, np.ndarray]) -> Range:
        self._groups[name := str(len(self._groups))] = arrays
        return Range(name, 0, len(next(iter(arrays.values()))))

    @property
    def gpu_loading(self) -> float:
        return 0 if self._shard.is_on_gpu else super().gpu_loading

    def run(self, tasks: Sequence[Task[IndexView, T]]) -> list[T]:
        with using_threads(self.threads):
            return [task.run(self) for task in tasks]

    def search_all(self, tasks: Sequence[SearchTask[T]]) -> list[list[T]]:
        search = functools.partial(self._shard.search, router=self.router)
        with using_threads(self.threads):
            return [
                [task.complete(self, search(task.load(self), task.params, columns=task.columns))]
                for task in tasks
            ]


@dataclass(frozen=True)
class Index:
    """This is an index in memory, as the estimators use it. `plan` a search, and then `search`."""

    shard: Shard
    survey: Survey
    router: Router | None = None
    calibration: Calibration | None = None
    selection: Selection | None = None

    @classmethod
    def build(
        cls,
        rows: np.ndarray,
        metric: Metric,
        k: int = 5,
        engine: str = "auto",
        recall: float = 1.0,
        seed: int = 0,
        device: str = "cpu",
        threads: int = 1,
        cell_rows: int | None = None,
        partition_rows: int | None = None,
        payload: Mapping[str, np.ndarray] | None = None,
    ) -> "Index":
        """Index rows that have already been transformed, with any `payload` columns of theirs.

        Only a `recall` under 1 gets a router. With `auto`, that and its network must each pay.
        """
        require_engine(engine, metric)
        if device == "cuda":
            own_gpu(device).inspect(SEARCHING)  # An unusable GPU is refused before any work.
        with using_threads(threads):
            arrays = {"values": metric.encode_rows(rows), ROW_IDS: np.arange(len(rows))}
            shard = _make_shard(
                arrays | dict(payload or {}), metric, engine, seed, cell_rows, partition_rows
            )
        searcher, k = LocalSearcher(shard, None, threads, device), min(k, len(rows))
        surveyed, labelled = survey(searcher, k, recall, seed, only_costs=recall == 1)
        index = cls(shard, surveyed)
        if recall == 1 or not learning.wants_router(engine, surveyed, len(rows)):
            return index
        stopping = None
        if engine == "auto":
            router = learning.fit_linear(searcher, labelled)
            known = learning.calibrate(searcher, router, labelled)
            stopping = learning.plan_network(searcher, surveyed, router, known, k, recall)
            if stopping is None:
                return cls(shard, surveyed, router, known)
        return index.with_router(k, seed, Training(), None, threads, device, stopping)

    def with_router(
        self,
        k: int,
        seed: int,
        options: Training,
        queries: np.ndarray | None = None,
        threads: int = 1,
        device: str = "cpu",
        stopping: learning.Stopping | None = None,
    ) -> "Index":
        """Return a copy with a router, trained on encoded `queries` or else on some rows."""
        from lknn.learned.training import train  # Importing torch takes seconds.

        searcher = self.searcher(threads, device)
        given = None if queries is None else searcher.keep(QueryBatch(queries))
        labels = learning.find_labels(searcher, self.survey, k, seed, given)
        examples = learning.training_set(searcher, labels)
        device = searcher.gpus.inspect(TRAINING).name
        schedule = make_schedule(examples, options, may_stop=stopping is not None)
        goes_on = functools.partial(stopping.goes_on, searcher, labels) if stopping else None
        router = train(examples, schedule, seed, device, threads, goes_on=goes_on)
        return Index(
            self.shard, self.survey, router, learning.calibrate(searcher, router, labels.held_out)
        )

    def filtered(self, tags: np.ndarray) -> "Index":
        """Return an index that shares these rows, and gives them tags, in their stored order."""
        shard = self.shard.with_tags(tags)
        selection = Selection.of(tags, shard.keys, shard.cell_starts)
        router = self.router and self.router.favouring(selection.cell_rows)
        return replace(self, shard=shard, router=router, selection=selection)

    def searcher(self, threads: int = 1, device: str = "cpu") -> LocalSearcher:
        """Make a searcher with an empty scratch space."""
        searcher = LocalSearcher(self.shard, self.router, threads, device)
        searcher.selection = self.selection
        return searcher

    def plan(
        self, batch: QueryBatch, request: Request, threads: int = 1, device: str = "cpu"
    ) -> Plan:
        """Run the check on a batch. Any thresholds in the plan hold for that batch alone."""
        searcher, count = self.searcher(threads, device), len(batch)
        queries = searcher.keep(batch)
        plan = check(searcher, self.survey.costs, self.calibration, queries, count, request)
        # The plan must not refer to the searcher's scratch space, which ends here.
        own = plan.thresholds and Thresholds.one_each(plan.thresholds.read(searcher, count))
        return replace(plan, thresholds=own, audit=None)

    def search(self, batch: QueryBatch, plan: Plan, threads: int = 1) -> SearchResult:
        """Find a batch's neighbours as the plan says."""
        require_engine(plan.params.engine, self.shard.metric)
        searcher = self.searcher(threads)
        task = SearchTask(searcher.keep(batch), plan.params, Task(_result), (), plan.thresholds)
        return searcher.search(task)[0]


def _result(block: SearchedBlock) -> SearchResult:
    return block.result


def _make_shard(
    arrays: Mapping[str, np.ndarray],
    metric: Metric,
    engine: str,
    seed: int,
    cell_rows: int | None,
    partition_rows: int | None,
) -> Shard:
    values = arrays["values"]
    encoder = Encoder.of(metric, projection := fit_projection(metric, values, seed))
    cell_rows = cell_rows or default_cell_rows(len(values), projection.width)
    partitions = _partitions(encoder, values, partition_rows, engine, seed)
    # Of several partitions each has a copy of its rows, which can be reordered where it is.
    settings = encoder, cell_rows, engine, seed, not isinstance(partitions[0], slice)
    parts = [make_cells({n: a[own] for n, a in arrays.items()}, *settings) for own in partitions]
    edges = np.cumsum([0, *(len(part.shapes.sizes) for part in parts)]).tolist()
    return Shard(metric, projection, Cells.joined(parts), edges)


def _partitions(
    encoder: Encoder, values: np.ndarray, partition_rows: int | None, engine: str, seed: int
) -> Sequence[np.ndarray | slice]:
    """Cut the rows into partitions, and return the positions of each one's rows."""
    rows, width = values.shape
    if encoder.metric.is_sparse:
        return [slice(None)]
    if (count := -(-rows // (partition_rows or partitioning.default_partition_rows(rows)))) == 1:
        return [slice(None)]
    (drawn,) = disjoint_samples(rows, [partitioning.sample_rows(rows, width, partition_rows)], seed)
    splits = partitioning.fit_partitions(encoder, values[drawn], drawn, count, engine)
    partition_of = partitioning.assign(encoder, splits, values, np.arange(rows))
    return [np.flatnonzero(partition_of == partition) for partition in np.unique(partition_of)]
