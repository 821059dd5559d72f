"""A self-join's queries are the index's own rows, put back in the order that they were given in."""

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

_ARRAYS = ("values", ROW_IDS, "ids")


def rows_in_order(job: Job, manifest: Manifest) -> RangeQueries:
    """Shuffle the rows into buckets of consecutive row ids, and sort each bucket."""
    layout, given = manifest.layout, sum(source.rows for source in manifest.sources)
    size = max(partition.rows for partition in layout.partitions)
    buckets = [layout.ranges]
    if len(layout.partitions) > 1:
        tasks = [Task(_spool_partition, r, size, -(-given // size)) for r in layout.ranges]
        buckets = bucket_ranges(job.run(tasks))
    ranges = job.run([Task(_sort, bucket) for bucket in buckets])
    return RangeQueries(tuple(ranges), own_rows=True)


def _spool_partition(folder: str, whole: Range, size: int, buckets: int) -> Spool:
    cache.clear()
    arrays = read_ranges([whole], _ARRAYS)
    return spool(folder, arrays, arrays[ROW_IDS] // size, buckets)


def _sort(folder: str, ranges: Sequence[Range]) -> Range:
    arrays = read_ranges(ranges, _ARRAYS)
    order = np.argsort(arrays[ROW_IDS])
    return write_range(folder, {name: array[order] for name, array in arrays.items()})
