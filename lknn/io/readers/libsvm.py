"""This module reads LIBSVM (SVMlight) text, whose lines are `label qid:7 3:0.5 12:1 # comment`.

scikit-learn's reader is not used: it takes a second to import, names no line in its errors, and
guesses for each file whether the indices start at 0 or at 1. Here an index is its column's number.
"""

import re
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.io.errors import no_rows, shown
from lknn.io.readers.sparse_vectors import as_spark
from lknn.io.readers.tables import Chunk, Table
from lknn.io.readers.text import BLOCK_CHARACTERS, find_encoding, open_lines
from lknn.io.suffixes import FORMATS, split_name
from lknn.limits import MAX_SPARSE_COLUMNS

_INDICES = MAX_SPARSE_COLUMNS - 1  # One column is spare.
_QUERY_ID = "qid:"
_LINE = rb"[-+.,\d]+([ \t]+qid:\d+)?([ \t]+\d+:[-+.e\d]+){2,}"
_PAIR = r"(?i)^[0-9]{1,18}:[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)$"


def refuse_as_delimited(location: str, options: ReadOptions) -> None:
    """Refuse a file whose suffix leaves its format open, if its first row looks like LIBSVM's."""
    if options.input_format or options.delimiter or split_name(location)[1] in FORMATS:
        return
    if re.fullmatch(_LINE, _first_row(location, find_encoding(location, options.encoding))):
        raise InputError(
            f"{location} looks like LIBSVM text. Give --input-format libsvm; or, if it is a table, "
            "--input-format csv."
        )


def _first_row(location: str, encoding: str) -> bytes:
    """Return the first line that is no comment, or nothing if there is none."""
    with open_lines(location, encoding) as lines:
        while (line := lines.read()) and not (row := line.partition(b"#")[0].strip()):
            pass
    return line and row


class LibsvmTable(Table):
    """This presents a LIBSVM file as the columns `label`, `qid` and `features`."""

    encoding: str

    def __init__(self, location: str, options: ReadOptions) -> None:
        super().__init__(location, options)
        self.encoding = find_encoding(location, options.encoding)
        self.decimal.mark, self.names = ".", ["label", "qid", "features"]
        self.indexes = {0, 1}  # These are never features, whether or not an option names them.
        if not _first_row(location, self.encoding):
            raise no_rows(location)

    def _chunks(self, row: int, positions: list[int], numbers: Collection[int]) -> Iterator[Chunk]:
        with open_lines(self.location, self.encoding, self.section) as lines:
            first = lines.line
            while block := lines.read(BLOCK_CHARACTERS):
                yield self._chunk(block, first, positions)
                first = lines.line

    def _chunk(self, block: bytes, first_line: int, positions: list[int]) -> Chunk:
        lines = pc.split_pattern(pa.array([block], pa.string()), "\n").flatten()
        if b"#" in block:
            lines = pc.list_element(pc.split_pattern(lines, "#", max_splits=1), 0)
        lines = pc.utf8_trim_whitespace(lines)
        filled = np.flatnonzero(pc.binary_length(lines).to_numpy())
        split = pc.ascii_split_whitespace(lines.take(filled))
        words, starts = split.flatten(), split.offsets.to_numpy()
        is_pair, columns = np.ones(len(words), bool), {}

        def leading(places: np.ndarray, present: pa.Array) -> pa.Array:
            """Take out each line's word at a place, where it is `present`."""
            is_there = present.to_numpy(zero_copy_only=False)
            is_pair[places[is_there]] = False
            return words.take(pa.array(places, mask=~is_there))

        # A file of queries may have no labels.
        places = starts[:-1]
        labels = leading(places, pc.invert(pc.match_substring(words.take(places), ":")))
        columns[0] = pc.ascii_ltrim(labels, "+")  # Some programs write the class 1 as +1.
        places = np.minimum(places + ~is_pair[places], starts[1:] - 1)
        query_ids = leading(places, pc.starts_with(words.take(places), _QUERY_ID))
        columns[1] = pc.utf8_slice_codeunits(query_ids, len(_QUERY_ID))
        if 2 in positions:
            pairs, starts = words.filter(is_pair), np.r_[0, np.cumsum(is_pair)][starts]
            columns[2] = as_spark(starts, *self._parsed(pairs, starts, first_line + filled), None)
        if 0 in positions and (at := pc.index(pc.match_substring(labels, ","), True).as_py()) >= 0:
            raise InputError(
                f"{self.location}, line {first_line + filled[at]}: {shown(labels[at])} is several "
                "labels, and lknn takes one for each row. Keep just one."
            )
        wanted = {at: columns[at] for at in positions}
        return Chunk(len(filled), wanted, lambda row: f"line {first_line + filled[row]}")

    def _parsed(
        self, pairs: pa.Array, starts: np.ndarray, lines: np.ndarray
    ) -> tuple[pa.Array, pa.Array]:
        """Split pairs into their indices and their values. `starts` has each line's first."""
        halves, problem = pc.split_pattern(pairs, ":", max_splits=1), "is not index:value"
        try:
            indices = pc.list_element(halves, 0).cast(pa.uint64())
            values = pc.list_element(halves, 1).cast(pa.float64())
            at = pc.index(pc.greater_equal(indices, pa.scalar(_INDICES, "uint64")), True)
            if at.as_py() < 0:
                return indices.cast(pa.int32()), values
            problem = f"has an index past lknn's limit of {_INDICES - 1:,}"
        except pa.ArrowInvalid:
            at = pc.index(pc.match_substring_regex(pairs, _PAIR), False)
        line = lines[starts.searchsorted(at.as_py(), "right") - 1]
        raise InputError(
            f"{self.location}, line {line}: {shown(pairs[at.as_py()])} {problem}. A line of "
            "LIBSVM text is a label and then pairs such as 12:0.5. Correct or remove it."
        )
