"""Put an index's rows back in their given order, to be the queries of a self-join."""

from collections.abc import Sequence

import numpy as np

from lknn.runtime import cache
from lknn.runtime.job import Job
from lknn.stages.queries import StoredQueries
from lknn.stages.shuffle import Spool, bucket_ranges, spool
from lknn.store.groups import Range, read_ranges, write_group
from lknn.store.manifest import Manifest

_ARRAYS = ("values", "numbers", "ids")


def rows_in_order(job: Job, manifest: Manifest) -> StoredQueries:
    layout, given = manifest.layout, sum(source.rows for source in manifest.sources)
    size = max(partition.rows for partition in layout.partitions)
    spools = job.run(
        _spool_partition, [(whole, size, -(-given // size)) for whole in layout.ranges]
    )
    return StoredQueries(tuple(job.run(_sort, [(ranges,) for ranges in bucket_ranges(spools)])))


def _spool_partition(folder: str, whole: Range, size: int, buckets: int) -> Spool:
    cache.clear()
    arrays = read_ranges([whole], _ARRAYS)
    return spool(folder, arrays, arrays["numbers"] // size, buckets)


def _sort(folder: str, ranges: Sequence[Range]) -> Range:
    arrays = read_ranges(ranges, _ARRAYS)
    order = np.argsort(arrays["numbers"])
    write_group(folder, {name: array[order] for name, array in arrays.items()})
    return Range(folder, 0, len(order))
