"""Building and planning are written once, over a `Searcher`, for both kinds of index.

`index.memory.LocalSearcher` runs tasks in this process, on arrays. `search.cluster.JobSearcher`
runs the same tasks on workers, on a stored index that may be larger than any of them.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic

import numpy as np

from lknn.gpu.devices import CPU, SEARCHING, Device
from lknn.gpu.pool import GpuPool
from lknn.index.encoder import Encoder
from lknn.index.engines import ENGINES
from lknn.index.planner import Planner
from lknn.index.queries import Queries, QueryBatch, RangeQueries, SearchParams, Thresholds
from lknn.index.ranges import Range
from lknn.index.selection import Selection
from lknn.index.shard import SearchResult
from lknn.learned.linear import CellShapes
from lknn.learned.router import Logits, Router
from lknn.tasks import T, Task


class IndexView(ABC):
    """A view is what a task sees of an index, with a scratch space for the task's arrays."""

    encoder: Encoder
    router: Router | None
    partition_cells: np.ndarray  # each partition's first cell, and then the number of cells

    @abstractmethod
    def cell_shapes(self) -> CellShapes:
        """Return every cell's centroid, size and spread."""

    @abstractmethod
    def read(self, ranges: Sequence[Range], names: Sequence[str]) -> dict[str, np.ndarray]:
        """Join the ranges end to end, for each of the named arrays that their groups have."""

    @abstractmethod
    def write(self, arrays: Mapping[str, np.ndarray]) -> Range:
        """Keep some arrays of one length, for later tasks to read."""


@dataclass(frozen=True)
class SearchTask(Generic[T]):
    """This task searches for some queries, and then runs `finish` on what it found.

    `finish` runs where the neighbours are, so only its result travels back to the driver.
    """

    queries: Queries
    params: SearchParams
    finish: "Task[SearchedBlock, T]"
    columns: tuple[str, ...] = ()  # what to fetch for neighbours; see `Shard.search`
    thresholds: Thresholds | None = None
    values_per_query: float = 0  # the values that a query yields, if more than k
    first: int = 0  # the position of this block among all the queries

    @property
    def result_type(self) -> Any:
        return self.finish.result_type

    def block(self, start: int, stop: int) -> "SearchTask[T]":
        """Narrow the task to queries `start:stop`."""
        thresholds = self.thresholds and self.thresholds.slice(start, stop)
        queries = self.queries.slice(start, stop)
        return replace(self, queries=queries, thresholds=thresholds, first=start)

    def load(self, index: IndexView) -> QueryBatch:
        """Load the queries that can be answered, with their thresholds."""
        batch = self.queries.load(index)
        if self.thresholds is None and self.params.routed_keys is None:
            return batch
        logits: Logits = self.params.logit
        if self.thresholds:
            logits = self.thresholds.read(index, len(self.queries))[self.queries.kept()]
        is_routed = batch.are_routed(self.params.routed_keys)
        return replace(batch, logits=np.where(is_routed, logits, -np.inf))

    def complete(self, index: IndexView, result: SearchResult) -> T:
        """Convert the kernel's distances to the metric's own, and run `finish`.

        The conversion comes last because shards are merged on the kernel's distances.
        """
        found, columns, work = result
        found = found._replace(distances=index.encoder.metric.finish(found.distances))
        if (
            self.params.radius < np.inf
            and not (within := found.distances <= self.params.radius).all()
        ):
            found, columns = found.keep(within), {n: c[within] for n, c in columns.items()}
        return self.finish.run(SearchedBlock(index, self, SearchResult(found, columns, work)))


@dataclass(frozen=True)
class SearchedBlock:
    """This is a block of queries with its neighbours, as a search task's `finish` gets it."""

    index: IndexView
    task: SearchTask[Any]
    result: SearchResult
    # The result has these of the queries that could be searched for.
    among: np.ndarray | slice = field(default_factory=lambda: slice(None))

    def with_neighbors(self) -> "SearchedBlock":
        """Leave out the queries that found no row."""
        found = self.result.neighbors
        found, among = found._replace(starts=np.unique(found.starts)), found.counts > 0
        return replace(self, result=self.result._replace(neighbors=found), among=among)

    def table(self, name: str) -> np.ndarray:
        """Lay `distances`, `row_ids` or a column out as (queries, k).

        Where a query has under k neighbours, the rest are at an infinite distance, and their row
        ids and cells are -1.
        """
        found, columns, _ = self.result
        values = (found._asdict() | columns)[name]
        filler = {"distances": np.inf, "row_ids": -1, "cells": -1}.get(name, 0)
        return found.padded(values, self.task.params.k or 1, filler)

    def tables(self) -> dict[str, np.ndarray]:
        """Return the `table` of each column that the task fetched."""
        return {name: self.table(name) for name in self.task.columns}

    def points(self) -> np.ndarray:
        """Read the queries again and project them."""
        return self.index.encoder.project(self.task.queries.load(self.index).values)


class Searcher(IndexView):
    """A searcher is a view of an index that can also run tasks and searches on it."""

    rows: RangeQueries  # the index's own rows, as queries
    memory: int  # the bytes that a task may use when it runs alone
    threads: int  # how many tasks can run at once
    row_count: int  # of the rows that are not deleted
    gpus: GpuPool
    selection: Selection | None = None  # what a filter leaves of those, if there is one

    @property
    def planner(self) -> Planner:
        return Planner.of(self.encoder, self.row_count, int(self.partition_cells[-1]))

    @functools.cached_property
    def device(self) -> Device:
        """Return where searches go. Under `auto` that is to CPUs, until `weigh_gpu` moves them."""
        return self.gpus.inspect(SEARCHING) if self.gpus.setting == "cuda" else CPU

    @property
    def gpu_loading(self) -> float:
        """Estimate the nanoseconds that it takes to have the rows on a GPU."""
        return self.planner.gpu.loading

    def weigh_gpu(self, params: SearchParams, on_cpu: float, on_gpu: float) -> bool:
        """Say whether a GPU is quicker at some work, and if so `place` searches there from now on.

        The work takes `on_cpu` nanoseconds of one thread, or `on_gpu` under `params` on a GPU.
        """
        if self.gpu_lacks(params):
            return False
        found = self.gpus.quicker(on_cpu / self.threads, on_gpu, self.gpu_loading)
        if found.is_gpu:
            self.device = found
        return found.is_gpu

    @abstractmethod
    def run(self, tasks: Sequence[Task[IndexView, T]]) -> list[T]:
        """Run tasks that each take a view of the index, and return their results in order."""

    @abstractmethod
    def search_all(self, tasks: Sequence[SearchTask[T]]) -> list[list[T]]:
        """Run several searches, and return for each a list of its blocks' results, in order.

        A searcher may cut a search into as many blocks as its memory and its threads call for.
        """

    def search(self, task: SearchTask[T]) -> list[T]:
        """Run one search, and return its blocks' results in order."""
        return self.search_all([task])[0]

    def place(self, params: SearchParams) -> SearchParams:
        """Move a search to the GPU, if that is the `device` and it has a kernel for that search.

        A GPU scans a cell exactly, and has no use for short codes.
        """
        on_gpu = self.gpu_lacks(params) is None and self.device.is_gpu
        return replace(params, on_gpu=on_gpu, short=None if on_gpu else params.short)

    def gpu_lacks(self, params: SearchParams) -> str | None:
        """Name the part of a search for which there is no GPU kernel, if there is one."""
        metric, guests = self.encoder.metric, params.short and params.short.guests
        lacking = {
            "sparse rows": metric.is_sparse,
            f"the {metric.name} distance": not metric.runs_on_gpu,
            "the second cells that this threshold counts on": guests,
            "the kd-tree": not ENGINES[params.engine].runs_on_gpu,
            "a radius": params.k is None,
            "a filter": self.selection,
        }
        return next((what for what, is_lacking in lacking.items() if is_lacking), None)
