"""This module turns a file's columns into vectors: it fills, scales, encodes and projects them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lknn.errors import InputError
from lknn.kernels.dense import multiply
from lknn.limits import MAX_MAGNITUDE
from lknn.preprocessing.distance_map import DistanceMap
from lknn.preprocessing.moments import (
    ColumnMoments,
    Scatter,
    principal_axes,
    whitened_components,
    whitening,
)

_MOST_STRETCHED = 16 * MAX_MAGNITUDE  # centring and turning may lengthen a value within the limit


@dataclass(frozen=True)
class Transform:
    """A transform is fitted on the training rows and applied to rows and queries alike.

    A step that is None is skipped.
    """

    fill: np.ndarray | None = None  # for each number column, what replaces NaN
    shift: np.ndarray | None = None
    divisor: np.ndarray | None = None  # infinite for a constant column, which then adds nothing
    category_counts: tuple[int, ...] = ()
    one_hot: bool = True  # else a category is one column holding its code
    centre: np.ndarray | None = None
    matrix: np.ndarray | None = None  # PCA, whitening, or both
    variance_shares: np.ndarray | None = None
    distance_map: DistanceMap | None = None

    @property
    def mixes_columns(self) -> bool:
        return self.matrix is not None or self.distance_map is not None

    def width(self, numbers: int) -> int:
        """Return the output's width, given the count of number columns."""
        if self.distance_map is not None:
            return self.distance_map.linear.shape[1]
        if self.matrix is not None:
            return self.matrix.shape[1]
        return numbers + (sum(self.category_counts) if self.one_hot else len(self.category_counts))

    def apply(self, numbers: np.ndarray, categories: Sequence[np.ndarray] = ()) -> np.ndarray:
        """Transform (rows, columns) numbers, and an array of codes for each category column.

        A code is -1 where the category is missing or was never seen. It then matches no known
        category.
        """
        values = numbers
        if self.fill is not None and values.dtype.kind == "f":
            absent = np.isnan(values)
            values = np.where(absent, self.fill, values) if absent.any() else values
        if self.shift is not None:
            values = values - self.shift
            values /= self.divisor
        if categories:
            encoded = [
                codes[:, None] == np.arange(count) if self.one_hot else codes[:, None]
                for codes, count in zip(categories, self.category_counts, strict=True)
            ]
            values = np.hstack([values, *encoded], dtype=np.float64)
        if self.matrix is not None:
            values = multiply(values - self.centre, self.matrix)
        stretched = self.shift is not None or self.matrix is not None
        if stretched and not max(-values.min(initial=0), values.max(initial=0)) <= _MOST_STRETCHED:
            raise InputError(
                "A value lies so far from the training rows that, once scaled, it is past the "
                f"limit of {MAX_MAGNITUDE:g}. Correct it, or treat it as missing."
            )
        return self.distance_map.apply(values) if self.distance_map else values

    def with_own_gaps(
        self, categories: Sequence[np.ndarray], row_ids: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Give each training row's missing category a code of its own, so that it matches none."""
        return tuple(c if self.one_hot else np.where(c < 0, -2 - row_ids, c) for c in categories)

    def largest_values(self, numbers: int) -> np.ndarray:
        """Return, for each number column, a magnitude up to which `apply` is sure to succeed."""
        room = np.ones(numbers) if self.divisor is None else self.divisor
        if self.matrix is not None:
            # Every column may add its most to one component, and the centre has its share.
            stretch = np.abs(self.matrix[:numbers]).max(axis=1) * numbers / 8
            room = room / np.maximum(stretch, 1)
        return MAX_MAGNITUDE * np.minimum(room, 1)

    def scaled(
        self, moments: ColumnMoments, rows: int, scale: str, which: np.ndarray
    ) -> "Transform":
        """Add min-max or z-score scaling of the columns in the mask `which`."""
        if scale == "none" or not which.any():
            return self
        if scale == "minmax":
            shift, spread = moments.low, moments.high - moments.low
        else:
            shift, spread = moments.mean, np.sqrt(moments.squares / rows)
        # A total of shares is constant but for rounding, which scaling would make a full feature.
        varies = (spread > 0) & ~moments.only_rounding
        return replace(
            self,
            shift=np.where(which & varies, shift, 0),
            divisor=np.where(which, np.where(varies, spread, np.inf), 1),
        )

    def projected(self, scatter: Scatter, pca: float | None, whiten: bool) -> "Transform":
        """Add PCA (a count of components, or below 1 a share of variance) and whitening."""
        covariance, matrix, shares = scatter.covariance, None, None
        if pca is not None:
            variances, axes = principal_axes(covariance)
            shares = variances / (variances.sum() or 1)
            if pca > len(variances):
                raise InputError(
                    f"--pca {pca:g} asks for more components than the {len(variances)} columns."
                )
            kept = int(pca) if pca >= 1 else int(np.searchsorted(np.cumsum(shares), pca)) + 1
            matrix, shares = axes[:, :kept], shares[:kept]
        if whiten:
            matrix = whitening(covariance) if pca is None else whitened_components(covariance, kept)
        return replace(self, centre=scatter.mean, matrix=matrix, variance_shares=shares)
