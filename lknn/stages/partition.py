"""Cut the rows into partitions that each fit a worker."""

import numpy as np

from lknn.config import Preparation
from lknn.core.splits import Splits, fit_splits
from lknn.errors import InputError
from lknn.formats import Schema
from lknn.index.cells import suits_tree
from lknn.limits import MAX_PARTITIONS
from lknn.runtime import cache
from lknn.runtime.budget import Budget
from lknn.runtime.job import Job
from lknn.stages.preprocess import Prepared
from lknn.stages.queries import encode_dataset
from lknn.stages.shuffle import Spool, bucket_ranges, spool
from lknn.store.codec import load
from lknn.store.dataset import Dataset
from lknn.store.groups import Range
from lknn.store.layout import load_model

# Cells are more compact in few partitions, but trees are built in parallel in many.
_USUAL_ROWS = 1 << 20
_USUAL_PARTITIONS = 256
_UNEVENNESS = 1.2  # of partitions cut from a sample


def partition_sizes(
    budget: Budget, rows: int, row_bytes: int, sketch_width: int, ids: bool
) -> tuple[int, int]:
    """The rows that a partition has by default, and the most that it may."""
    # Building a tree holds the rows twice, their sketch, and some arrays of positions.
    building = 2 * row_bytes + 4 * sketch_width + 64 + (128 if ids else 0)
    fitting = max(int(0.8 * budget.task / building / _UNEVENNESS), 1)
    return min(fitting, max(_USUAL_ROWS, rows // _USUAL_PARTITIONS)), fitting


def partition(
    job: Job,
    dataset: Dataset,
    prepared: Prepared,
    schema: Schema,
    engine: str,
    options: Preparation,
) -> list[tuple[Range, ...]]:
    """Gives the ranges that hold each partition's rows."""
    model, sample = load_model(prepared.model), prepared.sample
    sizes = sample[0].nbytes, model.sketch.width, schema.id is not None
    usual, fitting = partition_sizes(job.budget, prepared.rows, *sizes)
    rows = min(options.partition_rows or usual, prepared.rows)
    count = -(-prepared.rows // rows)
    if rows > fitting * _UNEVENNESS:
        raise InputError(
            f"A partition of {rows:,} rows does not fit a worker. Use --partition-rows {fitting} "
            "or fewer, or raise --memory."
        )
    if count > MAX_PARTITIONS:
        raise InputError(
            f"{count:,} partitions of {rows:,} rows are more than the limit of "
            f"{MAX_PARTITIONS:,}. Raise --partition-rows or --memory."
        )
    along_axes = suits_tree(model.metric, sample.shape[1], engine)
    points = model.sketch.points(model.metric, sample)
    splits = fit_splits(points, prepared.sample_numbers, min(count, len(sample)), along_axes)
    stored = job.keep(splits)
    runs = dataset.runs(min(fitting * 2 // 3 + 1, max(_USUAL_ROWS // 4, rows)))
    return bucket_ranges(
        job.run(_spool_run, [(run, prepared.model, stored, schema) for run in runs])
    )


def _spool_run(
    folder: str, run: Dataset, stored_model: str, stored_splits: str, schema: Schema
) -> Spool:
    cache.clear()  # an earlier job's index would take this task's memory
    model, splits, kept = load_model(stored_model), load(stored_splits, Splits), run.kept()
    values = encode_dataset(run, model, as_rows=True)
    arrays = {"values": values, "numbers": run.start + np.flatnonzero(kept)}
    if schema.label is not None:
        arrays["targets"] = run.classes()[kept]
    if schema.target is not None:
        arrays["targets"] = run.column("targets", np.nan)[kept]
    if schema.id is not None:
        arrays["ids"] = run.column("ids", "")[kept]
    partition_of = np.zeros(len(values), np.int64)
    if splits.partitions > 1:
        for start in range(0, len(values), 1 << 15):
            some = slice(start, start + (1 << 15))
            points = model.sketch.points(model.metric, values[some])
            partition_of[some] = splits.assign(points, arrays["numbers"][some])
    return spool(folder, arrays, partition_of, splits.partitions)
