"""Deciding, from the first training file, how every file of a job is read."""

from dataclasses import replace

import pyarrow.compute as pc

from lknn.config import ReadOptions, Roles
from lknn.errors import InputError
from lknn.formats import cells
from lknn.formats.arrays import open_arrays
from lknn.formats.column_kinds import Doubt, column_kind
from lknn.formats.names import Names, is_unnamed
from lknn.formats.opening import open_table
from lknn.formats.problems import check_width, no_rows, reading, shown
from lknn.formats.records import Column, Schema
from lknn.formats.suffixes import TABLE_FORMATS, format_of
from lknn.formats.tables import Chunk, Table

DOUBTS_SHOWN = 12


def infer_schema(location: str, roles: Roles, options: ReadOptions) -> Schema:
    with reading(location):
        if format_of(location) not in TABLE_FORMATS:
            return replace(_array_schema(location, roles), decimal=options.decimal)
        named = (roles.label, roles.target, roles.id, *roles.features, *roles.ignore)
        known = [name for name in (*named, *roles.categories) if name]
        schema = _table_schema(open_table(location, options, known), roles)
        return replace(schema, decimal=options.decimal)


def _array_schema(location: str, roles: Roles) -> Schema:
    if len(roles.features) > 1 or roles.ignore or roles.categories:
        raise InputError(
            f"{location} holds arrays, whose columns have no names. "
            "--features may name one array; --ignore and --categories need a table."
        )
    with open_arrays(location) as arrays:
        wanted = roles.features[0] if roles.features else None
        vectors = arrays.features(wanted, training=True, required=True)
        rows, width = arrays.shape(vectors)
        label = arrays.role(roles.label, "--label", True, rows)
        target = arrays.role(roles.target, "--target", True, rows)
        ids = arrays.role(roles.id, "--id", True, rows)
        return Schema(
            width,
            vectors=vectors,
            label=label,
            target=target,
            id=ids,
            label_type=arrays.value_type(label),
            id_type=arrays.value_type(ids),
        )


def _table_schema(table: Table, roles: Roles) -> Schema:
    names = Names(table.location, table.names)
    label = names.find_role(roles.label, "--label", True)
    target = names.find_role(roles.target, "--target", True)
    ids = names.find_role(roles.id, "--id", True)
    features = _feature_positions(table, names, roles, {label, target, ids})
    categories = {names.require(name, "--categories") for name in roles.categories}
    check_width(table.location, len(features))
    sample = table.sample(features)
    if sample is None:
        raise no_rows(table.location)

    schema = Schema(
        width=0,
        label=None if label is None else table.names[label],
        target=None if target is None else table.names[target],
        id=None if ids is None else table.names[ids],
        label_type="string" if label is None else table.value_type(label),
        id_type="string" if ids is None else table.value_type(ids),
        layout=tuple(table.names),
        delimiter=table.delimiter,
    )
    if any(cells.is_list(sample.columns[at].type) for at in features):
        width = _vector_width(table, sample, features)
        return replace(schema, width=width, vectors=table.names[features[0]])
    columns = _columns(table, sample, features, categories)
    width = sum(column.kind != "category" for column in columns)
    return replace(schema, width=width, columns=columns)


def _feature_positions(
    table: Table, names: Names, roles: Roles, taken: set[int | None]
) -> list[int]:
    ignored = {names.require(name, "--ignore") for name in roles.ignore}
    if not roles.features:
        named = [name for name in table.names if not is_unnamed(name)]
        # Looking each name up refuses two columns of one name.
        found = [names.require(name, "a feature") for name in named if name not in roles.ignore]
        return [at for at in found if at not in taken and at not in ignored]
    chosen = list(dict.fromkeys(names.require(name, "--features") for name in roles.features))
    for at in chosen:
        if at in taken:
            raise InputError(
                f"{table.location}: column {shown(table.names[at])} is the label, target or id, "
                "so it cannot be a feature too. Take it out of --features."
            )
    return [at for at in chosen if at not in ignored]


def _vector_width(table: Table, sample: Chunk, features: list[int]) -> int:
    position = next(at for at in features if cells.is_list(sample.columns[at].type))
    name = table.names[position]
    if len(features) > 1:
        others = ", ".join([shown(table.names[at]) for at in features if at != position][:5])
        raise InputError(
            f"{table.location}: column {shown(name)} holds vectors, which cannot be mixed with "
            f"other features ({others}).\nUse --features {shown(name)}, or --ignore it."
        )
    lengths = pc.list_value_length(sample.columns[position]).drop_null()
    width = lengths[0].as_py() if len(lengths) else 0
    check_width(table.location, width)
    return width


def _columns(
    table: Table, sample: Chunk, features: list[int], categories: set[int]
) -> tuple[Column, ...]:
    columns, doubts = [], []
    for at in features:
        kind = "category" if at in categories else column_kind(sample, at)
        if isinstance(kind, Doubt):
            doubts.append(f"  {shown(table.names[at])} {kind.reason}: {kind.remedy}.")
        else:
            columns.append(Column(table.names[at], kind))
    if len(doubts) > DOUBTS_SHOWN:
        more = len(doubts) - DOUBTS_SHOWN
        doubts[DOUBTS_SHOWN:] = [f"  and {more} more. --features names the columns to keep."]
    if doubts:
        raise InputError("\n".join([f"{table.location}: say how to use these columns.", *doubts]))
    return tuple(columns)
