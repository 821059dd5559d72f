"""The partition stage encodes the rows, and shuffles them into partitions that fit a worker."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lknn import paths
from lknn.config import Preparation
from lknn.errors import InputError
from lknn.index import partitioning
from lknn.index.encoder import Encoder
from lknn.index.engines import ENGINES
from lknn.index.ranges import ROW_IDS, Range
from lknn.io.records import CARRIED
from lknn.limits import MAX_PARTITIONS
from lknn.preprocessing.splits import Splits
from lknn.runtime import cache
from lknn.runtime.budget import Budget
from lknn.runtime.job import Job
from lknn.search.queries import stored_arrays
from lknn.stages.preprocess import Prepared
from lknn.store.codec import load
from lknn.store.dataset import DROPPED, Dataset, Fold
from lknn.store.groups import write_range
from lknn.store.layout import load_encoder
from lknn.store.shuffle import Spool, bucket_ranges, spool
from lknn.tasks import Task

_RUN_BYTES, _SHARE_BYTES = 24 << 20, 5 << 20
_READ_AGAIN = 6  # up to this many partitions
_UNEVENNESS = 1.2  # of partitions cut from a sample


def partition_sizes(
    budget: Budget, rows: int, row_bytes: int, code_bytes: float, projected_width: int, texts: int
) -> tuple[int, int]:
    """Return the number of rows that a partition has by default, and the most that it may have."""
    # Building a tree holds the rows twice, or later once with their codes. It also has their
    # projection, some arrays of positions, and each of the `texts` columns.
    building = row_bytes + max(row_bytes, code_bytes) + 4 * projected_width + 64 + 128 * texts
    fitting = max(int(0.8 * budget.task / building / _UNEVENNESS), 1)
    return min(fitting, partitioning.default_partition_rows(rows)), fitting


def plan_partitions(
    job: Job,
    encoder: Encoder,
    row_bytes: int,
    total: int,
    payload: Sequence[str],
    options: Preparation,
) -> tuple[int, int]:
    """Return how many partitions some rows need, and how many rows a task should shuffle."""
    code_bytes = ENGINES["scan"].row_bytes(encoder.metric, encoder.projection)
    texts = sum(name == "ids" or name.startswith(CARRIED) for name in payload)
    usual, fitting = partition_sizes(
        job.budget, total, row_bytes, code_bytes, encoder.projection.width, texts
    )
    rows = min(options.partition_rows or usual, total)
    count = -(-total // rows)
    if rows > fitting * _UNEVENNESS:
        raise InputError(
            f"A partition of {rows:,} rows does not fit a worker. Use --partition-rows {fitting} "
            "or fewer, or raise --memory."
        )
    require_few_partitions(count)
    # Small runs reuse their memory, but each must give every partition a few chunks' worth.
    wanted = min(max(_RUN_BYTES, count * _SHARE_BYTES) // row_bytes, partitioning.USUAL_ROWS)
    return count, min(fitting * 2 // 3 + 1, wanted)


def require_few_partitions(count: int) -> None:
    if count > MAX_PARTITIONS:
        raise InputError(
            f"{count:,} partitions are more than the limit of {MAX_PARTITIONS:,}. "
            "Raise --partition-rows or --memory."
        )


def partition(
    job: Job, prepared: Prepared, engine: str, options: Preparation
) -> Sequence[tuple[Range, ...] | Dataset]:
    """Shuffle the rows, and return for each partition the ranges that hold its rows.

    If there are few partitions the rows stay where they are, and each is a view of the dataset.
    Reading all the rows once for each partition then costs less than writing them once.
    """
    dataset = prepared.dataset
    encoder, sample = load_encoder(prepared.encoder), prepared.sample
    count, run_rows = plan_partitions(
        job, encoder, sample[0].nbytes, prepared.rows, prepared.payload, options
    )
    if count == 1:
        return [dataset]
    splits = job.keep(partitioning.fit_partitions(encoder, sample, prepared.row_ids, count, engine))
    runs = dataset.runs(run_rows)
    if count <= _READ_AGAIN and not paths.is_remote(job.workspace):
        dealt, sizes = zip(
            *job.run([Task(_deal, run, prepared.encoder, splits) for run in runs]), strict=True
        )
        held = np.flatnonzero(np.sum(sizes, axis=0)).tolist()
        return [replace(dataset, fold=Fold(dealt, number, inside=True)) for number in held]
    tasks = [Task(_spool_run, run, prepared.encoder, splits, prepared.payload) for run in runs]
    return bucket_ranges(job.run(tasks))


def _deal(
    folder: str, run: Dataset, stored_encoder: str, stored_splits: str
) -> tuple[Range, np.ndarray]:
    """Store each row's partition as if it were its fold. Also count each partition's rows."""
    cache.clear()
    encoder, splits, kept = load_encoder(stored_encoder), load(stored_splits, Splits), run.kept()
    arrays, dealt = stored_arrays(run, encoder, ()), np.full(len(run), DROPPED, np.int8)
    dealt[kept] = partitioning.assign(encoder, splits, arrays["values"], arrays[ROW_IDS])
    return write_range(folder, {"folds": dealt}), np.bincount(
        dealt[kept], minlength=splits.partitions
    )


def _spool_run(
    folder: str, run: Dataset, stored_encoder: str, stored_splits: str, payload: tuple[str, ...]
) -> Spool:
    """Encode some consecutive rows, and store them sorted by partition."""
    cache.clear()  # An earlier job's index would take this task's memory.
    encoder = load_encoder(stored_encoder)
    return spool_by_partition(folder, stored_arrays(run, encoder, payload), encoder, stored_splits)


def spool_by_partition(
    folder: str, arrays: dict[str, np.ndarray], encoder: Encoder, stored_splits: str
) -> Spool:
    splits = load(stored_splits, Splits)
    partition_of = partitioning.assign(encoder, splits, arrays["values"], arrays[ROW_IDS])
    return spool(folder, arrays, partition_of, splits.partitions)
