"""The installed scikit-learn's own tests of its neighbours, imported with ours in their place."""

import importlib
import sys
import types
from unittest import mock

import numpy as np
import pytest
import sklearn.neighbors

import lknn.estimators

_HINT = "`algorithm` is only a hint to lknn, which answers where scikit-learn's tree would refuse"
_SORTED = (
    "it expects a radius's rows in an order that scikit-learn does not promise; ours are sorted"
)
# These fail, in all their cases or in some. None of them finds a wrong answer.
KNOWN = {
    "test_auto_algorithm": "it reads the private `_fit_method`",
    "test_KNeighborsClassifier_raise_on_all_zero_weights": "the wording of a message",
    "test_neighbors_validate_parameters": "it expects haversine to refuse sparse rows",
    "test_neighbors_metrics": _HINT,
    "test_predict_sparse_ball_kd_tree": _HINT,
    "test_k_and_radius_neighbors_train_is_not_query": _SORTED,
    "test_k_and_radius_neighbors_duplicates": _SORTED,
}
# Where a test expects an error, no other failure is excused.
_REFUSALS = {name for name, why in KNOWN.items() if why == _HINT or "refuse" in why}


def _import_with_ours(name):
    ours = types.ModuleType("sklearn.neighbors")
    vars(ours).update(vars(sklearn.neighbors))
    vars(ours).update({own: getattr(lknn, own) for own in lknn.estimators.__all__})
    theirs, sys.modules["sklearn.neighbors"] = sys.modules["sklearn.neighbors"], ours
    try:
        with mock.patch.object(sklearn, "neighbors", ours):
            module = importlib.import_module(f"sklearn.neighbors.tests.{name}")
    finally:
        sys.modules["sklearn.neighbors"] = theirs
    assert module.neighbors.NearestNeighbors is lknn.NearestNeighbors
    return {name: test for name, test in vars(module).items() if name.startswith("test_")}


@pytest.fixture(params=[np.float32, np.float64])
def global_dtype(request):
    return request.param


@pytest.fixture
def global_random_seed():
    return 42


globals().update(_import_with_ours("test_neighbors") | _import_with_ours("test_lof"))
for _name in KNOWN.keys() & globals().keys():
    _error = pytest.fail.Exception if _name in _REFUSALS else AssertionError
    pytest.mark.xfail(reason=KNOWN[_name], raises=_error)(globals()[_name])
