"""Balanced class weights follow from the rows that an index has now, so each job counts them."""

from typing import NamedTuple

import numpy as np

from lknn.runtime.job import Job
from lknn.store.dataset import load_vocabulary
from lknn.store.groups import write_range
from lknn.store.layout import Layout
from lknn.store.stored_rows import read_live_rows
from lknn.tasks import Task


class Balance(NamedTuple):
    weights: str  # see `Prediction.class_weights`
    unevenness: float  # the rows of the commonest class over those of the rarest


def balance_classes(job: Job, layout: Layout) -> Balance:
    """Store weights under which every class of an index weighs the same in all."""
    return job.run([Task(_balance, layout)])[0]


def _balance(folder: str, layout: Layout) -> Balance:
    counts = np.zeros(len(load_vocabulary(layout.vocabulary).classes), np.int64)
    for partition in layout.partitions:
        classes = read_live_rows(layout, partition, ["targets"])["targets"]
        counts += np.bincount(classes, minlength=len(counts))
    present = counts[counts > 0]
    weights = present.mean() / np.maximum(counts, 1)
    return Balance(
        write_range(folder, {"weights": weights}).location, present.max() / present.min()
    )
