"""The classifier and the regressor predict from their neighbours' targets."""

from collections.abc import Callable
from typing import Any, Self, get_args

import numpy as np
import scipy.sparse
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data

from lknn.config import Weights
from lknn.errors import InputError
from lknn.estimators.base import NeighborsBase
from lknn.estimators.parameters import LEAF_SIZE, require_choice
from lknn.kernels.votes import class_shares, neighbor_weights, vote, weighted_mean
from lknn.metrics import METRICS, make_metric


class _Supervised(MultiOutputMixin, NeighborsBase):
    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: str | Callable[[np.ndarray], np.ndarray] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = LEAF_SIZE,
        p: float = 2,
        metric: str = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        recall: float = 1.0,
        engine: str = "auto",
        device: str = "auto",
        random_state: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    def _validate(self, X: Any, y: Any, numeric: bool) -> tuple[np.ndarray, np.ndarray]:
        self._check_weights()
        if scipy.sparse.issparse(y):
            raise InputError("lknn does not support a sparse y. Use y.toarray().")
        rows, targets = validate_data(self, X, y, multi_output=True, y_numeric=numeric)
        return rows, targets

    def _check_weights(self) -> None:
        if self.weights is not None and not callable(self.weights):
            require_choice("weights", self.weights, get_args(Weights))
            if isinstance(self.metric, str) and self.metric in METRICS:
                make_metric(self.metric).require_weights(self.weights)

    def _weighted_neighbors(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the neighbours' row ids and weights, each shaped (queries, k)."""
        self._check_weights()  # They may have been set since the fit.
        distances, row_ids = self.kneighbors(X)
        if not callable(self.weights):
            return row_ids, neighbor_weights(distances, self.weights or "uniform")
        weights = np.asarray(self.weights(distances), np.float64)
        if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any(axis=1).all()):
            raise InputError(
                "The weights function must give finite weights that are not negative, and not "
                "all zero for any query."
            )
        return row_ids, weights


class KNeighborsClassifier(ClassifierMixin, _Supervised):
    """This replaces scikit-learn's class of that name. A tied vote goes to the lowest label."""

    def fit(self, X: Any, y: Any) -> Self:
        rows, labels = self._validate(X, y, numeric=False)
        self.outputs_2d_ = labels.ndim == 2 and labels.shape[1] > 1
        labels = labels if self.outputs_2d_ else column_or_1d(labels, warn=True)[:, None]
        check_classification_targets(labels)
        self._outputs = [np.unique(column, return_inverse=True) for column in labels.T]
        classes = [names for names, _ in self._outputs]
        self.classes_ = classes if self.outputs_2d_ else classes[0]
        self._fit_rows(rows, None if self.outputs_2d_ else self._outputs[0][1])
        return self

    def predict(self, X: Any) -> np.ndarray:
        row_ids, weights = self._weighted_neighbors(X)
        predictions = []
        for names, codes in self._outputs:
            # `vote` gives a tie to the class that comes first, so put the lowest label there.
            near = codes[row_ids]
            order = np.argsort(near, axis=1, kind="stable")
            by_label = (np.take_along_axis(part, order, axis=1) for part in (near, weights))
            predictions.append(names[vote(*by_label)[0]])
        return np.column_stack(predictions) if self.outputs_2d_ else predictions[0]

    def predict_proba(self, X: Any) -> Any:
        """Return the shares of the vote, shaped (queries, classes), in the order of `classes_`.

        With several outputs, return a list of such arrays.
        """
        row_ids, weights = self._weighted_neighbors(X)
        shares = [
            class_shares(codes[row_ids], weights, len(names)) for names, codes in self._outputs
        ]
        return shares if self.outputs_2d_ else shares[0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class KNeighborsRegressor(RegressorMixin, _Supervised):
    """This replaces scikit-learn's class of that name, and predicts a weighted mean."""

    def fit(self, X: Any, y: Any) -> Self:
        rows, targets = self._validate(X, y, numeric=True)
        self._targets = targets.astype(np.float64)
        self._fit_rows(rows, self._targets.ravel() if targets.size == len(rows) else None)
        return self

    def predict(self, X: Any) -> np.ndarray:
        row_ids, weights = self._weighted_neighbors(X)
        return weighted_mean(self._targets[row_ids], weights)
