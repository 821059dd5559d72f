"""The delete stage leaves rows out: by a mask for ingested ones, and by a mark for stored ones.

Either way it finds the classes and categories that are still in use, since a fresh build would know
of no others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lknn.index.ranges import ROW_IDS, Range
from lknn.runtime.job import Job
from lknn.stages.ingest.rows import Ingested
from lknn.store.codec import save
from lknn.store.dataset import DROPPED, Dataset, Fold, Vocabulary, load_vocabulary
from lknn.store.groups import write_range
from lknn.store.layout import Layout, Partition
from lknn.store.row_ids import GONE, Numbering, RowSet, load_row_set
from lknn.store.stored_rows import read_deleted, read_rows
from lknn.tasks import Task

_RUN_ROWS = 1 << 20
_Used = list[np.ndarray | None]  # the codes in use: of classes, and then of each category column


@dataclass(frozen=True)
class _Masked:
    mask: Range
    rows: int
    used: _Used


@dataclass(frozen=True)
class _Marked:
    partition: Partition
    used: _Used


def mask_rows(
    job: Job, ingested: Ingested, numbering: Numbering, listed: str, keep: bool
) -> Ingested:
    """Keep only the ingested rows that are, or that are not, in the `RowSet` at `listed`."""
    dataset = ingested.dataset
    masked = job.run([Task(_mask, run, numbering, listed, keep) for run in dataset.runs(_RUN_ROWS)])
    vocabulary = job.keep(_in_use(dataset.vocabulary, [own.used for own in masked]))
    fold = Fold(tuple(own.mask for own in masked), 0, inside=True)
    dataset = replace(dataset, vocabulary=vocabulary, fold=fold)
    return replace(ingested, dataset=dataset, usable=sum(own.rows for own in masked))


def mark_deleted(job: Job, layout: Layout, left_out: str | None) -> tuple[Layout, Vocabulary]:
    """Mark the stored rows whose files have gone, or that are in the `RowSet` at `left_out`.

    Also return the vocabulary of the other rows.
    """
    marked = job.run([Task(_mark, layout.only(part), left_out) for part in layout.partitions])
    # The first segment's cells are the router's, and so must stay even if they have no rows left.
    kept = [p for own in marked if (p := own.partition).deleted_rows < p.rows or not p.segment]
    segments = sorted({partition.segment for partition in kept})
    partitions = tuple(replace(p, segment=segments.index(p.segment)) for p in kept)
    return replace(layout, partitions=partitions), _in_use(
        layout.vocabulary, [own.used for own in marked]
    )


def _mask(folder: str, run: Dataset, numbering: Numbering, listed: str, keep: bool) -> _Masked:
    is_listed = load_row_set(listed).contains(numbering.apply(np.arange(run.start, run.stop)))
    wanted, vocabulary = (kept := run.kept()) & (is_listed == keep), load_vocabulary(run.vocabulary)
    has = {"targets": len(vocabulary.classes), "categories": len(vocabulary.categories)}
    arrays = {name: run.payload(name)[wanted[kept]] for name in filter(has.get, has)}
    mask = write_range(folder, {"folds": np.where(wanted, 0, DROPPED).astype(np.int8)})
    return _Masked(mask, int(wanted.sum()), _used(arrays, vocabulary))


def _mark(folder: str, layout: Layout, left_out: str | None) -> _Marked:
    (partition,), vocabulary = layout.partitions, load_vocabulary(layout.vocabulary)
    names = [ROW_IDS, "categories"] + ["targets"] * bool(len(vocabulary.classes))
    arrays = read_rows(layout, partition, names)
    deleted = read_deleted(partition) | (arrays[ROW_IDS] == GONE)
    if left_out:
        deleted |= load_row_set(left_out).contains(arrays[ROW_IDS])
    if (count := int(deleted.sum())) > partition.deleted_rows:
        location = save(folder, RowSet(np.packbits(deleted, bitorder="little")))
        partition = replace(partition, deleted=location, deleted_rows=count)
    return _Marked(partition, _used({n: a[~deleted] for n, a in arrays.items()}, vocabulary))


def _used(arrays: Mapping[str, np.ndarray], vocabulary: Vocabulary) -> _Used:
    """List the codes in the rows' `targets` and `categories`, or None where they are not stored."""
    categories = (
        arrays["categories"].T if "categories" in arrays else [None] * len(vocabulary.categories)
    )
    columns = [arrays.get("targets"), *categories]
    return [
        None if codes is None else np.flatnonzero(np.bincount(codes + 1)[1:]) for codes in columns
    ]


def _in_use(location: str, parts: Sequence[_Used]) -> Vocabulary:
    """Return the stored vocabulary without the names that none of the parts uses."""
    vocabulary, lists = load_vocabulary(location), []
    for names, *used in zip((vocabulary.classes, *vocabulary.categories), *parts, strict=True):
        lists.append(names if used[0] is None else names[np.unique(np.concatenate(used))])
    return Vocabulary(lists[0], tuple(lists[1:]))
