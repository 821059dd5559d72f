"""The distances. All that is particular to one of them is in this file.

To add a distance: give it a code, a branch in `distance`, an entry in `make_metric`, and a
bound by which one of the scan's tiles may discard rows (`reach`, or `count_bound`).
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from lknn.core.jit import inlined, kernel, plain
from lknn.core.pairwise import (
    gap_and_product,
    largest_gap,
    popcount,
    products,
    squared_gap,
    summed_gap,
    unequal_count,
)
from lknn.core.tiles import DOT, EQUAL_WORDS, LARGEST, POWER, SHARED_BITS, SUM
from lknn.errors import InputError

EUCLIDEAN, MANHATTAN, CHEBYSHEV, MINKOWSKI, COSINE, TANIMOTO = range(6)
HAMMING, HAMMING_BITS, JACCARD = range(6, 9)

Narrow = Literal["bits", "bytes", "floats"]

_SIGNS_PER_COLUMN = 4
_BYTE_COLUMNS = 96  # narrower rows save too little to repay compiling the kernels for bytes


class Rows(NamedTuple):
    """Rows in cell order, with their metric as kernels read it."""

    values: np.ndarray
    numbers: np.ndarray
    cell_starts: np.ndarray
    code: int
    tile: int
    p: float


@dataclass(frozen=True)
class Metric:
    """A distance, and the form in which rows are kept for it."""

    name: str
    code: int
    tile: int
    p: float = 2.0
    as_bytes: bool = False

    @property
    def has_tree(self) -> bool:
        """Whether the distance to a box bounds the distance to the rows in it."""
        return self.code in (EUCLIDEAN, MANHATTAN, CHEBYSHEV, MINKOWSKI)

    @property
    def runs_on_gpu(self) -> bool:
        return self.code in (EUCLIDEAN, COSINE)

    @property
    def is_packed(self) -> bool:
        return self.tile == SHARED_BITS

    def encode_rows(self, values: np.ndarray) -> np.ndarray:
        """Packed bits, or the narrowest type that holds every value exactly."""
        return plain(values, np.uint8) if self.as_bytes else self._encode(values)

    def encode_queries(self, values: np.ndarray) -> np.ndarray:
        if self.code == HAMMING_BITS:
            # A value that is no bit differs from every row: a second set of words marks those.
            return np.hstack([_pack(values == 1), _pack((values != 0) & (values != 1))])
        return self._encode(values)

    def _encode(self, values: np.ndarray) -> np.ndarray:
        if self.is_packed:
            return _pack(values != 0)
        return plain(values, np.float32 if np.can_cast(values.dtype, np.float32) else np.float64)

    def sizes(self, encoded: np.ndarray, width: int) -> np.ndarray:
        """What the bounds need to know of each row or query: its length, or its count of ones."""
        if self.is_packed:
            return np.bitwise_count(encoded[:, :width]).sum(axis=1, dtype=np.float64)
        sizes = np.full(len(encoded), float(width))
        if self.code in (COSINE, TANIMOTO):
            _lengths(encoded, sizes)
        return sizes

    def vectors(self, encoded: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Vectors, and a factor for each, whose products lie close when the rows do.

        `width` is the width of the encoded rows, which encoded queries may exceed.
        """
        factors = np.ones(len(encoded))
        if self.code in (COSINE, JACCARD):
            lengths = self.sizes(encoded, width) ** (0.5 if self.is_packed else 1)
            factors = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
        if self.is_packed:
            return np.unpackbits(plain(encoded[:, :width]).view(np.uint8), axis=1), factors
        if self.code == HAMMING:
            return _hashed_signs(encoded), factors
        return encoded, factors


def narrowest(low: float, high: float, whole: bool, width: int) -> Narrow:
    """What training values from `low` to `high` can be kept as, with no loss."""
    if not whole or low < 0 or high > 255:
        return "floats"
    return "bits" if high <= 1 else "bytes" if width >= _BYTE_COLUMNS else "floats"


def narrowest_for(rows: np.ndarray) -> Narrow:
    low, high = float(rows.min()), float(rows.max())
    whole = low >= 0 and high <= 255 and bool((rows.astype(np.uint8) == rows).all())
    return narrowest(low, high, whole, rows.shape[1])


def make_metric(name: str, p: float = 2.0, narrow: Narrow = "floats") -> Metric:
    """Mahalanobis is Euclidean here: the rows and queries arrive whitened."""
    binary = narrow == "bits"
    if name == "minkowski" and not p >= 1:
        raise InputError(f"Minkowski's p must be at least 1, not {p}.")
    euclidean, manhattan = (EUCLIDEAN, DOT, 2.0), (MANHATTAN, SUM, 1.0)
    chebyshev = (CHEBYSHEV, LARGEST, math.inf)
    by_p = {1: manhattan, 2: euclidean, math.inf: chebyshev}
    known = {
        "euclidean": euclidean,
        "manhattan": manhattan,
        "chebyshev": chebyshev,
        "minkowski": by_p.get(p, (MINKOWSKI, POWER, float(p))),
        "mahalanobis": euclidean,
        "cosine": (COSINE, DOT, 2.0),
        "tanimoto": (TANIMOTO, DOT, 2.0),
        "hamming": (HAMMING_BITS, SHARED_BITS, 2.0) if binary else (HAMMING, EQUAL_WORDS, 2.0),
        "jaccard": (JACCARD, SHARED_BITS, 2.0),
    }
    if name not in known:
        raise InputError(f"Unknown metric {name!r}. Choose one of: {', '.join(known)}.")
    code, tile, power = known[name]
    return Metric(name, code, tile, power, as_bytes=narrow == "bytes" and tile != SHARED_BITS)


def is_discrete(name: str) -> bool:
    """Whether the distance compares values as symbols, which scaling or PCA would destroy."""
    return make_metric(name).tile in (SHARED_BITS, EQUAL_WORDS)


def measures_from_zero(name: str) -> bool:
    """Whether the distance is one of angles or sets, which changes if the origin is moved."""
    return make_metric(name).code in (COSINE, JACCARD, TANIMOTO)


@inlined
def distance(
    code: int, p: float, rows: np.ndarray, row: int, queries: np.ndarray, query: int
) -> float:
    """The distance that decides, whichever engine proposed the row."""
    if code == EUCLIDEAN:
        return math.sqrt(squared_gap(rows, row, queries, query))
    if code == MANHATTAN:
        return summed_gap(rows, row, queries, query)
    if code == COSINE:
        xy, xx, yy = products(rows, row, queries, query)
        if xx == 0 or yy == 0:
            return 1.0
        # In this order nothing overflows, and equal vectors give exactly 0.
        return min(max(1 - xy / xx * (math.sqrt(xx) / math.sqrt(yy)), 0.0), 2.0)
    if code == TANIMOTO:
        gap, xy = gap_and_product(rows, row, queries, query)
        return gap / (gap + xy) if gap > 0 else 0.0
    if code == HAMMING:
        return unequal_count(rows, row, queries, query)
    width = rows.shape[1]
    if code >= HAMMING_BITS:
        differing = either = 0
        for word in range(width):
            x, y = np.int64(rows[row, word]), np.int64(queries[query, word])
            foreign = np.int64(queries[query, width + word]) if queries.shape[1] > width else 0
            differing += popcount((x ^ y) | foreign)
            either += popcount(x | y)
        return differing / max(either, 1) if code == JACCARD else float(differing)
    largest = largest_gap(rows, row, queries, query)
    if code == CHEBYSHEV or largest == 0:
        return largest
    # Dividing by a power of two is exact, so ties stay ties; only a huge p needs the gap itself.
    unit = 2.0 ** math.ceil(math.log2(largest)) if p <= 512 else largest
    total = 0.0
    for column in range(width):
        total += (abs(np.float64(rows[row, column]) - queries[query, column]) / unit) ** p
    return unit * total ** (1 / p)


@inlined
def reach(code: int, cutoff: float, size: float) -> float:
    """How far from the query's vector that of a row within `cutoff` can lie, in the tile's norm.

    The small terms cover rounding and underflow in `distance`.
    """
    if code == COSINE:
        return math.sqrt(2 * cutoff + 1e-10)
    if code == TANIMOTO:
        # From x.y <= |y| (|y| + |x - y|).
        t = cutoff + 1e-10
        if t >= 1:
            return math.inf
        return (size + 1e-158) * (t + math.sqrt(t * (4 - 3 * t))) / (2 - 2 * t) + 1e-158
    return cutoff + 1e-158


@inlined
def count_bound(code: int, cutoff: float, size: float) -> tuple[float, float, float]:
    """(a, b, c) such that a row within `cutoff` has a * count + b * (its size) <= c."""
    if code == JACCARD:
        t = min(cutoff, 1.0) + 1e-6
        return t - 2, 1 - t, (t - 1) * size + 0.05
    if code == HAMMING_BITS:
        return -2.0, 1.0, cutoff - size + 0.5
    return -1.0, 0.0, cutoff - size + 0.5


@kernel
def _lengths(rows: np.ndarray, lengths: np.ndarray) -> None:
    for row in range(len(rows)):
        lengths[row] = math.sqrt(products(rows, row, rows, row)[0])


def _pack(bits: np.ndarray) -> np.ndarray:
    packed = np.packbits(bits, axis=1)
    return plain(np.pad(packed, ((0, 0), (0, -packed.shape[1] % 4)))).view(np.uint32)


def _hashed_signs(values: np.ndarray) -> np.ndarray:
    """A few pseudo-random bits for each value: two unequal values differ in half, on average."""
    mixed = (values.astype(np.float64) + 0.0).view(np.uint64)
    mixed = mixed + np.arange(1, values.shape[1] + 1, dtype=np.uint64)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    top = (mixed >> np.uint64(56)).astype(np.uint8)
    return np.hstack([(top >> bit) & 1 for bit in range(_SIGNS_PER_COLUMN)])
