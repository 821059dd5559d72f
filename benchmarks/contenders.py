"""One index in a process of its own, so that its peak memory is its own.

The processes take turns: only one ever computes.
"""

import functools
import multiprocessing
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks import datasets, tables
from benchmarks.peers import Builder, K
from benchmarks.workloads import Workload, squared_distances

_SWEEP_QUERIES = 500
_SLOW_SECONDS = 2.0  # a peer that gains nothing from batches gets about this long


@dataclass(frozen=True)
class Point:
    setting: str
    recall: float
    rate: float  # queries a second
    arguments: tuple[Any, ...] = ()


@dataclass
class Contender(ABC):
    data: datasets.Dataset
    build_seconds: float = 0.0
    swept: list[Point] = field(default_factory=list)

    def take(self, workload: Workload) -> None:
        """Make this the workload that later calls measure. Exact answers are not judged."""
        self.workload, self.queries, self.swept = workload, workload.queries(self.data), []
        self.limits = workload.limits(self.data) if workload.target < 1 else np.zeros(0)

    def recall(self, row_ids: np.ndarray) -> float:
        """A row as near as the true k-th counts as found, so ties cost nobody anything."""
        count, rows, hits = min(len(row_ids), len(self.limits)), self.data.rows, 0
        for column in row_ids[:count].astype(np.int64).T:
            valid = (column >= 0) & (column < len(rows))
            squares = squared_distances(rows, self.queries[:count], column * valid)
            hits += (valid & (squares <= self.limits[:count] * (1 + 1e-9))).sum()
        return float(hits / (count * self.workload.k)) if count else 1.0

    @abstractmethod
    def run(self, queries: np.ndarray, *arguments: Any) -> np.ndarray:
        """Each query's k row numbers."""

    def measure(self, setting: str, arguments: tuple[Any, ...], count: int | None = None) -> Point:
        queries = self.queries[:count]
        row_ids, seconds = timed(self.run, queries, *arguments)
        return Point(setting, self.recall(row_ids), len(queries) / seconds, arguments)

    def figures(self) -> dict[str, Any]:
        swept = [(point.recall, point.rate) for point in self.swept]
        return {
            "seconds": self.build_seconds,
            "peak_bytes": tables.peak_memory(os.getpid()),
            "swept": swept,
        }


class Peer(Contender):
    """Another library. It has no cost for a whole call, so the judged queries show its rate."""

    def build(self, builder: Builder, threads: int) -> None:
        self.built, self.build_seconds = timed(builder, self.data, threads)

    def take(self, workload: Workload) -> None:
        super().take(workload)
        self.queries = self.queries[: len(self.limits) or None]
        self._try.cache_clear()

    def run(self, queries: np.ndarray, *arguments: Any) -> np.ndarray:
        return self.built.search(queries, self.workload.k, *arguments)

    def affordable_queries(self) -> int:
        if self.built.needs_batches:
            return len(self.queries)
        rate = self.measure("", (0, 0), 20).rate
        return int(np.clip(rate * _SLOW_SECONDS, 20, len(self.queries)))

    def sweep(self, target: float) -> Point | None:
        """The quickest setting that reaches the target on a sample of the queries, if any does."""
        best = None
        for depth in reversed(self.built.depths):
            point = self._least_effort(target, depth, best.rate if best else 0)
            if point is None and best is None:
                break  # less re-ranking finds no more
            best = max(filter(None, (best, point)), key=lambda point: point.rate)
        return best

    def refine(self, target: float, trial: Point) -> Point | None:
        """The sample's recall is noisy, so find the least effort again on every query."""
        effort, depth = trial.arguments
        for deeper in (d for d in self.built.depths if d >= depth):
            point = self._try(effort, deeper, None)
            sign = -1 if point.recall >= target else 1
            for _ in range(5):
                step = point.arguments[0] + sign * max(1, round(0.07 * point.arguments[0]))
                following = self._try(int(np.clip(step, 1, self.built.most)), deeper, None)
                if sign < 0 and following.recall < target:
                    break
                point = following
                if sign > 0 and point.recall >= target:
                    break
            if point.recall >= target:
                return point
        return None

    def _least_effort(self, target: float, depth: int, rate_to_beat: float) -> Point | None:
        low, high = 0, min(8, self.built.most)
        while (best := self._try(high, depth, _SWEEP_QUERIES)).recall < target:
            if high == self.built.most or best.rate < 0.7 * rate_to_beat:
                return None
            low, high = high, min(2 * high, self.built.most)
        while high - low > max(1, high // 14):
            point = self._try((low + high) // 2, depth, _SWEEP_QUERIES)
            if point.recall >= target:
                best, high = point, point.arguments[0]
            else:
                low = point.arguments[0]
        return best

    @functools.cache  # noqa: B019 - a contender lives as long as its process
    def _try(self, effort: int, depth: int, count: int | None) -> Point:
        setting = f"effort {effort}" + (f", re-rank {depth}k" if depth else "")
        self.swept.append(self.measure(setting, (effort, depth), count))
        return self.swept[-1]

    __hash__ = object.__hash__


def fit_in_full(model: Any, rows: np.ndarray) -> Any:
    """Fit one of lknn's estimators, and build the whole index that it would put off till needed."""
    if (index := model.fit(rows)._index).index is None:
        index.build(model.recall, model._threads, model.device)
    return model


class Lknn(Contender):
    """lknn's estimator on its defaults, with nothing but the recall target. Its check is timed."""

    def build(self, recall: float, threads: int) -> None:
        from lknn import NearestNeighbors

        self.model = NearestNeighbors(
            n_neighbors=K, metric=self.data.metric, recall=recall, n_jobs=threads
        )
        # This compiles the kernels, which an installed lknn does once.
        fit_in_full(self.model, self.data.rows[:20_000]).kneighbors(self.data.queries)
        fitted, self.build_seconds = timed(fit_in_full, self.model, self.data.rows)
        self.model.n_jobs, self.index = 1, fitted._index.index

    def run(self, queries: np.ndarray, *arguments: Any) -> np.ndarray:
        self.model.recall, self.model.engine = arguments
        return self.model.kneighbors(queries, self.workload.k)[1]

    def plan(self, engine: str = "auto") -> tuple[str, float]:
        """Say how a call would search, and give the seconds that its check takes."""
        from lknn.index.check import Request
        from lknn.index.queries import QueryBatch

        request = Request(self.workload.k, None, engine, self.workload.target)
        batch = QueryBatch(self.index.shard.metric.encode_queries(self.queries))
        plan, seconds = min(
            (timed(self.index.plan, batch, request) for _ in range(2)), key=lambda run: run[1]
        )
        params = plan.params
        if params.short:
            return "signs, two cells" if params.short.guests else "signs", seconds
        way = "bytes" if params.engine == "learned" else params.engine
        return f"{way}, {params.screen_axes} axes" if params.screen_axes else way, seconds

    def engines(self) -> tuple[str, ...]:
        return self.index.searcher().planner.trial_engines

    def trace(self) -> None:
        """Measure some more recalls, for the plot."""
        self.swept = [self.measure("", (recall, "auto")) for recall in (0.8, 0.9, 0.95, 0.98, 0.99)]


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


_own: Contender


def _start(kind: type[Contender], dataset: str) -> None:
    global _own
    _own = kind(datasets.load(dataset))


def _call(method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_own, method)(*arguments)


class Remote:
    """A contender in its process."""

    def __init__(self, kind: type[Contender], dataset: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _start, (kind, dataset))

    def __call__(self, method: str, *arguments: Any) -> Any:
        return self._pool.submit(_call, method, arguments).result()

    def close(self) -> None:
        self._pool.shutdown()
