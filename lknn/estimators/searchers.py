"""These estimators only search, and need no targets."""

from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import validate_data

from lknn.estimators.base import NeighborsBase
from lknn.estimators.parameters import LEAF_SIZE, require_choice, require_radius
from lknn.index.check import Request
from lknn.kernels.topk import Neighbors


class NearestNeighbors(NeighborsBase):
    """This replaces scikit-learn's class of that name. docs/python.md has the added parameters."""

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = LEAF_SIZE,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        recall: float = 1.0,
        engine: str = "auto",
        device: str = "auto",
        random_state: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        self._fit_rows(validate_data(self, X))
        return self

    def radius_neighbors(
        self,
        X: Any = None,
        radius: float | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """Return the distances and row ids at or within the radius, as an array for each query.

        The answer is always exact and sorted, whatever `recall` and `sort_results` say.
        """
        found = self._within(X, radius)
        distances = _ragged(found.distances, found.starts)
        row_ids = _ragged(found.row_ids, found.starts)
        return (distances, row_ids) if return_distance else row_ids

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: float | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> scipy.sparse.csr_matrix:
        """Return a sparse (queries, fitted rows) matrix of the neighbours within the radius."""
        found = self._within(X, radius)
        return self._graph(found.starts, found.distances, found.row_ids, mode)

    def _within(self, X: Any, radius: float | None) -> Neighbors:
        queries, reach = self._encode(X), require_radius(self.radius if radius is None else radius)
        self._index.shard.metric.require_radius(reach)
        return self._search(queries, Request(None, reach, self._engine))


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NeighborsBase):
    """This replaces scikit-learn's class of that name, and turns rows into a neighbour graph."""

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = LEAF_SIZE,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        recall: float = 1.0,
        engine: str = "auto",
        device: str = "auto",
        random_state: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        require_choice("mode", self.mode, ("connectivity", "distance"))
        self._fit_rows(validate_data(self, X))
        self._n_features_out = self.n_samples_fit_
        return self

    def transform(self, X: Any) -> scipy.sparse.csr_matrix:
        """Return the sparse graph of the rows' neighbours.

        In distance mode there is one neighbour more, since a fitted row is its own nearest.
        """
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)


def _ragged(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.fromiter(np.split(values, starts[1:-1]), object, len(starts) - 1)
