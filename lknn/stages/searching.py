"""Searching a stored index on the workers. Every stage that needs neighbours comes through here.

If the index fits a worker, one task searches a block of queries and finishes it. If not, the
index is cut into shards that do: see `sharded`.
"""

import itertools
import typing
from collections.abc import Sequence
from dataclasses import replace

from dask.utils import format_bytes

from lknn.errors import InputError
from lknn.index.cells import suits_tree
from lknn.index.shard import Search
from lknn.runtime.budget import Budget
from lknn.runtime.job import Job
from lknn.stages.errands import Errand, Span, T, loaded_bytes, match
from lknn.stages.queries import runs
from lknn.stages.sharded import run_on_shards
from lknn.store.layout import Layout, load_model

_SHARD_SHARE = 0.6  # of a worker's memory for data; its queries have the rest
_PAIR_BYTES = 160  # a neighbour, in all the copies between the heap and a result table
_MOST_QUERIES = 1 << 18
_FEWEST_QUERIES = 512
_BLOCKS_TO_GROW_BY = 16


def placed(job: Job, layout: Layout, search: Search) -> Search:
    """On the GPU workers, if there are any that can do it."""
    metric = load_model(layout.model).metric
    search = search.placed(metric, job.searches_on_gpu)
    if job.searches_on_gpu and not search.on_gpu:
        what = "the kd-tree" if search.engine == "kdtree" else "a radius"
        what = what if metric.runs_on_gpu else f"the {metric.name} distance"
        job.note(f"Searching ran on CPUs: there is no GPU kernel for {what}.")
    return search


def exact_search(job: Job, layout: Layout, k: int) -> Search:
    """For an index that has had no survey."""
    planner = layout.planner
    engine = "kdtree" if suits_tree(planner.metric, planner.width, "auto") else "scan"
    return placed(job, layout, Search(engine, k))


def fitting_queries(budget: Budget, layout: Layout, pairs: float) -> int:
    query_bytes = 12 * load_model(layout.model).sketch.row_width + 256 + _PAIR_BYTES * pairs
    return max(min(int(0.8 * (1 - _SHARD_SHARE) * budget.task / query_bytes), _MOST_QUERIES), 1)


def in_blocks(job: Job, layout: Layout, errand: Errand[T], pairs: float = 0) -> list[Errand[T]]:
    """Cut an errand to fit memory and occupy every thread. `pairs` is the number of values
    that a query yields, where k does not tell it."""
    count = len(errand.queries)
    blocks = -(-count // fitting_queries(job.budget, layout, max(errand.search.k or 1, pairs)))
    if _fits_whole(job.budget, layout):
        threads = job.threads(errand.search.on_gpu)
        blocks = max(blocks, min(-(-blocks // threads) * threads, count // _FEWEST_QUERIES))
    if job.workers.may_grow:  # an adaptive cluster adds workers only for tasks that wait
        blocks = max(blocks, min(_BLOCKS_TO_GROW_BY, count // (4 * _FEWEST_QUERIES)))
    size = max(-(-count // max(blocks, 1)), 1)
    return [replace(errand, queries=run) for run in runs(errand.queries, size)]


def run_errands(job: Job, layout: Layout, errands: Sequence[Errand[T]]) -> list[T]:
    """All the errands must finish with the same type of record."""
    if not errands:
        return []
    returns = typing.get_type_hints(errands[0].finish)["return"]
    shards, capacity = plan_shards(job.budget, layout), int(_SHARD_SHARE * job.budget.worker)
    if gpu := any(errand.search.on_gpu for errand in errands):
        job.ran_on(job.card.name)
    if len(shards) > 1:
        return run_on_shards(job, layout, errands, shards, capacity, gpu, returns)
    parts = [(layout, errand) for errand in errands]
    return job.run(_search_and_finish, parts, None, gpu, returns, lambda p: [(capacity,)] * len(p))


def _fits_whole(budget: Budget, layout: Layout) -> bool:
    size = loaded_bytes(layout, 0, len(layout.partitions))
    return size <= _SHARD_SHARE * budget.worker and layout.rows < 1 << 31


def plan_shards(budget: Budget, layout: Layout) -> tuple[Span, ...]:
    count = len(layout.partitions)
    if _fits_whole(budget, layout):
        return ((0, count),)
    sizes = [loaded_bytes(layout, at, at + 1) for at in range(count)]
    if max(sizes) > 0.9 * budget.worker:
        raise InputError(
            f"This index has a partition of {format_bytes(max(sizes))}, and a worker has room for "
            f"{format_bytes(int(0.9 * budget.worker))}. Raise --memory, or build the index "
            "with a smaller --partition-rows."
        )
    # Each of a worker's threads may hold a different shard.
    limit = min(_SHARD_SHARE * budget.task, 1 << 35)
    edges, held = [0], 0
    for at, size in enumerate(sizes):
        if held and held + size > limit:
            edges, held = [*edges, at], 0
        held += size
    return tuple(itertools.pairwise([*edges, count]))


def _search_and_finish(folder: str, layout: Layout, errand: Errand[T], capacity: int) -> T:
    asked, whole = errand.queries.ask(load_model(layout.model)), (0, len(layout.partitions))
    matches = match(layout, whole, capacity, asked, errand.search, errand.columns)
    del asked
    return errand.finish(folder, errand.queries, matches, *errand.arguments)
