"""Short ways to search an index in memory, and to get a router's training set from one."""

from lknn.index import learning
from lknn.index.queries import QueryBatch


def search_shard(shard, queries, params, router=None, probes=None):
    """Give the neighbours of some queries that are not yet encoded, and the counted work."""
    batch = QueryBatch(shard.metric.encode_queries(queries), probes=probes)
    found, _, work = shard.search(batch, params, router)
    return found, work


def points(index, queries):
    return index.searcher().encoder.project(queries)


def training_set(index, k):
    searcher = index.searcher()
    return learning.training_set(searcher, learning.find_labels(searcher, index.survey, k, 0))
