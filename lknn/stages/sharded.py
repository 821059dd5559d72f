"""Searching an index that no one worker can hold.

Each block of queries is split into parcels, one for each shard that its routes reach. A task
searches a shard for the parcels of many blocks, on a worker that holds that shard. A last task
merges each block's partial answers. The kd-tree takes two rounds: each query's nearest shard,
then those that the distances found there cannot rule out.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from lknn import paths
from lknn.core.nearest import merge, no_work
from lknn.index.shard import Search
from lknn.runtime.job import Job
from lknn.stages.errands import Errand, Matches, Span, T, match
from lknn.stages.parcels import Parcel, goes_everywhere, visitors, write_parcels
from lknn.stages.queries import Asked, Queries, StoredQueries
from lknn.store.groups import Range, read_ranges, write_group
from lknn.store.layout import Layout, load_model

_LEAST_SCRATCH = 1 << 30
_PAIRS = ("owners", "distances", "numbers")

Item = TypeVar("Item")


@dataclass(frozen=True)
class _Searched:
    """Pairs of a query and a row, parcel after parcel."""

    location: str
    offsets: list[int]
    work: np.ndarray


@dataclass
class _Partial:
    """A block's answers so far."""

    ranges: list[Range] = field(default_factory=list)
    work: np.ndarray = field(default_factory=no_work)


def run_on_shards(
    job: Job,
    layout: Layout,
    errands: Sequence[Errand[T]],
    shards: tuple[Span, ...],
    capacity: int,
    gpu: bool,
    returns: Any,
) -> list[T]:
    """In waves, whose parcels and partial answers take about as much of the store as the index."""
    room = max(sum(partition.bytes for partition in layout.partitions), _LEAST_SCRATCH)
    search, width = errands[0].search, load_model(layout.model).sketch.row_width
    query_bytes = 32 * (search.k or 1) * len(shards)
    if search.engine != "scan":
        query_bytes = int((32 * (search.k or 1) + 4 * width) * math.sqrt(len(shards)))
    results: list[T] = []
    for blocks in _batches(
        errands, (len(errand.queries) * query_bytes for errand in errands), room
    ):
        results += _Wave(job, layout, blocks, shards, capacity, gpu).run(returns)
    return results


def _batches(items: Iterable[Item], sizes: Iterable[int], room: int) -> Iterator[list[Item]]:
    batch, held = list[Item](), 0
    for item, size in zip(items, sizes, strict=True):
        if batch and held + size > room:
            yield batch
            batch, held = [], 0
        batch.append(item)
        held += size
    if batch:
        yield batch


@dataclass
class _Wave:
    job: Job
    layout: Layout
    errands: Sequence[Errand[Any]]
    shards: tuple[Span, ...]
    capacity: int
    gpu: bool
    spent: set[str] = field(default_factory=set)

    def run(self, returns: Any) -> list[Any]:
        parts = [(self.layout, errand) for errand in self.errands]
        results = self.job.run(_merge_and_finish, parts, returns=returns, supply=self._partials)
        records = {location for location in self.spent if location.endswith(".json")}
        paths.remove_all(records)  # first, so that no record outlives what it describes
        paths.remove_all(self.spent - records)
        return results

    def _partials(self, pending: list[int]) -> list[tuple[Any, ...]]:
        """The whole wave is planned, so that a resumed one finds its records."""
        partials = [_Partial() for _ in self.errands]
        everywhere, routed = list[int](), list[int]()
        for at, errand in enumerate(self.errands):
            (everywhere if goes_everywhere(errand.queries, errand.search) else routed).append(at)
        whole = itertools.product(everywhere, range(len(self.shards)))
        parcels = [(at, shard, self.errands[at].queries) for at, shard in whole]
        self._search(parcels + self._send(dict.fromkeys(routed)), partials)
        searches = {at: self.errands[at].search for at in routed}
        again = [at for at, search in searches.items() if search.engine == "kdtree" and search.k]
        self._search(self._send({at: partials[at] for at in again}), partials)
        return [(partials[at],) for at in pending]

    def _send(self, known: dict[int, _Partial | None]) -> list[tuple[int, int, Queries]]:
        """Each parcel's block, shard and queries."""
        parts = [(self.layout, self.errands[at], self.shards, known[at]) for at in known]
        self.spent.update(f"{self.job.folder(_split, part)}.json" for part in parts)
        parcels: list[tuple[int, int, Queries]] = []
        for at, sent in zip(known, self.job.run(_split, parts), strict=True):
            self.spent.update(parcel.queries.location for parcel in sent)
            parcels += [(at, parcel.shard, StoredQueries((parcel.queries,))) for parcel in sent]
        return parcels

    def _search(self, parcels: list[tuple[int, int, Queries]], partials: list[_Partial]) -> None:
        alike = collections.defaultdict(list)
        for at, shard, queries in parcels:
            errand = self.errands[at]
            kind = errand.search, errand.columns, getattr(errand.queries, "own_row_counts", None)
            alike[self.shards[shard], kind].append((at, queries))
        parts, senders = [], []
        for (span, (search, columns, _)), waiting in alike.items():
            room = max(len(self.errands[at].queries) for at, _ in waiting)
            for batch in _batches(waiting, (len(queries) for _, queries in waiting), room):
                blocks, sources = zip(*batch, strict=True)
                parts.append((self.layout, span, search, columns, sources))
                senders.append(blocks)
        affinities = [(self.layout.model, part[1]) for part in parts]
        answers = self.job.run(
            _search_shard, parts, affinities, self.gpu, supply=lambda p: [(self.capacity,)] * len(p)
        )
        for part, blocks, answer in zip(parts, senders, answers, strict=True):
            self.spent.update([f"{self.job.folder(_search_shard, part)}.json", answer.location])
            partials[blocks[0]].work += answer.work  # only its sum over the blocks is used
            for at, (start, stop) in zip(blocks, itertools.pairwise(answer.offsets), strict=True):
                partials[at].ranges += [Range(answer.location, start, stop)] * (start < stop)


def _split(
    folder: str,
    layout: Layout,
    errand: Errand[Any],
    shards: tuple[Span, ...],
    known: _Partial | None,
) -> list[Parcel]:
    asked, cutoffs = errand.queries.ask(load_model(layout.model)), None
    if known is not None:
        found = _merged(len(asked.values), errand.search.k, (), known).neighbors
        whole, cutoffs = found.counts == errand.search.k, np.full(len(asked.values), np.inf)
        cutoffs[whole] = found.distances[found.starts[1:][whole] - 1]
    return write_parcels(folder, asked, visitors(layout, shards, asked, errand.search, cutoffs))


def _search_shard(
    folder: str,
    layout: Layout,
    span: Span,
    search: Search,
    columns: tuple[str, ...],
    parcels: Sequence[Queries],
    capacity: int,
) -> _Searched:
    each = [parcel.ask(load_model(layout.model)) for parcel in parcels]
    firsts = np.cumsum([0, *(len(asked.values) for asked in each)])
    given = [name for name, part in vars(each[0]).items() if part is not None]
    asked = Asked(**{name: np.concatenate([getattr(a, name) for a in each]) for name in given})
    del each
    matches = match(layout, span, capacity, asked, search, columns)
    found, owners = matches.neighbors, asked.owners
    if owners is None:  # whole blocks
        owners = np.arange(firsts[-1]) - np.repeat(firsts[:-1], np.diff(firsts))
    pairs = owners.astype(np.int32)[found.owners], found.distances, found.numbers
    write_group(folder, dict(zip(_PAIRS, pairs, strict=True)) | matches.columns)
    return _Searched(folder, found.starts[firsts].tolist(), matches.work)


def _merged(count: int, k: int | None, columns: tuple[str, ...], partial: _Partial) -> Matches:
    none = np.zeros(0, np.int64)
    best, held = merge(count, none, np.zeros(0), none, None), dict.fromkeys(columns, none)
    sizes = (stop - start for _, start, stop in partial.ranges)
    for ranges in _batches(partial.ranges, sizes, count * k if k else 1 << 62):
        pairs = read_ranges(ranges, _PAIRS + columns)
        if len(best.numbers):
            kept = dict(zip(_PAIRS, (best.owners, best.distances, best.numbers), strict=True))
            pairs = {name: np.concatenate([p, pairs[name]]) for name, p in (kept | held).items()}
        owners, distances, numbers = map(pairs.pop, _PAIRS)
        best = merge(count, owners, distances, numbers, k)
        held = {name: column[best.places] for name, column in pairs.items()}
    return Matches(best, held, partial.work)


def _merge_and_finish(folder: str, layout: Layout, errand: Errand[T], partial: _Partial) -> T:
    """`layout` only identifies the index, in this part's fingerprint."""
    count = int(errand.queries.kept().sum())
    matches = _merged(count, errand.search.k, errand.columns, partial)
    return errand.finish(folder, errand.queries, matches, *errand.arguments)
