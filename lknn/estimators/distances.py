"""scikit-learn's distances are put in lknn's terms, where lknn has a kernel for them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse

from lknn.errors import InputError
from lknn.kernels.sparse_rows import SparseRows, as_dense, stays_sparse
from lknn.metrics import EARTH_RADIUS, METRICS, Metric, make_metric
from lknn.preprocessing.moments import Scatter, principal_axes, whitening
from lknn.preprocessing.offsets import Offsets, choose_offsets, may_need_offsets, take_off
from lknn.preprocessing.transform import Transform

# These are scikit-learn's other names for lknn's distances, and for transforms of those.
_BASES = {
    **dict.fromkeys(("l2", "sqeuclidean", "seuclidean"), "euclidean"),
    **dict.fromkeys(("l1", "cityblock"), "manhattan"),
    "infinity": "chebyshev",
    "p": "minkowski",
    "correlation": "cosine",
}
_PARAMETERS = {"minkowski": {"p", "w"}, "p": {"p", "w"}, "mahalanobis": {"V", "VI"}}


@dataclass(frozen=True)
class Distance:
    """This is one of lknn's distances, with what comes before and after it to give the user's."""

    name: str
    p: float = 2.0
    offsets: Offsets = ()
    transform: Transform = field(default_factory=Transform)
    centres_rows: bool = False
    unit: float = 1.0  # of lknn's distance, in which scikit-learn gives it
    is_squared: bool = False
    is_sparse: bool = False

    @property
    def metric(self) -> Metric:
        return make_metric(self.name, self.p, "sparse" if self.is_sparse else "floats")

    @property
    def rounding(self) -> float:
        """Give the share of a distance by which the transform may have changed it."""
        return 1e-13 * (self.transform.shift is not None or self.transform.matrix is not None)

    def apply(self, X: Any) -> np.ndarray:
        """Transform rows or queries, which are dense or in SciPy's CSR form."""
        if self.is_sparse:
            return SparseRows.of(X)
        rows = take_off(as_dense(SparseRows.of(X)) if scipy.sparse.issparse(X) else X, self.offsets)
        if self.centres_rows:
            # The first step makes a constant row exactly zero, where its mean might be rounded.
            rows = np.subtract(rows, rows[:, :1], dtype=np.float64)
            rows -= rows.mean(axis=1, keepdims=True)
        return self.transform.apply(rows)

    def finish(self, distances: np.ndarray) -> np.ndarray:
        if not self.is_squared:
            return distances if self.unit == 1 else distances / self.unit
        # Squaring a root can miss a whole number, such as the edge of a radius, by the last bit.
        whole = np.rint(squares := np.square(distances))
        return np.where(np.sqrt(whole) == distances, whole, squares)

    def reach(self, radii: np.ndarray) -> np.ndarray:
        """Undo `finish` for some radii, erring wide."""
        if not self.is_squared and self.unit == 1 and not self.rounding:
            return radii
        return (np.sqrt(radii) if self.is_squared else radii * self.unit) * (1 + 1e-12)


def has_kernel(metric: Any, p: Any, given: Mapping[str, Any]) -> bool:
    """Say whether lknn can search by this `metric`, with `p` and these `metric_params`."""
    if not isinstance(metric, str) or _BASES.get(metric, metric) not in METRICS:
        return False
    if metric == "seuclidean":
        return set(given) == {"V"}
    if not set(given) <= _PARAMETERS.get(metric, set()):
        return False
    if metric in ("minkowski", "p"):
        p = given.get("p", p)
        return p is not None and p >= 1 and (given.get("w") is None or p < math.inf)
    return True


def choose_distance(metric: str, p: Any, given: Mapping[str, Any], X: Any) -> Distance:
    """Fit to the validated rows a distance for which `has_kernel`. A learned one needs its map."""
    name, (count, width) = _BASES.get(metric, metric), X.shape
    distance = Distance(
        name,
        float(given.get("p", p)) if name == "minkowski" else 2.0,
        centres_rows=metric == "correlation",
        unit={"hamming": width, "haversine": EARTH_RADIUS}.get(name, 1),
        is_squared=metric == "sqeuclidean",
    )
    if scipy.sparse.issparse(X):
        if stays_sparse(width, X.nnz / count):
            if metric in ("correlation", "seuclidean") or given.get("w") is not None:
                raise InputError(
                    f"Metric {metric!r} with these parameters cannot take sparse rows."
                )
            return replace(distance, is_sparse=True)
        X = X.toarray() if name == "mahalanobis" else X[:1].toarray()
    elif may_need_offsets(X.dtype) and not distance.metric.keeps_origin:
        offsets = choose_offsets(X.min(axis=0).tolist(), X.max(axis=0).tolist())
        distance, X = replace(distance, offsets=offsets), take_off(X, offsets)
    if name == "haversine":  # scikit-learn takes radians, and lknn degrees.
        distance.metric.prepare(X[:1])  # This refuses rows that are not two columns.
        return replace(distance, transform=_dividing(np.zeros(2), np.radians(np.ones(2))))
    if name == "mahalanobis":
        return replace(distance, transform=_whitening(X, given))
    if metric == "seuclidean":
        return replace(distance, transform=_dividing(X[0], np.sqrt(_vector(given, "V", width))))
    if given.get("w") is not None:
        with np.errstate(divide="ignore"):  # A column with no weight is divided by infinity.
            divisor = _vector(given, "w", width) ** (-1 / distance.p)
        return replace(distance, transform=_dividing(X[0], divisor))
    return distance


def _dividing(origin: np.ndarray, divisor: np.ndarray) -> Transform:
    """Divide each column. An origin among the rows keeps a large offset from being rounded."""
    return Transform(shift=origin.astype(np.float64), divisor=divisor)


def _whitening(rows: np.ndarray, given: Mapping[str, Any]) -> Transform:
    if "VI" in given:
        # Brought to one scale first, or a column in large units would be lost to rounding.
        inverse = _square(given, "VI", rows.shape[1])
        units = np.sqrt(np.where(np.diag(inverse) > 0, np.diag(inverse), 1))
        values, axes = principal_axes(inverse / units / units[:, None])
        matrix = units[:, None] * axes * np.sqrt(values)
    elif "V" in given:
        matrix = whitening(_square(given, "V", rows.shape[1]))
    else:
        matrix = whitening(Scatter.of(rows).covariance)
    return Transform(centre=rows.mean(axis=0, dtype=np.float64), matrix=matrix)


def _vector(given: Mapping[str, Any], name: str, width: int) -> np.ndarray:
    vector = np.asarray(given[name], np.float64)
    is_usable = np.isfinite(vector) & ((vector > 0) if name == "V" else (vector >= 0))
    if vector.shape != (width,) or not is_usable.all():
        least = "above zero" if name == "V" else "not negative"
        raise InputError(
            f"metric_params[{name!r}] must be {width} finite numbers that are {least}."
        )
    return vector


def _square(given: Mapping[str, Any], name: str, width: int) -> np.ndarray:
    """Check the shape of a matrix in `metric_params`, and return its symmetric part."""
    if (square := np.asarray(given[name], np.float64)).shape != (width, width):
        raise InputError(f"metric_params[{name!r}] must be {width} x {width}, not {square.shape}.")
    return (square + square.T) / 2
