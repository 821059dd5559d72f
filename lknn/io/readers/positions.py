"""This module names the columns of a file that has no header."""

import operator
import re
from itertools import pairwise

from lknn.errors import InputError
from lknn.io.errors import shown
from lknn.io.readers.names import is_unnamed
from lknn.io.readers.parsing import is_number, is_word
from lknn.io.readers.tables import Table
from lknn.io.records import Schema

_ROWS_SEEN = 200
_COUNTED_ROWS = 12  # a column that counts up through this many rows holds ids
_FRACTION = re.compile(r"[.,]\d*[1-9]")


def names_by_position(table: Table, schema: Schema) -> list[str]:
    """Name a headerless table's columns after the training layout that has as many.

    The layouts tried are the training table's columns; those without the answers, the ids or both;
    and the features alone.
    """
    own = table.own_names
    if not schema.columns:
        return own
    named = [name for name in schema.layout if not is_unnamed(name) or name == schema.id]
    features, answers = {column.name for column in schema.columns}, (schema.label, schema.target)
    unanswered = [name for name in named if name not in answers]
    without_ids = [name for name in named if name != schema.id]
    layouts = (
        named,
        list(schema.layout),
        unanswered,
        without_ids,
        [name for name in without_ids if name not in answers],
        [name for name in named if name in features],
    )
    # A last column that is blank is a trailing separator, or failing that has no values.
    for filled in (sum(map(bool, own)), len(own)):
        if filled == len(unanswered) == len(without_ids) < len(named):
            return _tell_apart(table, schema, unanswered, without_ids)
        for layout in layouts:
            if len(layout) == filled:
                return layout
    raise InputError(
        f"{table.location} seems to have no header, and has {len(own)} columns. The "
        f"training table has {len(named)}, of which {len(features)} are features.\n"
        "Add a header that names the columns, or check --header and --delimiter."
    )


def _tell_apart(
    table: Table, schema: Schema, with_ids: list[str], with_answers: list[str]
) -> list[str]:
    """Decide from the first rows whether a file lacks the answers or the ids.

    The two layouts are equally wide, and the wrong one would shift the features by a column.
    """
    sample = table.sample(range(len(with_ids)))
    if sample is None or sum(map(operator.ne, with_ids, with_answers)) == 1:
        return with_ids
    columns = [
        [(cell or "").strip() for cell in sample.columns[at][:_ROWS_SEEN].to_pylist()]
        for at in range(len(with_ids))
    ]
    if not _fits(schema, with_answers, columns):
        return with_ids
    if not _fits(schema, with_ids, columns):
        return with_answers
    if _counts_up(columns[with_ids.index(schema.id or "")]):
        return with_ids
    raise InputError(
        f"{table.location} has no header, and lacks one of the training table's columns: it may "
        f"be {shown(schema.id)} or {shown(schema.label or schema.target)}.\n"
        "Add a header that names the columns."
    )


def _counts_up(cells: list[str]) -> bool:
    if len(cells) < _COUNTED_ROWS or not all(map(str.isdecimal, cells)):
        return False
    return all(int(later) - int(earlier) == 1 for earlier, later in pairwise(cells))


def _fits(schema: Schema, names: list[str], columns: list[list[str]]) -> bool:
    """Return whether the sampled columns could have these names.

    A number column must not be mostly words, and ids and labels must not be fractions.
    """
    numbers = {schema.target, *(c.name for c in schema.columns if c.kind == "number")}
    for name, cells in zip(names, columns, strict=True):
        if name in numbers and 2 * sum(map(is_word, cells)) > len(cells):
            return False
        if name in (schema.id, schema.label) and any(map(_is_fraction, cells)):
            return False
    return True


def _is_fraction(cell: str) -> bool:
    return is_number(cell) and _FRACTION.search(cell) is not None
