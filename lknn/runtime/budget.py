"""This module works out how much of a worker's memory its tasks may use."""

from dataclasses import dataclass

from lknn.errors import InputError

BASELINE = 460 << 20  # Python, Dask, Numba and Arrow, and torch on the worker that trains
CUDA_BASELINE = 3 << 29  # extra main memory for a worker that uses a GPU; 1.15 GiB was measured
_LEAST_PER_THREAD = 128 << 20


@dataclass(frozen=True)
class Budget:
    """A budget divides a worker's `memory`, in bytes, among its threads.

    Making one raises `InputError` if the memory is too little for that many threads.
    """

    memory: int
    threads: int

    @staticmethod
    def allows(memory: int, threads: int) -> bool:
        return memory >= BASELINE + threads * _LEAST_PER_THREAD

    def __post_init__(self) -> None:
        if not self.allows(self.memory, self.threads):
            least = BASELINE + self.threads * _LEAST_PER_THREAD
            raise InputError(
                f"A worker has {format_bytes(self.memory)} for {self.threads} thread(s), and needs "
                f"at least {format_bytes(least)}. Raise --memory, or use fewer workers or threads."
            )

    @property
    def worker(self) -> int:
        """Return the bytes that a worker may use for data. Dask stops it at 95% of its memory."""
        return int((self.memory - BASELINE) * 0.85)

    @property
    def task(self) -> int:
        """Return the bytes that one task may use for data."""
        return self.worker // self.threads


def beside_cuda(memory: int) -> int:
    """Return the main memory that a GPU worker has left once CUDA has taken its share."""
    return memory - min(CUDA_BASELINE, memory * 3 // 4)


def format_bytes(size: int) -> str:
    import dask.utils  # This and the next are late, since most jobs need no Dask.

    return str(dask.utils.format_bytes(size))


def parse_memory(size: str | int) -> int:
    import dask.utils

    try:
        return int(dask.utils.parse_bytes(size))
    except ValueError:
        raise InputError(f"--memory {size!r} is not a size. Write it like 4GB or 800MiB.") from None
