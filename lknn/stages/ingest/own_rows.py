"""A self-join's queries are the index's own rows, put back in the order that they were given in."""

import itertools
from collections.abc import Sequence

import numpy as np

from lknn.index.queries import RangeQueries
from lknn.index.ranges import ROW_IDS, Range
from lknn.runtime import cache
from lknn.runtime.job import Job
from lknn.store.groups import read_ranges, write_range
from lknn.store.manifest import Manifest
from lknn.store.shuffle import Spool, bucket_ranges, spool
from lknn.tasks import Task
from lknn.threads import chunks, map_in_threads

_ARRAYS = ("values", ROW_IDS, "ids")
_RUN_BYTES = 16 << 20


def rows_in_order(job: Job, manifest: Manifest) -> RangeQueries:
    """Shuffle the rows into buckets of consecutive row ids, and sort each bucket."""
    layout, given = manifest.layout, sum(source.rows for source in manifest.sources)
    size = max(partition.rows for partition in layout.partitions)
    buckets = [layout.ranges]
    if len(layout.partitions) > 1:
        tasks = [Task(_spool_partition, r, size, -(-given // size)) for r in layout.ranges]
        buckets = bucket_ranges(job.run(tasks))
    runs = job.run([Task(_sort, bucket) for bucket in buckets])
    return RangeQueries(tuple(itertools.chain(*runs)), own_rows=True)


def _spool_partition(folder: str, whole: Range, size: int, buckets: int) -> Spool:
    cache.clear()
    arrays = read_ranges([whole], _ARRAYS, mapped=["values"])
    return spool(folder, arrays, arrays[ROW_IDS] // size, buckets)


def _sort(folder: str, ranges: Sequence[Range]) -> list[Range]:
    """Store a bucket's rows in the order of their row ids, a run of them at a time."""
    arrays = read_ranges(ranges, _ARRAYS, mapped=["values"])
    order = np.argsort(arrays[ROW_IDS])

    def store(run: slice) -> Range:
        return write_range(f"{folder}/{run.start}", {n: a[order[run]] for n, a in arrays.items()})

    return map_in_threads(store, chunks(len(order), _RUN_BYTES // arrays["values"][0].nbytes + 1))
