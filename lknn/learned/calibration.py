"""This module finds the routing threshold that delivers a recall, from queries' true neighbours.

The exact scan finds a true neighbour exactly when its cell is visited. The scan on short codes may
find it in a second cell too, or pass it over. Throughout, `needed[i, j]` is the highest threshold,
as a logit, at which query i finds its j-th neighbour. A margin is a number of standard errors.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lknn.learned.router import Router

# These columns of a search say where its neighbours can be found. The last two need short codes.
LABEL_COLUMNS = "cells", "second_cells", "estimates"
_BEST = 6e4  # float16's stand-in for infinity, the threshold that a query's best cell needs
_HELD_OUT = 4000
_MOST_NEIGHBORS = 128
_STORED_MARGIN = 1.65  # standard errors; a job's own check adds the stricter one
CHECK_MARGIN = 2.5
GROUP_MARGIN = 1.0  # a small sample could vouch for nothing short of exact search at a larger one
_ROUNDING = 1e-3  # between `Router.needed` and the routing kernel
_CURVE_POINTS = 24


@dataclass(frozen=True)
class ShortScan:
    """These are the settings of a scan on short codes."""

    margin: float  # the standard errors by which a row must look too far, to be passed over
    guests: bool = False  # whether rows are also met in their second cells

    @property
    def full_margin(self) -> float:
        """Give the margin of a query that visits every cell, with a hundredth of the misses.

        The signs' errors do not depend on the router or on where a query lies. So such a scan can
        stand in for an exact one in the check, whatever the queries are like.
        """
        return self.margin + 1.5


def entries_per_row(short: ShortScan | None) -> int:
    """Say how many entries a scan meets for each of a cell's own rows, guests included."""
    return 2 if short and short.guests else 1


@dataclass(frozen=True)
class Reach:
    """This says what it takes for each of some queries to find each of its true neighbours.

    The last two arrays are None where the rows have no short codes.
    """

    needed: np.ndarray  # to visit the neighbour's own cell
    needed_second: np.ndarray | None = None  # and its second one
    estimates: np.ndarray | None = None  # see `sign_estimates.estimate_pairs`

    @classmethod
    def of(cls, router: Router, points: np.ndarray, known: Mapping[str, np.ndarray]) -> "Reach":
        """Measure a router on projected queries, given their neighbours' `LABEL_COLUMNS`."""
        if "estimates" not in known:
            return cls(router.needed(points, known["cells"]))
        both = router.needed(points, np.hstack([known["cells"], known["second_cells"]]))
        own, second = np.hsplit(both, 2)
        return cls(own, second, known["estimates"])

    def under(self, short: ShortScan | None, k: int) -> np.ndarray:
        """Return `needed` for the k nearest, under the exact scan or one on short codes."""
        needed = self.needed[:, :k].astype(np.float32)
        if short is None:
            return needed
        assert self.needed_second is not None and self.estimates is not None
        # While a neighbour is tested the others set the cut-off, so that is never tighter than the
        # score of the next row after them. Without such a row, the farthest stands in for it.
        scores, own = self.estimates[:, : k + 1, 4], self.estimates[:, :k]
        cutoffs = scores.max(axis=1, keepdims=True)
        missed = own[..., 0] - short.margin * own[..., 1] > cutoffs
        if short.guests:
            # A row gets one chance: in the query's best cell if it is there, and else in either.
            second = self.needed_second[:, :k]
            as_guest = own[..., 2] - short.margin * own[..., 3] > cutoffs
            missed = (missed & (second < _BEST)) | (as_guest & (needed < _BEST))
            needed = np.maximum(needed, second)
        return np.where(missed, -np.inf, needed)


@dataclass(frozen=True, kw_only=True)
class Calibration(Reach):
    """This records a router's recall and work on held-out queries. It is stored with the index."""

    logits: np.ndarray  # ascending thresholds, at which the next two were counted
    rows: np.ndarray
    cells: np.ndarray

    def threshold(
        self, recall: float, k: int, short: ShortScan | None = None, checked: int | None = None
    ) -> float:
        """Return the highest logit at which the held-out queries vouch for `recall` at k.

        Given a number of `checked` queries, predict what a job's check of so many will find.
        """
        margin = CHECK_MARGIN if checked else _STORED_MARGIN
        # Logits are stored as float16, which moves one by up to one part in 2,048.
        logit = safe_threshold(self.under(short, k), recall, margin, checked)
        return logit - abs(logit) / 2048 if math.isfinite(logit) else logit

    def recalls(self, k: int, short: ShortScan | None) -> np.ndarray:
        """Return the held-out recall at k under each of `logits`."""
        return (self.under(short, k).reshape(-1, 1) >= self.logits).mean(axis=0)

    def work(self, logit: float, short: ShortScan | None = None) -> tuple[float, float]:
        """Estimate the mean rows and cells that a query visits at a threshold."""
        rows, cells = (np.interp(logit, self.logits, counts) for counts in (self.rows, self.cells))
        return float(rows) * entries_per_row(short), float(cells)


def held_out_count(queries: int) -> int:
    """Say how many of the labelled queries to keep out of training, for calibration."""
    return min(_HELD_OUT, max(queries // 4, 1))


def calibration_neighbors(k: int, rows: int) -> int:
    """Say how many true neighbours to find for each held-out query."""
    return min(max(k, 32), _MOST_NEIGHBORS, rows - 1)


def calibrate(router: Router, points: np.ndarray, known: Mapping[str, np.ndarray]) -> Calibration:
    """Measure a router on held-out queries, which are given as for `Reach.of`."""
    reach = Reach.of(router, points, known)
    needed, second = (
        None if logits is None else np.clip(logits, -_BEST, _BEST).astype(np.float16)
        for logits in (reach.needed, reach.needed_second)
    )
    assert needed is not None
    finite = np.maximum(reach.needed[reach.needed < np.inf], -_BEST)
    lowest = np.quantile(finite, 0.0005) if len(finite) else -8.0
    logits = np.linspace(min(lowest, -4.0) - 1, 0, _CURVE_POINTS)
    rows, cells = np.array(
        [router.count_work(points[:: -(-len(points) // 512)], logit, 1) for logit in logits]
    ).T
    return Calibration(needed, second, reach.estimates, logits=logits, rows=rows, cells=cells)


def check_size(recall: float) -> int:
    """Say how many queries a full check of `recall` takes: enough to expect twenty misses."""
    return round(min(max(20 / max(1 - recall, 1e-9), 1000), 20_000))


def checked_threshold(
    stored: float,
    needed: np.ndarray,
    recall: float,
    whole_job: bool,
    contested: np.ndarray | None = None,
    margin: float = CHECK_MARGIN,
) -> float:
    """Return the stored threshold, lowered if a job's own queries need that, but never raised.

    No margin is taken if the checked queries are the `whole_job`. A miss changes a classification
    only where the neighbours disagree, and those queries are the hardest to route. So the
    `contested` ones, if there are enough to judge by, must reach the recall by themselves.
    """
    samples = [needed]
    if contested is not None and contested.sum() >= check_size(recall) / 5:
        samples.append(needed[contested])
    margins = (0, 0) if whole_job else (margin, min(margin, _STORED_MARGIN))
    return min(stored, *map(safe_threshold, samples, (recall, recall), margins))


def file_threshold(
    needed: np.ndarray, logits: np.ndarray, recall: float, whole: bool, unlike: bool
) -> float:
    """Return a threshold for one file if it falls short of `recall`, and otherwise infinity.

    `logits` has each checked query's present threshold. The shortfall must be beyond chance, unless
    the `whole` file was checked or it is `unlike` the rest of its job.
    """
    shares = (needed >= logits[:, None]).mean(axis=1)
    if interval_of_shares(shares, 0 if whole or unlike else CHECK_MARGIN)[2] >= recall:
        return math.inf
    # A few queries are given half the misses, to leave room for the file's others.
    return safe_threshold(needed, recall if whole else (1 + recall) / 2, 0)


def safe_threshold(
    needed: np.ndarray, recall: float, margin: float, count: int | None = None
) -> float:
    """Find the highest threshold whose recall is `margin` standard errors above the target.

    The result is minus infinity, which visits every cell, if the sample cannot vouch for any.
    For `count`, see `interval_of_shares`.
    """
    candidates = np.insert(np.sort(np.minimum(needed, 30), axis=None), 0, -np.inf)
    low, high, by_rank = 0, len(candidates), np.ascontiguousarray(needed.T)
    while high - low > 1:
        middle = (low + high) // 2
        shares = (by_rank >= candidates[middle]).sum(axis=0, dtype=np.int16) / len(by_rank)
        if interval_of_shares(shares, margin, count)[1] >= recall:
            low = middle
        else:
            high = middle
    return float(candidates[low]) - _ROUNDING


def interval_of_shares(
    shares: np.ndarray, margin: float = 1.96, count: int | None = None
) -> tuple[float, float, float]:
    """Return the recall and the low and high ends of its Wilson interval.

    `shares` has the share of each query's neighbours that was found. One query's misses come
    together, so the sample counts for less than queries x k trials. With a `count`, the interval is
    that of a similar sample of so many queries.
    """
    recall, count = float(shares.mean()), count or len(shares)
    trials = count * (recall * (1 - recall) + 1 / count) / (float(shares.var()) + 1 / count)
    pull = margin**2 / trials
    middle = (recall + pull / 2) / (1 + pull)
    half = math.sqrt(pull * recall * (1 - recall) + pull**2 / 4) / (1 + pull)
    return recall, min(max(middle - half, 0.0), recall), max(min(middle + half, 1.0), recall)
