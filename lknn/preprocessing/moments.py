"""These statistics are measured chunk by chunk and merged, in float64 and about the mean."""

from dataclasses import dataclass

import numpy as np

from lknn.kernels.columns import are_halves, column_ranges, column_sums

_EPS32, _EPS64 = float(np.finfo(np.float32).eps), float(np.finfo(np.float64).eps)
_LAST_PLACES, _SUMMED_ROUNDING = 4, 32  # in those units


@dataclass(frozen=True)
class ColumnMoments:
    """These are each column's statistics over its values that are not NaN. `+` merges chunks."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # summed squared deviations
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray  # whether all the values are integers
    single: np.ndarray  # whether the values lie within rounding and were once float32
    halves: bool  # whether the rows can be kept in float16

    @classmethod
    def of(cls, values: np.ndarray) -> "ColumnMoments":
        low, high, whole_count, count = column_ranges(values)
        single = (whole := whole_count == count).copy()
        for column in np.flatnonzero(~whole & _within(low, high, _SUMMED_ROUNDING * _EPS32)):
            distinct = np.unique(values[:, column].astype(np.float64))
            single[column] = _were_float32(distinct[~np.isnan(distinct)])
        # Measuring from the lowest value keeps a constant column's deviations exactly zero.
        base = np.where(count > 0, low, 0)
        mean = column_sums(values, base, np.zeros_like(base))[0] / np.maximum(count, 1)
        squares = column_sums(values, base, mean)[1]
        return cls(count, base + mean, squares, low, high, whole, single, are_halves(values))

    @property
    def only_rounding(self) -> np.ndarray:
        """Mark the columns that vary by no more than rounding, as a total of shares does.

        A real measurement can also span only a few float32 steps, so the wider allowance is kept
        for columns whose range includes a total such as 1 or 100.
        """
        low, high = self.low, self.high
        totals = (10.0 ** np.arange(4))[:, None]
        round_a_total = ((low <= totals) & (totals <= high)).any(axis=0)
        steps = np.where(round_a_total, _SUMMED_ROUNDING, _LAST_PLACES)
        share = np.where(self.single, steps * _EPS32, _SUMMED_ROUNDING / 2 * _EPS64)
        return ~self.whole & (high > low) & _within(low, high, share)

    def __add__(self, other: "ColumnMoments") -> "ColumnMoments":
        count = self.count + other.count
        share, gap = other.count / np.maximum(count, 1), other.mean - self.mean
        return ColumnMoments(
            count,
            self.mean + gap * share,
            self.squares + other.squares + gap**2 * share * self.count,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.whole & other.whole,
            self.single & other.single,
            self.halves and other.halves,
        )


def _within(low: np.ndarray, high: np.ndarray, share: float | np.ndarray) -> np.ndarray:
    return high - low <= share * np.abs(high)


def _were_float32(values: np.ndarray) -> bool:
    """Say whether these distinct values are all float32s, exactly or as a text file spells them."""
    if len(values) > 4 * _SUMMED_ROUNDING or np.abs(values).max() > np.finfo(np.float32).max:
        return False
    singles = values.astype(np.float32)
    if len(np.unique(singles)) < len(values):
        return False
    in_full = np.abs(values - singles) <= 5e-9 * np.abs(values)  # nine digits or more
    return bool((in_full | (singles.astype(str).astype(np.float64) == values)).all())


@dataclass(frozen=True)
class Scatter:
    """These are the sums from which a covariance matrix is made. `+` merges chunks."""

    count: int
    mean: np.ndarray
    products: np.ndarray  # summed products of deviations

    @classmethod
    def of(cls, values: np.ndarray) -> "Scatter":
        base = values[0].astype(np.float64)
        deviations = values - base
        mean = deviations.mean(axis=0)
        deviations -= mean
        return cls(len(values), base + mean, deviations.T @ deviations)

    def __add__(self, other: "Scatter") -> "Scatter":
        count, gap = self.count + other.count, other.mean - self.mean
        between = np.outer(gap, gap) * (self.count * other.count / count)
        mean = self.mean + gap * (other.count / count)
        return Scatter(count, mean, self.products + other.products + between)

    @property
    def covariance(self) -> np.ndarray:
        return self.products / max(self.count - 1, 1)


def principal_axes(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the variances, largest first, and their axes as columns.

    Each axis is signed so that its largest component is positive.
    """
    variances, axes = np.linalg.eigh(covariance)
    variances, axes = np.maximum(variances[::-1], 0), axes[:, ::-1]
    return variances, axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(len(axes))])


def whitening(covariance: np.ndarray) -> np.ndarray:
    """Return W such that W @ W.T is the covariance's pseudo-inverse."""
    spread, variances, axes = _correlation_axes(covariance)
    if not len(variances):
        return np.zeros((len(covariance), 1))
    inverse = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
    matrix = axes * inverse[:, None] / np.sqrt(variances)
    if len(variances) == np.count_nonzero(spread):
        return matrix
    # Directions in which the rows never vary must count for nothing.
    spanned = np.linalg.qr(axes * spread[:, None])[0]
    return spanned @ (spanned.T @ matrix)


def whitened_components(covariance: np.ndarray, count: int) -> np.ndarray:
    """Return `count` leading principal axes, scaled to unit variance, with zeros past the rank.

    Columns 1e8 apart in scale have variances 1e16 apart, and the smaller is lost in rounding. So
    the axes come from a square root of the covariance, whose sizes lie only 1e8 apart.
    """
    spread, variances, axes = _correlation_axes(covariance)
    if count >= len(variances):
        matrix = whitening(covariance)
    else:
        root = spread[:, None] * axes * np.sqrt(variances)
        leading = np.linalg.svd(root, full_matrices=False)[0][:, :count]
        projected = leading.T @ root
        matrix = leading @ whitening(projected @ projected.T)
    return np.pad(matrix, ((0, 0), (0, count - matrix.shape[1])))


def _correlation_axes(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each column's standard deviation, and the correlation matrix's variances and axes.

    Axes whose variance is only rounding are left out. The rank is judged on correlations, so that a
    column in tiny units is not taken for a constant.
    """
    spread = np.sqrt(np.diag(covariance))
    inverse = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
    variances, axes = principal_axes(covariance * inverse * inverse[:, None])
    real = variances > variances[0] * 1e-12
    return spread, variances[real], axes[:, real]
