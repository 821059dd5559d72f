"""`Workers` is what a job runs its calls on: this process's threads, or a Dask cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lknn.runtime.budget import Budget, beside_cuda

RETRIES = 2  # of a call that fails with an error that is not one of lknn's own


@dataclass(frozen=True)
class Call:
    """A call is a function and its arguments, to be run on a worker."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    affinity: Hashable = None  # equal for calls that need the same data loaded


class Worker(NamedTuple):
    """This is what one worker has to offer. Its `memory` is in bytes."""

    threads: int
    memory: int
    has_gpu: bool


class Workers(ABC):
    """These are a job's workers.

    `may_grow` is true for any cluster that lknn did not start, since Dask does not tell whether a
    cluster is adaptive.
    """

    may_grow = False

    @abstractmethod
    def present(self) -> dict[str, Worker]:
        """Describe the workers, by name."""

    @abstractmethod
    def run(
        self, name: str, calls: Sequence[Call], gpu: bool, on_done: Callable[[], None]
    ) -> list[Any]:
        """Make the calls of the stage `name`, and call `on_done` each time that one ends.

        Return each call's result, or raise the error of the first call in order that failed. After
        a failure no more calls start, but those that run are waited for, since they would otherwise
        write into a folder that the job has cleared.
        """

    def with_gpu(self) -> dict[str, int]:
        """Return the number of threads of each worker that has a GPU."""
        return {name: worker.threads for name, worker in self.present().items() if worker.has_gpu}

    def threads(self, gpu: bool = False) -> dict[str, int]:
        """Return the number of threads of each worker that has a GPU, or of each that has none.

        If there is no worker of the wanted kind, every worker is included.
        """
        everyone = self.present()
        wanted = [name for name, worker in everyone.items() if worker.has_gpu == gpu]
        return {name: everyone[name].threads for name in wanted or everyone}

    def budget(self, memory: int | None) -> Budget:
        """Return the budget of the worker with the least memory for each thread.

        `memory`, if it is given, replaces every worker's own limit.
        """
        budgets = (
            Budget(memory or (beside_cuda(limit) if has_gpu else limit), threads)
            for threads, limit, has_gpu in self.present().values()
        )
        return min(budgets, key=lambda budget: budget.task)
