"""scikit-learn's parameters are put in lknn's terms. One that lknn cannot honour is refused."""

import numbers
from typing import Any, get_args

import numpy as np
from joblib import effective_n_jobs

from lknn.config import Device, Engine
from lknn.errors import InputError
from lknn.gpu.devices import TRAINING
from lknn.gpu.pool import OwnGpu
from lknn.index.distance_learning import hold_out, learn_distance, sample_rows
from lknn.index.sampling import disjoint_samples
from lknn.kernels.columns import as_floats
from lknn.limits import MAX_K
from lknn.metrics import Metric, make_metric, narrowest_for
from lknn.preprocessing.moments import Scatter, principal_axes, whitening
from lknn.preprocessing.offsets import Offsets, choose_offsets, may_need_offsets
from lknn.preprocessing.transform import Transform

_ALIASES = {
    "l2": "euclidean",
    "l1": "manhattan",
    "cityblock": "manhattan",
    "infinity": "chebyshev",
    "p": "minkowski",
}
_ALGORITHMS = {"auto": "auto", "brute": "scan", "kd_tree": "kdtree"}
_METRIC_PARAMS = {"minkowski": {"p"}, "mahalanobis": {"V", "VI"}}
LEAF_SIZE = 30


def require_choice(name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise InputError(f"lknn does not support {name}={value!r}. Use one of {listed}.")


def require_count(value: Any) -> int:
    if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= MAX_K:
        raise InputError(f"n_neighbors must be an integer from 1 to {MAX_K}, not {value!r}.")
    return int(value)


def require_radius(value: Any) -> float:
    if not isinstance(value, numbers.Real) or np.isnan(float(value)):
        raise InputError(f"radius must be a number, not {value!r}.")
    return float(value)


def choose_engine(estimator: Any) -> str:
    """Check the search parameters, and return the engine that `algorithm` and `engine` name."""
    require_choice("algorithm", estimator.algorithm, _ALGORITHMS)
    require_choice("engine", estimator.engine, get_args(Engine))
    require_choice("device", estimator.device, get_args(Device))
    if estimator.leaf_size != LEAF_SIZE:
        raise InputError("lknn does not support leaf_size: it sizes its own leaves. Leave it out.")
    if not isinstance(estimator.recall, numbers.Real) or not 0 < float(estimator.recall) <= 1:
        raise InputError(f"recall must be above 0 and at most 1, not {estimator.recall!r}.")
    chosen = {_ALGORITHMS[estimator.algorithm], estimator.engine} - {"auto"}
    if len(chosen) > 1:
        raise InputError(
            f"algorithm={estimator.algorithm!r} and engine={estimator.engine!r} disagree."
        )
    return str(chosen.pop()) if chosen else "auto"


def integer_offsets(estimator: Any, rows: np.ndarray) -> Offsets:
    """Choose constants to take off integer columns that are too large for floats to hold."""
    if not may_need_offsets(rows.dtype) or not isinstance(estimator.metric, str):
        return ()
    if make_metric(_ALIASES.get(estimator.metric, estimator.metric)).keeps_origin:
        return ()
    return choose_offsets(rows.min(axis=0).tolist(), rows.max(axis=0).tolist())


def choose_metric(estimator: Any, rows: np.ndarray) -> tuple[Metric, Transform]:
    """Return the estimator's metric, and the transform that rows need before it applies."""
    if not isinstance(estimator.metric, str):
        raise InputError("lknn does not support a callable metric: its distances are compiled.")
    name, given = _ALIASES.get(estimator.metric, estimator.metric), estimator.metric_params or {}
    if unknown := set(given) - _METRIC_PARAMS.get(name, set()):
        raise InputError(f"lknn does not support metric_params {sorted(unknown)} for {name}.")
    p = given.get("p", estimator.p) if name == "minkowski" else 2
    if not isinstance(p, numbers.Real):
        raise InputError(f"p must be a number of at least 1, not {p!r}.")
    if name == "haversine":  # scikit-learn takes radians, and lknn degrees.
        return make_metric(name), Transform(shift=np.zeros(1), divisor=np.radians(np.ones(1)))
    if name != "mahalanobis":
        narrow = "floats" if name == "learned" else narrowest_for(rows)
        return make_metric(name, float(p), narrow), Transform()
    if "VI" in given:
        # Brought to one scale first, or a column in large units would be lost to rounding.
        inverse = _square(given["VI"], "VI", rows)
        units = np.sqrt(np.where(np.diag(inverse) > 0, np.diag(inverse), 1))
        values, axes = principal_axes(inverse / units / units[:, None])
        matrix = units[:, None] * axes * np.sqrt(values)
    elif "V" in given:
        matrix = whitening(_square(given["V"], "V", rows))
    else:
        matrix = whitening(Scatter.of(rows).covariance)
    return make_metric(name), Transform(centre=rows.mean(axis=0, dtype=np.float64), matrix=matrix)


def learn_transform(
    estimator: Any, rows: np.ndarray, answers: np.ndarray | None, seed: int
) -> Transform:
    """Return a transform that ends in the map of a learned distance, if validation chooses one."""
    if answers is None:
        raise InputError('metric="learned" needs a classifier or regressor with one output.')
    (drawn,) = disjoint_samples(len(rows), [sample_rows(rows.shape[1])], seed)
    place = OwnGpu(estimator.device).inspect(TRAINING).name, thread_count(estimator)
    sample = as_floats(rows[drawn]), answers[drawn], hold_out(drawn, seed), rows.shape[1]
    return Transform(distance_map=learn_distance(*sample, seed, *place)[0])


def thread_count(estimator: Any) -> int:
    return int(effective_n_jobs(estimator.n_jobs))


def _square(matrix: Any, name: str, rows: np.ndarray) -> np.ndarray:
    """Check the shape of a matrix in `metric_params`, and return its symmetric part."""
    square, width = np.asarray(matrix, np.float64), rows.shape[1]
    if square.shape != (width, width):
        raise InputError(f"metric_params[{name!r}] must be {width} x {width}, not {square.shape}.")
    return (square + square.T) / 2
