"""These are the scores that tuning can go by. Each follows from counts that can be added up."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lknn.errors import InputError
from lknn.reports.formatting import number, percent
from lknn.reports.shares import ShareCounts
from lknn.reports.tally import Errors


class Scoring(NamedTuple):
    title: str
    sign: int = 1  # -1 where lower is better
    is_share: bool = False  # whether it reads best as a percentage

    def show(self, score: float) -> str:
        return percent(score) if self.is_share else number(score)


SCORINGS = {
    "accuracy": Scoring("Accuracy", is_share=True),
    "balanced_accuracy": Scoring("Balanced accuracy", is_share=True),
    "f1_macro": Scoring("Macro F1", is_share=True),
    "roc_auc": Scoring("ROC AUC"),
    "log_loss": Scoring("Log loss", -1),
    "rmse": Scoring("RMSE", -1),
    "mae": Scoring("MAE", -1),
}
NUMBER_SCORES, SHARE_SCORES = ("rmse", "mae"), ("roc_auc", "log_loss")


@dataclass(frozen=True)
class ClassCounts:
    """These count each class's rows, its predictions, and the rows that are both."""

    support: np.ndarray
    predicted: np.ndarray
    hits: np.ndarray
    shares: ShareCounts | None  # None unless a score needs them

    @classmethod
    def of(
        cls, truth: np.ndarray, predicted: np.ndarray, classes: int, shares: ShareCounts | None
    ) -> "ClassCounts":
        each = truth, predicted, truth[truth == predicted]
        support, guesses, hits = (np.bincount(own, minlength=classes) for own in each)
        return cls(support, guesses, hits, shares)

    def __add__(self, other: "ClassCounts") -> "ClassCounts":
        return ClassCounts(
            self.support + other.support,
            self.predicted + other.predicted,
            self.hits + other.hits,
            self.shares and other.shares and self.shares + other.shares,
        )

    def score(self, name: str) -> float:
        if name == "accuracy":
            return float(self.hits.sum() / self.support.sum())
        if name not in SHARE_SCORES:
            totals = (self.support + self.predicted) / 2 if name == "f1_macro" else self.support
            return float((self.hits[totals > 0] / totals[totals > 0]).mean())
        assert self.shares is not None
        if name == "log_loss":
            return self.shares.log_loss
        if not len(areas := self.shares.rankings().roc_auc):
            raise InputError(
                "A fold has rows of one class only, and so no ROC AUC. Use another --scoring, "
                "or no more folds than the second commonest class has rows."
            )
        return float(areas.mean())


@dataclass(frozen=True)
class NumberCounts:
    """These sum a regressor's squared errors, and the rest of what its scores need."""

    squares: float
    errors: Errors

    @classmethod
    def of(cls, truth: np.ndarray, predicted: np.ndarray) -> "NumberCounts":
        gaps = np.abs(predicted - truth)
        return cls(float(np.square(gaps).sum()), Errors.of(truth, float(gaps.sum())))

    def __add__(self, other: "NumberCounts") -> "NumberCounts":
        return NumberCounts(self.squares + other.squares, self.errors + other.errors)

    def score(self, name: str) -> float:
        count = self.errors.count
        return math.sqrt(self.squares / count) if name == "rmse" else self.errors.absolute / count
