"""This is what the check's steps share: their sizes, their folder, and how they time."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lknn.runtime import machine

K, RECALL = 10, 0.95


@dataclass(frozen=True)
class Setting:
    folder: Path
    is_tiny: bool

    @property
    def cores(self) -> int:
        return machine.cores()

    def rows(self, count: int) -> int:
        return 200 if self.is_tiny else count

    def queries(self, count: int) -> int:
        return 2 if self.is_tiny else count

    def seconds(self, function: Callable[..., Any], *arguments: Any, runs: int = 3) -> float:
        """Give the median time of some runs, after a first that compiles.

        The function must leave its result in main memory, so that the card has finished.
        """
        times = []
        for _ in range(1 if self.is_tiny else runs + 1):
            started = time.perf_counter()
            function(*arguments)
            times.append(time.perf_counter() - started)
        return statistics.median(times[-runs:])


def normal(count: int, width: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)
