"""These types describe a search: its queries, its parameters, and the queries' thresholds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from lknn.index.ranges import ROW_IDS, TAGS, Range, count_rows, slice_ranges
from lknn.learned.calibration import ShortScan

if TYPE_CHECKING:
    from lknn.index.searcher import IndexView


@dataclass(frozen=True)
class SearchParams:
    """These name the engine, and what to find: the k nearest rows, within a radius if any."""

    engine: str
    k: int | None = None
    radius: float = math.inf
    logit: float = -math.inf  # the learned engine's threshold
    on_gpu: bool = False
    screen_axes: int = 0  # on which a full scan first bounds each cell
    short: ShortScan | None = None  # Without this, the scan of a cell is exact.
    # If this is given, a query with any other key has so few eligible rows that it scans them all.
    routed_keys: tuple[int, ...] | None = None


@dataclass(frozen=True)
class QueryBatch:
    """A batch holds encoded queries in memory. Each optional array has an entry for each."""

    values: np.ndarray
    row_ids: np.ndarray | None = None  # for rows of the index, which must not find themselves
    probes: np.ndarray | None = None  # the cells to scan, nearest first, in place of any others
    logits: np.ndarray | None = None  # thresholds, in place of that of the search
    query_ids: np.ndarray | None = None  # where one shard's queries stood in their block
    tags: np.ndarray | None = None  # see `kernels.tags`
    radii: np.ndarray | None = None  # each at most the radius of the search, and in place of it

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, which: np.ndarray | slice) -> "QueryBatch":
        return QueryBatch(**{name: a[which] for name, a in vars(self).items() if a is not None})

    @property
    def keys(self) -> np.ndarray:
        """Return each query's first tag, which its neighbours must share."""
        return np.zeros(len(self), np.int64) if self.tags is None else self.tags[:, 0]

    def are_routed(self, routed_keys: tuple[int, ...] | None) -> np.ndarray:
        return np.ones(len(self), bool) if routed_keys is None else np.isin(self.keys, routed_keys)

    @classmethod
    def joined(cls, batches: Sequence["QueryBatch"]) -> "QueryBatch":
        """Join batches end to end. They must all have the same optional arrays."""
        given = [name for name, array in vars(batches[0]).items() if array is not None]
        return cls(**{name: np.concatenate([vars(b)[name] for b in batches]) for name in given})

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under their stored names, for `RangeQueries` to read back."""
        return {n: a for n, a in zip(_STORED, vars(self).values(), strict=True) if a is not None}


_STORED = "values", ROW_IDS, "probes", "logits", "query_ids", TAGS, "radii"


class Queries(Protocol):
    """This is a light reference to some queries, which a task carries and a worker loads.

    Its length and its positions count the queries that cannot be answered too, such as rows with a
    missing value.
    """

    def __len__(self) -> int: ...

    def slice(self, start: int, stop: int) -> Self: ...

    def kept(self) -> np.ndarray:
        """Return a mask of the queries that can be answered."""

    def load(self, index: "IndexView", positions: np.ndarray | None = None) -> QueryBatch:
        """Read and encode the queries that can be answered, or only those at sorted positions."""

    @property
    def file_starts(self) -> np.ndarray:
        """Return the position of each file's first query."""


@dataclass(frozen=True)
class RangeQueries:
    """These queries are already encoded: an index's own rows, a sample, or a caller's array."""

    ranges: tuple[Range, ...]
    own_rows: bool = False  # they are rows of the index, and each is left out of its own answer
    probed: bool = False  # they bring the cells to scan

    def __len__(self) -> int:
        return count_rows(self.ranges)

    def slice(self, start: int, stop: int) -> "RangeQueries":
        return replace(self, ranges=slice_ranges(self.ranges, start, stop))

    def kept(self) -> np.ndarray:
        return np.ones(len(self), bool)

    def load(self, index: "IndexView", positions: np.ndarray | None = None) -> QueryBatch:
        arrays = index.read(self.ranges, [n for n in _STORED if n != ROW_IDS or self.own_rows])
        batch = QueryBatch(arrays["values"], *map(arrays.get, _STORED[1:]))
        return batch if positions is None else batch[positions]

    @property
    def file_starts(self) -> np.ndarray:
        return np.zeros(1, np.int64)


def are_own_rows(queries: Queries) -> bool:
    return isinstance(queries, RangeQueries) and queries.own_rows


def are_probed(queries: Queries) -> bool:
    return isinstance(queries, RangeQueries) and queries.probed


def slices(queries: Queries, size: int) -> Iterator[tuple[int, Queries]]:
    """Cut queries into consecutive slices, and yield each with its first position."""
    return ((at, queries.slice(at, at + size)) for at in range(0, len(queries), size))


@dataclass(frozen=True)
class Strata:
    """Each query's stratum (see `learned.drift`) follows from its stored novelty."""

    novelty: tuple[Range, ...]
    edges: tuple[float, ...]

    def slice(self, start: int, stop: int) -> "Strata":
        return replace(self, novelty=slice_ranges(self.novelty, start, stop))

    def read(self, index: "IndexView") -> np.ndarray:
        """Return each query's stratum. One that was not measured has NaN, and is in the first."""
        novelty = index.read(self.novelty, ["novelty"])["novelty"]
        return np.sum([novelty > edge for edge in self.edges], axis=0)


@dataclass(frozen=True)
class Thresholds:
    """These are the router's thresholds for a job's queries, by file and by stratum.

    The queries from `starts[i]` up to the next start have the threshold `logits[i, stratum]`.
    """

    starts: np.ndarray
    logits: np.ndarray
    strata: Strata | None = None

    @classmethod
    def one_each(cls, logits: np.ndarray) -> "Thresholds":
        """Give each query a threshold of its own."""
        return cls(np.arange(len(logits)), logits[:, None])

    def slice(self, start: int, stop: int) -> "Thresholds":
        own = slice(self.starts.searchsorted(start, "right") - 1, self.starts.searchsorted(stop))
        strata = self.strata and self.strata.slice(start, stop)
        return Thresholds(self.starts[own] - start, self.logits[own], strata)

    def read(self, index: "IndexView", count: int) -> np.ndarray:
        """Return the threshold of each of the `count` queries."""
        runs = self.starts.searchsorted(np.arange(count), "right") - 1
        return self.logits[runs, self.strata.read(index) if self.strata else 0]
