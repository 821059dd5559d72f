"""The direct engine compares each query with every row. It suits a few queries on new rows."""

from typing import TYPE_CHECKING, Any

import numpy as np

from lknn.index.engines.base import LARGEST_BATCH_BYTES, Engine, ShardSearch, query_bytes
from lknn.index.engines.inverted import measured_rows
from lknn.index.queries import SearchParams
from lknn.kernels.direct import compare_all, compare_all_sparse
from lknn.kernels.sparse_distances import measure
from lknn.kernels.sparse_rows import SparseRows
from lknn.kernels.topk import TopK
from lknn.metrics import Metric
from lknn.preprocessing.projection import Projection

if TYPE_CHECKING:
    from lknn.index.shard import Shard


class Direct(Engine):
    """This engine serves `index.lazy`, whose rows have no tags."""

    def row_bytes(self, metric: Metric, projection: Projection) -> float:
        return 0

    def prepare(self, shard: "Shard", params: SearchParams) -> Any:
        return shard.prepared(measured_rows) if shard.metric.is_sparse else shard.rows

    def queries_at_once(self, shard: "Shard", params: SearchParams) -> int:
        return max(LARGEST_BATCH_BYTES // query_bytes(shard, params), 1)

    def search(self, search: ShardSearch, best: TopK, work: np.ndarray) -> None:
        rows, queries, metric = search.prepared, search.batch.values, search.shard.metric
        if metric.is_sparse:
            compare_all_sparse(rows, measure(SparseRows.of(queries), rows.code), best)
        else:
            compare_all(rows, metric.as_compared(queries, rows), best)
