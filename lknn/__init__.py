"""k-nearest-neighbour classification, regression and search for files of any size."""

import importlib
from typing import TYPE_CHECKING, Any

from lknn.errors import BelowFloorError, DamagedStoreError, InputError, LknnError
from lknn.version import VERSION as __version__

if TYPE_CHECKING:
    from lknn.api import (
        FilesFailedError,
        Report,
        build,
        compact,
        info,
        inspect,
        neighbors,
        predict,
        tune,
        verify,
    )
    from lknn.estimators import (
        KNeighborsClassifier,
        KNeighborsRegressor,
        KNeighborsTransformer,
        LocalOutlierFactor,
        NearestNeighbors,
        RadiusNeighborsClassifier,
        RadiusNeighborsRegressor,
        RadiusNeighborsTransformer,
        kneighbors_graph,
        radius_neighbors_graph,
    )

__all__ = [
    "BelowFloorError",
    "DamagedStoreError",
    "FilesFailedError",
    "InputError",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "LknnError",
    "LocalOutlierFactor",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "Report",
    "__version__",
    "build",
    "compact",
    "info",
    "inspect",
    "kneighbors_graph",
    "neighbors",
    "predict",
    "radius_neighbors_graph",
    "tune",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Imported on first use: Dask and scikit-learn each take a second, and few need both."""
    if name == "flows":
        return importlib.import_module("lknn.flows")
    if name not in __all__:
        raise AttributeError(f"module 'lknn' has no attribute {name!r}")
    is_estimator = any(word in name for word in ("Neighbors", "Outlier", "_graph"))
    module = "estimators" if is_estimator else "api"
    return getattr(importlib.import_module(f"lknn.{module}"), name)
