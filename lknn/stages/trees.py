"""The trees stage arranges each partition's rows into cells, and into a kd-tree's order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from lknn.config import Preparation
from lknn.errors import LknnError
from lknn.index.cells import default_cell_rows, make_cells
from lknn.index.ranges import HOSTS, ROW_IDS, Range
from lknn.runtime import cache
from lknn.runtime.job import Job
from lknn.search.queries import stored_arrays
from lknn.store.dataset import Dataset
from lknn.store.groups import read_ranges
from lknn.store.layout import Layout, Partition, load_encoder, write_partition
from lknn.tasks import Task


class Readable(Protocol):
    """These are a partition's rows, which are yet to be read from wherever they lie."""

    def read(self) -> dict[str, np.ndarray]: ...


PartitionRows = Sequence[Range] | Dataset | Readable


def build_trees(
    job: Job,
    partitions: Sequence[PartitionRows],
    layout: Layout,
    rows: int,
    engine: str,
    options: Preparation,
) -> Layout:
    """Store each partition in cell order, and return the layout with them as a further segment.

    `rows` is how many they hold. The first segment is added to a layout that has no partitions.
    """
    width, total = load_encoder(layout.encoder).projection.width, layout.rows + rows
    cell_rows = options.cell_rows or default_cell_rows(total, width)
    settings = layout.payload, layout.encoder, cell_rows, engine, options.seed
    built = job.run([Task(_build_tree, own, *settings) for own in partitions])
    segment = tuple(replace(partition, segment=layout.segments) for partition in built)
    layout = replace(layout, partitions=layout.partitions + segment)
    if layout.rows != total:
        raise LknnError(f"The trees hold {layout.rows:,} rows of {total:,}. This is a bug.")
    return layout


def _build_tree(
    folder: str,
    rows: PartitionRows,
    payload: tuple[str, ...],
    encoder: str,
    cell_rows: int,
    engine: str,
    seed: int,
) -> Partition:
    cache.clear()
    if isinstance(rows, Dataset):
        arrays = stored_arrays(rows, load_encoder(encoder), payload)
    elif isinstance(rows, Sequence):
        arrays = read_ranges(rows, ("values", ROW_IDS, HOSTS, *payload))
    else:
        arrays = rows.read()
    cells = make_cells(arrays, load_encoder(encoder), cell_rows, engine, seed, in_place=True)
    return write_partition(folder, cells, load_encoder(encoder))
