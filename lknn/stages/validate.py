"""Score every k and weighting on one fold, from one search at the largest k."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lknn.core.votes import neighbor_weights, running_winners
from lknn.reports.tally import Errors, count_numbers
from lknn.runtime.job import Job
from lknn.stages.errands import Errand, Matches
from lknn.stages.queries import FileQueries
from lknn.stages.searching import exact_search, in_blocks, run_errands
from lknn.store.dataset import Dataset, load_vocabulary
from lknn.store.layout import Layout

_MOST_COUNTS = 1 << 18  # past this many pairs of a class and a k, the classes are not counted apart


@dataclass(frozen=True)
class Losses:
    """Wrong labels or squared errors, summed over `rows`, for each weighting and k."""

    rows: int
    sums: np.ndarray
    # A classifier's rows of each class, and those predicted right by (weighting, k, class).
    support: np.ndarray
    hits: np.ndarray
    targets: Errors  # for the spread of a regressor's

    def __add__(self, other: "Losses") -> "Losses":
        """Of two parts of one fold, or of folds, whose largest k may differ."""
        k = min(self.sums.shape[1], other.sums.shape[1])
        return Losses(
            self.rows + other.rows,
            self.sums[:, :k] + other.sums[:, :k],
            self.support + other.support,
            self.hits[:, :k] + other.hits[:, :k],
            self.targets + other.targets,
        )


def validate(job: Job, layout: Layout, fold: Dataset, k: int, weightings: Sequence[str]) -> Losses:
    search = exact_search(job, layout, k)
    errand = Errand(FileQueries(fold), search, ("targets",), _score, (k, tuple(weightings)))
    parts = run_errands(job, layout, in_blocks(job, layout, errand))
    return functools.reduce(operator.add, parts)


def _score(
    folder: str, queries: FileQueries, matches: Matches, k: int, weightings: Sequence[str]
) -> Losses:
    dataset, targets = queries.dataset, matches.columns["targets"].reshape(-1, k)
    regression = targets.dtype.kind == "f"
    truth = (dataset.column("targets", np.nan) if regression else dataset.classes())[dataset.kept()]
    classes = len(load_vocabulary(dataset.vocabulary).classes)
    classes = classes if classes * k <= _MOST_COUNTS else 0
    sums, hits = [], np.zeros((len(weightings), k, classes), np.int64)
    for turn, weighting in enumerate(weightings):
        weights = neighbor_weights(matches.neighbors.distances.reshape(-1, k), weighting)
        if regression:
            means = np.cumsum(targets * weights, axis=1) / np.cumsum(weights, axis=1)
            sums.append(((means - truth[:, None]) ** 2).sum(axis=0))
        else:
            right = running_winners(targets, weights) == truth[:, None]
            sums.append(len(truth) - right.sum(axis=0))
            if classes:
                hits[turn] = [np.bincount(truth[mask], minlength=classes) for mask in right.T]
    support = np.bincount(truth, minlength=classes) if classes else np.zeros(0, np.int64)
    spread = count_numbers(truth, truth, 0).errors if regression else Errors()
    return Losses(len(truth), np.array(sums, np.float64), support, hits, spread)
