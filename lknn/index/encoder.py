"""The encoder holds all that turns a file's row into a stored row or a query."""

import functools
from dataclasses import dataclass

import numpy as np

from lknn.metrics import Metric, Narrow, make_metric
from lknn.preprocessing.projection import Projection
from lknn.preprocessing.transform import Transform


@dataclass(frozen=True)
class MapTraining:
    """This records how a learned distance was chosen.

    `losses` has the mean squared error, on the held-out rows, of no map and of each kind of map.
    """

    rows: int
    held_out: int
    losses: dict[str, float]
    influence: list[float] | None = None  # each column's share, numbers before categories


@dataclass(frozen=True)
class Encoder:
    """An encoder applies its `transform` to a row, and then the metric's own encoding.

    The result is what the index stores and measures distances on. Its `projection` decides only
    where a search looks.
    """

    transform: Transform
    metric_name: str
    p: float
    narrow: Narrow
    projection: Projection
    training: MapTraining | None = None

    @classmethod
    def of(cls, metric: Metric, projection: Projection) -> "Encoder":
        """Make an encoder for rows that need no transform."""
        return cls(Transform(), metric.name, metric.p, metric.narrow, projection)

    @functools.cached_property
    def metric(self) -> Metric:
        return make_metric(self.metric_name, self.p, self.narrow)

    def largest_values(self, numbers: int) -> np.ndarray:
        """Return the largest magnitude that a query may have in each of its number columns."""
        if self.metric.limits and self.transform.matrix is not None:
            return self.transform.matrix @ self.metric.limits
        return self.transform.largest_values(numbers)

    def project(self, encoded: np.ndarray) -> np.ndarray:
        """Map encoded rows to the float points that centroids and the router work on."""
        return self.projection.points(self.metric, encoded)
