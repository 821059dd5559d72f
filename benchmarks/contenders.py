"""One index in a process of its own, so that its peak memory is its own.

The processes take turns: only one ever computes.
"""

import functools
import multiprocessing
import os
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks import datasets, tables
from benchmarks.peers import Builder, K

_SWEEP_QUERIES = 500
_SLOW_SECONDS = 6.0  # a peer that gains nothing from batches gets about this long


@dataclass(frozen=True)
class Point:
    setting: str
    recall: float
    rate: float  # queries a second
    arguments: tuple[Any, ...] = ()


@dataclass
class Contender(ABC):
    data: datasets.Dataset
    truth: np.ndarray  # each query's k-th distance, squared
    build_seconds: float = 0.0
    swept: list[Point] = field(default_factory=list)

    def recall(self, row_ids: np.ndarray) -> float:
        """A row as near as the true k-th counts as found, so ties cost nobody anything."""
        queries, hits = self.data.queries[: len(row_ids)], 0
        for column in row_ids.astype(np.int64).T:
            valid = (column >= 0) & (column < len(self.data.rows))
            gaps = self.data.rows[column * valid].astype(np.float64) - queries
            hits += (
                valid & ((gaps**2).sum(axis=1) <= self.truth[: len(row_ids)] * (1 + 1e-9))
            ).sum()
        return float(hits / row_ids.size)

    @abstractmethod
    def run(self, queries: np.ndarray, *arguments: Any) -> np.ndarray:
        """Each query's k row numbers."""

    def measure(self, setting: str, arguments: tuple[Any, ...], count: int | None = None) -> Point:
        queries = self.data.queries[:count]
        row_ids, seconds = timed(self.run, queries, *arguments)
        recall = self.recall(row_ids) if self.data.metric == "euclidean" else float("nan")
        return Point(setting, recall, len(queries) / seconds, arguments)

    def figures(self) -> dict[str, Any]:
        peak = tables.peak_memory(os.getpid())
        return {"build_seconds": self.build_seconds, "peak_bytes": peak, "swept": self.swept}


class Peer(Contender):
    def build(self, builder: Builder) -> None:
        self.built, self.build_seconds = timed(builder, self.data)

    def run(self, queries: np.ndarray, *arguments: Any) -> np.ndarray:
        return self.built.search(queries, *arguments)

    def figures(self) -> dict[str, Any]:
        return super().figures() | {"index_bytes": self.built.size()}

    def affordable_queries(self) -> int:
        if self.built.needs_batches:
            return len(self.data.queries)
        rate = self.measure("", (0, 0), 20).rate
        return int(np.clip(rate * _SLOW_SECONDS, 20, len(self.data.queries)))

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
        setting = f"effort {effort}" + (f", re-rank {depth}" if depth else "")
        self.swept.append(self.measure(setting, (effort, depth), count))
        return self.swept[-1]

    __hash__ = object.__hash__


class Lknn(Contender):
    """lknn's estimator on its defaults, with nothing but the recall target. Its check is timed."""

    def build(self, recall: float) -> None:
        from lknn import NearestNeighbors

        self.model = NearestNeighbors(n_neighbors=K, metric=self.data.metric, recall=recall)
        # This compiles the kernels, which an installed lknn does once.
        self.model.fit(self.data.rows[:20_000]).kneighbors(self.data.queries)
        self.build_seconds = timed(self.model.fit, self.data.rows)[1]
        self.index = self.model._index

    def run(self, queries: np.ndarray, *arguments: Any) -> np.ndarray:
        self.model.recall, self.model._engine = arguments
        return self.model.kneighbors(queries)[1]

    def _encoded(self, queries: np.ndarray) -> Any:
        from lknn.index.queries import QueryBatch

        return QueryBatch(self.index.shard.metric.encode_queries(queries))

    def figures(self) -> dict[str, Any]:
        return super().figures() | {"index_bytes": len(pickle.dumps(self.index))}

    def plan(self, target: float, engine: str = "auto") -> tuple[str, float]:
        """Give the engine that a call would use, and the seconds that its check takes."""
        from lknn.index.check import Request

        request = Request(K, None, engine, target)
        plan, seconds = timed(self.index.plan, self._encoded(self.data.queries), request)
        return plan.params.engine, seconds

    def engines(self) -> tuple[str, ...]:
        return self.index.searcher().planner.trial_engines

    def routing_gain(self, target: float) -> tuple[float, float] | None:
        """Rows a query scans for the target under the router, and by nearest centroids."""
        from lknn.index.queries import SearchParams
        from lknn.learned.calibration import safe_threshold

        shard, router, queries = self.index.shard, self.index.router, self.data.queries[:2000]
        if router is None:
            return None
        true = shard.search(self._encoded(queries), SearchParams("scan", K)).neighbors
        cells = shard.cell_of(true.positions).reshape(-1, K)
        points, centroids = (
            shard.projection.points(shard.metric, queries),
            shard.cells.shapes.centroids,
        )
        learned = router.count_work(
            points, safe_threshold(router.needed(points, cells), target, 0), K
        )[0]
        order = np.argsort((centroids**2).sum(axis=1) - 2 * points @ centroids.T, axis=1)
        ranks = np.take_along_axis(np.argsort(order, axis=1), cells, axis=1)
        probes = int(np.quantile(ranks, target, method="higher")) + 1
        return learned, float(router.cell_sizes[order[:, :probes]].sum(axis=1).mean())


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


_own: Contender


def _start(kind: type[Contender], dataset: str, truth: np.ndarray) -> None:
    global _own
    _own = kind(datasets.load(dataset), truth)


def _call(method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_own, method)(*arguments)


class Remote:
    """A contender in its process."""

    def __init__(self, kind: type[Contender], dataset: str, truth: np.ndarray) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _start, (kind, dataset, truth))

    def __call__(self, method: str, *arguments: Any) -> Any:
        return self._pool.submit(_call, method, arguments).result()

    def close(self) -> None:
        self._pool.shutdown()
