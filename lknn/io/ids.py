"""This module hashes ids, and reads those that an `--exclude` file lists."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.io.errors import BadCellError, EmptyPartError, NoRowsError, reading, shown
from lknn.io.readers import cells
from lknn.io.readers.names import Names
from lknn.io.readers.opening import is_table, open_table
from lknn.io.records import InputFile
from lknn.io.stamps import require_unchanged
from lknn.kernels.hashing import hash_texts

_PURPOSE = "the ids for --exclude"


def hash_ids(ids: pa.Array) -> np.ndarray:
    """Return two 64-bit words for each id, which are zeros if it is missing."""
    ids = ids.fill_null("")
    # pandas writes 7 as 7.0 once the column has a missing value.
    if pc.any(pc.match_substring(ids, ".0")).as_py():
        ids = pc.replace_substring_regex(ids, cells.WHOLE_WITH_POINT, r"\1")
    _, starts, content = ids.buffers()
    starts = np.frombuffer(starts, np.int32)[ids.offset :][: len(ids) + 1]
    return hash_texts(np.frombuffer(content or b"", np.uint8), starts)


def listed_ids(file: InputFile, name: str, encoding: str | None) -> Iterator[pa.Array]:
    """Yield the ids in a table's column `name`, or a lone column of numbers with no header.

    A header with no rows is a list of no ids. A file of no bytes is refused, since it is more
    likely being written, and taking it for an empty list would bring the excluded rows back.
    """
    location, options = file.location, ReadOptions(encoding=encoding)
    with reading(location):
        if not is_table(location, options):
            raise InputError(f"{location}: --exclude takes tables, with a column {shown(name)}.")
        try:
            table = open_table(location, options, [name])
        except EmptyPartError:
            return
        except NoRowsError:
            # A lone line of text passes for a header, but may be an id, which must not be ignored.
            table = open_table(location, replace(options, header=False), [])
            for _, chunk in table.read(range(len(table.own_names))):
                line = [str(column[chunk.rows - 1]) for column in chunk.columns.values()]
            Names(location, line).require(name, _PURPOSE)
            return
        is_bare = not table.has_header and len(table.own_names) == 1
        at = 0 if is_bare else Names(location, table.names).require(name, _PURPOSE)
        for _, chunk in table.read([at]):
            try:
                yield cells.as_text(chunk.columns[at], table.trimmed)
            except BadCellError as error:
                raise InputError(f"{location}, column {shown(name)}: {error}") from None
    require_unchanged(file)
