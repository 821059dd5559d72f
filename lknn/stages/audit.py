"""Measure the recall that a job delivered, on queries that had no say in its threshold."""

from dataclasses import dataclass, replace

import numpy as np

from lknn.core.votes import neighbor_weights, vote, weighted_mean
from lknn.index.shard import Search
from lknn.learned.calibration import interval_of_shares
from lknn.reports.summary import FileRecall, Recall
from lknn.runtime.job import Job
from lknn.stages.errands import Errand, Matches
from lknn.stages.queries import Queries
from lknn.stages.searching import in_blocks, placed, run_errands
from lknn.stages.thresholds import Plan
from lknn.store.groups import Group, write_group
from lknn.store.manifest import Manifest

_FILE_SAMPLE = 30  # fewer of a file's queries, unless they are all of it, say too little


@dataclass(frozen=True)
class _Compared:
    shares: np.ndarray  # of each query's true neighbours that were found
    nearest_found: np.ndarray
    prediction_differs: np.ndarray


def audit(
    job: Job, manifest: Manifest, plan: Plan, target: float | None, weights: str | None
) -> tuple[Recall, dict[int, FileRecall]]:
    """Run the job's own search on the sample, and compare it with an exact one.

    Also gives the recall of each file, by its position, of which the sample holds enough.
    """
    sample = plan.audited
    assert sample is not None
    layout, columns = manifest.layout, ("targets",) if weights else ()
    exact = placed(job, layout, Search(manifest.survey.costs.engine, plan.search.k))
    blocks = in_blocks(job, layout, Errand(sample.queries, exact, columns, _keep_truth, (weights,)))
    comparisons = [
        Errand(block.queries, plan.search, columns, _compare, (weights, truth))
        for block, truth in zip(blocks, run_errands(job, layout, blocks), strict=True)
    ]
    parts = run_errands(job, layout, comparisons)
    shares, nearest, differs = (
        np.concatenate([getattr(p, name) for p in parts]) for name in vars(parts[0])
    )
    counts = np.bincount(sample.files, minlength=len(sample.file_rows))
    by_file = {
        file: FileRecall(
            target, *interval_of_shares(shares[sample.files == file]), int(counts[file])
        )
        for file in np.flatnonzero(counts >= np.clip(sample.file_rows, 1, _FILE_SAMPLE)).tolist()
    }
    shares, nearest, differs = (column[sample.for_job] for column in (shares, nearest, differs))
    measured, low, high = interval_of_shares(shares)
    recall = Recall(
        target, measured, low, high, len(shares), float(nearest.mean()), None, plan.widened
    )
    return replace(recall, prediction_differs=float(differs.mean()) if weights else None), by_file


def _outcome(matches: Matches, weights: str | None) -> tuple[np.ndarray, np.ndarray]:
    found = matches.neighbors
    shape = len(found.counts), -1
    if weights is None:
        return found.numbers.reshape(shape), np.zeros(shape[0])
    targets = matches.columns["targets"].reshape(shape)
    shares = neighbor_weights(found.distances.reshape(shape), weights)
    predicted = (
        weighted_mean(targets, shares) if targets.dtype.kind == "f" else vote(targets, shares)[0]
    )
    return found.numbers.reshape(shape), predicted


def _keep_truth(folder: str, queries: Queries, matches: Matches, weights: str | None) -> str:
    write_group(
        folder, dict(zip(("numbers", "predicted"), _outcome(matches, weights), strict=True))
    )
    return folder


def _compare(
    folder: str, queries: Queries, matches: Matches, weights: str | None, truth: str
) -> _Compared:
    (numbers, predicted), group = _outcome(matches, weights), Group(truth)
    true_numbers = group.read("numbers")
    both = np.sort(np.hstack([numbers, true_numbers]), axis=1)
    shares = (both[:, 1:] == both[:, :-1]).sum(axis=1) / numbers.shape[1]
    return _Compared(
        shares, numbers[:, 0] == true_numbers[:, 0], predicted != group.read("predicted")
    )
