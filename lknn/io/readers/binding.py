"""This module finds the training schema's columns in one table file."""

from collections import Counter
from dataclasses import dataclass, field, replace

from lknn.errors import InputError
from lknn.io.errors import no_rows, shown, wrong_width
from lknn.io.readers.jsonl import JsonLinesTable
from lknn.io.readers.kept import ALL, find_kept
from lknn.io.readers.names import Names, is_unnamed
from lknn.io.readers.positions import names_by_position
from lknn.io.readers.tables import Table
from lknn.io.readers.vectors import holds_vectors
from lknn.io.records import Schema


@dataclass(frozen=True)
class Binding:
    """A binding gives the position of each of the schema's columns among those of one file."""

    label: int | None
    target: int | None
    id: int | None
    vectors: int | None = None
    numbers: list[int] = field(default_factory=list)
    flags: frozenset[int] = frozenset()  # those of `numbers` that are flags
    categories: list[int] = field(default_factory=list)
    carried: list[int] = field(default_factory=list)
    kept: dict[str, int] = field(default_factory=dict)

    @property
    def positions(self) -> list[int]:
        """Return the positions of all the columns that must be read, in ascending order."""
        used = {self.label, self.target, self.id, self.vectors, *self.numbers, *self.categories}
        return sorted(at for at in used.union(self.carried, self.kept.values()) if at is not None)

    @property
    def parsed(self) -> frozenset[int]:
        """Return the columns that are needed only as numbers, so that a reader may parse them."""
        wanted = {at for at in (*self.numbers, self.target) if at is not None}
        return frozenset(wanted - self.flags - {self.label, self.id, *self.carried})


def bind(table: Table, schema: Schema, training: bool, keep: tuple[str, ...]) -> Binding:
    """Find the schema's columns in a table, by name or, if it has no header, by position.

    The label, target and id are required only if `training` is set.
    """
    if isinstance(table, JsonLinesTable):
        _expect_keys(table, schema, training, () if keep == ALL else keep)
    listed = list(table.names)
    if not table.has_header:
        own = names_by_position(table, schema)
        listed[: len(table.own_names)] = own + [""] * (len(table.own_names) - len(own))
    names = Names(table.location, listed)
    binding = Binding(
        label=names.find_role(schema.label, "--label", training),
        target=names.find_role(schema.target, "--target", training),
        id=names.find_role(schema.id, "--id", training),
        carried=[names.require(name, carried_purpose(training)) for name in schema.carried],
        kept=find_kept(table, listed, keep),
    )
    if not schema.columns:
        return _bind_vectors(table, schema, names, listed, binding)
    found = {
        column: names.require(column.name, "a feature of the training files")
        for column in schema.columns
    }
    shared = [at for at, count in Counter(found.values()).items() if count > 1]
    if shared:
        raise InputError(
            f"{table.location}: column {shown(listed[shared[0]])} could be either of two training "
            "columns whose names differ only in letter case. The file needs both."
        )
    return replace(
        binding,
        numbers=[found[column] for column in schema.numbers],
        flags=frozenset(at for column, at in found.items() if column.kind == "flag"),
        categories=[found[column] for column in schema.categories],
    )


def carried_purpose(training: bool) -> str:
    return "--carry" if training else "--same or --different"


def _expect_keys(
    table: JsonLinesTable, schema: Schema, training: bool, keep: tuple[str, ...]
) -> None:
    """Tell a JSON Lines table of the keys that it may have beyond those in its first block.

    A key may first appear on any line. Among training files, it may be in other files only.
    """
    wanted = [column.name for column in schema.columns] if training or table.is_long else []
    if table.is_long:
        wanted += filter(None, (schema.label, schema.target, schema.id))
    if schema.vectors and training:
        wanted.append(schema.vectors)
    table.expect([*wanted, *schema.carried, *keep] if training or table.is_long else wanted)


def _bind_vectors(
    table: Table, schema: Schema, names: Names, listed: list[str], binding: Binding
) -> Binding:
    """Bind a schema of vectors to one list column, or else to as many columns as it is wide."""
    taken = {binding.label, binding.target, binding.id, *table.indexes, *table.folder_keys}
    taken.update(binding.carried, map(names.find, schema.left_out))
    rest = [at for at, name in enumerate(listed) if at not in taken and not is_unnamed(name)]
    sample = table.sample(rest)
    if sample is None:
        raise no_rows(table.location)
    lists = [at for at in rest if holds_vectors(sample.columns[at])]
    named = names.find(schema.vectors or "")
    # A column whose first rows are all missing shows no type, so its name must do. The name of an
    # array, such as X, may also be that of one number column among others.
    by_name = (
        not lists
        and named is not None
        and named in rest
        and (bool(schema.layout) or len(rest) != schema.width)
    )
    if named in lists or by_name:
        return replace(binding, vectors=named)
    if len(lists) == 1:
        return replace(binding, vectors=lists[0])
    if lists:
        names.require(schema.vectors or "", "the vectors")
    if len(others := [at for at in rest if at not in binding.kept.values()]) == schema.width:
        rest = others
    if len(rest) != schema.width:
        raise wrong_width(table.location, len(rest), schema.width)
    return replace(binding, numbers=rest)
