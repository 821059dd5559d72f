"""`Engine` is the interface that every engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lknn.index.queries import QueryBatch, SearchParams
from lknn.kernels.neighbors import Neighbors
from lknn.kernels.topk import TopK
from lknn.learned.router import Router
from lknn.metrics import Metric
from lknn.preprocessing.projection import Projection

if TYPE_CHECKING:
    from lknn.index.searcher import IndexView
    from lknn.index.shard import Shard

LARGEST_BATCH_BYTES = 48 << 20  # of the queries that are searched at once, with their nearest rows


def query_bytes(shard: "Shard", params: SearchParams) -> int:
    """Estimate the memory that a query takes while it is searched, with its nearest rows."""
    return 4 * shard.projection.row_width + 36 * (params.k or 1) + 64


class ShardSearch(NamedTuple):
    """This is a batch of queries to search for in one shard."""

    shard: "Shard"
    prepared: Any  # what the engine prepared from the shard
    batch: QueryBatch
    params: SearchParams
    router: Router | None


@dataclass(frozen=True)
class Routing:
    """This is a batch of queries to send to the shards of an index."""

    index: "IndexView"
    batch: QueryBatch
    params: SearchParams
    cell_edges: np.ndarray  # each shard's first cell, and then the number of cells
    # This reads a shard's lowest and highest values, in the shape (partitions, 2, width).
    boxes: Callable[[int], np.ndarray]
    cutoffs: np.ndarray | None  # in a second round, each query's k-th distance so far


class Engine(ABC):
    """An engine searches a shard on a CPU, and says which shards a query must visit.

    It has no state. What it derives from a shard's rows is kept by `Shard.prepared`.
    """

    runs_on_gpu = False

    def require_suits(self, metric: Metric) -> None:  # noqa: B027
        """Raise `InputError` if this engine cannot search by that distance."""

    @abstractmethod
    def row_bytes(self, metric: Metric, projection: Projection) -> float:
        """Estimate the size of what it prepares from a shard, for each row."""

    @abstractmethod
    def prepare(self, shard: "Shard", params: SearchParams) -> Any:
        """Return the engine's own form of a shard's rows, for the searches of one batch."""

    @abstractmethod
    def queries_at_once(self, shard: "Shard", params: SearchParams) -> int:
        """Say how many queries to search at once."""

    def visiting_order(self, shard: "Shard", batch: QueryBatch) -> np.ndarray | None:
        """Give an order in which neighbouring queries read the same rows, if that would help.

        A batch is cut into pieces in that order, so that each piece's rows stay in the cache.
        """
        return None

    @abstractmethod
    def search(self, search: ShardSearch, best: TopK, work: np.ndarray) -> None:
        """Push each query's candidates to `best`, and add to the counts in `work`."""

    def located(self, search: ShardSearch, found: Neighbors) -> Neighbors:
        """Turn positions in the engine's own order, if it has one, into positions in the shard."""
        return found

    def is_full(self, params: SearchParams) -> bool:
        """Say whether such a search visits every cell, so that its queries need no routing."""
        return True

    def has_second_round(self, params: SearchParams, has_tags: bool) -> bool:
        """Say whether queries go to the shards again, once the first distances are known."""
        return False

    def choose_shards(self, routing: Routing) -> Iterable[np.ndarray]:
        """Return for each shard a mask of the queries that must visit it."""
        return [np.ones(len(routing.batch), bool)] * (len(routing.cell_edges) - 1)
