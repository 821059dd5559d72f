"""The outputs' columns are joined into a result table, which docs/reference.md describes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from lknn.io import Schema
from lknn.store.dataset import Source, as_one_source

STATUSES = "ok", "missing value", "no neighbor"
RESERVED = (
    "row",
    "prediction",
    "confidence",
    "rank",
    "neighbor",
    "neighbor_id",
    "distance",
    "status",
)


def spread(
    columns: dict[str, pa.Array],
    kept: np.ndarray,
    searched: np.ndarray,
    lines: np.ndarray | int,
    with_status: bool,
) -> tuple[pa.Table, np.ndarray]:
    """Make a table of the columns, with one empty line in place of each unanswered query.

    `kept` marks the answered queries, and `searched` those and the ones that found no neighbour.
    `lines` counts the lines of each answered query. Also return the query of every line.
    """
    counts = np.ones(len(kept), np.int64)
    counts[kept] = lines
    query_ids, table = np.repeat(np.arange(len(kept)), counts), pa.table(columns)
    answered = kept[query_ids]
    if not answered.all():
        table = table.take(pa.array(np.cumsum(answered) - 1, mask=~answered))
    if with_status:
        status = pa.array(STATUSES).take(np.where(kept, 0, 1 + searched)[query_ids])
        table = table.append_column("status", status)
    return table, query_ids


def with_row_and_id(
    table: pa.Table, rows: np.ndarray, id_name: str | None, ids: pa.Array | None
) -> pa.Table:
    """Put the queries' row numbers, and their ids if they have any, in front of the table."""
    table = table.add_column(0, "row", pa.array(rows))
    if ids is None or id_name is None:
        return table
    return table.add_column(1, id_column(id_name), ids)


def id_column(name: str) -> str:
    """Name the result's column for the queries' ids, avoiding the result's own columns."""
    return f"input_{name}" if name in RESERVED else name


def typed(text: np.ndarray, value_type: str) -> pa.Array:
    """Convert labels or ids, which are stored as text, back to the type that they came in."""
    values = pa.array(text, pa.string(), mask=text == "")
    return values.cast(pa.type_for_alias(value_type))


def with_shared_id_type(schema: Schema, sources: Sequence[Source]) -> Schema:
    """Set the type of the ids to the one that all the files share, or else to text."""
    id_type: Any = as_one_source("", sources).id_type
    return replace(schema, id_type=id_type or "string")
