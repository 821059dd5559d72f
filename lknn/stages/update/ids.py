"""The ids stage finds the rows that `--latest` and `--exclude` leave out, and counts repeated ids.

An index keeps a hash of the id of every row in its training files, whether it stores the row or
not. So any later build can decide all that afresh, and yet read only the files that have changed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lknn.config import BuildOptions
from lknn.errors import InputError
from lknn.index.ranges import ROW_IDS, Range
from lknn.io import InputFile
from lknn.io.ids import hash_ids, listed_ids
from lknn.runtime.job import Job
from lknn.search.sharded import grouped
from lknn.store.dataset import Dataset
from lknn.store.groups import Group, read_ranges, write_group, write_range
from lknn.store.layout import Layout
from lknn.store.manifest import Ids, IdTable
from lknn.store.row_ids import GONE, UNCHANGED, Numbering, RowSet
from lknn.store.stored_rows import read_rows
from lknn.tasks import Task
from lknn.threads import chunks

_BUCKETS = 256  # A table is sorted by the leading byte of its hashes.
_TABLE_ROWS = 1 << 20
_ENTRY_BYTES = 128  # in memory, in all its copies
_SPARE_TABLES = 8
_SIEVE = np.uint64((1 << 24) - 1)
_LISTED = GONE - 1  # stands for the row id of an entry of an --exclude file


@dataclass(frozen=True)
class _Resolved:
    left_out: Range
    repeated: int
    excluded: int
    unmatched: int


def hash_rows(job: Job, dataset: Dataset, numbering: Numbering = UNCHANGED) -> list[IdTable]:
    """Store the hashes of an ingested dataset's ids, under the row ids that `numbering` gives."""
    return job.run([Task(_hash_run, run, numbering) for run in dataset.runs(_TABLE_ROWS)])


def hash_stored_rows(job: Job, layout: Layout) -> list[IdTable]:
    """Store the hashes of the ids of an index in format 1, which kept none."""
    return job.run([Task(_hash_partition, layout.only(part)) for part in layout.partitions])


def require_ids(name: str | None, options: BuildOptions) -> None:
    if name is None and options.exclude:
        raise InputError(
            "--exclude goes by the rows' ids, and they have none. Name them with --id."
        )


def resolve_ids(
    job: Job,
    tables: Sequence[IdTable],
    rows: int,
    name: str,
    exclude: Sequence[InputFile],
    options: BuildOptions,
) -> Ids:
    """Decide which of the training files' `rows` are left out. `name` is the id column's."""
    lists = job.run([Task(_hash_list, file, name, options.encoding) for file in exclude])
    every = [*tables, *lists]
    entries = sum(table.rows for table in every)
    tasks = max(
        entries * _ENTRY_BYTES // job.budget.task + 1, min(job.threads(), entries // _TABLE_ROWS)
    )
    spans = [(own.start, own.stop) for own in chunks(_BUCKETS, _BUCKETS // tasks)]
    found = job.run([Task(_resolve, every, *span, options.latest) for span in spans])
    repeated, excluded = sum(own.repeated for own in found), sum(own.excluded for own in found)
    if unmatched := sum(own.unmatched for own in found):
        job.note(f"{unmatched:,} of the ids in --exclude are those of no training row.")
    left_out = None
    if any(own.left_out.stop for own in found):
        parts = (read_ranges([own.left_out], [ROW_IDS])[ROW_IDS] for own in found)
        left_out = job.keep(RowSet.of(rows, parts))
    superseded = repeated * options.latest
    return Ids(tuple(tables), left_out, repeated - superseded, superseded, excluded)


def merge_tables(job: Job, tables: Sequence[IdTable], force: bool = False) -> tuple[IdTable, ...]:
    """Join small tables once there are many, and drop the entries of files that have gone."""
    groups = list(grouped(tables, lambda table: table.rows, _TABLE_ROWS))
    if len(tables) <= len(groups) + _SPARE_TABLES and not force:
        return tuple(tables)
    are_kept = [len(own) == 1 and (not force or own[0].numbering == UNCHANGED) for own in groups]
    pairs = list(zip(groups, are_kept, strict=True))
    merged = job.run([Task(_merge, own) for own, is_kept in pairs if not is_kept])
    return (*(own[0] for own, is_kept in pairs if is_kept), *merged)


def _hash_run(folder: str, run: Dataset, numbering: Numbering) -> IdTable:
    row_ids = numbering.apply(np.arange(run.start, run.stop))
    return _write_table(folder, run.column("id_hashes", 0), row_ids)


def _hash_partition(folder: str, layout: Layout) -> IdTable:
    arrays = read_rows(layout, layout.partitions[0], ("ids", ROW_IDS))
    return _write_table(folder, hash_ids(pa.array(arrays["ids"], pa.string())), arrays[ROW_IDS])


def _hash_list(folder: str, file: InputFile, name: str, encoding: str | None) -> IdTable:
    parts = map(hash_ids, listed_ids(file, name, encoding))
    hashes = np.concatenate([np.zeros((0, 2), np.uint64), *parts])
    return _write_table(folder, hashes, np.full(len(hashes), _LISTED))


def _merge(folder: str, tables: Sequence[IdTable]) -> IdTable:
    return _write_table(folder, *_read_tables(tables, 0, _BUCKETS))


def _write_table(location: str, hashes: np.ndarray, row_ids: np.ndarray) -> IdTable:
    """Store hashes by bucket, but for those of missing ids, which are never repeated."""
    buckets = (hashes[:, 0] >> np.uint64(56)).astype(np.uint8)
    order = np.argsort(buckets, kind="stable")
    order = order[((hashes[:, 0] | hashes[:, 1]) != 0)[order]]
    starts = np.r_[0, np.cumsum(np.bincount(buckets[order], minlength=_BUCKETS))]
    write_group(
        location, {"hashes": hashes.take(order, 0), ROW_IDS: row_ids[order], "starts": starts}
    )
    return IdTable(location, len(order))


def _read_tables(tables: Iterable[IdTable], first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
    """Read the hashes and present row ids in buckets `first:last`."""
    hashes, row_ids = [np.zeros((0, 2), np.uint64)], [np.zeros(0, np.int64)]
    for table in tables:
        span = (group := Group(table.location)).read("starts")[[first, last]].tolist()
        own = table.numbering.apply(group.read(ROW_IDS, *span))
        hashes.append(group.read("hashes", *span).compress(own != GONE, axis=0))
        row_ids.append(own[own != GONE])
    return np.concatenate(hashes), np.concatenate(row_ids)


def _resolve(
    folder: str, tables: Sequence[IdTable], first: int, last: int, latest: bool
) -> _Resolved:
    """Find the repeated and the excluded rows among those whose hashes lie in some buckets."""
    hashes, row_ids = _read_tables(tables, first, last)
    # Most ids occur once. A sieve on a few bits leaves little more than the others to be sorted.
    leading, is_marked = np.sort(hashes[:, 0]), np.zeros(int(_SIEVE) + 1, bool)
    is_marked[leading[1:][leading[1:] == leading[:-1]] & _SIEVE] = True
    suspects = np.flatnonzero(is_marked[hashes[:, 0] & _SIEVE] | (row_ids == _LISTED))
    suspects = suspects[np.lexsort((row_ids[suspects], *hashes[suspects].T))]
    hashes, row_ids = hashes[suspects], row_ids[suspects]

    is_first, is_last = np.ones((2, len(hashes)), bool)
    is_first[1:] = is_last[:-1] = (hashes[1:] != hashes[:-1]).any(axis=1)
    is_listed = (row_ids[is_last] == _LISTED)[np.cumsum(is_first) - 1]
    excluded, repeated = is_listed & (row_ids != _LISTED), ~is_listed & ~is_last
    left_out = write_range(folder, {ROW_IDS: row_ids[excluded | (repeated & latest)]})
    unmatched = is_first & (row_ids == _LISTED)
    return _Resolved(left_out, int(repeated.sum()), int(excluded.sum()), int(unmatched.sum()))
