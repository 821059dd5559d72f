"""This module projects rows to short float32 points, by which cells are formed and chosen.

The projection decides where a search looks, never which of two rows is nearer. An exact search
does rely on the screen's axes being orthonormal, so that they bring no two rows farther apart.
"""

from dataclasses import dataclass, replace

import numpy as np

from lknn.kernels.blocks import padded, shift_and_scale
from lknn.kernels.dense import Panels, shift_and_multiply
from lknn.kernels.jit import plain
from lknn.kernels.screen import AXES_STEP
from lknn.kernels.simd import DEPTH
from lknn.kernels.sparse_rows import SparseRows
from lknn.metrics import Metric
from lknn.threads import chunks, map_in_threads

_UNROTATED = 16  # so few columns keep their own axes, on which the kd-tree's boxes lie
_WIDEST = 128  # Twice as many axes spare the scan of embeddings no rows.
_DIRECT = 1024  # up to this many columns, the whole covariance matrix is quicker to decompose
_VARIANCE_KEPT = 0.87
# The screen gets axes for this much of the variance, within the two limits, and needs the least.
_SCREEN_VARIANCE, _LEAST_SCREEN_VARIANCE = 0.9, 0.7
_WIDEST_SCREEN, _SCREEN_SHARE = 256, 0.42  # the second is of the columns
_MEDIAN_ROWS, _ROUGH_ROWS = 1024, 64
CLAMP = 1e6
_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class Projection:
    """This maps a metric's vectors to (vector - origin) * scale, and then onto `axes` if any."""

    row_width: int  # of the encoded rows
    origin: np.ndarray
    scale: float
    axes: np.ndarray | None
    # These are leading principal axes too, for the screen. They are None where the spectrum is too
    # flat, or the columns too few, for a screen to pay.
    screen_axes: np.ndarray | None = None

    @property
    def width(self) -> int:
        return len(self.origin) if self.axes is None else self.axes.shape[1]

    def for_screen(self, width: int | None = None) -> "Projection":
        """Give the projection onto the screen's axes, or onto the first `width` of them."""
        assert self.screen_axes is not None
        return replace(self, axes=self.screen_axes[:, :width])

    def points(self, metric: Metric, encoded: np.ndarray) -> np.ndarray:
        """Project encoded rows or queries to (count, width) float32 points."""
        points = np.empty((len(encoded), self.width), np.float32)
        axes = Panels.of(np.zeros((0, 0), np.float32) if self.axes is None else self.axes)

        def project(chunk: slice) -> None:
            vectors, factors = metric.vectors(plain(encoded[chunk]), self.row_width)
            shift = vectors, factors, self.origin, self.scale, CLAMP
            if self.axes is None:
                shift_and_scale(*shift, points[chunk])
            else:
                shifted = np.zeros((DEPTH, len(self.origin)), np.float32)
                shift_and_multiply(*shift, axes, shifted, axes.scratch(), points[chunk])

        map_in_threads(project, chunks(len(encoded), max(256, _CHUNK_VALUES // len(self.origin))))
        return points


def no_projection(stored: float) -> Projection:
    """Stand in for a projection of rows that have no cells, and `stored` values each.

    Its `row_width` is that of dense rows as large as such sparse ones, by which blocks are cut.
    """
    return Projection(2 + int(2 * stored), np.zeros(1), 1.0, None)


def fit_projection(metric: Metric, rows: np.ndarray, seed: int, rough: bool = False) -> Projection:
    """Fit a projection to a sample of the encoded rows. A `rough` one takes few, and has no axes.

    It centres and scales by medians, so that outliers cannot squeeze the other rows together.
    """
    if isinstance(rows, SparseRows):
        return no_projection(len(rows.values) / len(rows))
    rng, columns = np.random.default_rng(seed), rows.shape[1] * (32 if metric.is_packed else 1)
    size = min(_ROUGH_ROWS if rough else int(np.clip((1 << 22) // columns, 512, 8192)), len(rows))
    sample = rows[rng.choice(len(rows), size, replace=False)]
    vectors, factors = metric.vectors(sample, sample.shape[1])
    spread = vectors * factors[:, None]
    spread -= (origin := np.median(spread[:_MEDIAN_ROWS], axis=0))
    unit = np.abs(spread).max(axis=1)
    unit = np.median(unit[unit > 0]) if unit.any() else 1.0
    spread = np.clip(spread / max(unit, 1e-300), -CLAMP, CLAMP)
    typical = max(float(np.median(np.linalg.norm(spread, axis=1))), 1.0)
    has_axes = len(origin) > _UNROTATED and not rough
    axes, screen = _leading_axes(spread, typical, rng) if has_axes else (None, None)
    width = len(origin) if axes is None else axes.shape[1]
    scale = width**0.5 / typical / max(unit, 1e-300)
    return Projection(sample.shape[1], origin, scale, axes, screen)


def _leading_axes(
    spread: np.ndarray, typical: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    """Find principal axes for the router, and for the screen if it suits.

    Among many columns, subspace iteration narrows them first.
    """
    lengths = np.linalg.norm(spread, axis=1, keepdims=True)
    spread = (spread / np.maximum(lengths / (4 * typical), 1)).astype(np.float32)
    spread -= spread.mean(axis=0)
    width = spread.shape[1]
    basis = None
    if width > _DIRECT:
        basis = rng.standard_normal((width, _WIDEST_SCREEN), np.float32)
        for _ in range(3):
            basis = np.linalg.qr(spread.T @ (spread @ basis))[0]
    projected = spread if basis is None else spread @ basis
    variances, turn = np.linalg.eigh(projected.T @ projected)
    axes = np.ascontiguousarray(turn[:, ::-1][:, :_WIDEST_SCREEN])
    axes = axes if basis is None else basis @ axes
    if width <= _WIDEST:
        return axes, None
    shares = np.cumsum(variances[::-1]) / max((spread**2).sum(), 1e-30)
    routed, screened = (
        padded(int(np.searchsorted(shares, share)) + 1, AXES_STEP)
        for share in (_VARIANCE_KEPT, _SCREEN_VARIANCE)
    )
    screened = min(screened, _WIDEST_SCREEN, int(_SCREEN_SHARE * width) // AXES_STEP * AXES_STEP)
    screen = axes[:, :screened].copy() if shares[screened - 1] >= _LEAST_SCREEN_VARIANCE else None
    return axes[:, : np.clip(routed, 64, _WIDEST)].copy(), screen
