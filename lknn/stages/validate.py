"""Score every k and weighting on one fold, from one search at the largest k."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lknn.core.votes import neighbor_weights, running_winners
from lknn.runtime.job import Job
from lknn.stages.errands import Errand, Matches
from lknn.stages.queries import FileQueries
from lknn.stages.searching import exact_search, in_blocks, run_errands
from lknn.store.dataset import Dataset
from lknn.store.layout import Layout


@dataclass(frozen=True)
class Losses:
    """Wrong labels or squared errors, summed over `rows`, for each weighting and k."""

    rows: int
    sums: np.ndarray


def validate(job: Job, layout: Layout, fold: Dataset, k: int, weightings: Sequence[str]) -> Losses:
    search = exact_search(job, layout, k)
    errand = Errand(FileQueries(fold), search, ("targets",), _score, (k, tuple(weightings)))
    parts = run_errands(job, layout, in_blocks(job, layout, errand))
    return Losses(sum(part.rows for part in parts), np.sum([part.sums for part in parts], axis=0))


def _score(
    folder: str, queries: FileQueries, matches: Matches, k: int, weightings: Sequence[str]
) -> Losses:
    dataset, targets = queries.dataset, matches.columns["targets"].reshape(-1, k)
    regression = targets.dtype.kind == "f"
    truth = (dataset.column("targets", np.nan) if regression else dataset.classes())[dataset.kept()]
    sums = []
    for weighting in weightings:
        weights = neighbor_weights(matches.neighbors.distances.reshape(-1, k), weighting)
        if regression:
            means = np.cumsum(targets * weights, axis=1) / np.cumsum(weights, axis=1)
            sums.append(((means - truth[:, None]) ** 2).sum(axis=0))
        else:
            sums.append((running_winners(targets, weights) != truth[:, None]).sum(axis=0))
    return Losses(len(truth), np.array(sums, np.float64))
