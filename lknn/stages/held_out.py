"""Some of an index's own rows can stand in for new ones, if each is left out of its own search."""

from dataclasses import replace

import numpy as np

from lknn.index.queries import RangeQueries
from lknn.index.ranges import ROW_IDS, TAGS, TRAINED, Range
from lknn.io import Schema
from lknn.runtime.job import Job
from lknn.search.filters import Filter
from lknn.store.groups import write_range
from lknn.store.layout import Layout, load_encoder
from lknn.store.stored_rows import read_deleted, read_rows
from lknn.tasks import Task


def apart_from_group(schema: Schema, wanted: Filter | None) -> Filter | None:
    """Add to a filter that no row may find another of its own `--group`, if the index has one."""
    if not schema.group or (wanted and schema.group in wanted.compared):
        return wanted
    wanted = wanted or Filter(schema, (), (), ())
    return replace(wanted, different=(*wanted.different, schema.group))


def draw_held_out(job: Job, layout: Layout, wanted: Filter | None, count: int) -> RangeQueries:
    """Store about so many rows, with their targets, that no learned distance was trained on."""
    training = load_encoder(layout.encoder).training
    rate = count / max(
        layout.rows - (training.rows if training and TRAINED in layout.payload else 0), 1
    )
    each = enumerate(layout.partitions)
    drawn = job.run([Task(_draw, layout.only(part), wanted, rate, seed) for seed, part in each])
    return RangeQueries(tuple(rows for rows in drawn if rows.stop), own_rows=True)


def _draw(folder: str, layout: Layout, wanted: Filter | None, rate: float, seed: int) -> Range:
    (partition,) = layout.partitions
    arrays = read_rows(layout, partition, ("values", ROW_IDS, "targets", TRAINED))
    if wanted and wanted.compared:
        arrays[TAGS] = wanted.own_tags(layout, partition)
    is_drawn = np.random.default_rng(seed).random(partition.rows) < rate
    is_drawn &= ~(read_deleted(partition) | arrays.pop(TRAINED, False))
    return write_range(folder, {name: array[is_drawn] for name, array in arrays.items()})
