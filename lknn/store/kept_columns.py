"""The columns of `--keep` lie beside a dataset's blocks, in a table for each file in a block."""

import pyarrow as pa

from lknn.store.arrow_files import read_table, write_table
from lknn.store.dataset import Dataset


def write_kept(block: str, first_row: int, table: pa.Table) -> None:
    """Store the columns of a file's rows, which begin at `first_row` of a block."""
    write_table(_location(block, first_row), table)


def read_kept(rows: Dataset) -> pa.Table:
    """Read the columns of some rows that are all from one file."""
    (source,), tables = rows.sources, []
    for block in rows.blocks:
        first = max(source.first, block.first)
        table = read_table(_location(block.location, first - block.first))
        tables.append(table[max(rows.start - first, 0) : rows.stop - first])
    return pa.concat_tables(tables)


def _location(block: str, first_row: int) -> str:
    return f"{block}-kept-{first_row}.arrow"
