"""This module deals rows to the folds of a stratified cross-validation, round robin."""

import itertools
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Folds:
    """This describes `count` folds or, with `holdout`, one fold that takes that share of the rows.

    A row's turn is its place in the deal, and decides its fold. Rows outside a holdout get fold -1.
    """

    count: int
    holdout: float | None
    seed: int

    def first_turns(self, class_sizes: np.ndarray) -> np.ndarray:
        """Return the turn of each class's first row. The classes are dealt one after another."""
        start = np.random.default_rng(self.seed).integers(1 << 20)
        return start + np.cumsum(class_sizes) - class_sizes

    def deal(self, classes: np.ndarray, next_turns: np.ndarray, first_row: int) -> np.ndarray:
        """Return the fold of each row in a block, shuffling the rows within each class.

        Each class goes on from its entry in `next_turns`, which is advanced in place.
        """
        rng = np.random.default_rng([self.seed, first_row])
        order = np.lexsort((rng.random(len(classes)), classes))
        ordered, turns = classes[order], np.empty(len(classes), np.int64)
        turns[order] = next_turns[ordered] + np.arange(len(order)) - ordered.searchsorted(ordered)
        np.add.at(next_turns, classes, 1)
        if self.holdout is None:
            return turns % self.count
        held = np.floor((turns + 1) * self.holdout) > np.floor(turns * self.holdout)
        return np.where(held, 0, -1)

    def deal_groups(self, sizes: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Return the fold of each group, given its number of rows and the class of one of them.

        Each class's groups go, largest first, to the fold that is furthest short of its share of
        that class, or else of all the rows.
        """
        shares = [1 / self.count] * self.count
        shares = shares if self.holdout is None else [self.holdout, 1 - self.holdout]
        order = np.lexsort((np.random.default_rng(self.seed).random(len(sizes)), -sizes, classes))
        folds, totals = np.empty(len(sizes), np.int64), [0.0] * len(shares)
        for _, members in itertools.groupby(order.tolist(), classes.tolist().__getitem__):
            loads = [0.0] * len(shares)
            for group in members:
                fold = folds[group] = min(zip(loads, totals, itertools.count()))[2]
                loads[fold] += (load := int(sizes[group]) / shares[fold])
                totals[fold] += load
        return folds if self.holdout is None else -folds
