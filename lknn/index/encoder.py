"""The encoder holds all that turns a file's row into a stored row or a query."""

import functools
from dataclasses import dataclass

import numpy as np

from lknn.metrics import Metric, Narrow, make_metric
from lknn.preprocessing.projection import Projection
from lknn.preprocessing.transform import Transform


@dataclass(frozen=True)
class Encoder:
    """A row passes through `transform` and is then encoded by the metric, which is what is stored.
    The `projection` of that decides only where a search looks."""

    transform: Transform
    metric_name: str
    p: float
    narrow: Narrow
    projection: Projection

    @classmethod
    def of(cls, metric: Metric, projection: Projection) -> "Encoder":
        """Make an encoder for rows that need no transform."""
        return cls(Transform(), metric.name, metric.p, metric.narrow, projection)

    @functools.cached_property
    def metric(self) -> Metric:
        return make_metric(self.metric_name, self.p, self.narrow)

    def largest_values(self, numbers: int) -> np.ndarray:
        """Give, for each of a query's number columns, the magnitude up to which it can be used."""
        if self.metric.limits and self.transform.matrix is not None:
            return self.transform.matrix @ self.metric.limits
        return self.transform.largest_values(numbers)

    def project(self, encoded: np.ndarray) -> np.ndarray:
        return self.projection.points(self.metric, encoded)
