"""Dealing rows to the folds of a cross-validation."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Folds:
    """`count` folds; or with `holdout`, one fold of that share and the rest in none (-1)."""

    count: int
    holdout: float | None
    seed: int

    def first_turns(self, class_sizes: np.ndarray) -> np.ndarray:
        """The classes are dealt one after another, round the folds in turn."""
        start = np.random.default_rng(self.seed).integers(1 << 20)
        return start + np.cumsum(class_sizes) - class_sizes

    def deal(self, classes: np.ndarray, next_turns: np.ndarray, first_row: int) -> np.ndarray:
        """Shuffle a block of rows, and deal each class on from its next turn, which moves on."""
        rng = np.random.default_rng([self.seed, first_row])
        order = np.lexsort((rng.random(len(classes)), classes))
        ordered, turns = classes[order], np.empty(len(classes), np.int64)
        turns[order] = next_turns[ordered] + np.arange(len(order)) - ordered.searchsorted(ordered)
        np.add.at(next_turns, classes, 1)
        if self.holdout is None:
            return turns % self.count
        held = np.floor((turns + 1) * self.holdout) > np.floor(turns * self.holdout)
        return np.where(held, 0, -1)
