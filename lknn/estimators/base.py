"""What the four estimators share: fitting an index, and the k nearest rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from lknn.core.nearest import Neighbors
from lknn.core.offsets import take_off
from lknn.errors import InputError
from lknn.estimators import parameters
from lknn.index.memory import Index
from lknn.index.shard import Search
from lknn.limits import MAX_COLUMNS, MAX_MAGNITUDE


class NeighborsBase(BaseEstimator):
    n_neighbors: int
    metric: str
    metric_params: dict[str, Any] | None
    recall: float
    device: str
    random_state: Any

    def _keep_parameters(self, given: dict[str, Any]) -> None:
        """As scikit-learn requires: under their own names, unchanged and unchecked."""
        for name in given.keys() - {"self"}:
            setattr(self, name, given[name])

    def _fit_rows(self, rows: np.ndarray) -> None:
        """`rows` have been through `validate_data`."""
        _require_limits(rows)
        self._engine = parameters.choose_engine(self)
        k = 1 if self.n_neighbors is None else parameters.require_count(self.n_neighbors)
        self._offsets = parameters.integer_offsets(self, rows)
        rows = take_off(rows, self._offsets)
        metric, self._transform = parameters.choose_metric(self, rows)
        # None means a fixed seed: exact answers do not depend on it, and learned ones repeat.
        state = self.random_state
        seed = 0 if state is None else int(check_random_state(state).randint(1 << 31))
        settings = k, self._engine, self.recall, seed, self.device, parameters.thread_count(self)
        self._index = Index.build(self._transform.apply(rows), metric, *settings)
        self.n_samples_fit_ = len(rows)
        self.effective_metric_ = metric.name
        if metric.name == "minkowski":
            names = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}
            self.effective_metric_ = names.get(metric.p, metric.name)
        self.effective_metric_params_ = dict(self.metric_params or {})
        if self.effective_metric_ == "minkowski":
            self.effective_metric_params_["p"] = metric.p

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """The distances and row numbers, each (queries, k), nearest first.

        Ties go to the lower row number. With no `X`, the queries are the fitted rows, each
        left out of its own answer.
        """
        k = parameters.require_count(self.n_neighbors if n_neighbors is None else n_neighbors)
        queries, threads = self._encode(X), parameters.thread_count(self)
        if k + (X is None) > self.n_samples_fit_:
            raise InputError(
                f"Expected n_neighbors {'<' if X is None else '<='} n_samples_fit, but "
                f"n_neighbors = {k}, n_samples_fit = {self.n_samples_fit_}."
            )
        # A row always finds itself, which must not count towards the recall.
        recall = (self.recall * k + 1) / (k + 1) if X is None else self.recall
        search = self._index.plan(
            queries, k + (X is None), self._engine, recall, threads, self.device
        )
        found = self._search(queries, search, k if X is None else None, X is None)
        numbers = found.numbers.reshape(-1, k)
        return (found.distances.reshape(-1, k), numbers) if return_distance else numbers

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> scipy.sparse.csr_matrix:
        """(queries, fitted rows), holding ones or distances."""
        distances, numbers = self.kneighbors(X, n_neighbors)
        starts = np.arange(len(numbers) + 1) * numbers.shape[1]
        return self._graph(starts, distances.ravel(), numbers.ravel(), mode)

    def _graph(
        self, starts: np.ndarray, distances: np.ndarray, numbers: np.ndarray, mode: str
    ) -> scipy.sparse.csr_matrix:
        parameters.require_choice("mode", mode, ("connectivity", "distance"))
        values = distances if mode == "distance" else np.ones(len(numbers))
        shape = len(starts) - 1, self.n_samples_fit_
        as_array = get_config().get("sparse_interface") == "sparray"
        kind = scipy.sparse.csr_array if as_array else scipy.sparse.csr_matrix
        return kind((values, numbers, starts), shape)

    def _encode(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        shard = self._index.shard
        if X is None:
            return shard.cells.values[np.argsort(shard.cells.numbers)]
        queries = validate_data(self, X, reset=False)
        _require_limits(queries)
        return shard.metric.encode_queries(self._transform.apply(take_off(queries, self._offsets)))

    def _search(self, queries: np.ndarray, search: Search, k: int | None, own: bool) -> Neighbors:
        # scikit-learn's Hamming distance is a share of the columns, and lknn's a count.
        unit = self.n_features_in_ if self.effective_metric_ == "hamming" else 1
        radius = search.radius
        search = replace(search, radius=radius * unit + 0.5) if unit > 1 else search
        found = self._index.search(queries, search, parameters.thread_count(self))
        if own:
            found = found.without(np.arange(len(queries)), k)
        if unit == 1:
            return found
        found = found._replace(distances=found.distances / unit)
        return found.keep(found.distances <= radius)


def _require_limits(rows: np.ndarray) -> None:
    if rows.shape[1] > MAX_COLUMNS:
        raise InputError(f"X has {rows.shape[1]:,} columns; lknn's limit is {MAX_COLUMNS:,}.")
    if rows.itemsize > 4 and max(-float(rows.min()), float(rows.max())) > MAX_MAGNITUDE:
        raise InputError(f"X has a value past lknn's limit of {MAX_MAGNITUDE:g}. Rescale it.")
