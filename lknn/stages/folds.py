"""The folds stage deals a dataset's rows to the folds of a cross-validation."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from lknn.index.ranges import Range
from lknn.io import write_result
from lknn.preprocessing.folds import Folds
from lknn.runtime.job import Job
from lknn.runtime.workers import Call
from lknn.store.dataset import DROPPED, Dataset, load_vocabulary, read_folds
from lknn.store.groups import write_range
from lknn.tasks import Task

_RUN_ROWS = 1 << 20


def deal_folds(job: Job, dataset: Dataset, folds: Folds) -> tuple[Range, ...]:
    """Store each row's fold, and return the ranges of that array.

    One task deals them all, so that a class is spread evenly wherever its rows lie.
    """
    return job.run([Task(_deal, dataset, folds)])[0]


def _deal(folder: str, dataset: Dataset, folds: Folds) -> tuple[Range, ...]:
    # A regression's rows are all of the class -1, which is the last.
    sizes = np.zeros(len(load_vocabulary(dataset.vocabulary).classes) + 1, np.int64)
    for run in dataset.runs(_RUN_ROWS):
        np.add.at(sizes, run.classes()[run.kept()], 1)
    turns, ranges = folds.first_turns(sizes), []
    for run in dataset.runs(_RUN_ROWS):
        dealt, kept = np.full(len(run), DROPPED, np.int8), run.kept()
        dealt[kept] = folds.deal(run.classes()[kept], turns, run.start)
        ranges.append(write_range(f"{folder}/{run.start}", {"folds": dealt}))
    return tuple(ranges)


def write_folds(job: Job, dataset: Dataset, dealt: tuple[Range, ...], location: str) -> None:
    """Write each row's fold to a file, so that other tools can be scored on the same folds."""
    job.dispatch([Call(_write_folds, (dataset, dealt, location))])


def _write_folds(dataset: Dataset, dealt: tuple[Range, ...], location: str) -> None:
    def tables() -> Iterator[pa.Table]:
        for run in dataset.runs(_RUN_ROWS):
            folds = read_folds(dealt, run.start, run.stop)
            fold = pa.array(folds, mask=folds < 0)
            yield pa.table({"row": np.arange(run.start, run.stop), "fold": fold})

    write_result(location, pa.schema({"row": pa.int64(), "fold": pa.int64()}), tables())
