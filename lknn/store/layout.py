"""A searchable index as tasks carry it: the locations of its parts, and loading them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lknn.core.metrics import Metric, Narrow, make_metric
from lknn.core.sketch import Sketch
from lknn.core.transform import Transform
from lknn.index.cells import Cells
from lknn.index.planner import Planner
from lknn.index.shard import Shard
from lknn.learned.router import Router
from lknn.store.codec import load
from lknn.store.groups import Group, Range, read_ranges, write_group

ROW_ARRAYS = ("values", "numbers", "targets", "ids")


@dataclass(frozen=True)
class Model:
    """All that turns a file's row into a query."""

    transform: Transform
    metric_name: str
    p: float
    narrow: Narrow
    sketch: Sketch

    @property
    def metric(self) -> Metric:
        return make_metric(self.metric_name, self.p, self.narrow)


@dataclass(frozen=True)
class Partition:
    location: str
    rows: int
    cells: int
    bytes: int


@dataclass(frozen=True)
class Layout:
    vocabulary: str
    model: str
    partitions: tuple[Partition, ...]
    router: str | None = None

    @property
    def rows(self) -> int:
        return sum(partition.rows for partition in self.partitions)

    @property
    def partition_cells(self) -> np.ndarray:
        return np.cumsum([0, *(partition.cells for partition in self.partitions)])

    @property
    def ranges(self) -> tuple[Range, ...]:
        return tuple(Range(partition.location, 0, partition.rows) for partition in self.partitions)

    @property
    def planner(self) -> Planner:
        model, cells = load_model(self.model), int(self.partition_cells[-1])
        return Planner(model.metric, model.sketch.row_width, model.sketch.width, self.rows, cells)


@dataclass(frozen=True)
class Loaded:
    """A shard, and what its rows are known by: their classes or targets, and their ids."""

    shard: Shard
    targets: np.ndarray | None
    ids: np.ndarray | None


# Parts never change once written, so a location is a safe key for a cache.
@functools.lru_cache(maxsize=4)
def load_model(location: str) -> Model:
    return load(location, Model)


@functools.lru_cache(maxsize=2)
def load_router(location: str) -> Router:
    return load(location, Router)


def write_partition(location: str, cells: Cells, extras: dict[str, np.ndarray]) -> Partition:
    arrays = {"values": cells.values, "numbers": cells.numbers, **extras}
    size = sum(array.nbytes for array in arrays.values())
    if "ids" in extras:
        size += int(np.strings.str_len(extras["ids"]).sum())
    box = np.array([cells.values.min(axis=0), cells.values.max(axis=0)])
    write_group(
        location, arrays | {"cell_starts": cells.starts, "centroids": cells.centroids, "box": box}
    )
    return Partition(location, len(cells.values), len(cells.centroids), size)


def load_cell_summaries(partitions: Sequence[Partition]) -> tuple[np.ndarray, np.ndarray]:
    """Every cell's centroid and size."""
    groups = [Group(partition.location) for partition in partitions]
    sizes = np.concatenate([np.diff(group.read("cell_starts")) for group in groups])
    return np.concatenate([group.read("centroids") for group in groups]), sizes


@functools.lru_cache(maxsize=1)
def load_boxes(partitions: tuple[Partition, ...]) -> np.ndarray:
    """(partitions, 2, width): the lowest and the highest value of each column."""
    return np.array([Group(partition.location).read("box") for partition in partitions], np.float64)


def load_shard(layout: Layout, first: int, last: int) -> Loaded:
    arrays, model = read_ranges(layout.ranges[first:last], ROW_ARRAYS), load_model(layout.model)
    centroids, sizes = load_cell_summaries(layout.partitions[first:last])
    cells = Cells(arrays["values"], arrays["numbers"], np.r_[0, np.cumsum(sizes)], centroids)
    partition_cells = layout.partition_cells[first : last + 1].tolist()
    shard = Shard(model.metric, model.sketch, cells, partition_cells)
    return Loaded(shard, arrays.get("targets"), arrays.get("ids"))
