"""Filtered search beside FAISS, on one thread: `python -m benchmarks.filters [QUERIES...]`.

Each side starts with its index of all the rows, and a mask or a group for each row. All that it
does from there is timed: lknn's tags, check and copies, and FAISS's selector or subset.
"""

import os

from benchmarks.blas import use_quickest_kernel

# These must be set before NumPy loads.
os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"))
_KERNEL = use_quickest_kernel() if __name__ == "__main__" else ""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import faiss
import numpy as np

from benchmarks import datasets, tables
from benchmarks.contenders import timed
from benchmarks.peers import K
from lknn.index.check import Request
from lknn.index.memory import Index
from lknn.index.queries import QueryBatch
from lknn.kernels.tags import HIDDEN
from lknn.metrics import make_metric

RECALL, GROUPS, ROUNDS = 0.95, 1000, 3
_SWEPT, _JUDGED = 1000, 10_000  # queries
Search = Callable[[np.ndarray], np.ndarray]


def masks(rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """A correlated filter keeps the rows that are nearest to one of them, as a topic would."""
    rng = np.random.default_rng(0)
    scores = {"independent": rng.random(len(rows)), "correlated": -(rows @ rows[0])}
    for share in (0.5, 0.05, 0.001):
        for name, own in scores.items():
            yield f"{share:.1%}, {name}".replace(".0%", "%"), own < np.quantile(own, share)


def recall(found: np.ndarray, truth: np.ndarray) -> float:
    count = min(len(found), len(truth))
    return float((found[:count, :, None] == truth[:count, None]).any(axis=1).mean())


def ours(
    index: Index, row_tags: Callable[[], np.ndarray], batch: QueryBatch, ways: set[str]
) -> np.ndarray:
    filtered = index.filtered(row_tags()[:, None])
    plan = filtered.plan(batch, Request(K, recall=RECALL))
    ways.add("routed" if plan.params.engine == "learned" else "exact")
    return filtered.search(batch, plan).neighbors.row_ids.reshape(-1, K)


def flat_on_subset(rows: np.ndarray, mask: np.ndarray, queries: np.ndarray) -> np.ndarray:
    kept = np.flatnonzero(mask)
    return kept[faiss.knn(queries, rows.take(kept, 0), K, faiss.METRIC_INNER_PRODUCT)[1]]


def flat_by_group(
    rows: np.ndarray, groups: np.ndarray, asked: np.ndarray, queries: np.ndarray
) -> np.ndarray:
    def members(of: np.ndarray) -> list[np.ndarray]:
        order = np.argsort(of.astype(np.uint16), kind="stable")
        return np.split(order, np.cumsum(np.bincount(of, minlength=GROUPS))[:-1])

    found = np.empty((len(queries), K), np.int64)
    for own, which in zip(members(groups), members(asked), strict=True):
        pair = queries.take(which, 0), rows.take(own, 0)
        found[which] = own[faiss.knn(*pair, K, faiss.METRIC_INNER_PRODUCT)[1]]
    return found


def with_selector(
    index: Any, mask: np.ndarray, probes: int, depth: int, queries: np.ndarray
) -> np.ndarray:
    bits = np.packbits(mask, bitorder="little")
    selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))
    inner, outer = faiss.SearchParametersIVF(), faiss.IndexRefineSearchParameters()
    inner.sel, inner.nprobe, outer.k_factor, outer.base_index_params = (
        selector,
        probes,
        depth,
        inner,
    )
    return index.search(queries, K, params=outer if depth else inner)[1]


def tuned(
    indexes: dict[str, Any], mask: np.ndarray, queries: np.ndarray, truth: np.ndarray, limit: float
) -> tuple[str, Search] | None:
    """Find the quickest selector search that reaches the recall, within `limit` seconds a query."""
    best = None
    for name, index in indexes.items():
        lists = faiss.extract_index_ivf(index).nlist
        for depth in (2, 4, 10) if "RFlat" in name else (0,):
            for probes in np.unique(np.geomspace(8, lists, 45).round().astype(int)).tolist():
                search = partial(with_selector, index, mask, probes, depth)
                found, seconds = timed(search, queries[:_SWEPT])
                if seconds / _SWEPT > limit:
                    break
                if recall(found, truth) >= RECALL:
                    best, limit = (f"{name}, {probes} probes", search), seconds / _SWEPT
                    break
    return best


def race(
    contenders: Mapping[str, Callable[[], np.ndarray]], truth: np.ndarray
) -> dict[str, tuple[float, float]]:
    """Return each one's best seconds in alternating rounds, and its recall."""
    results: dict[str, tuple[float, float]] = {}
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            found, seconds = timed(run)
            results[name] = min(results.get(name, (math.inf, 0)), (seconds, recall(found, truth)))
    return results


def line(
    name: str, way: str, results: dict[str, tuple[float, float]], setting: str = ""
) -> list[str]:
    seconds, reached = results["lknn"]
    peers = [results.get(peer, (math.inf,))[0] for peer in ("selector", "flat")]
    shown = [f"{own * 1000:,.0f}" if own < math.inf else "" for own in (seconds, *peers)]
    return [name, way, f"{reached:.3f}", *shown, f"{min(peers) / seconds:.1f}x", setting]


def measure(
    data: datasets.Dataset, index: Index, indexes: dict[str, Any], count: int
) -> Iterator[list[str]]:
    rows, queries = (
        data.rows,
        data.queries if count == len(data.queries) else datasets.more_queries(data, count),
    )
    stored = index.shard.cells.row_ids  # An index keeps its carried columns in its own order.
    for name, mask in masks(rows):
        truth, seconds = timed(flat_on_subset, rows, mask, queries[:_JUDGED])
        ways: set[str] = set()
        tags = partial(np.multiply, ~mask[stored], HIDDEN)
        contenders = {"lknn": partial(ours, index, tags, QueryBatch(queries), ways)}
        if best := tuned(indexes, mask, queries, truth, 3 * seconds / len(truth)):
            contenders["selector"] = partial(best[1], queries)
        if not best or count == len(truth) or mask.mean() < 0.1:
            contenders["flat"] = partial(flat_on_subset, rows, mask, queries)
        results = race(contenders, truth)
        yield line(name, ways.pop(), results, best[0] if best else "")
    rng = np.random.default_rng(1)
    groups, asked = rng.integers(GROUPS, size=len(rows)), rng.integers(GROUPS, size=count)
    batch, loop = (
        QueryBatch(queries, tags=asked[:, None]),
        partial(flat_by_group, rows, groups, asked, queries),
    )
    results = race(
        {"lknn": partial(ours, index, groups[stored].view, batch, ways), "flat": loop}, loop()
    )
    yield line(f"`--same`, {GROUPS:,} groups", ways.pop(), results)


def main() -> None:
    data, indexes = datasets.load("glove100"), {}
    index = Index.build(data.rows, make_metric("euclidean"), K, recall=RECALL, threads=2)
    lists = 2 * round(math.sqrt(len(data.rows)))
    faiss.omp_set_num_threads(2)
    for name in (f"IVF{lists},PQ50x4fs,RFlat", f"IVF{lists},PQ100x4fs,RFlat", f"IVF{lists},Flat"):
        indexes[name] = faiss.index_factory(data.rows.shape[1], name)
        indexes[name].train(data.rows[: 50 * lists])
        indexes[name].add(data.rows)
    faiss.omp_set_num_threads(1)
    faiss.cvar.distance_compute_blas_threshold = 1  # Else it shuns BLAS for a small batch.
    header = [
        "Filter",
        "lknn's way",
        "Recall",
        "lknn, ms",
        "Selector",
        "Flat",
        "Ratio",
        "Selector's index",
    ]
    print(f"{tables.hardware()}; FAISS's BLAS kernel: {_KERNEL}.")
    for count in map(int, sys.argv[1:] or (10_000, 100_000)):
        lines = list(measure(data, index, indexes, count))
        print(f"\n{count:,} queries\n\n{tables.table(header, lines)}", flush=True)


if __name__ == "__main__":
    main()
