"""Haversine against scikit-learn's BallTree, and the inner product against brute force.

    python -m benchmarks.distances

Both run on one thread, through `lknn.NearestNeighbors`, with its check counted.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.neighbors import BallTree
from threadpoolctl import threadpool_limits

import lknn
from benchmarks import datasets
from benchmarks.contenders import fit_in_full, timed
from benchmarks.tables import table

_K, _RUNS = 10, 3


def quickest(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    return min((timed(function, *arguments) for _ in range(_RUNS)), key=lambda run: run[1])


def held_out(name: str) -> list[np.ndarray]:
    """Give a set's queries and its rows, as they are."""
    values = np.random.default_rng(0).permutation(datasets.cached(name)["X"])
    return np.split(values, [datasets.QUERIES])


def haversine() -> list[list[str]]:
    queries, rows = (np.radians(part, dtype=np.float64) for part in held_out("geonames"))
    # Few towns lie at the poles or on the date line, so some queries are put there.
    queries[:200, 0] = np.pi / 2 * np.linspace(0.98, 1, 200) * np.resize([1, -1], 200)
    queries[200:400, 1] = np.pi * np.linspace(0.999, 1, 200) * np.resize([1, -1], 200)
    model, fit = quickest(
        fit_in_full, lknn.NearestNeighbors(n_neighbors=_K, metric="haversine", n_jobs=1), rows
    )
    (distances, _), ours = quickest(model.kneighbors, queries)
    trees = [timed(BallTree, rows, leaf_size, "haversine") for leaf_size in (5, 10, 20, 40)]
    runs = [(*quickest(tree.query, queries, _K), seconds) for tree, seconds in trees]
    (true, _), theirs, their_fit = min(runs, key=lambda run: run[1])
    same = np.isclose(distances, true, rtol=1e-9, atol=1e-15).mean()
    rates = f"{len(queries) / ours:,.0f} / {len(queries) / theirs:,.0f}"
    cells = [f"{same:.4f}", f"{rates} = **{theirs / ours:.1f}x**", f"{fit:.2f} / {their_fit:.2f}"]
    return [["Haversine, geonames, against BallTree at its best leaf size", *cells]]


def largest_products(rows: np.ndarray, queries: np.ndarray) -> np.ndarray:
    blocks = (some @ rows.T for some in np.array_split(queries, len(queries) // 100))
    return np.vstack([np.argpartition(block, -_K)[:, -_K:].copy() for block in blocks])


def inner_product() -> list[list[str]]:
    queries, rows = held_out("glove100")
    true = largest_products(rows.astype(np.float64), queries.astype(np.float64))
    theirs, lines = timed(largest_products, rows, queries)[1], []
    for recall in (1, 0.99, 0.95):
        model = lknn.NearestNeighbors(
            n_neighbors=_K, metric="inner_product", recall=recall, n_jobs=1
        )
        (_, found), ours = quickest(
            (fitted := timed(fit_in_full, model, rows))[0].kneighbors, queries
        )
        share = (found[:, :, None] == true[:, None]).any(axis=1).mean()
        rates = f"{len(queries) / ours:,.0f} / {len(queries) / theirs:,.0f}"
        name = f"Inner product, glove100, recall {recall:g}, against NumPy in float32"
        lines.append(
            [name, f"{share:.4f}", f"{rates} = **{theirs / ours:.1f}x**", f"{fitted[1]:.1f}"]
        )
    return lines


if __name__ == "__main__":
    with threadpool_limits(1):
        heading = ["Work", "True neighbours found", "Queries a second", "Seconds to fit"]
        print(table(heading, haversine() + inner_product()))
