"""Tune the peers of the whole-job races, for free: none of this is counted in their times."""

import json
import math
from typing import Any, NamedTuple

import numpy as np

from benchmarks import datasets
from benchmarks.contenders import timed
from benchmarks.scripts import faiss_job

_TUNED = datasets.FOLDER / "tuned.json"
SAMPLE = 2000


class Truth(NamedTuple):
    """A sample of a job's queries, by position, with their true neighbours."""

    positions: np.ndarray
    neighbors: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, queries: np.ndarray, k: int) -> "Truth":
        import faiss

        own = queries is rows
        positions = np.sort(np.random.default_rng(0).choice(len(queries), SAMPLE, replace=False))
        return cls(positions, faiss.knn(queries[positions], rows, k + own)[1][:, own:])

    def recall(self, found: np.ndarray) -> float:
        """Give the share of the true neighbours among those found for the sample's queries."""
        return float((self.neighbors[:, :, None] == found[:, None]).any(axis=2).mean())


def faiss_settings(
    name: str, rows: np.ndarray, queries: np.ndarray, truth: Truth, recall: float
) -> list[Any]:
    """Give the factory string, probes and re-ranking depth of the quickest whole job.

    They are kept in benchmarks/data, since finding them takes minutes.
    """
    known = json.loads(_TUNED.read_text()) if _TUNED.exists() else {}
    if name not in known:
        width, root = rows.shape[1], 2 ** round(math.log2(len(rows)) / 2)
        blocks = (width, width // 2) if width <= 128 else (width // 2, width // 4)
        codes = ["Flat", "SQ8", *(f"PQ{count}x4fs,RFlat" for count in blocks)]

        def best(factories: list[str]) -> tuple[Any, ...]:
            return min(_try(factory, rows, queries, truth, recall) for factory in factories)

        first = best([f"IVF{root},{code}" for code in codes])
        code = first[1].split(",", 1)[1]
        known[name] = min(first, best([f"IVF{n},{code}" for n in (root // 2, 2 * root)]))[1:]
        _TUNED.write_text(json.dumps(known))
    return list(known[name])


def _try(
    factory: str, rows: np.ndarray, queries: np.ndarray, truth: Truth, recall: float
) -> tuple[float, str, int, int]:
    """Estimate the seconds of a whole job with this index, at the fewest probes that suffice."""
    (index, building), some = timed(faiss_job.build, rows, factory), queries[truth.positions]
    k, lists = truth.neighbors.shape[1] + (queries is rows), int(factory[3:].split(",")[0])
    results = [(math.inf, factory, 0, 0)]
    for depth in (2, 4, 10) if "RFlat" in factory else (0,):
        probes = 1
        while probes <= lists:
            if truth.recall(faiss_job.search(index, some, k, probes, depth)[1]) >= recall:
                batch = queries[:10_000]
                seconds = timed(faiss_job.search, index, batch, k, probes, depth)[1]
                results.append(
                    (building + seconds * len(queries) / len(batch), factory, probes, depth)
                )
                break
            probes = max(probes + 1, round(probes * 1.25))
    print(f"  {factory}: built in {building:.1f} s; at best {min(results)}", flush=True)
    return min(results)
