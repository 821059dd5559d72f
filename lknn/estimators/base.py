"""The four estimators share a base class, which fits an index and finds the k nearest rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from lknn.errors import InputError
from lknn.estimators import parameters
from lknn.index.check import Request
from lknn.index.memory import Index
from lknn.index.queries import QueryBatch
from lknn.kernels.topk import Neighbors
from lknn.limits import MAX_COLUMNS, MAX_MAGNITUDE
from lknn.metrics import EARTH_RADIUS, MINKOWSKI_POWERS
from lknn.preprocessing.offsets import take_off


class NeighborsBase(BaseEstimator):
    """This base class holds an in-memory index, and translates scikit-learn's calls for it."""

    n_neighbors: int
    metric: str
    metric_params: dict[str, Any] | None
    recall: float
    device: str
    random_state: Any

    def _keep_parameters(self, given: dict[str, Any]) -> None:
        """Store the parameters as scikit-learn requires: by name, unchanged and unchecked."""
        for name in given.keys() - {"self"}:
            setattr(self, name, given[name])

    def _fit_rows(self, rows: np.ndarray, answers: np.ndarray | None = None) -> None:
        """Check the parameters, and index rows that have been through `validate_data`.

        `answers` has the rows' class codes or targets, if there is one for each row.
        """
        _require_limits(rows)
        self._engine = parameters.choose_engine(self)
        k = 1 if self.n_neighbors is None else parameters.require_count(self.n_neighbors)
        self._offsets = parameters.integer_offsets(self, rows)
        rows = take_off(rows, self._offsets)
        metric, self._transform = parameters.choose_metric(self, rows)
        # None means a fixed seed: exact answers do not depend on it, and learned ones repeat.
        state = self.random_state
        seed = 0 if state is None else int(check_random_state(state).randint(1 << 31))
        if metric.is_learned:
            self._transform = parameters.learn_transform(self, rows, answers, seed)
        settings = k, self._engine, self.recall, seed, self.device, parameters.thread_count(self)
        self._index = Index.build(self._transform.apply(rows), metric, *settings)
        self.n_samples_fit_ = len(rows)
        self.effective_metric_ = metric.name
        if metric.name == "minkowski":
            self.effective_metric_ = MINKOWSKI_POWERS.get(metric.p, metric.name)
        self.effective_metric_params_ = dict(self.metric_params or {})
        if self.effective_metric_ == "minkowski":
            self.effective_metric_params_["p"] = metric.p

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Return the neighbours' distances and row ids, each shaped (queries, k), nearest first.

        Ties go to the lower row id. With no `X`, the queries are the fitted rows, each left out of
        its own answer.
        """
        k = parameters.require_count(self.n_neighbors if n_neighbors is None else n_neighbors)
        queries = self._encode(X)
        if k + (X is None) > self.n_samples_fit_:
            raise InputError(
                f"Expected n_neighbors {'<' if X is None else '<='} n_samples_fit, but "
                f"n_neighbors = {k}, n_samples_fit = {self.n_samples_fit_}."
            )
        found = self._search(queries, Request(k, None, self._engine, self.recall))
        row_ids = found.row_ids.reshape(-1, k)
        return (found.distances.reshape(-1, k), row_ids) if return_distance else row_ids

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> scipy.sparse.csr_matrix:
        """Return the neighbours as a sparse (queries, fitted rows) matrix of ones or distances."""
        distances, row_ids = self.kneighbors(X, n_neighbors)
        starts = np.arange(len(row_ids) + 1) * row_ids.shape[1]
        return self._graph(starts, distances.ravel(), row_ids.ravel(), mode)

    def _graph(
        self, starts: np.ndarray, distances: np.ndarray, row_ids: np.ndarray, mode: str
    ) -> scipy.sparse.csr_matrix:
        parameters.require_choice("mode", mode, ("connectivity", "distance"))
        values = distances if mode == "distance" else np.ones(len(row_ids))
        shape = len(starts) - 1, self.n_samples_fit_
        as_array = get_config().get("sparse_interface") == "sparray"
        kind = scipy.sparse.csr_array if as_array else scipy.sparse.csr_matrix
        return kind((values, row_ids, starts), shape)

    def _encode(self, X: Any) -> QueryBatch:
        """Validate and encode the queries, which with no `X` are the fitted rows.

        Those stay in cell order, in which consecutive queries visit the same cells.
        """
        check_is_fitted(self)
        shard = self._index.shard
        if X is None:
            return QueryBatch(shard.cells.values, shard.cells.row_ids)
        queries = validate_data(self, X, reset=False)
        _require_limits(queries)
        values = self._transform.apply(take_off(queries, self._offsets))
        return QueryBatch(shard.metric.encode_queries(values))

    def _search(self, queries: QueryBatch, request: Request) -> Neighbors:
        """Plan and run a search, with the radius and the distances in scikit-learn's units."""
        # Where lknn counts columns or kilometres, scikit-learn gives a share of them or radians.
        units = {"hamming": self.n_features_in_, "haversine": EARTH_RADIUS}
        unit = units.get(self.effective_metric_, 1)
        radius, threads = request.radius, parameters.thread_count(self)
        if unit > 1 and radius is not None:
            request = replace(request, radius=radius * unit * (1 + 1e-12))
        plan = self._index.plan(queries, request, threads, self.device)
        found = self._index.search(queries, plan, threads).neighbors
        if queries.row_ids is not None:
            found = found.take(np.argsort(queries.row_ids))
        if unit == 1:
            return found
        found = found._replace(distances=found.distances / unit)
        return found if radius is None else found.keep(found.distances <= radius)


def _require_limits(rows: np.ndarray) -> None:
    if rows.shape[1] > MAX_COLUMNS:
        raise InputError(f"X has {rows.shape[1]:,} columns; lknn's limit is {MAX_COLUMNS:,}.")
    if rows.itemsize > 4 and max(-float(rows.min()), float(rows.max())) > MAX_MAGNITUDE:
        raise InputError(f"X has a value past lknn's limit of {MAX_MAGNITUDE:g}. Rescale it.")
