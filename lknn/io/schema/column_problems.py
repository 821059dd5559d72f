"""This module reports all the problems with a table's columns, and their fixes, in one error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lknn.config import ReadOptions, Roles
from lknn.errors import ColumnsError, InputError
from lknn.io.errors import reading, shown
from lknn.io.readers import parsing
from lknn.io.readers.names import Names, may_name_an_id, names_an_id
from lknn.io.readers.tables import Table
from lknn.io.schema.column_kinds import Doubt
from lknn.io.schema.profiles import ColumnProfile
from lknn.io.schema.profiling import open_training_table

_PROBLEMS_SHOWN = 20


@dataclass(frozen=True)
class Gaps:
    """This counts the missing values of one column.

    `numeric` says whether the column holds numbers, among which more words mean a missing value
    than among categories.
    """

    column: ColumnProfile
    role: str  # as the message puts it: column, the label or the target
    count: int
    numeric: bool


@dataclass(frozen=True)
class CellFinder:
    """A finder rereads a training file to say where a value lies, which no profile records."""

    roles: Roles
    options: ReadOptions
    layout: Sequence[str]

    def first(
        self, location: str, name: str, test: Callable[[pa.Array, Table], pa.Array]
    ) -> tuple[int, str, str | None] | None:
        """Return the row, the description of its place and the text of the first matching cell.

        `test` gets a chunk of column `name` as trimmed text, and returns a mask. The result is None
        if no cell matches.
        """
        with reading(location):
            table = open_training_table(location, self.roles, self.options, self.layout)
            table.expect([name])
            if (at := Names(location, table.names).find(name)) is None:
                return None
            for start, chunk in table.read([at]):
                column = chunk.columns[at]
                if pa.types.is_nested(column.type):
                    column = pc.if_else(column.is_valid(), "0", None)
                text = pc.utf8_trim_whitespace(column.cast(pa.string()))
                if (row := pc.index(test(text, table).fill_null(False), True).as_py()) >= 0:
                    return start + row, chunk.place(row), text[row].as_py()
        return None


def columns_error(
    location: str,
    doubts: Sequence[tuple[ColumnProfile, Doubt]],
    gaps: Sequence[Gaps],
    id_name: str | None,
    finder: CellFinder,
) -> ColumnsError:
    """Build the error that lists doubtful columns and gaps, with option values that fix them."""
    lines = [_doubt_line(location, *doubt, finder) for doubt in doubts[:_PROBLEMS_SHOWN]]
    lines += [_gap_line(location, gap, finder) for gap in gaps[:_PROBLEMS_SHOWN]]
    if more := len(doubts) + len(gaps) - len(lines):
        lines.append(f"and {more} more columns. --features names the columns to keep.")
    heading = "say how to use these columns" if doubts else "some values are missing"
    lines = [f"{location}: {heading}.", *(f"  {line}" for line in lines)]
    fixes = _role_fixes(doubts, finder.roles, id_name)
    if any(gap.role == "column" for gap in gaps):
        fixes["missing"] = "impute"
        lines.append(
            "Use --missing impute to fill the gaps, or --missing drop to leave such rows out."
        )
    elif gaps:
        fixes["missing"] = "drop"
        lines.append("Use --missing drop to leave such rows out.")
    return ColumnsError("\n".join(lines), fixes)


def refuse_repeated_header(columns: Sequence[ColumnProfile], finder: CellFinder) -> None:
    """Refuse a header among the data rows, as is left when files are joined end to end."""
    if len(columns) > 1 and all(column.name in dict(column.lowest_words) for column in columns):
        name, file = columns[0].name, columns[0].stray[1] if columns[0].stray else ""
        found = finder.first(file, name, lambda text, _: pc.equal(text, name))
        where = f"{file}, {found[1]}" if found else "A training file"
        raise InputError(f"{where} repeats the header among the rows. Remove that row.")


def _doubt_line(location: str, column: ColumnProfile, doubt: Doubt, finder: CellFinder) -> str:
    """Describe a doubtful column and its remedy in one line."""
    where = ""
    if doubt.shows_stray and column.stray:
        word, file = column.stray
        if found := finder.first(file, column.name, lambda text, _: pc.equal(text, word)):
            where = f" at {found[1]}" if file == location else f" in {file}, {found[1]}"
    return f"{shown(column.name)} {doubt.reason}{where}: {doubt.remedy}."


def _gap_line(location: str, gaps: Gaps, finder: CellFinder) -> str:
    """Describe a column's missing values in one line, naming the first row that has one."""

    def is_gap(text: pa.Array, table: Table) -> pa.Array:
        if gaps.numeric:
            return pc.match_substring_regex(parsing.plain(text), parsing.INFINITE).fill_null(True)
        words = ("",) if gaps.role == "the label" else table.missing_words
        return pc.or_(text.is_null(), pc.is_in(pc.utf8_lower(text), pa.array(words, pa.string())))

    file, where, problem = gaps.column.first_gap or location, "", "is empty"
    if found := finder.first(file, gaps.column.name, is_gap):
        row, _, text = found
        where = f"data row {row} (counting from 0), "
        where = where if file == location else f"{file}: {where}"
        if text and "inf" in text.lower():
            problem = "is infinite"
        elif text and not gaps.numeric:
            problem = f"is {shown(text)}, which counts as missing unless --na-values leaves it out"
        elif gaps.role != "the label":
            problem = "is empty or NaN"
    in_all = f" ({gaps.count:,} rows in all)" if gaps.count > 1 else ""
    return f"{where}{gaps.role} {shown(gaps.column.name)} {problem}{in_all}."


def _role_fixes(
    doubts: Sequence[tuple[ColumnProfile, Doubt]], roles: Roles, id_name: str | None
) -> dict[str, Any]:
    """Return the whole new value of each option that settles the doubts in their likeliest way."""
    settled = {fix: [c.name for c, d in doubts if d.fix == fix] for fix in ("id", "categories")}
    ids = sorted(settled["id"], key=lambda name: (not names_an_id(name), not may_name_an_id(name)))
    id_name = id_name or next(iter(ids), None)
    dropped = [column.name for column, doubt in doubts if doubt.fix != "categories"]
    fixes: dict[str, Any] = {"id": id_name} if id_name != roles.id else {}
    if settled["categories"]:
        fixes["categories"] = (*roles.categories, *settled["categories"])
    if roles.features and dropped:
        fixes["features"] = tuple(n for n in roles.features if Names("", dropped).find(n) is None)
    elif ignored := [name for name in dropped if name != id_name]:
        fixes["ignore"] = (*roles.ignore, *ignored)
    return fixes
