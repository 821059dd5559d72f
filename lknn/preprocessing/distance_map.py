"""A learned distance is the Euclidean one between rows that have passed through a `DistanceMap`.

    inputs = standardised columns, or for a network scores of their ranks
    hidden = ReLU layers over [inputs, sines and cosines of each ranked input, its hat functions]
    vector = linear(inputs) + linear(hidden)

This module holds a trained map as arrays, and applies it. It needs no torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lknn.kernels.dense import Layer, multiply
from lknn.threads import chunks, map_in_threads

_KNOTS = 128
_CHUNK = 1024  # rows whose hidden layers stay in cache
_HAT_HEIGHT = 3.0  # Few rows reach any one hat, so at a height of 1 it would be learned too late.
_FARTHEST = 1e12  # standard deviations, which float32 can still multiply


@dataclass(frozen=True)
class Inputs:
    """This brings a row's columns to one scale. The first `len(knots)` of them are ranked.

    A ranked column's standardised value `knots[c, i]` becomes `scores[c, i]`. That evens out skewed
    columns. Past the last knot a value goes on rising, so that a far row stays far.
    """

    centre: np.ndarray
    spread: np.ndarray
    knots: np.ndarray
    scores: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, numbers: int, ranks: bool) -> "Inputs":
        """Fit the first `numbers` columns. The rest stand for categories, and are not scaled."""
        is_number = np.arange(values.shape[1]) < numbers
        centre, spread = values.mean(axis=0, dtype=np.float64), values.std(axis=0, dtype=np.float64)
        spread = np.where(is_number, np.where(np.ptp(values, axis=0) > 0, spread, np.inf), 1)
        ranked = ((values[:, at] - centre[at]) / spread[at] for at in range(numbers * ranks))
        curves = np.reshape([_ranking(column) for column in ranked], (-1, 2, 2 * _KNOTS))
        return cls(centre, spread, curves[:, 0].copy(), curves[:, 1].copy())

    def apply(self, values: np.ndarray) -> np.ndarray:
        inputs = np.clip((values - self.centre) / self.spread, -_FARTHEST, _FARTHEST)
        for column, knots, scores in zip(inputs.T, self.knots, self.scores, strict=False):
            column += np.interp(column, knots, scores) - np.clip(column, knots[0], knots[-1])
        return inputs.astype(np.float32)


def _ranking(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return some of a column's values, in order, and the score of each.

    Half of a score is from the value's rank among all the values, and half from its rank among the
    distinct ones. So a column that is mostly zero still has room for the rest.
    """
    from scipy.special import ndtri

    every, distinct = np.sort(column), np.unique(column)
    knots = np.sort(np.concatenate([_evenly_spaced(own, _KNOTS) for own in (every, distinct)]))
    shares = (every.searchsorted(knots) + every.searchsorted(knots, "right")) / 2 / len(every)
    even = ((distinct.searchsorted(knots) + 0.5) / len(distinct) - 0.5) * 12**0.5
    return knots, (ndtri(shares).clip(-3, 3) + even) / 2


def hat_peaks(column: np.ndarray, most: int) -> np.ndarray:
    """Pick a column's distinct values, or an even spread of them if there are too many."""
    distinct = np.unique(column)
    return _evenly_spaced(distinct, min(most, len(distinct)))


def _evenly_spaced(values: np.ndarray, count: int) -> np.ndarray:
    """Take so many values at even steps, from the first to the last."""
    return values[np.linspace(0, len(values) - 1, count).astype(int)]


def hats(inputs: np.ndarray, peaks: Sequence[np.ndarray]) -> np.ndarray:
    """Give each row a value for each peak of its first columns.

    A hat function is highest at its own peak, and falls in a straight line to zero at the next.
    With them a network can treat one amount, such as a price or a code, unlike those beside it.
    """
    rows, first = np.arange(len(inputs)), 0
    heights = np.zeros((len(inputs), sum(map(len, peaks))), np.float32)
    for column, own in zip(inputs.T, peaks, strict=False):
        place = np.interp(column, own, first + np.arange(len(own)))
        heights[rows, np.ceil(place).astype(int)] = _HAT_HEIGHT * (place % 1)
        heights[rows, place.astype(int)] = _HAT_HEIGHT * (1 - place % 1)
        first += len(own)
    return heights


@dataclass(frozen=True)
class DistanceMap:
    """This maps transformed rows to short vectors. A linear one has no `layers`."""

    inputs: Inputs
    linear: np.ndarray  # (inputs, outputs)
    frequencies: np.ndarray  # (ranked inputs, waves of each)
    peaks: tuple[np.ndarray, ...]  # of each ranked input's hat functions, if there are any
    layers: tuple[Layer, ...]

    @property
    def kind(self) -> str:
        return "network" if self.layers else "linear"

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Map some rows. A row's vector does not depend on the others."""
        parts = chunks(max(len(values), 1), _CHUNK)
        return np.concatenate(map_in_threads(lambda some: self._apply(values[some]), parts))

    def _apply(self, values: np.ndarray) -> np.ndarray:
        vectors = multiply(inputs := self.inputs.apply(values), self.linear)
        if not self.layers:
            return vectors
        phases = inputs[:, : len(self.frequencies), None] * self.frequencies
        phases = phases.reshape(len(inputs), self.frequencies.size)
        hidden = np.hstack([inputs, np.sin(phases), np.cos(phases), hats(inputs, self.peaks)])
        for layer in self.layers[:-1]:
            hidden = np.maximum(layer(hidden), 0)
        return vectors + self.layers[-1](hidden)
