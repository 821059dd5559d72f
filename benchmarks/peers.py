"""The other libraries, each behind one interface, with the settings that are swept."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.datasets import Dataset

K = 10
SYMPHONY = "SymphonyQG"
LIBRARIES = [SYMPHONY, "RaBitQ IVF", "FAISS RaBitQ", "FAISS fast scan", "ScaNN", "LoRANN"]
# These are the leaders on each set. The other indexes run only if `--peers` names them.
NEAR = {
    "wordnet384": [SYMPHONY, "FAISS fast scan blocks of 4"],
    "xlmr768": [SYMPHONY, "FAISS fast scan blocks of 4", "RaBitQ IVF"],
    "wordnet1536": [SYMPHONY, "FAISS fast scan blocks of 4"],
    "blends2m": [f"{SYMPHONY} 32"],  # A second graph would not fit 24 GiB.
    "gauss20": ["FAISS fast scan"],
    "glove100": ["FAISS fast scan", "ScaNN SOAR, blocks of 2", "LoRANN"],
    "protein": ["LoRANN"],
    "fashion_mnist": [f"{SYMPHONY} 32", "LoRANN"],
}
_DEPTHS = (2, 4, 10, 30, 100)


@dataclass(frozen=True)
class Built:
    """`search(queries, k, effort, depth)` gives row numbers.

    Recall grows with `effort`, up to `most`. Each of `depths` is tried, as the multiple of k rows
    to re-rank.
    """

    search: Callable[[np.ndarray, int, int, int], np.ndarray]
    most: int = 0
    depths: tuple[int, ...] = (0,)
    needs_batches: bool = False  # it reaches its BLAS rate only on many queries at once


Builder = Callable[[Dataset, int], Built]  # It is given the number of threads to build with.


def approximate(data: Dataset) -> dict[tuple[str, str], Builder]:
    """List the indexes that suit a set, by library and build settings."""
    root, width = round(math.sqrt(len(data.rows))), data.rows.shape[1]
    peers, lists = dict[tuple[str, str], Builder](), 2 * root
    if width >= 64:  # rabitqlib takes no fewer
        for bits in (32, 8):
            peers[SYMPHONY, f"{bits} bits"] = partial(_symphony, bits=bits)
        peers["RaBitQ IVF", f"{lists} lists"] = partial(_rabitq_ivf, lists=lists)
        peers["FAISS RaBitQ", f"{lists} lists"] = partial(_faiss, f"RR,IVF{lists},RaBitQfs,RFlat")
    for block in (2, 4) if width > 128 else (1, 2):
        name = f"blocks of {block}, {lists} lists"
        blocks = next(width // size for size in range(block, 0, -1) if width % size == 0)
        peers["FAISS fast scan", name] = partial(_faiss, f"IVF{lists},PQ{blocks}x4fs,RFlat")
        for soar in (False, True) if data.unit_length else (False,):  # SOAR needs inner products.
            peers["ScaNN", "SOAR, " * soar + name] = partial(
                _scann, lists=lists, block=block, soar=soar
            )
    for reduced in (64, 128) if width > 128 else (None,):
        name = f"{root} lists, {reduced or 'all'} dimensions"
        peers["LoRANN", name] = partial(_lorann, lists=root, reduced=reduced)
    return peers


def exact(data: Dataset) -> dict[tuple[str, str], Builder]:
    peers: dict[tuple[str, str], Builder] = {("scikit-learn", "auto"): _scikit_learn}
    if data.metric == "euclidean" and data.rows.shape[1] <= 16:
        return peers | {("cKDTree", ""): _scipy, ("pykdtree", ""): _pykdtree}
    return {("FAISS flat", ""): _flat} if data.metric == "euclidean" else peers


def _symphony(data: Dataset, threads: int, bits: int) -> Built:
    """A degree of 64, in place of the default 32, was slower on every set and at every recall."""
    import rabitqlib

    index = rabitqlib.SymqgIndex(data.rows.shape[1], nbits=bits, seed=0)
    index.add(data.rows, num_threads=threads)
    return Built(lambda queries, k, effort, _: index.search(queries, k, effort)[0], 4096)


def _rabitq_ivf(data: Dataset, threads: int, lists: int) -> Built:
    import rabitqlib

    index = rabitqlib.IvfIndex(data.rows.shape[1], lists, nbits=32, seed=0)
    index.cp.max_points_per_centroid = 50
    index.add(data.rows, num_threads=threads)
    return Built(
        lambda queries, k, effort, _: index.search(queries, k, effort, num_threads=1)[0], lists
    )


def _flat(data: Dataset, threads: int) -> Built:
    import faiss

    faiss.cvar.distance_compute_blas_threshold = 1  # Else it shuns BLAS for a small batch.
    index = faiss.IndexFlatL2(data.rows.shape[1])
    index.add(data.rows)
    return Built(lambda queries, k, *_: index.search(queries, k)[1], needs_batches=True)


def _faiss(description: str, data: Dataset, threads: int) -> Built:
    import faiss

    index: Any = faiss.index_factory(data.rows.shape[1], description)
    inverted = faiss.extract_index_ivf(index)
    inverted.cp.max_points_per_centroid = 50
    faiss.omp_set_num_threads(threads)
    index.train(data.rows[: 200 * inverted.nlist])
    index.add(data.rows)
    faiss.omp_set_num_threads(1)
    refining: Any = index if hasattr(index, "k_factor") else faiss.downcast_index(index.index)

    def search(queries: np.ndarray, k: int, effort: int, depth: int) -> np.ndarray:
        inverted.nprobe, refining.k_factor = effort, depth
        return index.search(queries, k)[1]

    return Built(search, inverted.nlist, _DEPTHS)


def _scann(data: Dataset, threads: int, lists: int, block: int, soar: bool) -> Built:
    import scann

    builder = scann.scann_ops_pybind.builder(
        data.rows, K, "dot_product" if data.unit_length else "squared_l2"
    )
    sample, spilling = min(len(data.rows), 50 * lists), {"soar_lambda": 1.5} if soar else {}
    builder = builder.tree(
        lists, lists // 10, training_sample_size=sample, spherical=data.unit_length, **spilling
    )
    builder = builder.score_ah(
        block, anisotropic_quantization_threshold=0.2 if data.unit_length else math.nan
    )
    searcher = builder.reorder(100).set_n_training_threads(threads).build()

    def search(queries: np.ndarray, k: int, effort: int, depth: int) -> np.ndarray:
        return searcher.search_batched(queries, k, depth * k, effort)[0]

    return Built(search, lists, _DEPTHS)


def _lorann(data: Dataset, threads: int, lists: int, reduced: int | None) -> Built:
    import lorann

    def widened(values: np.ndarray) -> np.ndarray:
        """Its kernels need at least 64 columns; zeros change no distance."""
        spare = max(64 - values.shape[1], 0)
        return np.pad(values, ((0, 0), (0, spare))) if spare else values

    rows, distance = widened(data.rows), lorann.IP if data.unit_length else lorann.L2
    index = lorann.LorannIndex(rows, lists, reduced, distance=distance)
    index.build(n_threads=threads)

    def search(queries: np.ndarray, k: int, effort: int, depth: int) -> np.ndarray:
        return index.search(widened(queries), k, effort, depth * k, n_threads=1)

    return Built(search, lists, _DEPTHS)


def _scikit_learn(data: Dataset, threads: int) -> Built:
    from sklearn.neighbors import NearestNeighbors

    model = NearestNeighbors(n_neighbors=K, metric=data.metric).fit(data.rows)
    return Built(
        lambda queries, *_: model.kneighbors(queries)[1], needs_batches=data.metric == "euclidean"
    )


def _scipy(data: Dataset, threads: int) -> Built:
    from scipy.spatial import cKDTree

    tree = cKDTree(data.rows)
    return Built(lambda queries, k, *_: tree.query(queries, k)[1])


def _pykdtree(data: Dataset, threads: int) -> Built:
    from pykdtree.kdtree import KDTree

    tree = KDTree(data.rows)
    return Built(lambda queries, k, *_: tree.query(queries, k)[1])
