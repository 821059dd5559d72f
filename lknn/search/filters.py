"""A job's filter is turned into tags here, for the index's rows and for the queries.

A key is a hash of the values in the `same` columns, and each further tag is a hash of the value in
one `different` column. A row that fails a condition, or lacks one of those values, is hidden.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lknn.config import SearchOptions
from lknn.errors import InputError
from lknn.io.conditions import Condition
from lknn.io.errors import shown
from lknn.io.readers.carried import as_carried
from lknn.io.readers.names import Names, likeness_note
from lknn.io.records import Schema, carried_array
from lknn.kernels.tags import HIDDEN, UNMATCHED
from lknn.limits import MAX_CATEGORIES
from lknn.store.coded_text import encoded, read_coded
from lknn.store.dataset import Dataset, load_vocabulary
from lknn.store.groups import Group
from lknn.store.layout import Layout, Partition
from lknn.store.stored_rows import read_deleted, read_rows

_Coded = tuple[np.ndarray, pa.Array]  # each row's code, and the texts that the codes stand for
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class RowTags(NamedTuple):
    tags: np.ndarray
    absent: list[set[str]]  # for each condition, the listed values that none of the rows has
    notes: list[str]


@dataclass(frozen=True)
class Filter:
    """A filter says which rows may be a query's neighbours. It names columns as its schema does."""

    schema: Schema
    same: tuple[str, ...]
    different: tuple[str, ...]
    where: tuple[Condition, ...]

    @classmethod
    def of(cls, options: SearchOptions, schema: Schema, index: str) -> "Filter | None":
        """Check a job's options against an index, and return None if they ask for no filter."""
        stored = list(stored_columns(schema))

        def known(name: str, option: str) -> str:
            if (at := Names(index, stored).find(name)) is None:
                has = f"It has {', '.join(map(shown, stored))}" if stored else "It has none"
                raise InputError(
                    f"{option}: {index} stores no column {shown(name)} to filter on. {has}.\n"
                    "Build it with that column in --carry."
                )
            return stored[at]

        same = tuple(dict.fromkeys(known(name, "--same") for name in options.same))
        different = tuple(dict.fromkeys(known(name, "--different") for name in options.different))
        for name in set(same) & set(different):
            raise InputError(
                f"{shown(name)} is in both --same and --different, so no row can pass."
            )
        parsed = map(Condition.parse, options.where)
        where = tuple(replace(own, column=known(own.column, "--where")) for own in parsed)
        return cls(schema, same, different, where) if same or different or where else None

    @property
    def compared(self) -> tuple[str, ...]:
        """Name the columns that a query must have."""
        return self.same + self.different

    def row_tags(self, layout: Layout, partition: Partition) -> RowTags:
        """Give each of a partition's rows its tags."""
        columns = dict.fromkeys([*self.compared, *(own.column for own in self.where)])
        coded = {name: self._read(layout, partition, name) for name in columns}
        tags, deleted = (
            self._tags([coded[n] for n in self.compared], partition.rows),
            read_deleted(partition),
        )
        hidden, absent, notes, in_use = (tags[:, 0] == UNMATCHED) | deleted, [], [], {}
        for column, (codes, names) in coded.items():
            # A value that only deleted rows have must neither fail the job nor be shown.
            is_used = np.bincount(codes[~deleted], minlength=len(names)) > 0
            in_use[column] = is_used & (np.asarray(names) != "")
            if len(names) <= MAX_CATEGORIES:
                notes.append(likeness_note(column, names.filter(in_use[column]).to_pylist()))
        for condition in self.where:
            (codes, names), passes = coded[condition.column], in_use[condition.column].copy()
            absent.append(condition.absent(given := names.filter(passes)))
            passes[passes] = condition.passes(given)
            hidden |= ~passes[codes]
        tags[hidden, 0] = HIDDEN
        return RowTags(tags, absent, list(filter(None, notes)))

    def own_tags(self, layout: Layout, partition: Partition) -> np.ndarray:
        """Return the tags that a partition's rows have as queries."""
        return self._tags([self._read(layout, partition, n) for n in self.compared], partition.rows)

    def query_tags(self, dataset: Dataset) -> np.ndarray:
        """Return the tags of all a dataset's rows, which carry the `compared` columns in order."""
        columns = (dataset.carried(carried_array(at)) for at in range(len(self.compared)))
        return self._tags([(codes, pa.array(n, pa.string())) for codes, n in columns], len(dataset))

    def _tags(self, columns: Sequence[_Coded], rows: int) -> np.ndarray:
        tags, lacking = np.zeros((rows, 1 + len(self.different)), np.uint64), np.zeros(rows, bool)
        for at, (codes, names) in enumerate(columns):
            hashes = hash_texts(names)[codes]
            lacking |= hashes == 0
            place = max(at - len(self.same) + 1, 0)
            tags[:, place] = tags[:, place] * _MIXER + hashes
        signed = (tags >> np.uint64(1)).view(np.int64)
        signed[lacking, 0] = UNMATCHED
        return signed

    def _read(self, layout: Layout, partition: Partition, column: str) -> _Coded:
        """Read one column of a partition, spelled as carried columns are."""
        if column in self.schema.carried:
            codes, names = read_coded(
                Group(partition.location), stored_columns(self.schema)[column]
            )
            return codes, pa.array(names, pa.string())
        name = stored_columns(self.schema)[column]
        values = read_rows(layout, partition, [name])[name]
        if column == self.schema.label:
            classes = pa.array(load_vocabulary(layout.vocabulary).classes, pa.string())
            return np.maximum(values, 0), as_carried(classes).fill_null("")
        return encoded(as_carried(pa.array(values, pa.string() if name == "ids" else None)))


def stored_columns(schema: Schema) -> dict[str, str]:
    """Name the stored array of each column that a filter or a result can use."""
    roles = {schema.label or schema.target: "targets", schema.id: "ids"}
    carried = {name: carried_array(at) for at, name in enumerate(schema.carried)}
    return {name: array for name, array in roles.items() if name} | carried


def hash_texts(names: pa.Array) -> np.ndarray:
    """Hash each text, and give zero for an empty one.

    The hash is a cryptographic one, so that nobody can choose a value that passes for another.
    """
    texts = names.cast(pa.binary()).to_pylist()
    digests = (
        hashlib.blake2b(text, digest_size=8).digest() if text else bytes(8) for text in texts
    )
    return np.frombuffer(b"".join(digests), np.uint64)
