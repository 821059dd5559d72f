"""The outputs' columns are joined into a result table, which docs/reference.md describes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from lknn.io import Schema
from lknn.store.dataset import Source, as_one_source

STATUSES = "ok", "missing value", "no neighbor", "unsure", "far"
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
    verdicts: np.ndarray | None,
) -> tuple[pa.Table, np.ndarray]:
    """Make a table of the columns, with one empty line in place of each unanswered query.

    `kept` marks the answered queries, and `searched` those and the ones that found no neighbour.
    `lines` counts the lines of each answered query. With `verdicts`, which has each one's position
    in `STATUSES`, the table gets a status. Also return the query of every line.
    """
    counts = np.ones(len(kept), np.int64)
    counts[kept] = lines
    query_ids, table = np.repeat(np.arange(len(kept)), counts), pa.table(columns)
    answered = kept[query_ids]
    if not answered.all():
        table = table.take(pa.array(np.cumsum(answered) - 1, mask=~answered))
    if verdicts is not None:
        statuses = 1 + searched.astype(np.int8)
        statuses[kept] = verdicts
        table = table.append_column("status", pa.array(STATUSES).take(statuses[query_ids]))
    return table, query_ids


def with_inputs(table: pa.Table, rows: np.ndarray, own: dict[str, Any]) -> pa.Table:
    """Put the queries' row numbers, and some columns of their own, in front of the table."""
    columns = {"row": pa.array(rows)}
    for name, column in own.items():
        while name in columns or name in RESERVED or name in table.column_names:
            name = f"input_{name}"
        columns[name] = column
    return pa.table([*columns.values(), *table.columns], [*columns, *table.column_names])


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
