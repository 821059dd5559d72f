"""A block of queries with what to make of its neighbours, and searching one shard for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from lknn.core.nearest import Neighbors
from lknn.core.tiles import SHARED_BITS
from lknn.index.cells import has_own_tree_order
from lknn.index.shard import Search
from lknn.runtime import cache
from lknn.stages.queries import Asked, Queries
from lknn.store.layout import Layout, load_model, load_router, load_shard

T = TypeVar("T")
Span = tuple[int, int]  # a shard's partitions


@dataclass(frozen=True)
class Matches:
    """A block's neighbours. `columns` gives their `cells`, `targets` and `ids`, where asked for."""

    neighbors: Neighbors
    columns: dict[str, np.ndarray]
    work: np.ndarray


@dataclass(frozen=True)
class Errand(Generic[T]):
    """Search for some queries, then call `finish(folder, queries, matches, *arguments)`."""

    queries: Queries
    search: Search
    columns: tuple[str, ...]
    finish: Callable[..., T]
    arguments: tuple[Any, ...] = ()


def loaded_bytes(layout: Layout, first: int, last: int) -> int:
    """The rows, with the scan's panels and the tree's boxes."""
    model = load_model(layout.model)
    factor = 2.1 if model.metric.tile >= SHARED_BITS else 1.35
    factor += model.metric.has_tree and has_own_tree_order(model.sketch.row_width)
    return sum(int(factor * p.bytes) + 24 * p.rows for p in layout.partitions[first:last])


def match(
    layout: Layout, span: Span, capacity: int, asked: Asked, search: Search, wanted: tuple[str, ...]
) -> Matches:
    """The worker keeps the shard for later tasks, within `capacity` bytes for all its shards."""
    key, k = (layout.model, layout.partitions[slice(*span)]), search.k
    if asked.numbers is not None and k:
        search = replace(search, k=k + 1)
    router = load_router(layout.router) if layout.router and search.engine == "learned" else None
    size = loaded_bytes(layout, *span)
    with cache.cached(key, size, capacity, lambda: load_shard(layout, *span)) as loaded:
        neighbors, work = loaded.shard.search(
            asked.values, search, router, asked.probes, logits=asked.logits
        )
        if asked.numbers is not None:
            neighbors = neighbors.without(asked.numbers, k)
        columns = {}
        for name, column in (("targets", loaded.targets), ("ids", loaded.ids)):
            if name in wanted and column is not None:
                columns[name] = column[neighbors.places]
        if "cells" in wanted:
            columns["cells"] = loaded.shard.cell_of(neighbors.places).astype(np.int32)
    return Matches(neighbors, columns, work)
