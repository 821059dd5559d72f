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
        NearestNeighbors,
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
    "NearestNeighbors",
    "Report",
    "__version__",
    "build",
    "compact",
    "info",
    "inspect",
    "neighbors",
    "predict",
    "tune",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Imported on first use: Dask and scikit-learn each take a second, and few need both."""
    if name == "flows":
        return importlib.import_module("lknn.flows")
    if name not in __all__:
        raise AttributeError(f"module 'lknn' has no attribute {name!r}")
    module = "estimators" if "Neighbors" in name else "api"
    return getattr(importlib.import_module(f"lknn.{module}"), name)
