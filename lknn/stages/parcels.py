"""Which shards a block's queries must visit, and storing each shard's share of them."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from lknn.index.shard import Search
from lknn.stages.errands import Span
from lknn.stages.queries import Asked, Queries, StoredQueries
from lknn.store.groups import Range, write_group
from lknn.store.layout import Layout, load_boxes, load_model, load_router

_ROUTED_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class Parcel:
    shard: int
    queries: Range


def goes_everywhere(queries: Queries, search: Search) -> bool:
    probed = isinstance(queries, StoredQueries) and queries.probed
    return not probed and search.engine != "kdtree" and search.logit == -math.inf


def visitors(
    layout: Layout,
    shards: tuple[Span, ...],
    asked: Asked,
    search: Search,
    cutoffs: np.ndarray | None,
) -> Iterable[np.ndarray]:
    """For each shard, a mask of the queries. `cutoffs` are from the kd-tree's first round."""
    edges = layout.partition_cells[[0, *(last for _, last in shards)]]
    if (probes := asked.probes) is not None:
        spans = itertools.pairwise(edges)
        return (((probes >= first) & (probes < last)).any(axis=1) for first, last in spans)
    if search.engine == "kdtree":
        return _near_boxes(layout, shards, asked.values, search, cutoffs)
    assert layout.router and search.k
    model, router = load_model(layout.model), load_router(layout.router)
    at_least, count = search.k + (asked.numbers is not None), len(asked.values)
    packed = np.empty((len(shards), -(-count // 8)), np.uint8)
    for start in range(0, count, _ROUTED_AT_ONCE):
        some = slice(start, start + _ROUTED_AT_ONCE)
        points = model.sketch.points(model.metric, asked.values[some])
        logits = search.logit if asked.logits is None else asked.logits[some]
        masks = router.visitors(points, logits, at_least, edges)
        packed[:, start // 8 : (start + _ROUTED_AT_ONCE) // 8] = np.packbits(masks, axis=1)
    return (np.unpackbits(bits, count=count) for bits in packed)


def _near_boxes(
    layout: Layout,
    shards: tuple[Span, ...],
    queries: np.ndarray,
    search: Search,
    cutoffs: np.ndarray | None,
) -> Iterator[np.ndarray]:
    boxes, columns = load_boxes(layout.partitions), np.ascontiguousarray(queries.T, np.float64)

    def gaps(span: Span) -> np.ndarray:
        """Along the worst column, which no Minkowski distance to a row can be under."""
        nearest = np.full(len(queries), np.inf)
        for low, high in boxes[slice(*span), :, :, None]:
            np.minimum(nearest, np.maximum(low - columns, columns - high).max(axis=0), out=nearest)
        return nearest

    homes, least = np.full(len(queries), -1), np.full(len(queries), np.inf)
    for shard, span in enumerate(shards if search.k else ()):
        homes[(own := gaps(span)) < least] = shard
        np.minimum(least, own, out=least)
    for shard, span in enumerate(shards):
        if search.k and cutoffs is None:
            yield homes == shard
        else:
            limit = search.radius if cutoffs is None else cutoffs
            # The small terms cover rounding and underflow in a distance.
            yield (gaps(span) <= limit * (1 + 1e-9) + 1e-150) & (homes != shard)


def write_parcels(folder: str, asked: Asked, masks: Iterable[np.ndarray]) -> list[Parcel]:
    """Several to a group, but no more than memory holds: a query can be in every parcel."""
    count, parcels, waiting = len(asked.values), list[Parcel](), list[np.ndarray]()
    asked, location, held = replace(asked, owners=np.arange(count, dtype=np.int32)), "", 0

    def flush() -> None:
        if waiting:
            which = np.concatenate(waiting)
            write_group(location, {n: a[which] for n, a in vars(asked).items() if a is not None})
            waiting.clear()

    for shard, mask in enumerate(masks):
        if not len(which := np.flatnonzero(mask)):
            continue
        if not waiting or held + len(which) > 2 * count:
            flush()
            location, held = f"{folder}-{shard}", 0
        parcels.append(Parcel(shard, Range(location, held, held + len(which))))
        waiting.append(which)
        held += len(which)
    flush()
    return parcels
