"""`JobSearcher` runs tasks on a stored index. Every stage that needs neighbours goes through it.

If the index fits a worker, or can stream through one, a task searches a block of queries and
finishes it. If not, the index is cut into shards that fit: see `sharded`.
"""

import itertools
from collections.abc import Sequence

from lknn.errors import InputError
from lknn.index.cells import suits_tree
from lknn.index.queries import RangeQueries, SearchParams
from lknn.index.searcher import IndexView, Searcher, SearchTask
from lknn.index.selection import Selection
from lknn.runtime.budget import Budget, format_bytes
from lknn.runtime.job import Job
from lknn.search.queries import FileQueries
from lknn.search.sharded import ShardedSearch, grouped
from lknn.search.view import ShardCache, Span, StoredView, loaded_bytes, streamed_bytes
from lknn.store.layout import Layout, load_encoder
from lknn.tasks import T, Task

_SHARD_SHARE = 0.6  # of a worker's memory for data; its queries have the rest
_PAIR_BYTES = 160  # a neighbour, in all the copies between the scan and a result table
_STORED_BYTES = 64  # and a value of a sparse query, as it is read and searched
# Larger blocks than these gain less in the scan than their fresh memory costs.
_MOST_QUERIES, _MOST_VALUES = 1 << 18, 1 << 24
_MOST_ROWS = 1 << 31  # of a shard
_MOST_SAMPLED = 4000
_FEWEST_QUERIES = 512
_BLOCKS_TO_GROW_BY = 16


class JobSearcher(StoredView, Searcher):
    """This searcher lives on the driver, and runs its tasks on a job's workers."""

    def __init__(self, job: Job, layout: Layout, selection: Selection | None = None) -> None:
        super().__init__(layout, job.folder(layout))
        self.job, self.rows = job, RangeQueries(layout.ranges, own_rows=True)
        self.memory, self.threads = job.budget.worker, job.threads()
        self.row_count, self.selection, self.gpus = layout.rows, selection, job.gpus

    def place(self, params: SearchParams) -> SearchParams:
        """Move a search to the GPUs, if there are any, or tell the user why it cannot go."""
        if self.device.is_gpu and (what := self.gpu_lacks(params)):
            self.job.note(f"Searching ran on CPUs: there is no GPU kernel for {what}.")
        return super().place(params)

    def gpu_lacks(self, params: SearchParams) -> str | None:
        is_hosted = params.engine == "learned" and self.layout.segments > 1
        changed = "deleted or added rows, until `lknn compact` has run"
        return super().gpu_lacks(params) or (changed if is_hosted or self.layout.has_tags else None)

    def exact(self, k: int, queries: int) -> SearchParams:
        """Guess the quickest exact search of so many queries, in an index with no survey."""
        planner = self.planner
        if self.encoder.metric.is_sparse:
            return self.place(SearchParams("inverted", k))
        if suits_tree(self.encoder.metric, planner.width, "auto"):
            return self.place(SearchParams("kdtree", k))
        scan = SearchParams("scan", k, screen_axes=planner.screen_axes)
        self.weigh_gpu(scan, queries * planner.full_scan(k), planner.gpu.scan(k, queries))
        return self.place(scan)

    def run(self, tasks: Sequence[Task[IndexView, T]]) -> list[T]:
        return self.job.run([Task(_run_in_view, self.layout, task) for task in tasks])

    def search_all(self, tasks: Sequence[SearchTask[T]]) -> list[list[T]]:
        job, layout, cut = self.job, self.layout, [self._in_blocks(task) for task in tasks]
        blocks = list(itertools.chain(*cut))
        streams = all(self._streams(task) for task in tasks)
        shards = ((0, len(layout.partitions)),) if streams else plan_shards(job.budget, layout)
        kept = ShardCache(int(_SHARD_SHARE * job.budget.worker), job.id, streams)
        if on_gpu := any(block.params.on_gpu for block in blocks):
            job.ran_on(self.device.name)
        if len(shards) > 1:
            results = ShardedSearch(job, layout, shards, kept, on_gpu).run(blocks)
        else:
            whole = [Task(_search_block, layout, block, kept=kept) for block in blocks]
            results = job.run(whole, on_gpu)
        in_order = iter(results)
        return [list(itertools.islice(in_order, len(own))) for own in cut]

    def _streams(self, task: SearchTask[T]) -> bool:
        """Say whether each worker should search the whole index, though it cannot hold it.

        Each batch then passes over the index. That beats cutting it into shards for the scan on
        short codes, which reads little of it, and for the samples that other scans search.
        """
        job, layout, params = self.job, self.layout, task.params
        if not (params.short or len(task.queries) <= _MOST_SAMPLED):
            return False
        if params.on_gpu or params.engine == "kdtree" or _fits_whole(job.budget, layout):
            return False
        if not self.planner.has_short_codes or layout.rows >= _MOST_ROWS:
            return False
        # A worker is asked, since the codes must suit its CPU and not the driver's.
        (size,) = job.run([Task(_streamed_bytes, layout, job.budget.threads)])
        return size is not None and size <= _SHARD_SHARE * job.budget.worker

    def _in_blocks(self, task: SearchTask[T]) -> list[SearchTask[T]]:
        """Cut a task into blocks that fit memory and occupy every thread."""
        job, count = self.job, len(task.queries)
        values = max(task.params.k or 1, task.values_per_query)
        if isinstance(task.queries, FileQueries):  # Sparse ones may be far longer than the rows.
            values += task.queries.dataset.stored_per_row * _STORED_BYTES / _PAIR_BYTES
        blocks = -(-count // fitting_queries(job.budget, self.layout, values))
        if _fits_whole(job.budget, self.layout) or self._streams(task):
            threads = job.threads(task.params.on_gpu)
            blocks = max(blocks, min(-(-blocks // threads) * threads, count // _FEWEST_QUERIES))
        if job.workers.may_grow:  # An adaptive cluster adds workers only for tasks that wait.
            blocks = max(blocks, min(_BLOCKS_TO_GROW_BY, count // (4 * _FEWEST_QUERIES)))
        size = max(-(-count // max(blocks, 1)), 1)
        return [task.block(start, start + size) for start in range(0, count, size)]


def fitting_queries(budget: Budget, layout: Layout, pairs: float) -> int:
    """Say how many queries a block can have, if each yields that many neighbours."""
    width = load_encoder(layout.encoder).projection.row_width
    fitting = int(0.8 * (1 - _SHARD_SHARE) * budget.task / (12 * width + 256 + _PAIR_BYTES * pairs))
    return max(min(fitting, _MOST_QUERIES, _MOST_VALUES // width), 1)


def _fits_whole(budget: Budget, layout: Layout) -> bool:
    size = loaded_bytes(layout, 0, len(layout.partitions))
    return size <= _SHARD_SHARE * budget.worker and layout.rows < _MOST_ROWS


def plan_shards(budget: Budget, layout: Layout) -> tuple[Span, ...]:
    """Cut the index into shards that fit a worker, and return each one's span of partitions."""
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
    shards = grouped(range(count), lambda at: sizes[at], limit)
    return tuple((partitions[0], partitions[-1] + 1) for partitions in shards)


def _streamed_bytes(folder: str, layout: Layout, threads: int) -> int | None:
    return streamed_bytes(layout, threads)


def _run_in_view(folder: str, layout: Layout, task: Task[IndexView, T]) -> T:
    return task.run(StoredView(layout, folder))


def _search_block(folder: str, layout: Layout, task: SearchTask[T], *, kept: ShardCache) -> T:
    """Search the whole index for one block of queries, and finish the block."""
    index, whole = StoredView(layout, folder), (0, len(layout.partitions))
    result = index.search_shard(whole, kept, task.load(index), task.params, task.columns)
    return task.complete(index, result)
