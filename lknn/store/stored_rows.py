"""These functions read a partition's rows as the version that lists it has them.

That is with their present row ids and vocabulary, and with the deleted ones marked or left out.
"""

import functools
from collections.abc import Sequence

import numpy as np

from lknn.index.ranges import ROW_IDS, TAGS, Range
from lknn.io.records import CARRIED
from lknn.kernels.tags import HIDDEN
from lknn.store.coded_text import decoded
from lknn.store.dataset import load_vocabulary, recode
from lknn.store.groups import Group, read_ranges
from lknn.store.layout import Layout, Partition
from lknn.store.row_ids import load_row_set


def read_rows(
    layout: Layout,
    partition: Partition,
    names: Sequence[str],
    start: int = 0,
    stop: int | None = None,
) -> dict[str, np.ndarray]:
    """Read rows `start:stop`, deleted or not, of those of the named arrays that a partition has."""
    some = Range(partition.location, start, partition.rows if stop is None else stop)
    arrays = read_ranges([some], names, mapped=["values"])
    if ROW_IDS in arrays:
        arrays[ROW_IDS] = partition.numbering.apply(arrays[ROW_IDS])
    for name in [name for name in arrays if name.startswith(CARRIED)]:
        arrays[name] = decoded(arrays[name], Group(partition.location).read(f"{name}.names"))
    if partition.vocabulary:
        classes, *categories = _recodings(partition.vocabulary, layout.vocabulary)
        if "targets" in arrays and arrays["targets"].dtype.kind == "i":
            arrays["targets"] = classes[arrays["targets"]]
        for at, codes in enumerate(categories if "categories" in arrays else ()):
            arrays["categories"][:, at] = codes[arrays["categories"][:, at]]
    return arrays


def read_live_rows(
    layout: Layout,
    partition: Partition,
    names: Sequence[str],
    start: int = 0,
    stop: int | None = None,
) -> dict[str, np.ndarray]:
    """Do as `read_rows` does, but leave the deleted rows out."""
    arrays = read_rows(layout, partition, names, start, stop)
    if not partition.deleted:
        return arrays
    live = ~read_deleted(partition)[start:stop]
    return {name: array[live] for name, array in arrays.items()}


def read_deleted(partition: Partition) -> np.ndarray:
    """Return a mask of a partition's deleted rows."""
    bits = load_row_set(partition.deleted).bits
    return np.unpackbits(bits, count=partition.rows, bitorder="little").view(bool)


def read_tags(partitions: Sequence[Partition]) -> np.ndarray:
    """Return the tags of some partitions' rows: a filter's, or else those that hide the deleted."""
    if partitions[0].tags:
        return read_ranges([Range(p.tags or "", 0, p.rows) for p in partitions], [TAGS])[TAGS]
    deleted = np.concatenate([read_deleted(partition) for partition in partitions])
    return np.multiply(deleted, HIDDEN, dtype=np.int64)[:, None]


@functools.lru_cache(maxsize=8)
def _recodings(old: str, new: str) -> list[np.ndarray]:
    """Map the codes of one vocabulary's classes, and of each column's categories, to another's."""
    earlier, later = load_vocabulary(old), load_vocabulary(new)
    return list(map(recode, earlier.lists, (later.classes, *later.categories)))
