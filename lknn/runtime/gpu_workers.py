"""A job's GPUs are those of its workers."""

from collections.abc import Callable

from lknn.errors import InputError
from lknn.gpu.pool import GpuPool
from lknn.runtime.workers import Call, Workers
from lknn.tasks import T


class GpuWorkers(GpuPool):
    """These are the workers that have a GPU. `note` puts a remark in the job's report."""

    def __init__(self, setting: str, workers: Workers, note: Callable[[str], None]) -> None:
        super().__init__(setting)
        self._workers, self._note = workers, note

    def _present(self) -> int:
        # Under `cuda`, work waits for a lost GPU worker to return, and never moves to CPUs.
        return len(self._workers.with_gpu()) or int(self.setting == "cuda")

    def _ask(self, function: Callable[[str], T], work: str) -> list[T]:
        one_each = [Call(function, (work,))] * max(self.count, 1)
        return self._workers.run("look", one_each, True, lambda: None)

    def _report(self, problem: str) -> None:
        if self.setting == "cuda":
            raise InputError(
                f"--device cuda was given, but on the GPU worker {problem}. "
                "Mend that, or use auto or cpu."
            )
        self._note(f"Work stayed on CPUs, since on the GPU worker {problem}.")
