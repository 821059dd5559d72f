"""Statistics that are measured chunk by chunk and merged, in float64 and about the mean."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ColumnMoments:
    """Each column's figures, over its values that are not NaN."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # summed squared deviations
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "ColumnMoments":
        values = values.astype(np.float64)
        absent = np.isnan(values)
        low = np.fmin.reduce(values, axis=0, initial=np.inf)
        high = np.fmax.reduce(values, axis=0, initial=-np.inf)
        whole = ((values == np.rint(values)) | absent).all(axis=0)
        count = len(values) - absent.sum(axis=0)
        # Measuring from the lowest value keeps a constant column's deviations exactly zero.
        base = np.where(count > 0, low, 0)
        values -= base
        values[absent] = 0
        mean = values.sum(axis=0) / np.maximum(count, 1)
        values -= mean
        values[absent] = 0
        return cls(count, base + mean, np.einsum("ij,ij->j", values, values), low, high, whole)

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
        )


@dataclass(frozen=True)
class Scatter:
    """What a covariance matrix is made from."""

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
    """Variances, largest first, and their axes as columns whose largest part is positive."""
    variances, axes = np.linalg.eigh(covariance)
    variances, axes = np.maximum(variances[::-1], 0), axes[:, ::-1]
    return variances, axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(len(axes))])


def whitening(covariance: np.ndarray) -> np.ndarray:
    """W such that W @ W.T is the covariance's pseudo-inverse.

    The rank is judged on correlations, so that a column in tiny units is not taken for none.
    """
    spread = np.sqrt(np.diag(covariance))
    inverse = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
    variances, axes = principal_axes(covariance * inverse * inverse[:, None])
    real = variances > variances[0] * 1e-12
    if not real.any():
        return np.zeros((len(covariance), 1))
    matrix = axes[:, real] * inverse[:, None] / np.sqrt(variances[real])
    if real.sum() == np.count_nonzero(spread):
        return matrix
    # Directions in which the rows never vary must count for nothing.
    spanned = np.linalg.qr(axes[:, real] * spread[:, None])[0]
    return spanned @ (spanned.T @ matrix)
