"""The interface over which building and planning are written, once for both kinds of index.

`index.memory.LocalSearcher` runs tasks in this process, on arrays. `search.cluster.DaskSearcher`
runs the same tasks on workers, on a stored index that may be larger than any of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np

from lknn.index.encoder import Encoder
from lknn.index.engines import ENGINES
from lknn.index.planner import Planner
from lknn.index.queries import Queries, QueryBatch, RangeQueries, SearchParams, Thresholds
from lknn.index.ranges import Range
from lknn.index.shard import SearchResult
from lknn.learned.router import Router
from lknn.tasks import T, Task


class IndexView(ABC):
    """What a task sees of an index, wherever it runs, and the scratch space for its arrays."""

    encoder: Encoder
    router: Router | None
    partition_cells: np.ndarray  # each partition's first cell, and then the number of cells

    @abstractmethod
    def cell_summaries(self) -> tuple[np.ndarray, np.ndarray]:
        """Give every cell's centroid and its number of rows."""

    @abstractmethod
    def read(self, ranges: Sequence[Range], names: Sequence[str]) -> dict[str, np.ndarray]:
        """Join the ranges end to end, for each of the named arrays that their groups have."""

    @abstractmethod
    def write(self, arrays: Mapping[str, np.ndarray]) -> Range:
        """Keep some arrays of one length, for later tasks to read."""


@dataclass(frozen=True)
class SearchTask(Generic[T]):
    """Search for some queries, and then run `finish` on what was found, in the same process."""

    queries: Queries
    params: SearchParams
    finish: "Task[SearchedBlock, T]"
    columns: tuple[str, ...] = ()  # those of the neighbours' payload to fetch, or "cells"
    thresholds: Thresholds | None = None
    values_per_query: float = 0  # how many a query yields, where that is more than k
    first: int = 0  # the position of this block among all the queries

    @property
    def result_type(self) -> Any:
        return self.finish.result_type

    def block(self, start: int, stop: int) -> "SearchTask[T]":
        thresholds = self.thresholds and self.thresholds.slice(start, stop)
        queries = self.queries.slice(start, stop)
        return replace(self, queries=queries, thresholds=thresholds, first=start)

    def load(self, index: IndexView) -> QueryBatch:
        batch = self.queries.load(index)
        if self.thresholds is None:
            return batch
        logits = self.thresholds.read(index, len(self.queries))
        return replace(batch, logits=logits[self.queries.kept()])

    def complete(self, index: IndexView, result: SearchResult) -> T:
        """Shards are merged on the kernel's distances, so only now are those finished."""
        found, columns, work = result
        found = found._replace(distances=index.encoder.metric.finish(found.distances))
        if self.params.k is None and not (within := found.distances <= self.params.radius).all():
            found, columns = found.keep(within), {n: c[within] for n, c in columns.items()}
        return self.finish.run(SearchedBlock(index, self, SearchResult(found, columns, work)))


@dataclass(frozen=True)
class SearchedBlock:
    """A block of queries with its neighbours, as a search task's `finish` receives it."""

    index: IndexView
    task: SearchTask[Any]
    result: SearchResult

    def table(self, name: str) -> np.ndarray:
        """Lay `distances`, `row_ids` or a column out as (queries, k).

        Where a query has under k neighbours, the rest are at an infinite distance, and their row
        ids and cells are -1.
        """
        found, columns, _ = self.result
        values = (found._asdict() | columns)[name]
        filler = {"distances": np.inf, "row_ids": -1, "cells": -1}.get(name, 0)
        return found.padded(values, self.task.params.k or 1, filler)

    def points(self) -> np.ndarray:
        """Read the queries again and project them."""
        return self.index.encoder.project(self.task.queries.load(self.index).values)


class Searcher(IndexView):
    """An index, with the means to run tasks on it."""

    rows: RangeQueries  # its own
    memory: int  # the bytes that a task may use when it runs alone
    threads: int  # how many tasks can run at once

    @property
    def planner(self) -> Planner:
        return Planner.of(self.encoder, len(self.rows), int(self.partition_cells[-1]))

    @property
    @abstractmethod
    def searches_on_gpu(self) -> bool: ...

    @abstractmethod
    def run(self, tasks: Sequence[Task[IndexView, T]]) -> list[T]: ...

    @abstractmethod
    def search_all(self, tasks: Sequence[SearchTask[T]]) -> list[list[T]]:
        """Cut each task into blocks that fit memory, and give each task's blocks' results."""

    def search(self, task: SearchTask[T]) -> list[T]:
        return self.search_all([task])[0]

    def place(self, params: SearchParams) -> SearchParams:
        """Move a search to the GPU, if there is one and it has a kernel for that search."""
        suits = self.encoder.metric.runs_on_gpu and ENGINES[params.engine].runs_on_gpu
        return replace(params, on_gpu=suits and params.k is not None and self.searches_on_gpu)
