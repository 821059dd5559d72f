"""An index that no one worker can hold is searched in three steps, which meet in the store.

1. Scatter: a task splits a block of queries into a batch for each shard that they must visit.
2. Search: a task searches one shard for the batches of many blocks, on a worker that holds it.
3. Merge: a task joins a block's partial results, and finishes the block.

The kd-tree scatters and searches twice: first to each query's nearest shard, and then to those
that the distances found there cannot rule out. So does the router among rows with tags: a query
whose cells held too few eligible rows then meets them all.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lknn import paths
from lknn.index.engines import ENGINES
from lknn.index.engines.base import Routing
from lknn.index.queries import (
    Queries,
    QueryBatch,
    RangeQueries,
    SearchParams,
    are_own_rows,
    are_probed,
)
from lknn.index.ranges import ROW_IDS, Range
from lknn.index.searcher import SearchTask
from lknn.index.shard import SearchResult
from lknn.kernels.topk import merge, no_work
from lknn.runtime.job import Job
from lknn.search.view import ShardCache, Span, StoredView
from lknn.store.groups import read_ranges
from lknn.store.layout import Layout, load_boxes, load_encoder
from lknn.tasks import T, Task

_LEAST_SCRATCH = 1 << 30
_PAIRS = ("query_ids", "distances", ROW_IDS)


class _ShardBatch(NamedTuple):
    """These queries of one block must visit one shard."""

    block: int
    shard: int
    queries: Queries


@dataclass
class _Partial:
    """This holds a block's results so far, as stored pairs of a query and a row."""

    ranges: list[Range] = field(default_factory=list)
    work: np.ndarray = field(default_factory=no_work)
    may_repeat: bool = False  # A second round may have found some of the first one's pairs again.


@dataclass
class ShardedSearch:
    """This runs on the driver, and takes blocks of queries through the three steps."""

    job: Job
    layout: Layout
    shards: tuple[Span, ...]
    kept: ShardCache
    on_gpu: bool
    spent: set[str] = field(default_factory=set)  # scratch data, to remove after its wave

    def run(self, blocks: Sequence[SearchTask[T]]) -> list[T]:
        """Search the blocks in waves, and return their results in order.

        A wave's scratch data is about as large as the index, and is removed before the next wave.
        """
        room = max(sum(partition.bytes for partition in self.layout.partitions), _LEAST_SCRATCH)
        waves = grouped(blocks, self._scratch_bytes, room)
        return [result for wave in waves for result in self._run_wave(wave)]

    def _scratch_bytes(self, block: SearchTask[Any]) -> float:
        """Estimate what a block's batches and partial results take in the store."""
        pairs, count = 32 * (block.params.k or 1), len(block.queries)
        if block.params.engine in ("scan", "inverted"):
            return count * pairs * len(self.shards)
        width = load_encoder(self.layout.encoder).projection.row_width
        return count * (pairs + 4 * width) * math.sqrt(len(self.shards))

    def _run_wave(self, blocks: Sequence[SearchTask[T]]) -> list[T]:
        # The merges are made first, to ask whether they are done. Their partial results are still
        # empty: `_search` fills them in. As keywords, they are no part of a task's fingerprint.
        partials = [_Partial() for _ in blocks]
        merges = [
            Task(_merge_and_finish, self.layout, block, partial=partial)
            for block, partial in zip(blocks, partials, strict=True)
        ]
        # A wave that was interrupted is planned whole again, so that its tasks find their records.
        if len(self.job.finished(merges)) < len(merges):
            self._search(blocks, self._scatter(dict(enumerate(blocks))), partials)
            again = {
                at: block
                for at, block in enumerate(blocks)
                if ENGINES[block.params.engine].has_second_round(block.params, self.layout.has_tags)
            }
            self._search(blocks, second := self._scatter(again, partials), partials)
            for batch in second:
                partials[batch.block].may_repeat = self.layout.has_tags
        results = self.job.run(merges)
        records = {location for location in self.spent if location.endswith(".json")}
        paths.remove_all(records)  # These go first, so that no record outlives what it describes.
        paths.remove_all(self.spent - records)
        self.spent.clear()
        return results

    def _scatter(
        self, blocks: Mapping[int, SearchTask[Any]], known: Sequence[_Partial] | None = None
    ) -> list[_ShardBatch]:
        """Split blocks, given by their positions in the wave, into a batch for each shard.

        A block that visits every shard is not copied. `known` has the first round's results.
        """
        batches, tasks = [], {}
        for at, block in blocks.items():
            is_full = ENGINES[block.params.engine].is_full(block.params)
            if are_probed(block.queries) or block.thresholds or not is_full:
                tasks[at] = Task(
                    _split, self.layout, block, self.shards, known[at] if known else None
                )
            else:
                batches += [_ShardBatch(at, n, block.queries) for n in range(len(self.shards))]
        self.spent.update(map(self.job.record, tasks.values()))
        for at, split in zip(tasks, self.job.run(list(tasks.values())), strict=True):
            self.spent.update(rows.location for _, rows in split)
            own = are_own_rows(blocks[at].queries)
            batches += [_ShardBatch(at, shard, RangeQueries((rows,), own)) for shard, rows in split]
        return batches

    def _search(
        self, blocks: Sequence[SearchTask[Any]], batches: list[_ShardBatch], into: list[_Partial]
    ) -> None:
        """Search each shard for its batches, and add the pairs to the blocks' partial results."""
        alike = collections.defaultdict(list)
        for batch in batches:
            block = blocks[batch.block]
            # Batches can be joined only if they bring the same arrays.
            arrays = are_own_rows(block.queries), are_probed(block.queries)
            kind = block.params, block.columns, arrays
            alike[self.shards[batch.shard], kind].append(batch)
        tasks, senders, affinities = [], [], []
        for (span, (params, columns, _)), waiting in alike.items():
            room = max(len(blocks[batch.block].queries) for batch in waiting)
            for group in grouped(waiting, lambda batch: len(batch.queries), room):
                arguments = self.layout, span, params, columns, [batch.queries for batch in group]
                tasks.append(Task(_search_shard, *arguments, kept=self.kept))
                senders.append([into[batch.block] for batch in group])
                affinities.append((self.layout.encoder, span))
        self.spent.update(map(self.job.record, tasks))
        results = self.job.run(tasks, self.on_gpu, affinities)
        for partials, found in zip(senders, results, strict=True):
            self.spent.add(found.ranges[0].location)
            partials[0].work += found.work  # Only its sum over the blocks is ever used.
            for partial, pairs in zip(partials, found.ranges, strict=True):
                partial.ranges += [pairs] * (pairs.start < pairs.stop)


def grouped(items: Iterable[T], size: Callable[[T], float], room: float) -> Iterator[list[T]]:
    """Yield lists of consecutive items whose sizes fit the room. A larger item goes alone."""
    group, held = list[T](), 0.0
    for item in items:
        if group and held + size(item) > room:
            yield group
            group, held = [], 0
        group.append(item)
        held += size(item)
    if group:
        yield group


def _split(
    folder: str,
    layout: Layout,
    block: SearchTask[Any],
    shards: tuple[Span, ...],
    known: _Partial | None,
) -> list[tuple[int, Range]]:
    """Store the queries that must visit each shard, and return each such shard with its range."""
    index, params, cutoffs = StoredView(layout, folder), block.params, None
    batch = block.load(index)
    count = len(batch)
    if known:
        found = _merged(count, params.k, (), known).neighbors
        cutoffs = found.padded(found.distances, params.k or 1, np.inf)[:, -1]
    edges = layout.partition_cells[[0, *(last for _, last in shards)]]

    def boxes(shard: int) -> np.ndarray:
        return load_boxes(layout.partitions)[slice(*shards[shard])]

    masks = ENGINES[params.engine].choose_shards(
        Routing(index, batch, params, edges, boxes, cutoffs)
    )
    visits = ((shard, np.flatnonzero(mask)) for shard, mask in enumerate(masks) if mask.any())
    batch, ranges = replace(batch, query_ids=np.arange(count, dtype=np.int32)), []
    batch = replace(batch, logits=np.full(count, -np.inf)) if known else batch
    # A query can visit every shard, so only a few shards' batches are written to one group.
    for group in grouped(visits, lambda visit: len(visit[1]), 2 * count):
        location = index.write(batch[np.concatenate([which for _, which in group])].arrays).location
        stops = itertools.accumulate(len(which) for _, which in group)
        for (shard, which), stop in zip(group, stops, strict=True):
            ranges.append((shard, Range(location, stop - len(which), stop)))
    return ranges


def _search_shard(
    folder: str,
    layout: Layout,
    span: Span,
    params: SearchParams,
    columns: tuple[str, ...],
    batches: Sequence[Queries],
    *,
    kept: ShardCache,
) -> _Partial:
    """Search one shard for several batches at once, and return a range of pairs for each."""
    index = StoredView(layout, folder)
    loaded = [batch.load(index) for batch in batches]
    firsts, batch = np.cumsum([0, *map(len, loaded)]), QueryBatch.joined(loaded)
    del loaded
    found, fetched, work = index.search_shard(span, kept, batch, params, columns)
    if (query_ids := batch.query_ids) is None:  # Each batch is a whole block.
        query_ids = np.arange(firsts[-1]) - np.repeat(firsts[:-1], np.diff(firsts))
    pairs = query_ids.astype(np.int32)[found.query_ids], found.distances, found.row_ids
    location = index.write(dict(zip(_PAIRS, pairs, strict=True)) | fetched).location
    edges = itertools.pairwise(found.starts[firsts].tolist())
    return _Partial([Range(location, start, stop) for start, stop in edges], work)


def _merged(count: int, k: int | None, columns: tuple[str, ...], partial: _Partial) -> SearchResult:
    """Merge the pairs of `count` queries into each one's k best, reading a few ranges at a time."""
    none = np.zeros(0, np.int64)
    best, held = merge(count, none, np.zeros(0), none, None), dict.fromkeys(columns, none)
    for ranges in grouped(partial.ranges, lambda r: r.stop - r.start, count * (k or math.inf)):
        pairs = read_ranges(ranges, _PAIRS + columns)
        if len(best.row_ids):
            kept = dict(zip(_PAIRS, (best.query_ids, best.distances, best.row_ids), strict=True))
            pairs = {name: np.concatenate([p, pairs[name]]) for name, p in (kept | held).items()}
        if partial.may_repeat:
            both = pairs["query_ids"].astype(np.int64) << 40 | pairs[ROW_IDS]
            firsts = np.unique(both, return_index=True)[1]
            pairs = {name: column[firsts] for name, column in pairs.items()}
        query_ids, distances, row_ids = map(pairs.pop, _PAIRS)
        best = merge(count, query_ids, distances, row_ids, k)
        held = {name: column[best.positions] for name, column in pairs.items()}
    return SearchResult(best, held, partial.work)


def _merge_and_finish(folder: str, layout: Layout, block: SearchTask[T], *, partial: _Partial) -> T:
    result = _merged(int(block.queries.kept().sum()), block.params.k, block.columns, partial)
    return block.complete(StoredView(layout, folder), result)
