"""This module reads LIBSVM (SVMlight) text, whose lines are `label qid:7 3:0.5 12:1 # comment`.

scikit-learn's reader is not used: it takes a second to import, names no line in its errors, and
guesses for each file whether the indices start at 0 or at 1. Here an index is its column's number.
"""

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
from lknn.limits import MAX_SPARSE_COLUMNS

_QUERY_ID = "qid:"
_PAIR = r"(?i)^[0-9]{1,18}:[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)$"


class LibsvmTable(Table):
    """This presents a LIBSVM file as the columns `label`, `qid` and `features`."""

    encoding: str

    def __init__(self, location: str, options: ReadOptions) -> None:
        super().__init__(location, options)
        self.encoding = find_encoding(location, options.encoding)
        self.decimal.mark, self.names = ".", ["label", "qid", "features"]
        self.indexes = {0, 1}  # These are never features, whether or not an option names them.
        with open_lines(location, self.encoding) as lines:
            while not (line := lines.read()).partition(b"#")[0].strip():
                if not line:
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
            at = pc.index(pc.greater_equal(indices, pa.scalar(MAX_SPARSE_COLUMNS, "uint64")), True)
            if at.as_py() < 0:
                return indices.cast(pa.int32()), values
            problem = f"has an index past lknn's limit of {MAX_SPARSE_COLUMNS - 1:,}"
        except pa.ArrowInvalid:
            at = pc.index(pc.match_substring_regex(pairs, _PAIR), False)
        line = lines[starts.searchsorted(at.as_py(), "right") - 1]
        raise InputError(
            f"{self.location}, line {line}: {shown(pairs[at.as_py()])} {problem}. A line of "
            "LIBSVM text is a label and then pairs such as 12:0.5. Correct or remove it."
        )
