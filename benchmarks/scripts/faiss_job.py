"""A user's script for a whole search: faiss_job.py ROWS QUERIES OUT K FACTORY PROBES DEPTH.

ROWS and QUERIES are folders of .npy files. If they are the same, each row is left out of its own
answer. The result has the columns of `lknn neighbors`.
"""

import sys
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet


def read(folder: str) -> np.ndarray:
    parts = [np.load(file) for file in sorted(Path(folder).iterdir())]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts)).astype(np.float32, copy=False)


def build(rows: np.ndarray, factory: str) -> Any:
    index = faiss.index_factory(rows.shape[1], factory)
    inverted = faiss.extract_index_ivf(index)
    inverted.cp.min_points_per_centroid = 1
    size = min(max(40 * inverted.nlist, 10_000), len(rows))
    index.train(rows[np.random.default_rng(0).choice(len(rows), size, replace=False)])
    index.add(rows)
    return index


def search(index: Any, queries: np.ndarray, k: int, probes: int, depth: int) -> Any:
    faiss.extract_index_ivf(index).nprobe = probes
    if depth:
        index.k_factor = depth
    return index.search(queries, k)


def main(rows: str, queries: str, out: str, k: int, factory: str, probes: int, depth: int) -> None:
    own, values = rows == queries, read(rows)
    index = build(values, factory)
    squares, found = search(index, values if own else read(queries), k + own, probes, depth)
    columns = {
        "row": np.repeat(np.arange(len(found)), k),
        "rank": np.tile(np.arange(k), len(found)),
        "neighbor": found[:, own:].ravel(),
        "distance": np.sqrt(np.maximum(squares[:, own:], 0)).ravel(),
    }
    pyarrow.parquet.write_table(pa.table(columns), out, use_dictionary=False)


if __name__ == "__main__":
    _, rows, queries, out, k, factory, probes, depth = sys.argv
    main(rows, queries, out, int(k), factory, int(probes), int(depth))
