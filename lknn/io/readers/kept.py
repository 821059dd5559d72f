"""`--keep` copies columns as they are: with their types, or from a text file as text."""

import json
from collections.abc import Sequence

import pyarrow as pa

from lknn.errors import InputError
from lknn.io.readers import cells
from lknn.io.readers.jsonl import JsonLinesTable
from lknn.io.readers.names import Names
from lknn.io.readers.tables import Table

ALL = ("all",)
KEPT = "kept."  # begins the key of such a column in a `Piece`


def find_kept(table: Table, listed: Sequence[str], keep: tuple[str, ...]) -> dict[str, int]:
    """Give the name and the position of each column to keep. `listed` has the table's names."""
    if keep != ALL:
        return {name: Names(table.location, listed).require(name, "--keep") for name in keep}
    if isinstance(table, JsonLinesTable) and table.is_long:
        raise InputError(
            f"{table.location}: any line of JSON may bring a new key, so --keep all could miss "
            "some in a file this long. Name the keys to keep."
        )
    kept: dict[str, int] = {}
    for at, name in enumerate(listed):
        name = name or table.names[at] or f"column {at}"
        kept[f"{name} {at}" if name in kept else name] = at
    return kept


def as_kept(column: pa.Array, table: Table) -> pa.Array:
    """Give a column as it is if all of its file has that one type, and otherwise as text."""
    if table.typed and not table.ragged:
        return column
    return cells.as_text(as_plain_text(column), table.trimmed)


def as_plain_text(column: pa.Array) -> pa.Array:
    """Write a column of any type as text. Lists and records become JSON, and bytes hexadecimal."""
    if cells.is_bytes(column.type):
        return pa.array((own and own.hex() for own in column.to_pylist()), pa.string())
    if pa.types.is_duration(column.type):  # Arrow would write a count with no unit.
        return pa.array((None if v is None else str(v) for v in column.to_pylist()), pa.string())
    if pa.types.is_nested((column := cells.decoded(column)).type):
        values = (None if v is None else json.dumps(v, default=str) for v in column.to_pylist())
        return pa.array(values, pa.string())
    return column.cast(pa.string())
