"""A `GpuPool` stands for the GPUs that a job or a process may use, and says when they pay."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from lknn.errors import InputError
from lknn.gpu.devices import CPU, SEARCHING, Device, has_passed, inspect_gpu, visible_gpus
from lknn.tasks import T

START = 6e9  # nanoseconds to import torch and Triton, start CUDA and load the kernels


class GpuPool(ABC):
    """`setting` is that of `--device`. Nothing here imports torch until a GPU is inspected."""

    def __init__(self, setting: str) -> None:
        self.setting = setting
        self._forgone = 0.0  # what the GPUs would have saved so far, had they been started

    @property
    def count(self) -> int:
        return 0 if self.setting == "cpu" else self._present()

    def inspect(self, work: str) -> Device:
        """Return where a kind of work can run: on the GPUs only if every one of them passes."""
        if not self.count:
            return CPU
        found = self._ask(inspect_gpu, work)
        weakest = max(found, key=lambda device: (bool(device.problem), device.slowness))
        if weakest.problem:
            self._report(weakest.problem)
        return weakest

    def quicker(self, on_cpus: float, on_gpu: float, loading: float) -> Device:
        """Return the GPUs if they would finish a search sooner than the CPUs, and else `CPU`.

        The times are in nanoseconds: that of all the CPUs together, that of one H100, and what it
        takes to put the rows on a GPU. The first use of a GPU also costs `START`, which many
        searches can repay between them. So it is paid once those have lost as much by waiting.
        """
        if not (count := self.count) or (saving := on_cpus - on_gpu / count - loading) <= 0:
            return CPU
        self._forgone += saving
        if self._forgone < START and not all(self._ask(has_passed, SEARCHING)):
            return CPU
        self._forgone, found = 0, self.inspect(SEARCHING)
        return found if on_gpu * found.slowness / count + loading < on_cpus else CPU

    @abstractmethod
    def _present(self) -> int:
        """Count the GPUs."""

    @abstractmethod
    def _ask(self, function: Callable[[str], T], work: str) -> list[T]:
        """Call a function in the process of each GPU."""

    @abstractmethod
    def _report(self, problem: str) -> None:
        """Tell the user why a GPU cannot be used, with an error if the setting is `cuda`."""


class OwnGpu(GpuPool):
    """This is the calling process's own GPU, if it has one."""

    def _present(self) -> int:
        return int(self.setting == "cuda" or bool(visible_gpus()))

    def _ask(self, function: Callable[[str], T], work: str) -> list[T]:
        return [function(work)]

    def _report(self, problem: str) -> None:
        if self.setting == "cuda":
            raise InputError(f"The device is cuda, but {problem}. Use auto or cpu.")
