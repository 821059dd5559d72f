"""This is the table of distances. An entry says what its distance can do, and how it keeps rows.

A distance that is a transform of another needs only an entry here, with `prepare` and `finish`
hooks. One with arithmetic of its own also needs a kernel in `kernels/distances.py`.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from lknn.errors import InputError
from lknn.kernels import distances, tiles
from lknn.kernels.columns import NARROW_COLUMNS, are_halves, as_floats, column_ranges
from lknn.kernels.jit import plain
from lknn.kernels.sparse_distances import SPARSE_CODES
from lknn.kernels.sparse_rows import SparseRows
from lknn.kernels.tags import NO_TAGS

Narrow = Literal["bits", "bytes", "halves", "floats", "sparse"]
_NARROW_TYPES = {"bytes": np.uint8, "halves": np.float16}

EARTH_RADIUS = 6371.0088  # the mean one, in kilometres
_SIGNS_PER_COLUMN = 4


@dataclass(frozen=True)
class Metric:
    """A metric is one distance, with its capabilities and its encoding of rows.

    `code` selects its kernel, and `tile_kind` the scan's way of ruling rows out.
    """

    code: int
    tile_kind: int
    p: float = 2.0
    has_tree: bool = False  # the distance to a box bounds the distance to the rows in it
    runs_on_gpu: bool = False
    is_discrete: bool = False  # it compares values as symbols, which are equal or not
    keeps_origin: bool = False  # it changes if the origin is moved, as z-scores would do
    is_signed: bool = False  # it can be negative, so that zero says nothing of nearness
    whitens: bool = False  # the transform must whiten the rows for it
    is_learned: bool = False  # the transform ends in a map that is trained on the answers
    # If it takes columns with fixed meanings, this has the largest magnitude that each may have.
    limits: tuple[float, ...] = ()
    one_hot: bool = True  # a category becomes a column for each value, and not one of codes
    name: str = ""
    narrow: Narrow = "floats"  # what the training rows can be kept as

    @property
    def is_packed(self) -> bool:
        """Say whether rows are kept as bits, 32 to a word."""
        return self.tile_kind == tiles.SHARED_BITS

    @property
    def is_sparse(self) -> bool:
        """Say whether rows and queries are kept as `SparseRows`."""
        return self.narrow == "sparse"

    @property
    def suits_sparse(self) -> bool:
        """Say whether it can compare sparse rows, which any transform would fill in."""
        return self.code in SPARSE_CODES and not (self.whitens or self.is_learned or self.limits)

    @property
    def takes_raw_values(self) -> bool:
        """Say whether scaling or PCA would destroy the meaning of the distance."""
        return self.is_discrete or bool(self.limits)

    def prepare(self, values: np.ndarray) -> np.ndarray:
        """Turn transformed rows into what the kernel compares, in a type that loses nothing."""
        if self.is_sparse:
            return SparseRows.of(values)
        if self.is_packed:
            return _pack(values != 0)
        return as_floats(values)

    def finish(self, kernel_distances: np.ndarray) -> np.ndarray:
        """Turn the kernel's distances into those that users see, keeping their order."""
        return kernel_distances

    def kernel_radius(self, radius: Any) -> Any:
        """Undo `finish` for one radius or many. Erring wide is safe: the results are filtered."""
        return radius

    def require_weights(self, weights: str | None) -> None:
        if weights == "distance" and self.is_signed:
            raise InputError(
                f"Distance weights are 1 / distance, and the {self.name} distance can be zero or "
                "negative for any row. Use uniform weights, or the cosine distance."
            )

    def require_radius(self, radius: float) -> None:
        if radius < 0 and not self.is_signed:
            raise InputError(f"The radius is {radius:g}, but must be finite and not negative.")

    def encode_rows(self, values: np.ndarray) -> np.ndarray:
        """Encode transformed rows as an index keeps them, in the type that `narrow` allows."""
        # `narrow` describes the rows as they are, which a subclass's `prepare` may change.
        unchanged = type(self).prepare is Metric.prepare and not self.is_packed
        dtype = _NARROW_TYPES.get(self.narrow) if unchanged else None
        return plain(values, dtype) if dtype else self.prepare(values)

    def encode_queries(self, values: np.ndarray) -> np.ndarray:
        """Encode transformed queries. They are never narrowed, since they may not fit."""
        return self.prepare(values)

    def rows(
        self,
        values: np.ndarray,
        row_ids: np.ndarray,
        cell_starts: np.ndarray,
        first: int = 0,
        tags: np.ndarray = NO_TAGS,
    ) -> distances.Rows:
        """Give encoded rows as the kernels take them. `first` is the position of the first."""
        arrays = plain(values), plain(row_ids, np.int64), plain(cell_starts, np.int64)
        return distances.Rows(*arrays, first, self.code, self.tile_kind, self.p, plain(tags))

    def as_compared(self, queries: np.ndarray, rows: distances.Rows) -> np.ndarray:
        """Give queries one of few types, since each pair of types compiles the kernels again."""
        if rows.values.dtype == np.uint8 and self.code == distances.EUCLIDEAN:
            with np.errstate(invalid="ignore"):
                as_bytes = plain(queries, np.uint8)
            if as_bytes is queries or np.array_equal(as_bytes, queries):
                return as_bytes
        wide = np.float64 in (rows.values.dtype, queries.dtype)
        return plain(queries, None if self.is_packed else np.float64 if wide else np.float32)

    def sizes(self, encoded: np.ndarray, width: int) -> np.ndarray:
        """Give the one number of each row or query that the scan's bounds need.

        That is its count of ones if it is packed, its length if the metric keeps the origin, and
        otherwise `width`. `width` is that of the encoded rows, which encoded queries may exceed.
        """
        if self.is_packed:
            return np.bitwise_count(encoded[:, :width]).sum(axis=1, dtype=np.float64)
        sizes = np.full(len(encoded), float(width))
        if self.keeps_origin:
            distances.measure_lengths(encoded, sizes)
        return sizes

    def vectors(self, encoded: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Give vectors and a factor for each, such that near rows have near vector * factor."""
        if self.is_packed:
            encoded = np.unpackbits(plain(encoded[:, :width]).view(np.uint8), axis=1)
        return encoded, np.ones(len(encoded))


class _Angular(Metric):
    """This is a metric whose near rows point the same way, so its vectors have length one."""

    def vectors(self, encoded: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        lengths = self.sizes(encoded, width) ** (0.5 if self.is_packed else 1)
        factors = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
        return super().vectors(encoded, width)[0], factors


class _Hamming(Metric):
    """This is the Hamming distance between rows of any values."""

    def vectors(self, encoded: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Hash each value to a few bits, in half of which two unequal values differ on average."""
        mixed = (encoded.astype(np.float64) + 0.0).view(np.uint64)
        mixed = mixed + np.arange(1, encoded.shape[1] + 1, dtype=np.uint64)
        for _ in range(2):
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        top = (mixed >> np.uint64(56)).astype(np.uint8)
        signs = np.hstack([(top >> bit) & 1 for bit in range(_SIGNS_PER_COLUMN)])
        return signs, np.ones(len(encoded))


class _HammingOnBits(Metric):
    """This is the Hamming distance where every training value is 0 or 1."""

    def encode_queries(self, values: np.ndarray) -> np.ndarray:
        # A value that is no bit differs from every row: a second set of words marks those.
        return np.hstack([_pack(values == 1), _pack((values != 0) & (values != 1))])


class _Haversine(Metric):
    """This metric puts places on the unit sphere, where the chord ranks them as the arc does."""

    def prepare(self, values: np.ndarray) -> np.ndarray:
        # These work in degrees, so that a pole, or the date line, is exactly one place.
        from scipy.special import cosdg, sindg

        if values.shape[1] != 2:
            raise InputError(
                "The haversine distance takes two columns, latitude and longitude, and these rows "
                f"have {values.shape[1]}."
            )
        latitude, longitude = values.T.astype(np.float64)
        ring = cosdg(latitude)
        return np.column_stack([ring * cosdg(longitude), ring * sindg(longitude), sindg(latitude)])

    def finish(self, kernel_distances: np.ndarray) -> np.ndarray:
        return 2 * EARTH_RADIUS * np.arcsin(np.minimum(kernel_distances / 2, 1))

    def kernel_radius(self, radius: Any) -> Any:
        return 2 * np.sin(np.minimum(radius / EARTH_RADIUS, math.pi) / 2) * (1 + 1e-12)


_EUCLIDEAN = Metric(distances.EUCLIDEAN, tiles.DOT, has_tree=True, runs_on_gpu=True)
METRICS = {
    "euclidean": _EUCLIDEAN,
    "manhattan": Metric(distances.MANHATTAN, tiles.SUM, p=1.0, has_tree=True),
    "chebyshev": Metric(distances.CHEBYSHEV, tiles.LARGEST, p=math.inf, has_tree=True),
    "minkowski": Metric(distances.MINKOWSKI, tiles.POWER, has_tree=True),
    "mahalanobis": replace(_EUCLIDEAN, whitens=True),
    "learned": replace(_EUCLIDEAN, is_learned=True),
    "haversine": replace(_Haversine(**vars(_EUCLIDEAN)), keeps_origin=True, limits=(90, 360)),
    "cosine": _Angular(distances.COSINE, tiles.DOT, runs_on_gpu=True, keeps_origin=True),
    "inner_product": _Angular(
        distances.INNER_PRODUCT, tiles.DOT, keeps_origin=True, is_signed=True
    ),
    "tanimoto": Metric(distances.TANIMOTO, tiles.DOT, keeps_origin=True),
    "hamming": _Hamming(distances.HAMMING, tiles.EQUAL_WORDS, is_discrete=True, one_hot=False),
    "jaccard": _Angular(distances.JACCARD, tiles.SHARED_BITS, is_discrete=True, keeps_origin=True),
}
_ON_BITS = _HammingOnBits(
    distances.HAMMING_BITS, tiles.SHARED_BITS, is_discrete=True, one_hot=False
)
MINKOWSKI_POWERS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}


def make_metric(name: str, p: float = 2.0, narrow: Narrow = "floats") -> Metric:
    """Look a distance up, and take a quicker kernel where its power or its rows allow one."""
    if name not in METRICS:
        raise InputError(f"Unknown metric {name!r}. Choose one of: {', '.join(METRICS)}.")
    metric = _ON_BITS if (name, narrow) == ("hamming", "bits") else METRICS[name]
    if name == "minkowski":
        if not p >= 1:
            raise InputError(f"Minkowski's p must be at least 1, not {p}.")
        metric = replace(METRICS[MINKOWSKI_POWERS.get(p, name)], p=float(p))
    if narrow == "sparse":
        if not metric.suits_sparse:
            suited = ", ".join(other for other, own in METRICS.items() if own.suits_sparse)
            raise InputError(
                f"The {name} distance cannot compare wide sparse rows. Use one of: {suited}."
            )
        metric = replace(metric, tile_kind=tiles.DOT, has_tree=False, runs_on_gpu=False)
    return replace(metric, name=name, narrow=narrow)


def narrowest(low: float, high: float, whole: bool, halves: bool, width: int) -> Narrow:
    """Say what training values from `low` to `high` can be kept as, with no loss."""
    are_bytes = whole and low >= 0 and high <= 255
    if are_bytes and high <= 1:
        return "bits"
    return "bytes" if are_bytes and width >= NARROW_COLUMNS else "halves" if halves else "floats"


def narrowest_for(rows: np.ndarray) -> Narrow:
    """Say what these training rows can be kept as, with no loss."""
    for some in (rows[:16], rows):  # A few rows usually settle it.
        low, high, whole, count = column_ranges(some)
        is_whole = bool((whole == count).all())
        kind = narrowest(low.min(), high.max(), is_whole, False, rows.shape[1])
        if kind == "floats":
            return "halves" if are_halves(rows) else kind
    return kind


def _pack(bits: np.ndarray) -> np.ndarray:
    """Pack each row of booleans into uint32 words, padded with zeros."""
    packed = np.packbits(bits, axis=1)
    return plain(np.pad(packed, ((0, 0), (0, -packed.shape[1] % 4)))).view(np.uint32)
