"""Tallies are counts that each task takes and the driver adds up. Shares are computed last."""

import collections
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np

from lknn.index.ranges import Range
from lknn.reports.shares import ShareCounts

EXAMPLES = 20  # of each kind
_CONFIDENCE_BINS, _RELIABILITY_BINS = 20, 200
_SAMPLE = 2000


@dataclass(frozen=True)
class FileTally:
    """This counts the rows of one file. `rows` is the number that were answered."""

    rows: int = 0
    unanswered: int = 0
    imputed: int = 0
    far: int = 0
    labelled: int = 0
    loss: float = 0.0  # wrong labels, or summed squared error
    unsure: int = 0  # This and the next count the rows that `--abstain` gave no prediction.
    too_far: int = 0
    at_zero: int = 0  # the rows that have a training row at no distance

    @property
    def searched(self) -> int:
        return self.rows + self.unsure + self.too_far

    def __add__(self, other: "FileTally") -> "FileTally":
        return FileTally(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Errors:
    """This sums a regressor's absolute errors, with the true targets' moments for R2.

    `squares` is the sum of the targets' squared deviations from their `mean`.
    """

    count: int = 0
    absolute: float = 0.0
    mean: float = 0.0
    squares: float = 0.0

    @classmethod
    def of(cls, truth: np.ndarray, absolute: float = 0.0) -> "Errors":
        if not len(truth):
            return cls()
        gaps = truth - truth[0]  # This way a constant's spread is exactly zero.
        return cls(
            len(truth), absolute, float(truth[0] + gaps.mean()), float(gaps.var() * len(truth))
        )

    def __add__(self, other: "Errors") -> "Errors":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / max(count, 1)
        squares = self.squares + other.squares + gap**2 * share * self.count
        return Errors(count, self.absolute + other.absolute, self.mean + gap * share, squares)


@dataclass(frozen=True)
class Reliability:
    """This sorts labelled rows into bins by how sure their predictions were, from 0 to 1.

    Each bin has its rows, those that were right, and the sum of their sureness.
    """

    bins: np.ndarray = field(default_factory=lambda: np.zeros((3, _RELIABILITY_BINS)))

    @classmethod
    def of(cls, sureness: np.ndarray, is_right: np.ndarray) -> "Reliability":
        bins = _bins(sureness, _RELIABILITY_BINS)
        sums = (np.bincount(bins, each, _RELIABILITY_BINS) for each in (None, is_right, sureness))
        return cls(np.array(list(sums), np.float64))

    def __add__(self, other: "Reliability") -> "Reliability":
        return Reliability(self.bins + other.bins)


@dataclass(frozen=True, order=True)
class Example:
    """This is a row that a report may list. Those of the lowest `rank` are listed."""

    rank: tuple[float, ...]
    facts: dict[str, Any] = field(compare=False)


@dataclass(frozen=True)
class Tally:
    """This holds the counts that are reported for a whole job, and not for each file."""

    scanned: int = 0
    left_to_cpu: int = 0  # searches that a GPU could not settle
    neighbors: int = 0
    without_neighbors: int = 0
    # Each entry is (true label or None, predicted label, count).
    pairs: list[tuple[str | None, str, int]] = field(default_factory=list)
    confidence: tuple[int, ...] = (0,) * _CONFIDENCE_BINS
    errors: Errors = Errors()
    # Each entry is (random key, predicted, true or None). The lowest keys are a uniform sample.
    sample: list[tuple[float, float, float | None]] = field(default_factory=list)
    shares: ShareCounts = field(default_factory=ShareCounts)
    calibration: Reliability = field(default_factory=Reliability)  # of the answers, by confidence
    coverage: Reliability = field(default_factory=Reliability)  # of all, by what decides on them
    examples: dict[str, list[Example]] = field(default_factory=dict)
    suspects: int = 0  # rows whose label looks wrong
    outlier_sum: float = 0.0
    links: list[Range] = field(default_factory=list)  # where pairs of duplicates are stored
    texts: set[str] = field(default_factory=set)  # the result's columns that have an input's text

    def __add__(self, other: "Tally") -> "Tally":
        counts = collections.Counter[tuple[str | None, str]]()
        for true, predicted, count in self.pairs + other.pairs:
            counts[true, predicted] += count
        return Tally(
            self.scanned + other.scanned,
            self.left_to_cpu + other.left_to_cpu,
            self.neighbors + other.neighbors,
            self.without_neighbors + other.without_neighbors,
            [(*pair, count) for pair, count in counts.items()],
            tuple(a + b for a, b in zip(self.confidence, other.confidence, strict=True)),
            self.errors + other.errors,
            sorted(self.sample + other.sample, key=lambda entry: entry[0])[:_SAMPLE],
            self.shares + other.shares,
            self.calibration + other.calibration,
            self.coverage + other.coverage,
            {
                name: sorted(self.examples.get(name, []) + other.examples.get(name, []))[:EXAMPLES]
                for name in self.examples | other.examples
            },
            self.suspects + other.suspects,
            self.outlier_sum + other.outlier_sum,
            self.links + other.links,
            self.texts | other.texts,
        )


def count_rows(
    kept: np.ndarray,
    filled: np.ndarray,
    far: np.ndarray,
    nearest: np.ndarray,
    losses: np.ndarray,
    withheld: np.ndarray,
) -> FileTally:
    """Tally some rows of a file. All but the first two arrays cover only the kept rows.

    A loss is NaN where the truth is not given, or the prediction is withheld.
    """
    masks = ~withheld, ~kept, filled, far, ~np.isnan(losses), withheld & ~far, withheld & far
    rows, unanswered, imputed, distant, labelled, unsure, too_far = (int(m.sum()) for m in masks)
    loss, at_zero = float(np.nansum(losses)), int((nearest == 0).sum())
    return FileTally(rows, unanswered, imputed, distant, labelled, loss, unsure, too_far, at_zero)


def _bins(shares: np.ndarray, count: int) -> np.ndarray:
    # The nudge keeps a share such as 3/5 out of the bin below it.
    return np.minimum((shares * count + 1e-9).astype(int), count - 1)


def count_classes(
    predicted: np.ndarray, confidence: np.ndarray, truth: np.ndarray, names: np.ndarray
) -> Tally:
    """Tally a classifier's predictions. Classes are positions in `names`, or -1 if not given."""
    keys, counts = np.unique(
        (truth.astype(np.int64) + 1) * len(names) + predicted, return_counts=True
    )
    pairs = []
    for key, count in zip(keys.tolist(), counts.tolist(), strict=True):
        true, guess = divmod(key, len(names))
        pairs.append((names[true - 1] if true else None, names[guess], count))
    bins = np.bincount(_bins(confidence, _CONFIDENCE_BINS), minlength=_CONFIDENCE_BINS)
    calibration = Reliability.of(confidence[truth >= 0], (predicted == truth)[truth >= 0])
    return Tally(pairs=pairs, confidence=tuple(bins.tolist()), calibration=calibration)


def count_numbers(predicted: np.ndarray, truth: np.ndarray, seed: int) -> Tally:
    """Tally a regressor's predictions, and sample them for the charts."""
    keys, given = np.random.default_rng(seed).random(len(predicted)), ~np.isnan(truth)
    # The charts of errors can use only rows with a target, so those come first.
    keys += ~given
    sample = [
        (float(keys[row]), float(predicted[row]), float(truth[row]) if given[row] else None)
        for row in np.argsort(keys)[:_SAMPLE]
    ]
    absolute = float(np.abs(predicted - truth)[given].sum())
    return Tally(errors=Errors.of(truth[given], absolute), sample=sample)
