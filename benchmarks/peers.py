"""The other libraries, each behind one interface, with the settings that are swept."""

import math
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.datasets import Dataset

K = 10


@dataclass(frozen=True)
class Built:
    """`search(queries, effort, depth)` gives row numbers. Recall grows with `effort`, up to
    `most`; every re-ranking depth in `depths` is tried."""

    search: Callable[[np.ndarray, int, int], np.ndarray]
    size: Callable[[], int | None] = lambda: None
    most: int = 0
    depths: tuple[int, ...] = (0,)
    needs_batches: bool = False  # it reaches its BLAS rate only on many queries at once


Builder = Callable[[Dataset], Built]


def approximate(data: Dataset) -> dict[tuple[str, str], Builder]:
    """By (library, build settings)."""
    root, wide = round(math.sqrt(len(data.rows))), data.rows.shape[1] > 128
    peers: dict[tuple[str, str], Builder] = {
        ("FAISS IVF", f"{2 * root} lists"): partial(_ivf, lists=2 * root)
    }
    for block in (2, 4) if wide else (1, 2):
        name = f"{2 * root} lists, blocks of {block}"
        peers["FAISS fast scan", name] = partial(_fast_scan, lists=2 * root, block=block)
        peers["ScaNN", name] = partial(_scann, lists=2 * root, block=block)
    for reduced in (64, 128) if wide else (None,):
        peers["LoRANN", f"{root} lists, {reduced or 'all'} dimensions"] = partial(
            _lorann, lists=root, reduced=reduced
        )
    return peers


def exact(data: Dataset) -> dict[tuple[str, str], Builder]:
    peers: dict[tuple[str, str], Builder] = {("scikit-learn", "auto"): _scikit_learn}
    if data.metric == "euclidean":
        peers["cKDTree", ""] = _scipy
        low = data.rows.shape[1] <= 16
        peers["pykdtree" if low else "FAISS flat", ""] = _pykdtree if low else _flat
    return peers


def _faiss_size(index: Any) -> Callable[[], int]:
    import faiss

    return lambda: len(faiss.serialize_index(index))


def _fill(index: Any, rows: np.ndarray) -> Any:
    import faiss

    inverted = faiss.extract_index_ivf(index)
    inverted.cp.max_points_per_centroid = 50
    index.train(rows)
    index.add(rows)
    return inverted


def _flat(data: Dataset) -> Built:
    import faiss

    faiss.cvar.distance_compute_blas_threshold = 1  # Else it shuns BLAS for a small batch.
    index = faiss.IndexFlatL2(data.rows.shape[1])
    index.add(data.rows)
    return Built(lambda queries, *_: index.search(queries, K)[1], needs_batches=True)


def _ivf(data: Dataset, lists: int) -> Built:
    import faiss

    index = faiss.index_factory(data.rows.shape[1], f"IVF{lists},Flat")
    inverted = _fill(index, data.rows)

    def search(queries: np.ndarray, effort: int, depth: int) -> np.ndarray:
        inverted.nprobe = effort
        return index.search(queries, K)[1]

    return Built(search, _faiss_size(index), lists)


def _fast_scan(data: Dataset, lists: int, block: int) -> Built:
    import faiss

    width = data.rows.shape[1]
    blocks = next(width // size for size in range(block, 0, -1) if width % size == 0)
    index: Any = faiss.index_factory(width, f"IVF{lists},PQ{blocks}x4fs,RFlat")
    inverted = _fill(index, data.rows)

    def search(queries: np.ndarray, effort: int, depth: int) -> np.ndarray:
        inverted.nprobe, index.k_factor = effort, depth / K
        return index.search(queries, K)[1]

    return Built(search, _faiss_size(index), lists, (20, 40, 100, 300, 1000))


def _scann(data: Dataset, lists: int, block: int) -> Built:
    import scann

    builder = scann.scann_ops_pybind.builder(
        data.rows, K, "dot_product" if data.unit_length else "squared_l2"
    )
    sample = min(len(data.rows), 50 * lists)
    builder = builder.tree(
        lists, lists // 10, training_sample_size=sample, spherical=data.unit_length
    )
    builder = builder.score_ah(
        block, anisotropic_quantization_threshold=0.2 if data.unit_length else math.nan
    )
    searcher = builder.reorder(100).set_n_training_threads(1).build()

    def search(queries: np.ndarray, effort: int, depth: int) -> np.ndarray:
        return searcher.search_batched(queries, K, depth, effort)[0]

    def size() -> int:
        with tempfile.TemporaryDirectory() as folder:
            searcher.serialize(folder)
            return sum(entry.stat().st_size for entry in os.scandir(folder))

    return Built(search, size, lists, (20, 40, 100, 300, 1000))


def _lorann(data: Dataset, lists: int, reduced: int | None) -> Built:
    import lorann

    def widened(values: np.ndarray) -> np.ndarray:
        """Its kernels need at least 64 columns; zeros change no distance."""
        spare = max(64 - values.shape[1], 0)
        return np.pad(values, ((0, 0), (0, spare))) if spare else values

    rows, distance = widened(data.rows), lorann.IP if data.unit_length else lorann.L2
    index = lorann.LorannIndex(rows, lists, reduced, distance=distance)
    index.build(n_threads=1)

    def search(queries: np.ndarray, effort: int, depth: int) -> np.ndarray:
        return index.search(widened(queries), K, effort, depth, n_threads=1)

    def size() -> int:
        with tempfile.TemporaryDirectory() as folder:
            index.save(f"{folder}/index")
            return os.path.getsize(f"{folder}/index")

    return Built(search, size, lists, (20, 40, 100, 300, 1000))


def _scikit_learn(data: Dataset) -> Built:
    from sklearn.neighbors import NearestNeighbors

    model = NearestNeighbors(n_neighbors=K, metric=data.metric).fit(data.rows)
    return Built(
        lambda queries, *_: model.kneighbors(queries)[1], needs_batches=data.metric == "euclidean"
    )


def _scipy(data: Dataset) -> Built:
    from scipy.spatial import cKDTree

    tree = cKDTree(data.rows)
    return Built(lambda queries, *_: tree.query(queries, K)[1])


def _pykdtree(data: Dataset) -> Built:
    from pykdtree.kdtree import KDTree

    tree = KDTree(data.rows)
    return Built(lambda queries, *_: tree.query(queries, K)[1])
