"""A self-join's queries are the index's own rows, put back in the order that they were given in."""

import itertools
from collections.abc import Sequence

import numpy as np

from lknn.index.queries import RangeQueries
from lknn.index.ranges import ROW_IDS, TAGS, TRAINED, Range
from lknn.runtime import cache
from lknn.runtime.job import Job
from lknn.search.filters import Filter
from lknn.store.groups import read_ranges, write_range
from lknn.store.layout import Layout
from lknn.store.manifest import Manifest
from lknn.store.shuffle import Spool, bucket_ranges, spool
from lknn.store.stored_rows import read_deleted, read_live_rows
from lknn.tasks import Task
from lknn.threads import chunks, map_in_threads

_ARRAYS = ("values", ROW_IDS, "ids", TAGS, "targets", TRAINED)
_RUN_BYTES = 16 << 20


def rows_in_order(job: Job, manifest: Manifest, wanted: Filter | None) -> RangeQueries:
    """Shuffle the rows into buckets of consecutive row ids, and sort each bucket."""
    layout, given = manifest.layout, sum(source.rows for source in manifest.sources)
    size = max(partition.rows for partition in layout.partitions)
    if len(layout.partitions) == 1:
        runs = job.run([Task(_sort_partition, layout, wanted)])
    else:
        each = (layout.only(partition) for partition in layout.partitions)
        spools = job.run(
            [Task(_spool_partition, one, wanted, size, -(-given // size)) for one in each]
        )
        runs = job.run([Task(_sort_bucket, bucket) for bucket in bucket_ranges(spools)])
    return RangeQueries(tuple(itertools.chain(*runs)), own_rows=True)


def _read(layout: Layout, wanted: Filter | None) -> dict[str, np.ndarray]:
    """Read the rows of a layout's one partition, with the tags that they have as queries."""
    (partition,) = layout.partitions
    arrays = read_live_rows(layout, partition, _ARRAYS)
    if wanted and wanted.compared:
        arrays[TAGS] = wanted.own_tags(layout, partition)[~read_deleted(partition)]
    return arrays


def _spool_partition(
    folder: str, layout: Layout, wanted: Filter | None, size: int, buckets: int
) -> Spool:
    cache.clear()
    arrays = _read(layout, wanted)
    return spool(folder, arrays, arrays[ROW_IDS] // size, buckets)


def _sort_partition(folder: str, layout: Layout, wanted: Filter | None) -> list[Range]:
    return _sort(folder, _read(layout, wanted))


def _sort_bucket(folder: str, ranges: Sequence[Range]) -> list[Range]:
    return _sort(folder, read_ranges(ranges, _ARRAYS, mapped=["values"]))


def _sort(folder: str, arrays: dict[str, np.ndarray]) -> list[Range]:
    """Store some rows in the order of their row ids, a run of them at a time."""
    order = np.argsort(arrays[ROW_IDS])

    def store(run: slice) -> Range:
        return write_range(f"{folder}/{run.start}", {n: a[order[run]] for n, a in arrays.items()})

    run_rows = _RUN_BYTES * len(order) // arrays["values"].nbytes + 1
    return map_in_threads(store, chunks(len(order), run_rows))
