"""The folds stage deals a dataset's rows to the folds of a cross-validation."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from lknn.errors import InputError
from lknn.index.ranges import Range
from lknn.io import Schema, write_result
from lknn.preprocessing.folds import Folds
from lknn.runtime.job import Job
from lknn.runtime.workers import Call
from lknn.search.filters import hash_texts
from lknn.store.dataset import DROPPED, Dataset, load_vocabulary, read_folds
from lknn.store.groups import write_range
from lknn.tasks import Task

_RUN_ROWS, _BUCKETS = 1 << 20, 1 << 18


def deal_folds(job: Job, dataset: Dataset, folds: Folds, schema: Schema) -> tuple[Range, ...]:
    """Store each row's fold, and return the ranges of that array.

    One task deals them all, so that a class is spread evenly wherever its rows lie.
    """
    if schema.group:
        return job.run([Task(_deal_groups, dataset, folds, schema.array_of(schema.group))])[0]
    return job.run([Task(_deal, dataset, folds)])[0]


def group_hashes(dataset: Dataset, array: str) -> np.ndarray:
    """Return a number for each row that stands for its value in a carried column."""
    codes, names = dataset.carried(array)
    return hash_texts(pa.array(names, pa.string()))[codes]


def _deal_groups(folder: str, dataset: Dataset, folds: Folds, array: str) -> tuple[Range, ...]:
    """Deal whole groups. Those whose hashes share a bucket go together, which bounds the memory."""
    sizes, classes = np.zeros(_BUCKETS, np.int64), np.zeros(_BUCKETS, np.int32)
    for run in dataset.runs(_RUN_ROWS):
        buckets = (group_hashes(run, array) % _BUCKETS).astype(np.int64)[kept := run.kept()]
        sizes += np.bincount(buckets, minlength=_BUCKETS)
        classes[buckets] = run.classes()[kept]
    if len(used := np.flatnonzero(sizes)) < (needed := max(folds.count, 2)):
        raise InputError(
            f"--group: {needed} folds need as many groups, and there are {len(used)}. "
            "Run `lknn tune` with fewer --folds, or give -k a number."
        )
    fold_of, ranges = np.zeros(_BUCKETS, np.int8), []
    fold_of[used] = folds.deal_groups(sizes[used], classes[used])
    for run in dataset.runs(_RUN_ROWS):
        dealt = np.where(run.kept(), fold_of[group_hashes(run, array) % _BUCKETS], DROPPED)
        ranges.append(write_range(f"{folder}/{run.start}", {"folds": dealt}))
    return tuple(ranges)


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
