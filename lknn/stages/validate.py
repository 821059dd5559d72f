"""The validate stage scores every k and weighting on one fold, from a search at the largest k."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lknn.index.searcher import SearchedBlock, SearchTask
from lknn.outputs.predictions import Prediction
from lknn.reports.tally import Errors
from lknn.search.cluster import JobSearcher
from lknn.search.queries import FileQueries, dataset_of
from lknn.store.dataset import Dataset, load_vocabulary
from lknn.tasks import Task

_MOST_COUNTS = 1 << 18  # past this many pairs of a class and a k, the classes are not counted apart


@dataclass(frozen=True)
class Losses:
    """These are the wrong labels or squared errors of `rows` queries, summed by (weighting, k)."""

    rows: int
    sums: np.ndarray
    support: np.ndarray  # a classifier's rows of each class
    hits: np.ndarray  # the rows predicted right, by (weighting, k, class)
    targets: Errors  # for the spread of a regressor's targets

    def __add__(self, other: "Losses") -> "Losses":
        """Add the losses of two blocks or two folds, up to the largest k that both have."""
        k = min(self.sums.shape[1], other.sums.shape[1])
        return Losses(
            self.rows + other.rows,
            self.sums[:, :k] + other.sums[:, :k],
            self.support + other.support,
            self.hits[:, :k] + other.hits[:, :k],
            self.targets + other.targets,
        )


def validate(
    searcher: JobSearcher, fold: Dataset, k: int, predictions: Sequence[Prediction]
) -> Losses:
    """Score a fold's rows by each of the predictions, at every k from 1 to `k`."""
    params = searcher.exact(k, len(queries := FileQueries(fold)))
    task = SearchTask(queries, params, Task(_score, predictions), ("targets",))
    return functools.reduce(operator.add, searcher.search(task))


def _score(block: SearchedBlock, predictions: Sequence[Prediction]) -> Losses:
    dataset, k = dataset_of(block), block.task.params.k or 1
    truth, classes = dataset.payload("targets"), len(load_vocabulary(dataset.vocabulary).classes)
    classes = classes if classes * k <= _MOST_COUNTS else 0
    sums, hits = [], np.zeros((len(predictions), k, classes), np.int64)
    for turn, prediction in enumerate(predictions):
        losses = prediction.losses_by_k(*prediction.weighed(block), truth)
        sums.append(losses.sum(axis=0))
        if classes:
            hits[turn] = [np.bincount(truth[~wrong], minlength=classes) for wrong in losses.T]
    support = np.bincount(truth, minlength=classes) if classes else np.zeros(0, np.int64)
    return Losses(len(truth), np.array(sums, np.float64), support, hits, Errors.of(truth))
