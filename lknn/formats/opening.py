"""Choosing the reader for a table file."""

from collections.abc import Collection

from lknn import paths
from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.formats.delimited import DelimitedTable
from lknn.formats.jsonl import JsonLinesTable
from lknn.formats.parquet import ParquetTable
from lknn.formats.problems import EmptyPartError, no_rows
from lknn.formats.suffixes import format_of
from lknn.formats.tables import Table
from lknn.formats.xlsx import XlsxTable


def open_table(
    location: str, options: ReadOptions, known: Collection[str], features: Collection[str] = ()
) -> Table:
    """`known` are the names that the file may have, and `features` those that it must. They help
    to find its header and its sheet."""
    if paths.filesystem(location).size(location) == 0:
        raise no_rows(location)
    table: Table
    match format_of(location):
        case "delimited":
            table = DelimitedTable(location, options, known)
        case "jsonl":
            table = JsonLinesTable(location, options)
        case "xlsx":
            table = XlsxTable(location, options, known, features)
        case _:
            table = ParquetTable(location, options)
    if table.rows == 0:
        raise no_rows(location, EmptyPartError if isinstance(table, ParquetTable) else InputError)
    return table
