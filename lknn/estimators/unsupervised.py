"""These estimators and functions need no targets. scikit-learn's own code does all but search."""

from typing import Any

from sklearn import neighbors

from lknn.errors import InputError
from lknn.estimators.parameters import public_estimator
from lknn.estimators.searching import KSearch, RadiusSearch


@public_estimator
class NearestNeighbors(KSearch, RadiusSearch, neighbors.NearestNeighbors):
    """This finds the nearest rows, or those within a radius, as scikit-learn's class does."""


@public_estimator
class KNeighborsTransformer(KSearch, neighbors.KNeighborsTransformer):
    """This turns rows into a graph of their nearest rows, as scikit-learn's class does."""


@public_estimator
class RadiusNeighborsTransformer(RadiusSearch, neighbors.RadiusNeighborsTransformer):
    """This turns rows into a graph of the rows within a radius, as scikit-learn's class does."""


@public_estimator
class LocalOutlierFactor(KSearch, neighbors.LocalOutlierFactor):
    """This scores rows by their density beside their neighbours', as scikit-learn's class does."""


def kneighbors_graph(
    X: Any,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    include_self: bool | str = False,
    **parameters: Any,
) -> Any:
    """Give the graph of each row's nearest rows. `parameters` are those of `NearestNeighbors`."""
    model, queries = _fitted(X, mode, include_self, {"n_neighbors": n_neighbors}, parameters)
    return model.kneighbors_graph(queries, n_neighbors, mode)


def radius_neighbors_graph(
    X: Any,
    radius: float,
    *,
    mode: str = "connectivity",
    include_self: bool | str = False,
    **parameters: Any,
) -> Any:
    """Give the graph of the rows within a radius. `parameters` are those of `NearestNeighbors`."""
    model, queries = _fitted(X, mode, include_self, {"radius": radius}, parameters)
    return model.radius_neighbors_graph(queries, radius, mode)


def _fitted(
    X: Any, mode: str, include_self: bool | str, size: dict[str, Any], parameters: dict[str, Any]
) -> tuple[Any, Any]:
    """Fit rows, unless `X` is a fitted estimator. Return it, with the queries for its own graph."""
    if include_self not in (True, False, "auto"):
        raise InputError(f"include_self must be True, False or 'auto', not {include_self!r}.")
    model = X if hasattr(X, "n_samples_fit_") else NearestNeighbors(**size, **parameters).fit(X)
    for name in parameters.keys() & {"metric", "p", "metric_params"} if model is X else ():
        if (given := parameters[name]) != (held := getattr(model, name)):
            raise InputError(f"Got {given} for {name}, while the estimator has {held}.")
    is_included = mode == "connectivity" if include_self == "auto" else include_self
    return model, model._fit_X if is_included else None
