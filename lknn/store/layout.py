"""These types locate an index's parts, so that each task can load just those that it needs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from lknn import paths
from lknn.index.cells import Cells, may_use_tree
from lknn.index.encoder import Encoder
from lknn.index.ranges import HOSTS, Range
from lknn.index.shard import Shard
from lknn.io.records import CARRIED
from lknn.kernels.columns import column_ranges
from lknn.learned.hosting import HostingRouter
from lknn.learned.linear import CellShapes
from lknn.learned.router import Router
from lknn.store.codec import load
from lknn.store.coded_text import coded_arrays
from lknn.store.codes import as_stored
from lknn.store.groups import Group, write_group
from lknn.store.row_ids import UNCHANGED, Numbering


@dataclass(frozen=True)
class Partition:
    """A partition is a group with the rows' arrays in cell order, and a summary of each cell."""

    location: str
    rows: int
    cells: int
    bytes: int
    segment: int = 0  # The first has the router's cells, and a later one the rows added since.
    # A partition never changes, so these say what later versions make of it; see `stored_rows`.
    numbering: Numbering = UNCHANGED
    deleted: str | None = None  # a `RowSet` of positions
    deleted_rows: int = 0
    vocabulary: str | None = None  # which its codes are of, if that is not the layout's
    tags: str | None = None  # a group in a job's scratch space, with the tags of its filter

    @property
    def has_tags(self) -> bool:
        return bool(self.deleted or self.tags)

    @property
    def whole(self) -> Range:
        return Range(self.location, 0, self.rows)


@dataclass(frozen=True)
class Layout:
    """A layout lists where an index's vocabulary, encoder, partitions and router are stored."""

    vocabulary: str
    encoder: str
    payload: tuple[str, ...]  # the arrays that each row has beside its values and its row id
    partitions: tuple[Partition, ...]
    router: str | None = None

    @property
    def rows(self) -> int:
        """Count the rows that are not deleted."""
        return sum(partition.rows - partition.deleted_rows for partition in self.partitions)

    @property
    def deleted_rows(self) -> int:
        return sum(partition.deleted_rows for partition in self.partitions)

    @property
    def segments(self) -> int:
        return len({partition.segment for partition in self.partitions})

    @property
    def is_compact(self) -> bool:
        return self.segments == 1 and not self.deleted_rows

    @property
    def has_tags(self) -> bool:
        return any(partition.has_tags for partition in self.partitions)

    def only(self, partition: Partition) -> "Layout":
        """Return a layout of one partition, for a task that needs no others."""
        return replace(self, partitions=(partition,), router=None)

    @property
    def partition_cells(self) -> np.ndarray:
        """Return each partition's first cell, followed by the total number of cells."""
        return np.cumsum([0, *(partition.cells for partition in self.partitions)])

    @property
    def ranges(self) -> tuple[Range, ...]:
        return tuple(partition.whole for partition in self.partitions)


# Parts never change once written, so a location is a safe key for a cache.
@functools.lru_cache(maxsize=4)
def load_encoder(location: str) -> Encoder:
    return load(location, Encoder)


@functools.lru_cache(maxsize=2)
def load_router(location: str) -> Router:
    return load(location, Router)


@functools.lru_cache(maxsize=2)
def load_hosting_router(location: str, partitions: tuple[Partition, ...]) -> Router:
    """Load a router, and have it reach any partitions that come after those whose cells it has."""
    router, firsts = load_router(location), np.cumsum([0, *(part.cells for part in partitions)])
    later = partitions[firsts.searchsorted(router.cells) :]
    return HostingRouter.of(router, load_hosts(later)) if later else router


def load_hosts(partitions: Sequence[Partition]) -> np.ndarray:
    return np.concatenate([Group(partition.location).read(HOSTS) for partition in partitions])


def write_partition(location: str, cells: Cells, encoder: Encoder) -> Partition:
    """Store the cells' rows and codes, each cell's start and shape, and the rows' bounding box.

    That uses the cells up: their arrays must not be read afterwards.
    """
    arrays = cells.arrays
    for name in [name for name in arrays if name.startswith(CARRIED)]:
        arrays |= coded_arrays(name, pa.array(arrays[name], pa.string()))
    if HOSTS in arrays:
        arrays[HOSTS] = arrays[HOSTS][cells.starts[:-1]]
    texts = (column for column in arrays.values() if column.dtype.kind == "T")
    size = sum(array.nbytes for array in arrays.values())
    size += sum(int(np.strings.str_len(column).sum()) for column in texts)
    centroids, _, spreads = cells.shapes
    summaries = {"cell_starts": cells.starts, "centroids": centroids, "spreads": spreads}
    if not encoder.metric.is_sparse:
        summaries["box"] = np.array(column_ranges(cells.values)[:2], cells.values.dtype)
    codes, value = dict[str, np.ndarray](), None
    # Rows on S3 cannot be mapped, and those that a kd-tree may search are read whole anyway. The
    # blocks of a discrete distance are no smaller than its rows, and are quickly made.
    is_read_whole = paths.is_remote(location) or may_use_tree(encoder.metric, cells.values.shape[1])
    if not (is_read_whole or encoder.metric.is_discrete or encoder.metric.is_sparse):
        codes, value = as_stored(Shard(encoder.metric, encoder.projection, cells))
    write_group(location, codes | arrays | summaries, value, spend=True)
    return Partition(location, len(cells.values), len(centroids), size)


def load_cell_shapes(partitions: Sequence[Partition]) -> CellShapes:
    """Read the centroid, size and spread of every cell of some partitions."""

    def read(group: Group) -> CellShapes:
        sizes = np.diff(group.read("cell_starts"))
        # Format 1 has no spreads. If they are all equal, a router makes no use of them.
        spreads = group.read("spreads") if "spreads" in group.arrays else np.ones(len(sizes))
        return CellShapes(group.read("centroids"), sizes, spreads)

    return CellShapes.joined([read(Group(partition.location)) for partition in partitions])


@functools.lru_cache(maxsize=1)
def load_boxes(partitions: tuple[Partition, ...]) -> np.ndarray:
    """Return each column's lowest and highest value, in the shape (partitions, 2, width)."""
    return np.array([Group(partition.location).read("box") for partition in partitions], np.float64)
