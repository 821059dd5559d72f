"""An estimator takes the parameters of scikit-learn's class, and a few of lknn's after them."""

import inspect
import numbers
from typing import Any, TypeVar, get_args

from sklearn.utils._param_validation import Interval, StrOptions

from lknn.config import Device, Engine
from lknn.metrics import METRICS

Estimator = TypeVar("Estimator", bound=type)

_ADDED = {
    "recall": (1.0, [Interval(numbers.Real, 0, 1, closed="right")]),
    "engine": ("auto", [StrOptions(set(get_args(Engine)))]),
    "device": ("auto", [StrOptions(set(get_args(Device)))]),
    "random_state": (None, ["random_state"]),
}
# These parameters take further values. Only the inner product's radius may be negative.
_WIDENED = {
    "metric": StrOptions(set(METRICS)),
    "radius": Interval(numbers.Real, None, None, closed="both"),
}


def public_estimator(cls: Estimator) -> Estimator:
    """Give a class lknn's parameters after scikit-learn's, and the name by which it is pickled."""
    own: Any = cls
    inherited, allowed = own.__init__, own._parameter_constraints

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        for name in _ADDED:  # A subclass may have set one already, as a parameter of its own.
            setattr(self, name, kwargs.pop(name, getattr(self, name)))
        inherited(self, *args, **kwargs)

    for name, (usual, _) in _ADDED.items():
        setattr(own, name, usual)
    signature, keyword = inspect.signature(inherited), inspect.Parameter.KEYWORD_ONLY
    added = (inspect.Parameter(name, keyword, default=usual) for name, (usual, _) in _ADDED.items())
    own.__init__, own.__module__ = __init__, "lknn"
    own.__init__.__signature__ = signature.replace(
        parameters=[*signature.parameters.values(), *added]
    )
    own._parameter_constraints = (
        allowed
        | {name: [*allowed[name], more] for name, more in _WIDENED.items() if name in allowed}
        | {name: constraints for name, (_, constraints) in _ADDED.items()}
    )
    return cls
