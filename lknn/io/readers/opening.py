"""This module chooses the reader for a table file."""

from collections.abc import Collection

from lknn import paths
from lknn.config import ReadOptions
from lknn.io.errors import EmptyPartError, NoRowsError, no_rows
from lknn.io.folder_keys import folder_keys
from lknn.io.readers.arff import ArffTable
from lknn.io.readers.columnar import ArrowTable, ParquetTable
from lknn.io.readers.delimited import DelimitedTable
from lknn.io.readers.jsonl import JsonLinesTable
from lknn.io.readers.libsvm import LibsvmTable, refuse_as_delimited
from lknn.io.readers.tables import Table
from lknn.io.readers.xlsx import XlsxTable
from lknn.io.suffixes import TABLE_FORMATS, format_of


def is_table(location: str, options: ReadOptions) -> bool:
    """Return whether the file holds named columns, as opposed to arrays."""
    return format_of(location, options.input_format) in TABLE_FORMATS


def open_table(
    location: str, options: ReadOptions, known: Collection[str], features: Collection[str] = ()
) -> Table:
    """Open a table file with its format's reader, and add its folders' keys as columns.

    `known` are the column names that the file may have, and `features` those that it must have.
    They help to find its header and, in a workbook, its sheet.
    """
    if paths.filesystem(location).size(location) == 0:
        raise no_rows(location)
    table: Table
    match format_of(location, options.input_format):
        case "delimited":
            refuse_as_delimited(location, options)
            table = DelimitedTable(location, options, known)
        case "jsonl":
            table = JsonLinesTable(location, options)
        case "arff":
            table = ArffTable(location, options)
        case "libsvm":
            table = LibsvmTable(location, options)
        case "xlsx":
            table = XlsxTable(location, options, known, features)
        case "arrow":
            table = ArrowTable(location, options)
        case _:
            table = ParquetTable(location, options)
    if table.rows == 0:
        raise no_rows(location, EmptyPartError if table.typed else NoRowsError)
    table.add_folder_keys(folder_keys(location))
    return table
