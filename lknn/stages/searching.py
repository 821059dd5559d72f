"""Searching a stored index on the workers. Every stage that needs neighbours comes through here.

If the index fits a worker, one task searches a block of queries and finishes it. If not, the
index is cut into shards that do: a task searches one shard for one block, on a worker that
holds that shard, and a last task merges the block's partial answers.
"""

import itertools
import math
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
from dask.utils import format_bytes

from lknn import paths
from lknn.core.nearest import Neighbors, merge
from lknn.core.tiles import SHARED_BITS
from lknn.errors import InputError
from lknn.index.shard import Search
from lknn.runtime import cache
from lknn.runtime.job import Job
from lknn.stages.queries import Asked, Queries, runs
from lknn.store.groups import Group, write_group
from lknn.store.layout import Layout, Loaded, load_model, load_router, load_shard

T = TypeVar("T")

_SHARD_SHARE = 0.6  # of a worker's memory for data; its queries have the rest
_PAIR_BYTES = 160  # a neighbour, in all the copies between the heap and a result table
_MOST_QUERIES = 1 << 18
_FEWEST_QUERIES = 512
_LEAST_SCRATCH = 1 << 30


@dataclass(frozen=True)
class Matches:
    """A block's neighbours. `columns` gives their `cells`, `targets` and `ids`, where asked for."""

    neighbors: Neighbors
    columns: dict[str, np.ndarray]
    work: np.ndarray

    def take(self, neighbors: Neighbors) -> "Matches":
        """Some of these, whose places are positions among them."""
        columns = {name: column[neighbors.places] for name, column in self.columns.items()}
        return Matches(neighbors, columns, self.work)


@dataclass(frozen=True)
class Errand(Generic[T]):
    """Search for some queries, then call `finish(folder, queries, matches, *arguments)`."""

    queries: Queries
    search: Search
    columns: tuple[str, ...]
    finish: Callable[..., T]
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class _Partial:
    location: str | None  # None if no query's route led to the shard
    queries: int
    work: np.ndarray


def in_blocks(job: Job, layout: Layout, errand: Errand[T], pairs: float = 0) -> list[Errand[T]]:
    """Cut an errand to fit memory and occupy every thread. `pairs` is the number of values
    that a query yields, where k does not tell it."""
    model, count = load_model(layout.model), len(errand.queries)
    width = model.sketch.row_width
    query_bytes = 12 * width + 256 + _PAIR_BYTES * max(errand.search.k or 1, pairs)
    fitting = max(
        min(int(0.8 * (1 - _SHARD_SHARE) * job.budget.task / query_bytes), _MOST_QUERIES), 1
    )
    blocks = -(-count // fitting)
    if len(_plan_shards(job, layout)) == 1:
        blocks = max(blocks, min(-(-blocks // job.threads) * job.threads, count // _FEWEST_QUERIES))
    size = max(-(-count // max(blocks, 1)), 1)
    return [replace(errand, queries=run) for run in runs(errand.queries, size)]


def run_errands(job: Job, layout: Layout, errands: Sequence[Errand[T]]) -> list[T]:
    """All the errands must finish with the same type of record."""
    if not errands:
        return []
    returns = typing.get_type_hints(errands[0].finish)["return"]
    shards, capacity = _plan_shards(job, layout), int(_SHARD_SHARE * job.budget.worker)
    if len(shards) == 1:
        parts = [(layout, errand) for errand in errands]
        return job.run(
            _search_and_finish, parts, returns=returns, supply=lambda p: [(capacity,)] * len(p)
        )
    results: list[T] = []
    for wave in _waves(errands, layout, len(shards)):
        results += _run_wave(job, layout, wave, shards, capacity, returns)
    return results


def _loaded_bytes(layout: Layout, first: int, last: int) -> int:
    """The rows, with the scan's panels and the tree's boxes."""
    factor = 2.1 if load_model(layout.model).metric.tile >= SHARED_BITS else 1.35
    return sum(int(factor * p.bytes) + 24 * p.rows for p in layout.partitions[first:last])


def _plan_shards(job: Job, layout: Layout) -> list[tuple[int, int]]:
    count = len(layout.partitions)
    sizes = [_loaded_bytes(layout, at, at + 1) for at in range(count)]
    if sum(sizes) <= _SHARD_SHARE * job.budget.worker and layout.rows < 1 << 31:
        return [(0, count)]
    if max(sizes) > 0.9 * job.budget.worker:
        raise InputError(
            f"This index has a partition of {format_bytes(max(sizes))}, and a worker has room for "
            f"{format_bytes(int(0.9 * job.budget.worker))}. Raise --memory, or build the index "
            "with a smaller --partition-rows."
        )
    # Each of a worker's threads may hold a different shard.
    limit = min(_SHARD_SHARE * job.budget.task, 1 << 35)
    edges, held = [0], 0
    for at, size in enumerate(sizes):
        if held and held + size > limit:
            edges, held = [*edges, at], 0
        held += size
    return list(itertools.pairwise([*edges, count]))


def _waves(errands: Sequence[Errand[T]], layout: Layout, shards: int) -> Iterator[list[Errand[T]]]:
    """Partial answers wait in the store until merged; a wave's take no more than the index."""
    room = max(sum(partition.bytes for partition in layout.partitions), _LEAST_SCRATCH)
    wave: list[Errand[T]] = []
    held = 0.0
    for errand in errands:
        visited = math.sqrt(shards) if errand.search.engine == "learned" else shards
        size = len(errand.queries) * (errand.search.k or 1) * 32 * visited
        if wave and held + size > room:
            yield wave
            wave, held = [], 0
        wave.append(errand)
        held += size
    yield wave


def _run_wave(
    job: Job,
    layout: Layout,
    errands: Sequence[Errand[T]],
    shards: Sequence[tuple[int, int]],
    capacity: int,
    returns: Any,
) -> list[T]:
    spent: list[str] = []

    def search_shards(pending: list[int]) -> list[tuple[Any, ...]]:
        parts = [(layout, errands[at], span) for span in shards for at in pending]
        affinities = [(layout.model, span) for _, _, span in parts]
        partials = job.run(
            _search_shard, parts, affinities, supply=lambda p: [(capacity,)] * len(p)
        )
        spent.extend(f"{job.folder(_search_shard, part)}.json" for part in parts)
        spent.extend(partial.location for partial in partials if partial.location)
        return [(partials[turn :: len(pending)],) for turn in range(len(pending))]

    parts = [(layout, errand) for errand in errands]
    results = job.run(_merge_and_finish, parts, returns=returns, supply=search_shards)
    for location in spent:
        paths.remove(location)
    return results


def _match(
    layout: Layout, errand: Errand[Any], asked: Asked, span: tuple[int, int], capacity: int
) -> Matches:
    key = layout.model, layout.partitions[span[0] : span[1]]
    size = _loaded_bytes(layout, *span)
    with cache.cached(key, size, capacity, lambda: load_shard(layout, *span)) as loaded:
        return _match_loaded(loaded, layout, errand, asked)


def _match_loaded(loaded: Loaded, layout: Layout, errand: Errand[Any], asked: Asked) -> Matches:
    search, k = errand.search, errand.search.k
    if asked.numbers is not None and k:
        search = replace(search, k=k + 1)
    router = load_router(layout.router) if layout.router and search.engine == "learned" else None
    neighbors, work = loaded.shard.search(asked.values, search, router, asked.probes)
    if asked.numbers is not None:
        neighbors = neighbors.without(asked.numbers, k)
    columns = {}
    for name, column in (("targets", loaded.targets), ("ids", loaded.ids)):
        if name in errand.columns and column is not None:
            columns[name] = column[neighbors.places]
    if "cells" in errand.columns:
        columns["cells"] = loaded.shard.cell_of(neighbors.places).astype(np.int32)
    return Matches(neighbors, columns, work)


def _search_and_finish(folder: str, layout: Layout, errand: Errand[T], capacity: int) -> T:
    asked = errand.queries.ask(load_model(layout.model))
    matches = _match(layout, errand, asked, (0, len(layout.partitions)), capacity)
    del asked
    return errand.finish(folder, errand.queries, matches, *errand.arguments)


def _search_shard(
    folder: str, layout: Layout, errand: Errand[Any], span: tuple[int, int], capacity: int
) -> _Partial:
    asked = errand.queries.ask(load_model(layout.model))
    count, first, last = len(asked.values), *layout.partition_cells[list(span)]
    visitors = np.ones(count, bool)
    if asked.probes is not None:
        visitors = ((asked.probes >= first) & (asked.probes < last)).any(axis=1)
    elif errand.search.engine == "learned" and layout.router and errand.search.k:
        model, search = load_model(layout.model), errand.search
        points = model.sketch.points(model.metric, asked.values)
        at_least = errand.search.k + (asked.numbers is not None)
        visitors = load_router(layout.router).visitors(
            points, search.logit, at_least, range(first, last)
        )
    if not visitors.any():
        return _Partial(None, count, np.zeros(3, np.int64))
    asked = Asked(**{n: part[visitors] for n, part in vars(asked).items() if part is not None})
    matches = _match(layout, errand, asked, span, capacity)
    found = matches.neighbors
    owners = np.flatnonzero(visitors).astype(np.int32)[found.owners]
    pairs = {"owners": owners, "distances": found.distances, "numbers": found.numbers}
    write_group(folder, pairs | matches.columns)
    return _Partial(folder, count, matches.work)


def _merge_and_finish(
    folder: str, layout: Layout, errand: Errand[T], partials: Sequence[_Partial]
) -> T:
    """`layout` only identifies the index, in this part's fingerprint."""
    count, best = partials[0].queries, None
    work = np.sum([partial.work for partial in partials], axis=0)
    for location in filter(None, (partial.location for partial in partials)):
        group = Group(location)
        pairs = {name: group.read(name) for name in group.arrays}
        if best is not None:
            found = best.neighbors
            held = {"owners": found.owners, "distances": found.distances, "numbers": found.numbers}
            pairs = {
                name: np.concatenate([part, pairs[name]])
                for name, part in (held | best.columns).items()
            }
        merged = merge(
            count,
            pairs.pop("owners"),
            pairs.pop("distances"),
            pairs.pop("numbers"),
            errand.search.k,
        )
        best = Matches(merged, pairs, work).take(merged)
    if best is None:
        none = np.zeros(0, np.int64)
        nothing = merge(count, none, np.zeros(0), none, None)
        best = Matches(nothing, dict.fromkeys(errand.columns, none), work)
    return errand.finish(folder, errand.queries, best, *errand.arguments)
