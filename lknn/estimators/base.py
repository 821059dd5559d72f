"""Each estimator is scikit-learn's class of its name, with lknn's fitting and searching mixed in.

All of those classes fit through `_fit`, and read their rows and targets from `_fit_X` and `_y`.
These are private names, on which scikit-learn's own tests keep watch in `tests/estimators`.
"""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.sparse
from joblib import effective_n_jobs
from sklearn import config_context
from sklearn.base import is_classifier
from sklearn.neighbors import BallTree, KDTree
from sklearn.utils import assert_all_finite, check_random_state, get_tags
from sklearn.utils._openmp_helpers import _openmp_effective_n_threads
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from lknn.errors import InputError
from lknn.estimators.distances import Distance, choose_distance, has_kernel
from lknn.gpu.devices import TRAINING
from lknn.index.check import Request, require_engine
from lknn.index.distance_learning import hold_out, learn_distance, sample_rows
from lknn.index.lazy import LazyIndex, Recipe
from lknn.index.memory import own_gpu
from lknn.index.sampling import disjoint_samples
from lknn.kernels.columns import as_floats, checked_copy
from lknn.kernels.neighbors import Neighbors
from lknn.limits import MAX_MAGNITUDE
from lknn.metrics import MINKOWSKI_POWERS
from lknn.preprocessing.transform import Transform
from lknn.threads import using_threads

PICKLE_FORMAT = 1
# These are for `validate_data`. Values are checked later, in the pass that copies them.
_RULES = {"accept_sparse": "csr", "order": "C", "ensure_all_finite": False}
_PICKLE = "The pickled estimator"


class Indexed:
    """This mixin indexes the rows. Without a kernel it stands aside, and `_index` is None."""

    _index: LazyIndex | None = None
    _distance: Distance
    _fit_X: Any
    metric: Any
    metric_params: dict[str, Any] | None
    p: Any
    n_neighbors: Any
    n_jobs: int | None
    recall: float
    engine: str
    device: str
    random_state: Any

    @property
    def _inherited(self) -> Any:
        """Return this estimator as one of scikit-learn's class."""
        return super()

    @property
    def _threads(self) -> int:
        """Count the threads to use. By default that is as many as scikit-learn's own scan has."""
        return int(
            _openmp_effective_n_threads() if self.n_jobs is None else effective_n_jobs(self.n_jobs)
        )

    def _fit(self, X: Any, y: Any = None) -> Self:
        before = dict(vars(self))
        try:
            self._fit_afresh(X, y)
        except BaseException:  # The old rows must not be left beside the new targets.
            self.__dict__ = before
            raise
        return self

    def _fit_afresh(self, X: Any, y: Any) -> None:
        given, self._index = self.metric_params or {}, None
        # A tree brings a metric of its own, which only it knows.
        is_tree = isinstance(getattr(X, "_tree", X), KDTree | BallTree)
        if is_tree or not has_kernel(self.metric, self.p, given):
            if self.engine in ("kdtree", "learned"):
                raise InputError(
                    f"The engine {self.engine} has no kernel for this metric. Use auto."
                )
            self._inherited._fit(X, y)
            return
        if "p" in given and self.p is not None:
            message = "Parameter p is found in metric_params, so that of __init__ is ignored."
            warnings.warn(message, SyntaxWarning, stacklevel=3)
        X = self._validate_fitting(X, y)
        distance = choose_distance(self.metric, self.p, given, X)
        require_engine(self.engine, metric := distance.metric)
        metric.require_radius(getattr(self, "radius", None) or 0)
        metric.require_weights(getattr(self, "weights", None))
        # None means a fixed seed: exact answers do not depend on it, and learned ones repeat.
        state = self.random_state
        seed = 0 if state is None else int(check_random_state(state).randint(1 << 31))
        if metric.is_learned:
            distance = replace(distance, transform=self._learn_transform(distance, X, seed))
        self._fit_X, self.n_samples_fit_ = X, X.shape[0]
        self._tree, self._fit_method = None, "brute"  # as scikit-learn has them when it scans
        self._name_metric(distance.p)
        self._hold(distance, Recipe(self.n_neighbors or 1, self.engine, seed))
        if self._index and (self.recall < 1 or self.engine != "auto" or self.device == "cuda"):
            self._index.build(self.recall, self._threads, self.device)

    def _hold(self, distance: Distance, recipe: Recipe) -> None:
        self._distance = distance
        self._index = LazyIndex(distance.apply(self._fit_X), distance.metric, recipe)

    def _validate_fitting(self, X: Any, y: Any) -> Any:
        """Check the rows and return a copy of them, and keep any targets as scikit-learn does."""
        X = getattr(X, "_fit_X", X)  # It may be another fitted estimator.
        if not get_tags(self).target_tags.required:
            return self._checked_copy(validate_data(self, X, **_RULES))
        if scipy.sparse.issparse(y):
            raise InputError("lknn does not support a sparse y. Use y.toarray().")
        X, y = validate_data(self, X, y, multi_output=True, **_RULES)
        if not is_classifier(self):
            self._y = y.copy()
            return self._checked_copy(X)
        self.outputs_2d_ = y.ndim == 2 and y.shape[1] > 1
        y = y if self.outputs_2d_ else column_or_1d(y, warn=True)
        check_classification_targets(y)
        columns = (np.unique(own, return_inverse=True) for own in y.reshape(len(y), -1).T)
        classes, codes = zip(*columns, strict=True)
        self.classes_ = list(classes) if self.outputs_2d_ else classes[0]
        self._y = np.column_stack(codes) if self.outputs_2d_ else codes[0]
        return self._checked_copy(X)

    def _checked_copy(self, X: Any) -> Any:
        """Copy rows that the caller may go on to change, and refuse any value that is too large."""
        if scipy.sparse.issparse(X):
            parts = self._checked_copy(X.data), X.indices.copy(), X.indptr.copy()
            return type(X)(parts, X.shape)
        if X.dtype.kind != "f":
            return X.copy()
        with using_threads(self._threads):
            copy, is_usable = checked_copy(as_floats(X), MAX_MAGNITUDE)
        if not is_usable:
            with config_context(assume_finite=False):
                assert_all_finite(X, estimator_name=type(self).__name__, input_name="X")
            raise InputError(f"X has a value past lknn's limit of {MAX_MAGNITUDE:g}. Rescale it.")
        return copy

    def _name_metric(self, p: float) -> None:
        """Set `effective_metric_` and its parameters as scikit-learn does."""
        given = dict(self.metric_params or {})
        self.effective_metric_, self.effective_metric_params_ = self.metric, given
        if self.metric == "minkowski" and p in MINKOWSKI_POWERS and given.get("w") is None:
            self.effective_metric_, self.effective_metric_params_ = MINKOWSKI_POWERS[p], {}
        elif self.metric == "minkowski":
            self.effective_metric_params_ = {"p": self.p, "w": None} | given

    def _learn_transform(self, distance: Distance, X: Any, seed: int) -> Transform:
        """Return a transform that ends in a learned distance's map, if validation chooses one."""
        count, width = X.shape
        if not get_tags(self).target_tags.required or self._y.size != count:
            raise InputError('metric="learned" needs a classifier or regressor with one output.')
        (drawn,) = disjoint_samples(count, [sample_rows(width)], seed)
        answers = self._y.ravel()[drawn].astype(np.int64 if is_classifier(self) else np.float64)
        sample = as_floats(distance.apply(X[drawn])), answers, hold_out(drawn, seed), width
        place = own_gpu(self.device).inspect(TRAINING).name, self._threads
        return Transform(distance_map=learn_distance(*sample, seed, *place)[0])

    def _validate_queries(self, X: Any) -> Any:
        if X is None:
            return None
        return self._checked_copy(validate_data(self, X, reset=False, **_RULES))

    def _is_handed_over(self) -> bool:
        check_is_fitted(self, "_fit_method")
        return self._index is None

    def _search(self, X: Any, k: int | None, radii: np.ndarray | None = None) -> Neighbors:
        """Find the k nearest rows of validated queries, or those within each one's radius."""
        assert self._index is not None
        distance, request, reach = self._distance, Request(k, None, self.engine, self.recall), None
        if radii is not None:
            request = Request(None, float((reach := distance.reach(radii)).max()), self.engine)
        queries = None if X is None else distance.apply(X)
        found = self._index.search(queries, request, self._threads, self.device, reach)
        found = found._replace(distances=distance.finish(found.distances))
        if radii is None:
            return found
        # A transform rounds the rows, which must not push one off the very edge of a radius.
        limits = np.repeat(radii, found.counts)
        within = found.distances <= limits * (1 + distance.rounding)
        found = found._replace(distances=np.minimum(found.distances, limits))
        return found if within.all() else found.keep(within)

    def _typed(self, distances: np.ndarray, X: Any) -> np.ndarray:
        """Give float32 distances where scikit-learn does, which is where it multiplies matrices."""
        both = self._fit_X, self._fit_X if X is None else X
        is_product = self.effective_metric_ == "cosine" or (
            self.effective_metric_ == "euclidean" and all(map(scipy.sparse.issparse, both))
        )
        is_single = is_product and all(part.dtype == np.float32 for part in both)
        return distances.astype(np.float32) if is_single else distances

    def __getstate__(self) -> dict[str, Any]:
        """Leave out lknn's own objects, and put arrays and JSON data in their place."""
        state: dict[str, Any] = self._inherited.__getstate__() | {"lknn_format": PICKLE_FORMAT}
        distance, index = state.pop("_distance", None), state.pop("_index", None)
        if index:
            from lknn.store.codec import take_apart  # Searching needs none of what this imports.

            state["lknn_parts"] = [take_apart(own, _PICKLE) for own in (distance, index.recipe)]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (number := state.pop("lknn_format", None)) != PICKLE_FORMAT:
            raise InputError(
                f"{_PICKLE} has format {number}, and this lknn reads format {PICKLE_FORMAT}. "
                "Load it with the lknn that saved it, or fit it again."
            )
        parts = state.pop("lknn_parts", None)
        self._inherited.__setstate__(state)
        if parts:
            from lknn.store.codec import put_together

            (own_arrays, distance), (arrays, recipe) = parts
            self._hold(
                put_together(own_arrays.get, distance, Distance, _PICKLE),
                put_together(arrays.get, recipe, Recipe, _PICKLE),
            )
