"""Dealing rows to the folds of a cross-validation."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Folds:
    """`count` folds; or with `holdout`, one fold of that share and the rest in none (-1)."""

    count: int
    holdout: float | None
    seed: int

    def deal(self, classes: np.ndarray, first_row: int) -> np.ndarray:
        """Shuffle a block of rows, then deal each class round the folds in turn."""
        rng = np.random.default_rng([self.seed, first_row])
        order = np.lexsort((rng.random(len(classes)), classes))
        turns = np.arange(len(classes)) + rng.integers(1 << 20)
        folds = np.empty(len(classes), np.int32)
        if self.holdout is None:
            folds[order] = turns % self.count
        else:
            folds[order] = np.floor((turns + 1) * self.holdout) - np.floor(turns * self.holdout) - 1
        return folds
