"""The trees stage arranges each partition's rows into cells, and into a kd-tree's order."""

from collections.abc import Sequence

from lknn.config import Preparation
from lknn.errors import LknnError
from lknn.index.cells import default_cell_rows, make_cells
from lknn.index.ranges import ROW_IDS, Range
from lknn.runtime import cache
from lknn.runtime.job import Job
from lknn.search.queries import stored_arrays
from lknn.stages.preprocess import Prepared
from lknn.store.dataset import Dataset
from lknn.store.groups import read_ranges
from lknn.store.layout import Layout, Partition, load_encoder, write_partition
from lknn.tasks import Task


def build_trees(
    job: Job,
    partitions: Sequence[tuple[Range, ...] | Dataset],
    prepared: Prepared,
    engine: str,
    options: Preparation,
) -> Layout:
    """Store each partition in cell order, and return the layout of the index that they make."""
    vocabulary, payload = prepared.dataset.vocabulary, prepared.schema.payload
    width = load_encoder(prepared.encoder).projection.width
    cell_rows = options.cell_rows or default_cell_rows(prepared.rows, width)
    settings = payload, prepared.encoder, cell_rows, engine, options.seed
    built = job.run([Task(_build_tree, rows, *settings) for rows in partitions])
    layout = Layout(vocabulary, prepared.encoder, payload, tuple(built))
    if layout.rows != prepared.rows:
        raise LknnError(f"The trees hold {layout.rows:,} rows of {prepared.rows:,}. This is a bug.")
    return layout


def _build_tree(
    folder: str,
    rows: Sequence[Range] | Dataset,
    payload: tuple[str, ...],
    encoder: str,
    cell_rows: int,
    engine: str,
    seed: int,
) -> Partition:
    cache.clear()
    if isinstance(rows, Dataset):
        arrays = stored_arrays(rows, load_encoder(encoder), payload)
    else:
        arrays = read_ranges(rows, ("values", ROW_IDS, *payload))
    cells = make_cells(arrays, load_encoder(encoder), cell_rows, engine, seed, in_place=True)
    return write_partition(folder, cells, load_encoder(encoder))
