"""ROC AUC, average precision and log loss come from counts of the classes' shares of the vote."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# A key has a class, then the leading bits of a share as a float, and last whether the class is the
# row's true one. A float's bits are in the order of its values.
_FRACTION_BITS = 28
_CLASS_SHIFT, _DROPPED_AT_FIRST = 11 + _FRACTION_BITS, 52 - _FRACTION_BITS
_MOST_KEYS = 1 << 17
_LEAST_SHARE = float(np.finfo(np.float64).eps)  # as in scikit-learn's log loss


class Rankings(NamedTuple):
    """These say how well each class's share ranks its own rows above the others.

    The last three have an entry for each distinct share of each class, in rising order of both.
    """

    classes: np.ndarray  # those that some rows are of, and some are not
    support: np.ndarray
    roc_auc: np.ndarray
    average_precision: np.ndarray
    owners: np.ndarray  # positions in `classes`
    found: np.ndarray  # the class's own rows with at least that share
    mistaken: np.ndarray  # and the others


@dataclass(frozen=True)
class ShareCounts:
    """This counts, for each class, the rows of that class and of others that gave it each share.

    A share of zero for a wrong class is left out. If there are too many distinct shares, their last
    bits are dropped. The result is the same however the rows were split.
    """

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    dropped_bits: int = 0
    rows: int = 0
    losses: float = 0.0

    @classmethod
    def of(cls, classes: np.ndarray, shares: np.ndarray, truth: np.ndarray) -> "ShareCounts":
        """Count the output of `shares_by_rank`. A truth of -1 is a class that no row has."""
        is_true = classes == truth[:, None]
        own, is_wrong = (shares * is_true).sum(axis=1), ~is_true & (shares > 0)
        keys = [_keys(truth, own)[truth >= 0] | 1, _keys(classes[is_wrong], shares[is_wrong])]
        losses = -np.log(np.clip(own, _LEAST_SHARE, 1 - _LEAST_SHARE)).sum()
        distinct = np.unique(np.concatenate(keys), return_counts=True)
        return cls(*_bounded(*distinct, 0), len(truth), float(losses))

    def __add__(self, other: "ShareCounts") -> "ShareCounts":
        both = np.r_[self.keys, other.keys], np.r_[self.counts, other.counts]
        merged = _bounded(*both, max(self.dropped_bits, other.dropped_bits))
        return ShareCounts(*merged, self.rows + other.rows, self.losses + other.losses)

    @property
    def log_loss(self) -> float:
        return self.losses / self.rows

    def rankings(self) -> Rankings:
        classes, owners = np.unique(self.keys >> _CLASS_SHIFT, return_inverse=True)
        support = np.bincount(owners, self.counts * (self.keys & 1), len(classes))
        unlisted = self.rows - np.bincount(owners, self.counts, len(classes))
        is_judged = (support > 0) & (support < self.rows)
        classes, support, listed = classes[is_judged], support[is_judged], is_judged[owners]
        keys = np.r_[self.keys[listed], classes << _CLASS_SHIFT]
        counts = np.r_[self.counts[listed], unlisted[is_judged]]
        levels, places = np.unique(keys >> 1, return_inverse=True)
        owners = classes.searchsorted(levels >> _CLASS_SHIFT - 1)
        own, others = (np.bincount(places, counts * (keys & 1 == bit)) for bit in (1, 0))
        found, mistaken = (
            np.cumsum(totals)[owners] - np.cumsum(each) + each
            for each, totals in ((own, support), (others, self.rows - support))
        )
        beaten = (self.rows - support)[owners] - mistaken + others / 2
        roc_auc = np.bincount(owners, own * beaten) / support / (self.rows - support)
        precision = np.bincount(owners, own * found / np.maximum(found + mistaken, 1)) / support
        return Rankings(classes, support, roc_auc, precision, owners, found, mistaken)


def _keys(classes: np.ndarray, shares: np.ndarray) -> np.ndarray:
    # Rounding joins the shares that differ only in the order in which their votes were added.
    levels = shares.view(np.int64) + (1 << _DROPPED_AT_FIRST - 1) >> _DROPPED_AT_FIRST
    return classes.astype(np.int64) << _CLASS_SHIFT | levels << 1


def _bounded(keys: np.ndarray, counts: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Drop at least so many bits of the shares, until there are few enough distinct keys."""
    while True:
        keys, places = np.unique(keys & ~((1 << bits) - 1 << 1), return_inverse=True)
        counts = np.bincount(places, counts).astype(np.int64)
        if len(keys) <= _MOST_KEYS or bits == _FRACTION_BITS:
            return keys, counts, bits
        bits += 4
