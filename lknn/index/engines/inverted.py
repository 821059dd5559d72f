"""The inverted engine searches sparse rows, exactly. No other engine can."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lknn.index.engines.base import Engine, ShardSearch
from lknn.index.queries import SearchParams
from lknn.kernels.inverted import search_postings
from lknn.kernels.postings import Postings, make_postings
from lknn.kernels.sparse_distances import Measured, measure
from lknn.kernels.sparse_rows import SparseRows
from lknn.kernels.topk import TopK
from lknn.metrics import Metric
from lknn.preprocessing.projection import Projection

if TYPE_CHECKING:
    from lknn.index.shard import Shard

# With their postings, and while those are made, rows take up to this many times their stored size.
PEAK_COPIES = 4
_QUERIES_AT_ONCE = 1024  # Their cut-offs and their places in the postings then stay cached.


class _Prepared(NamedTuple):
    rows: Measured
    postings: Postings


class Inverted(Engine):
    """This engine lists each column's rows when a shard is first searched. That is not stored."""

    def row_bytes(self, metric: Metric, projection: Projection) -> float:
        return 32 * metric.is_sparse  # `PEAK_COPIES` covers the postings.

    def prepare(self, shard: "Shard", params: SearchParams) -> _Prepared:
        return shard.prepared(_prepare)

    def queries_at_once(self, shard: "Shard", params: SearchParams) -> int:
        return _QUERIES_AT_ONCE

    def search(self, search: ShardSearch, best: TopK, work: np.ndarray) -> None:
        (rows, postings), queries = search.prepared, SparseRows.of(search.batch.values)
        search_postings(rows, postings, measure(queries, rows.code), best, work)


def measured_rows(shard: "Shard") -> Measured:
    cells = shard.cells
    return measure(SparseRows.of(cells.values), shard.metric.code, cells.row_ids, shard.tags)


def _prepare(shard: "Shard") -> _Prepared:
    rows = shard.prepared(measured_rows)
    return _Prepared(rows, make_postings(rows))
