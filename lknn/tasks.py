"""A task is a call to a function that is made later, and perhaps in another process."""

import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

Context = TypeVar("Context")
T = TypeVar("T")
P = ParamSpec("P")


@dataclass(init=False)
class Task(Generic[Context, T]):
    """A task stands for `function(context, *args, **kwargs)`. Its runner supplies the context.

    The function and the positional arguments identify the task, so a resumed job can tell that it
    is done. Keywords are for what the result does not depend on, such as a number of threads.
    """

    function: Callable[..., T]
    args: tuple[Any, ...]

    def __init__(
        self, function: Callable[Concatenate[Context, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def run(self, context: Context) -> T:
        return self.function(context, *self.args, **self.kwargs)

    @property
    def result_type(self) -> Any:
        """Return the declared type of the result, by which a stored result is read back.

        A function that runs another task declares a type variable, and returns what that task does.
        """
        declared = typing.get_type_hints(self.function)["return"]
        if not isinstance(declared, TypeVar):
            return declared
        return next(inner.result_type for inner in self.args if hasattr(inner, "result_type"))
