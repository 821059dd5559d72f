"""A workload is some queries of a benchmark set, with a k and their true neighbours' distances."""

from dataclasses import dataclass

import numpy as np

from benchmarks import datasets
from benchmarks.peers import K

MANY_QUERIES, MANY_NEIGHBORS = 100_000, 100
_JUDGED = {K: datasets.QUERIES, MANY_NEIGHBORS: 2000}  # the queries on which recall is measured


@dataclass(frozen=True)
class Workload:
    target: float  # the recall
    count: int = datasets.QUERIES
    k: int = K

    def __str__(self) -> str:
        return f"Recall {self.target}, {self.count:,} queries, k = {self.k}"

    def queries(self, data: datasets.Dataset) -> np.ndarray:
        is_more = self.count > len(data.queries)
        return datasets.more_queries(data, self.count) if is_more else data.queries

    def limits(self, data: datasets.Dataset) -> np.ndarray:
        """Give the k-th squared distance of the first queries. It is kept for a named set."""
        path = datasets.FOLDER / f"{data.name}-{self.count}-{self.k}.npy"
        if data.name and path.exists():
            return np.load(path)
        limits = _true_limits(data.rows, self.queries(data)[: _JUDGED[self.k]], self.k)
        if data.name:
            datasets.FOLDER.mkdir(exist_ok=True)
            np.save(path, limits)
        return limits


def _true_limits(rows: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """Measure in float64 a shortlist that FAISS makes."""
    import faiss

    centre = rows.mean(axis=0)
    faiss.omp_set_num_threads(2)
    points, stored = (np.asarray(part - centre, np.float32) for part in (queries, rows))
    shortlist = faiss.knn(points, stored, k + K)[1]
    return np.sort([squared_distances(rows, queries, column) for column in shortlist.T], axis=0)[
        k - 1
    ]


def squared_distances(rows: np.ndarray, queries: np.ndarray, row_ids: np.ndarray) -> np.ndarray:
    gaps = np.subtract(rows[row_ids], queries, dtype=np.float64)
    return np.einsum("ij,ij->i", gaps, gaps)
