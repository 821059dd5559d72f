"""Build each partition's kd-tree and cells."""

from collections.abc import Sequence

import numpy as np

from lknn.config import Preparation
from lknn.errors import LknnError
from lknn.index.cells import arrange, default_cell_rows, keeps_plain_tree
from lknn.runtime import cache
from lknn.runtime.job import Job
from lknn.stages.preprocess import Prepared
from lknn.store.groups import Range, read_ranges
from lknn.store.layout import ROW_ARRAYS, Layout, Partition, load_model, write_partition


def build_trees(
    job: Job,
    partitions: Sequence[tuple[Range, ...]],
    prepared: Prepared,
    vocabulary: str,
    engine: str,
    options: Preparation,
) -> Layout:
    model = load_model(prepared.model)
    cell_rows = options.cell_rows or default_cell_rows(prepared.rows, model.sketch.width)
    plain_tree = keeps_plain_tree(model.metric, model.sketch.row_width, engine)
    parts = [(ranges, prepared.model, cell_rows, plain_tree, options.seed) for ranges in partitions]
    layout = Layout(vocabulary, prepared.model, tuple(job.run(_build_tree, parts)))
    if layout.rows != prepared.rows:
        raise LknnError(f"The trees hold {layout.rows:,} rows of {prepared.rows:,}. This is a bug.")
    return layout


def _build_tree(
    folder: str, ranges: Sequence[Range], stored: str, cell_rows: int, plain_tree: bool, seed: int
) -> Partition:
    cache.clear()
    model, arrays = load_model(stored), read_ranges(ranges, ROW_ARRAYS)
    cells, order = arrange(
        arrays.pop("values"),
        arrays.pop("numbers"),
        model.metric,
        model.sketch,
        cell_rows,
        plain_tree,
        np.random.default_rng(seed),
    )
    return write_partition(folder, cells, {name: array[order] for name, array in arrays.items()})
