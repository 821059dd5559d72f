"""The audit measures the recall that a job delivered, on a sample of its queries."""

from dataclasses import replace

import numpy as np

from lknn.index.planner import Costs
from lknn.index.ranges import ROW_IDS, Range, slice_ranges
from lknn.index.searcher import SearchedBlock, Searcher, SearchTask
from lknn.index.thresholds import Plan
from lknn.learned.calibration import interval_of_shares
from lknn.outputs.predictions import Prediction
from lknn.reports.summary import FileRecall, Recall
from lknn.tasks import Task

_FILE_SAMPLE = 30  # fewer of a file's queries, unless they are all of it, say too little


def audit(
    searcher: Searcher,
    plan: Plan,
    costs: Costs,
    target: float | None,
    prediction: Prediction | None,
) -> tuple[Recall, dict[int, FileRecall]]:
    """Run the job's own search on the audit's sample, and compare it with an exact one.

    Return the job's recall, and that of each file of which the sample holds enough, by the file's
    position.
    """
    sample, columns = plan.audit, prediction.payload if prediction else ()
    assert sample is not None
    exact = searcher.place(replace(costs.exact_search(plan.params.k), radius=plan.params.radius))
    truth = searcher.search(SearchTask(sample.queries, exact, Task(_keep, prediction), columns))
    compare = Task(_compare, prediction, truth)
    task = SearchTask(sample.queries, plan.params, compare, columns, sample.thresholds)
    shares, nearest, differs = map(np.concatenate, zip(*searcher.search(task), strict=True))
    counts = np.bincount(sample.files, minlength=len(sample.file_rows))
    has_truth = ~np.isnan(shares)  # A query with no true neighbour has no recall.
    measured = np.bincount(sample.files[has_truth], minlength=len(counts))
    is_enough = (counts >= np.minimum(sample.file_rows, _FILE_SAMPLE)) & (measured > 0)
    by_file = {
        file: FileRecall(
            target,
            *interval_of_shares(shares[has_truth & (sample.files == file)]),
            int(measured[file]),
        )
        for file in np.flatnonzero(is_enough).tolist()
    }
    if not (for_job := sample.for_job & has_truth).any():
        return Recall(target), by_file
    shares, nearest, differs = (column[for_job] for column in (shares, nearest, differs))
    recall = Recall(target, *interval_of_shares(shares), len(shares), float(nearest.mean()))
    differing = float(differs.mean()) if prediction else None
    return replace(recall, prediction_differs=differing, widened=plan.widened), by_file


def _outcome(block: SearchedBlock, prediction: Prediction | None) -> dict[str, np.ndarray]:
    row_ids = block.table("row_ids")
    predicted = row_ids[:, 0]
    if prediction:
        predicted = prediction.predict(*prediction.weighed(prediction.ballots(block)))
    return {ROW_IDS: row_ids, "predicted": predicted}


def _keep(block: SearchedBlock, prediction: Prediction | None) -> Range:
    return block.index.write(_outcome(block, prediction))


def _compare(
    block: SearchedBlock, prediction: Prediction | None, truth: list[Range]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each query's recall, whether its nearest was found, and if its answer differs."""
    found, first = _outcome(block, prediction), block.task.first
    own = slice_ranges(truth, first, first + len(block.task.queries))
    true = block.index.read(own, list(found))
    both = np.sort(np.hstack([found[ROW_IDS], true[ROW_IDS]]), axis=1)
    hits = ((both[:, 1:] == both[:, :-1]) & (both[:, 1:] >= 0)).sum(axis=1)
    counts = (true[ROW_IDS] >= 0).sum(axis=1)
    shares = hits / np.where(counts > 0, counts, np.nan)
    nearest_found = found[ROW_IDS][:, 0] == true[ROW_IDS][:, 0]
    return shares, nearest_found, found["predicted"] != true["predicted"]
