"""This module decides, from a profile of all the training rows, how a job reads every file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lknn.config import ReadOptions, Roles
from lknn.errors import InputError
from lknn.io.errors import check_width, reading, shown
from lknn.io.readers import parsing
from lknn.io.readers.arrays import open_arrays
from lknn.io.readers.names import Names, fold, is_unnamed, names_an_id
from lknn.io.readers.opening import is_table
from lknn.io.readers.sparse_npz import SparseArray
from lknn.io.records import Column, Schema
from lknn.io.schema.column_kinds import Doubt, Kind, column_kind, missing_numbers
from lknn.io.schema.column_problems import CellFinder, Gaps, columns_error, refuse_repeated_header
from lknn.io.schema.profiles import ColumnProfile, Profile
from lknn.io.schema.profiling import open_training_table
from lknn.kernels.sparse_rows import stays_sparse
from lknn.preprocessing.offsets import Offsets, choose_offsets

_TELLING_ROWS = 20  # in fewer rows, a feature may equal the labels by chance


def outline(location: str, roles: Roles, options: ReadOptions) -> Schema:
    """Return the partial schema that one training file shows before its rows are profiled.

    A table gives only its layout, delimiter and decimal mark; an array file gives all but the
    offsets. A misspelt label, target or id fails here, before the long read.
    """
    with reading(location):
        if not is_table(location, options):
            return _array_schema(location, roles, options)
        table = open_training_table(location, roles, options)
    if not table.ragged:
        _find_roles(names := Names(location, table.names), roles)
        _carried(names, table.names, roles)
        for name in roles.features or table.names:
            if not is_unnamed(name) and name not in roles.ignore:
                # Looking a name up refuses two columns of that name.
                names.find(name)
    layout = tuple(table.own_names)
    return Schema(0, layout=layout, delimiter=table.delimiter, decimal=options.decimal)


def infer_schema(
    location: str,
    outlined: Schema,
    profile: Profile,
    roles: Roles,
    options: ReadOptions,
    allow_gaps: bool,
) -> Schema:
    """Complete `outlined`, the outline of the file at `location`, from the profile of all rows.

    One `ColumnsError` lists every doubtful column and, unless `allow_gaps` is set, every column
    with missing values.
    """
    if not outlined.layout:
        return _with_storage(outlined, profile.arrays)
    columns = profile.columns
    names = Names(location, [column.name for column in columns])
    label, target, ids = (None if at is None else columns[at] for at in _find_roles(names, roles))
    features = _candidates(location, profile, names, roles)
    finder = CellFinder(roles, options, outlined.layout)
    refuse_repeated_header([*features, *filter(None, (label, target))], finder)
    copies = [] if roles.features else _copies(features, roles)
    features = [column for column in features if column.name not in copies]
    kinds = _kinds(profile, features, names, roles)
    found_ids = [column for column in features if kinds[column.name] == "id"]
    # Where several columns name the rows, one called id is the likeliest to be wanted in results.
    found_ids.sort(key=lambda column: (fold(column.name) != "id", not names_an_id(column.name)))
    ids = ids or (found_ids.pop(0) if found_ids else None)
    features = [column for column in features if kinds[column.name] != "id"]
    check_width(location, len(features))

    numbered = label is not None and options.na_values is None and _has_numbered_classes(label)
    doubts = [(c, kind) for c in features if isinstance(kind := kinds[c.name], Doubt)]
    gaps = [] if allow_gaps else _gaps(profile, features, kinds, label, target, numbered)
    if doubts or gaps:
        raise columns_error(location, doubts, gaps, ids.name if ids else None, finder)

    label_type: Any = min(label.types) if label and len(label.types) == 1 else "text"
    schema = replace(
        outlined,
        label=label.name if label else None,
        target=target.name if target else None,
        id=ids.name if ids else None,
        label_type="string" if label_type == "text" else label_type,
        untyped_labels=label is not None and label_type == "text" and "string" not in label.types,
        numbered_labels=numbered,
        layout=_layout(outlined, profile),
        left_out=(*copies, *(column.name for column in found_ids)),
    )
    schema = _with_carried(
        schema, _carried(names, [column.name for column in columns], roles), roles
    )
    if kinds[features[0].name] == "vectors":
        return _with_vectors(location, schema, features[0], profile)
    return _with_columns(schema, features, kinds, profile)


def _array_schema(location: str, roles: Roles, options: ReadOptions) -> Schema:
    if len(roles.features) > 1 or roles.ignore or roles.categories or roles.numbers:
        raise InputError(
            f"{location} holds arrays, whose columns have no names. "
            "--features may name one array; --ignore, --categories and --numbers need a table."
        )
    with open_arrays(location, options) as arrays:
        wanted = roles.features[0] if roles.features else None
        vectors = arrays.features(wanted, training=True, required=True)
        rows, width = arrays.shape(vectors)
        check_width(location, width, isinstance(arrays.members[vectors], SparseArray))
        label = arrays.role(roles.label, "--label", True, rows)
        schema = Schema(
            width,
            vectors=vectors,
            label=label,
            target=arrays.role(roles.target, "--target", True, rows),
            id=arrays.role(roles.id, "--id", True, rows),
            label_type=arrays.value_type(label),
            decimal=options.decimal,
        )
        found = {n: arrays.role(n, option, True, rows) or "" for n, option in roles.carried.items()}
        return _with_carried(schema, found, roles)


def _find_roles(names: Names, roles: Roles) -> list[int | None]:
    """Return the positions of the label, target and id columns, with None for any not asked for."""
    given = {"--label": roles.label, "--target": roles.target, "--id": roles.id}
    return [names.find_role(name, option, True) for option, name in given.items()]


def _carried(names: Names, listed: Sequence[str], roles: Roles) -> dict[str, str]:
    """Map the name of each carried column, as the user gave it, to the file's spelling."""
    return {name: listed[names.require(name, option)] for name, option in roles.carried.items()}


def _with_carried(schema: Schema, spelled: dict[str, str], roles: Roles) -> Schema:
    row_weight, group = (
        spelled[name] if name else None for name in (roles.row_weight, roles.group)
    )
    carried = tuple(dict.fromkeys(spelled.values()))
    return replace(schema, carried=carried, row_weight=row_weight, group=group)


def fit_problem(schema: Schema, profile: Profile, roles: Roles) -> str | None:
    """Say why further training files call for another schema, if their profile shows that.

    A value that does not fit its column is found later, as the files are read.
    """
    columns, features = profile.columns, []
    names = Names(location := "A training file", [column.name for column in columns])
    if columns:
        ignored = tuple(name for name in roles.ignore if names.find(name) is not None)
        features = _candidates(location, profile, names, replace(roles, ignore=ignored))
    known = (schema.vectors, schema.id, *schema.left_out, *(c.name for c in schema.columns))
    if new := {fold(c.name) for c in features} - {fold(name or "") for name in known}:
        return f"the column {shown(min(new))} is new"
    if not schema.is_sparse and any(column.open_width >= schema.width for column in features):
        return "a file has further columns"
    label = names.find(schema.label) if schema.label else None
    if label is not None and schema.label_type not in ("string", *columns[label].types):
        return "the labels have another type"
    numbers = {fold(column.name) for column in schema.numbers}
    offsets = [_vector_offsets(column) for column in (*features, profile.arrays)]
    offsets.append(_column_offsets([c for c in features if fold(c.name) in numbers]))
    if any(offsets) and not schema.offsets:
        return "some integers are too large to compare as they are"
    return None


def _candidates(location: str, profile: Profile, names: Names, roles: Roles) -> list[ColumnProfile]:
    """Return the columns that are features unless their values say otherwise."""
    columns, taken = profile.columns, set(_find_roles(names, roles))
    ignored = {names.require(name, "--ignore") for name in roles.ignore}
    ignored |= {names.require(name, option) for name, option in roles.carried.items()}
    if roles.features:
        chosen = list(dict.fromkeys(names.require(name, "--features") for name in roles.features))
        for at in taken.intersection(chosen):
            raise InputError(
                f"{location}: column {shown(columns[at or 0].name)} is the label, target or id, "
                "so it cannot be a feature too. Take it out of --features."
            )
        return [columns[at] for at in chosen]
    # A key that every row shares may be that of any folder above the data, such as run=7.
    constant = {c.name for c in columns if c.name in profile.folder_keys and _is_constant(c)}
    aside = (profile.indexes | constant) - {*roles.numbers, *roles.categories}
    named = [c.name for c in columns if not is_unnamed(c.name) and c.name not in aside]
    # Looking each name up refuses two columns of one name.
    found = [names.require(name, "a feature") for name in named if name not in roles.ignore]
    return [columns[at] for at in found if at not in taken and at not in ignored]


def _copies(features: Sequence[ColumnProfile], roles: Roles) -> list[str]:
    """Name the columns that equal labels, targets or ids which were passed as separate arrays.

    None are named if that would leave no feature.
    """
    same = [c for c in features if c.copied_rows == c.rows >= _TELLING_ROWS and not _is_constant(c)]
    names = [c.name for c in same if c.name not in (*roles.numbers, *roles.categories)]
    return names if len(names) < len(features) else []


def _is_constant(column: ColumnProfile) -> bool:
    return len(column.lowest) + len(column.lowest_words) + bool(column.missing) <= 1


def _kinds(
    profile: Profile, features: Sequence[ColumnProfile], names: Names, roles: Roles
) -> dict[str, Kind | Doubt]:
    """Return each candidate feature's kind, or the doubt about it, by column name."""

    def named(option: str, listed: Sequence[str]) -> set[str]:
        return {profile.columns[names.require(name, option)].name for name in listed}

    categories, numbers = named("--categories", roles.categories), named("--numbers", roles.numbers)
    headers = [(file, set(map(fold, header))) for file, header in profile.headers]
    kinds: dict[str, Kind | Doubt] = {}
    for column in features:
        name = column.name
        if lacking := next((file for file, header in headers if fold(name) not in header), None):
            kinds[name] = Doubt(f"is in other training files, but not in {lacking}", "use --ignore")
        elif name in categories:
            kinds[name] = "category"
        else:
            chosen = bool(roles.features) and not column.declared_category
            kinds[name] = column_kind(column, chosen or name in numbers, len(features) == 1)
    lists = [name for name, kind in kinds.items() if kind == "vectors"]
    for name in [name for name in kinds if lists and name != lists[0] and kinds[name] != "id"]:
        reason = f"cannot be a feature beside the vectors in {shown(lists[0])}"
        names_rows = isinstance(doubt := kinds[name], Doubt) and doubt.fix == "id"
        remedy = f"use --ignore, --features {shown(lists[0])}, or --categories if that holds ranges"
        kinds[name] = Doubt(reason, remedy, "id" if names_rows else "ignore")
    return kinds


def _has_numbered_classes(label: ColumnProfile) -> bool:
    """Return whether the labels are numbers, apart from words such as NA for a missing one."""
    only_gaps = all(word.lower() in parsing.MISSING_CATEGORY for word, _ in label.lowest_words)
    is_text = label.zero_padded or "string" in label.types
    return only_gaps and len(label.lowest) > 1 and not is_text


def _gaps(
    profile: Profile,
    features: Sequence[ColumnProfile],
    kinds: dict[str, Kind | Doubt],
    label: ColumnProfile | None,
    target: ColumnProfile | None,
    numbered: bool,
) -> list[Gaps]:
    """Count the missing values in each feature, the label and the target.

    A JSON Lines key that a line lacks counts as a missing value too.
    """
    found = []
    for column in [*features, *filter(None, (label, target))]:
        role = "the label" if column is label else "the target" if column is target else "column"
        numeric = numbered if column is label else kinds.get(column.name) != "category"
        absent = profile.rows - column.rows if kinds.get(column.name) else 0
        count = column.missing + absent + numeric * missing_numbers(column)
        if count and not isinstance(kinds.get(column.name), Doubt):
            found.append(Gaps(column, role, count, numeric))
    return found


def _layout(outlined: Schema, profile: Profile) -> tuple[str, ...]:
    """Return the first file's header, or all the keys that were met if the files are JSON Lines."""
    if profile.headers:
        return outlined.layout
    return tuple(c.name for c in profile.columns if c.name not in profile.folder_keys)


def _with_vectors(location: str, schema: Schema, column: ColumnProfile, profile: Profile) -> Schema:
    """Complete the schema for a column of vectors, whose commonest length is the width."""
    width = max(column.lengths, key=lambda length: length[1], default=(1, 0))[0]
    is_libsvm = bool(column.open_width) and not column.lengths
    width = column.open_width + 1 if is_libsvm else width
    column.add_vectors([], profile.arrays.vector_range)
    column.add_sparse(profile.arrays.sparse_vectors, profile.arrays.stored)
    schema = _with_storage(
        replace(schema, width=width, vectors=column.name, is_libsvm=is_libsvm), column
    )
    check_width(location, width, schema.is_sparse)
    return schema


def _with_storage(schema: Schema, vectors: ColumnProfile) -> Schema:
    """Keep vectors sparse if they came so and are wide. Dense ones get any offsets they need."""
    if vectors.sparse_vectors and stays_sparse(
        schema.width, vectors.stored / vectors.sparse_vectors
    ):
        return replace(schema, is_sparse=True)
    return replace(schema, offsets=_vector_offsets(vectors))


def _vector_offsets(column: ColumnProfile) -> Offsets:
    return choose_offsets(*column.vector_range) if column.vector_range else ()


def _column_offsets(numbers: Sequence[ColumnProfile]) -> Offsets:
    # A float that large has been rounded already, and taking off an offset would gain nothing.
    exact = [isinstance(c.low, int) or isinstance(c.high, int) for c in numbers]
    ends = [(c.low or 0, c.high or 0) if e else (0, 0) for c, e in zip(numbers, exact, strict=True)]
    return choose_offsets((low for low, _ in ends), (high for _, high in ends))


def _with_columns(
    schema: Schema, features: Sequence[ColumnProfile], kinds: dict[str, Any], profile: Profile
) -> Schema:
    """Complete the schema for a table of number, flag and category columns."""
    numbers = [column for column in features if kinds[column.name] != "category"]
    return replace(
        schema,
        width=len(numbers),
        columns=tuple(Column(column.name, kinds[column.name]) for column in features),
        offsets=_column_offsets(numbers),
        literal_words=tuple(
            (column.name, word.lower())
            for column in features
            for word, _ in column.lowest_words
            if kinds[column.name] == "category" and word.lower() in parsing.MISSING_CATEGORY[1:]
        ),
    )
