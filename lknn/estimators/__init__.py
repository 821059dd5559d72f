"""These estimators replace scikit-learn's neighbour estimators, in memory, on lknn's engines."""

from lknn.estimators.searchers import KNeighborsTransformer, NearestNeighbors
from lknn.estimators.supervised import KNeighborsClassifier, KNeighborsRegressor

__all__ = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "NearestNeighbors",
]
