"""These mixins answer scikit-learn's two kinds of search."""

import itertools
import numbers
from typing import Any

import numpy as np
import scipy.sparse
from sklearn import get_config

from lknn.errors import InputError
from lknn.estimators.base import Indexed
from lknn.kernels.neighbors import Neighbors


class KSearch(Indexed):
    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Return the neighbours' distances and row ids, each shaped (queries, k), nearest first.

        Ties go to the lower row id. With no `X`, the queries are the fitted rows, each left out of
        its own answer.
        """
        if self._is_handed_over():
            return self._inherited.kneighbors(X, n_neighbors, return_distance)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if not isinstance(k, numbers.Integral):
            raise TypeError(f"n_neighbors does not take {type(k)} value, enter integer value")
        if (k := int(k)) < 1:
            raise InputError(f"Expected n_neighbors > 0. Got {k}")
        X, rows = self._validate_queries(X), self.n_samples_fit_
        if k + (X is None) > rows:
            raise InputError(
                f"Expected n_neighbors {'<' if X is None else '<='} n_samples_fit, but "
                f"n_neighbors = {k}, n_samples_fit = {rows}, "
                f"n_samples = {rows if X is None else X.shape[0]}"
            )
        found = self._search(X, k)
        distances, row_ids = self._typed(found.distances, X), found.row_ids.reshape(-1, k)
        return (distances.reshape(-1, k), row_ids) if return_distance else row_ids

    def _voters(self, X: Any) -> Neighbors:
        distances, row_ids = self.kneighbors(X)
        starts = np.arange(len(row_ids) + 1) * row_ids.shape[1]
        return Neighbors(starts, distances.ravel(), row_ids.ravel(), row_ids.ravel())

    def _as_returned(self, values: np.ndarray, found: Neighbors) -> np.ndarray:
        """Lay out a value for each neighbour as this estimator's search does."""
        return values.reshape(len(found.counts), -1)


class RadiusSearch(Indexed):
    radius: Any

    def radius_neighbors(
        self,
        X: Any = None,
        radius: Any = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """Return the distances and row ids at or within the radius, as an array for each query.

        `radius` is one number, or one for each query. The answer is always exact, and on lknn's
        own kernels it is sorted whatever `sort_results` says.
        """
        if self._is_handed_over() and not np.ndim(radius):
            return self._inherited.radius_neighbors(X, radius, return_distance, sort_results)
        if sort_results and not return_distance:
            raise InputError("return_distance must be True if sort_results is True.")
        found = self._within(X, radius)
        row_ids = _ragged(found.row_ids, found.starts)
        return (_ragged(found.distances, found.starts), row_ids) if return_distance else row_ids

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: Any = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """Return a sparse (queries, fitted rows) matrix of the neighbours within the radius."""
        if self._is_handed_over() or mode not in ("connectivity", "distance"):
            return self._inherited.radius_neighbors_graph(X, radius, mode, sort_results)
        starts, distances, row_ids, _ = self._within(X, radius)
        values = distances if mode == "distance" else np.ones(len(row_ids))
        as_array = get_config().get("sparse_interface") == "sparray"
        kind = scipy.sparse.csr_array if as_array else scipy.sparse.csr_matrix
        return kind((values, row_ids, starts), (len(starts) - 1, self.n_samples_fit_))

    def _within(self, X: Any, radius: Any) -> Neighbors:
        given = np.asarray(self.radius if radius is None else radius, np.float64)
        if self._is_handed_over():
            # Only scikit-learn's trees take a radius for each query, so all get the largest.
            found = _flat(*self._inherited.radius_neighbors(X, float(given.max()), True, True))
            return found.keep(found.distances <= _each(given, len(found.counts))[found.query_ids])
        X = self._validate_queries(X)
        radii = _each(given, self.n_samples_fit_ if X is None else X.shape[0])
        self._distance.metric.require_radius(radii.min())
        found = self._search(X, None, radii)
        return found._replace(distances=self._typed(found.distances, X))

    def _voters(self, X: Any) -> Neighbors:
        # A subclass's own search must be heard. Ours is quicker without its arrays of arrays.
        if (
            self._is_handed_over()
            or type(self).radius_neighbors is not RadiusSearch.radius_neighbors
        ):
            return _flat(*self.radius_neighbors(X))
        return self._within(X, None)

    def _as_returned(self, values: np.ndarray, found: Neighbors) -> np.ndarray:
        return _ragged(values, found.starts)


def _each(radius: np.ndarray, queries: int) -> np.ndarray:
    if radius.size not in (1, queries) or np.isnan(radius).any():
        raise InputError(f"radius must be one number, or one for each of the {queries} queries.")
    return np.broadcast_to(radius.ravel(), queries)


def _ragged(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    lists = (values[start:stop] for start, stop in itertools.pairwise(starts.tolist()))
    return np.fromiter(lists, object, len(starts) - 1)


def _flat(distances: np.ndarray, row_ids: np.ndarray) -> Neighbors:
    starts, joined = np.cumsum([0, *map(len, row_ids)]), np.concatenate(list(row_ids))
    return Neighbors(starts, np.concatenate(list(distances)), joined, joined)
