"""The classifiers and the regressors predict from their neighbours' targets."""

import warnings
from typing import Any

import numpy as np
import scipy.sparse
from sklearn import neighbors
from sklearn.utils._param_validation import StrOptions

from lknn.errors import InputError
from lknn.estimators.parameters import public_estimator
from lknn.estimators.searching import KSearch, RadiusSearch
from lknn.kernels.neighbors import Neighbors
from lknn.kernels.votes import inverse_weights, lowest_winners, neighbor_weights
from lknn.metrics import METRICS, make_metric


def _also_smooth(inherited: Any) -> dict[str, Any]:
    allowed = inherited._parameter_constraints
    return allowed | {"weights": [*allowed["weights"], StrOptions({"smooth"})]}


def _weighed(model: Any, X: Any) -> tuple[Neighbors, np.ndarray]:
    """Find the queries' neighbours, and return them with a weight for each."""
    found, weights = model._voters(X), model.weights
    if weights in (None, "uniform"):
        return found, np.ones(len(found.row_ids))
    if callable(weights):
        return found, _users_weights(model, found)
    if isinstance(model.metric, str) and model.metric in METRICS:
        make_metric(model.metric).require_weights(weights)
    distances = found.distances.astype(np.float64, copy=False)
    if weights == "distance":
        np.minimum.at(nearest := np.full(len(found.counts), np.inf), found.query_ids, distances)
        return found, inverse_weights(distances, np.repeat(nearest, found.counts))
    if weights == "smooth" and isinstance(model, KSearch):
        return found, neighbor_weights(model._as_returned(distances, found), weights).ravel()
    raise InputError(f"lknn does not support weights={weights!r} here.")


def _users_weights(model: Any, found: Neighbors) -> np.ndarray:
    """Call a weights function. Where it gives infinity, as 1 / d does, only those rows count."""
    with np.errstate(divide="ignore"):
        given = model.weights(distances := model._as_returned(found.distances, found))
    if given is None:
        return np.ones(len(found.row_ids))
    is_ragged = isinstance(model, RadiusSearch)
    flat = np.concatenate(list(given)) if is_ragged else np.broadcast_to(given, distances.shape)
    weights = np.asarray(flat, np.float64).ravel()
    if len(weights) != len(found.row_ids) or not (weights > -np.inf).all():
        raise InputError("The weights function must give a number for each distance.")
    is_infinite = np.isinf(weights)
    weights = np.where(_sums(found, is_infinite)[found.query_ids] > 0, is_infinite, weights)
    if isinstance(model, KNeighborsClassifier) and not _sums(found, weights != 0).all():
        raise InputError(
            "All neighbors of some sample is getting zero weights. Change the weights function."
        )
    return weights


def _leaves_vote(model: Any) -> bool:
    """Say whether scikit-learn should vote too: it can count equal votes during its own search."""
    return model.weights == "uniform" and isinstance(model, KSearch) and model._is_handed_over()


def _sums(found: Neighbors, values: np.ndarray) -> np.ndarray:
    return np.bincount(found.query_ids, values, len(found.counts))


class _Classifier:
    """This votes for each output in turn. A tied vote goes to the lowest label."""

    _y: np.ndarray
    classes_: Any
    outputs_2d_: bool

    def predict(self, X: Any) -> np.ndarray:
        if _leaves_vote(self):
            return super().predict(X)  # type: ignore[misc]
        (found, weights), predictions = _weighed(self, X), []
        for output, (classes, codes) in enumerate(self._outputs()):
            winners = lowest_winners(found.starts, codes[found.row_ids], weights)
            predictions.append(classes[winners])
            if (alone := winners < 0).any():
                predictions[-1][alone] = self._label_of(alone, output, classes)
        return np.column_stack(predictions) if self.outputs_2d_ else predictions[0]

    def predict_proba(self, X: Any) -> Any:
        """Return the shares of the vote, shaped (queries, classes), in the order of `classes_`.

        With several outputs, return a list of such arrays.
        """
        if _leaves_vote(self):
            return super().predict_proba(X)  # type: ignore[misc]
        (found, weights), shares = _weighed(self, X), []
        query_ids, count = found.query_ids, len(found.counts)
        for output, (classes, codes) in enumerate(self._outputs()):
            slots = query_ids * len(classes) + codes[found.row_ids]
            totals = np.bincount(slots, weights, count * len(classes)).reshape(count, -1)
            if (alone := np.count_nonzero(totals, axis=1) == 0).any():
                totals[alone] = classes == self._label_of(alone, output, classes)
            sums = totals.sum(axis=1, keepdims=True)
            shares.append(totals / np.where(sums == 0, 1, sums))
        return shares if self.outputs_2d_ else shares[0]

    def _outputs(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """List each output's classes, with every row's code among them."""
        if not self.outputs_2d_:
            return [(self.classes_, self._y)]
        return list(zip(self.classes_, self._y.T, strict=True))

    def _label_of(self, alone: np.ndarray, output: int, classes: np.ndarray) -> Any:
        """Give one output's label for the queries in a mask, which have no vote."""
        if (labels := getattr(self, "outlier_label_", None)) is None:
            raise InputError(
                f"No neighbors found for test samples {np.flatnonzero(alone)!r}. "
                "Use a larger radius, or give an outlier_label."
            )
        if labels[output] not in classes:
            warnings.warn(
                f"Outlier label {labels[output]} is not in training classes. All class "
                "probabilities of outliers will be assigned with 0.",
                stacklevel=3,
            )
        return labels[output]


class _Regressor:
    _y: np.ndarray
    weights: Any

    def predict(self, X: Any) -> np.ndarray:
        """Return the weighted mean of the neighbours' targets, or NaN for a query that has none."""
        found, weights = _weighed(self, X)
        if not found.counts.all():
            warnings.warn(
                "One or more samples have no neighbors within specified radius; predicting NaN.",
                stacklevel=2,
            )
        targets = self._y[found.row_ids].reshape(len(weights), self._y[:1].size).astype(np.float64)
        shape = len(found.counts), len(weights)
        summing = scipy.sparse.csr_array((weights, np.arange(len(weights)), found.starts), shape)
        with np.errstate(invalid="ignore"):
            means = summing @ targets / _sums(found, weights)[:, None]
        # scikit-learn keeps the targets' precision only where it need not weigh them.
        if self._y.dtype.kind == "f" and self.weights in (None, "uniform"):
            means = means.astype(self._y.dtype, copy=False)
        return means.ravel() if self._y.ndim == 1 else means


@public_estimator
class KNeighborsClassifier(_Classifier, KSearch, neighbors.KNeighborsClassifier):
    """This takes a vote of the nearest rows, as scikit-learn's class does."""

    _parameter_constraints = _also_smooth(neighbors.KNeighborsClassifier)


@public_estimator
class KNeighborsRegressor(_Regressor, KSearch, neighbors.KNeighborsRegressor):
    """This averages the nearest rows' targets, as scikit-learn's class does."""

    _parameter_constraints = _also_smooth(neighbors.KNeighborsRegressor)


@public_estimator
class RadiusNeighborsClassifier(_Classifier, RadiusSearch, neighbors.RadiusNeighborsClassifier):
    """This takes a vote of the rows within a radius, as scikit-learn's class does."""


@public_estimator
class RadiusNeighborsRegressor(_Regressor, RadiusSearch, neighbors.RadiusNeighborsRegressor):
    """This averages the targets of the rows within a radius, as scikit-learn's class does."""
