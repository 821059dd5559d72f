"""This module holds what the readers of table formats have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import pyarrow as pa

from lknn.config import ReadOptions
from lknn.io.readers import cells
from lknn.io.readers.names import fold
from lknn.io.readers.parsing import MISSING_CATEGORY, DecimalMark
from lknn.io.readers.text import Section, line_sections


@dataclass(frozen=True)
class Chunk:
    """A chunk holds consecutive rows of a table, with its columns keyed by position.

    `place` describes where one of those rows lies in the file, such as "line 7", for a message.
    """

    rows: int
    columns: Mapping[int, pa.Array]
    place: Callable[[int], str]


class Table(ABC):
    """A table is a file of named columns, which are known by their positions in `names`.

    It holds nothing open between calls.
    """

    names: list[str]
    delimiter: str | None = None
    has_header = True
    # A typed format tells numbers from text, and has a null of its own.
    typed = False
    # Text that people type is trimmed; what a program stored is kept exactly.
    trimmed = True
    # In a ragged table each row names its own columns, so a file need not have them all.
    ragged = False
    rows: int | None = None
    # If the file has row groups that can be read by themselves, this counts the rows of each.
    groups: list[int] | None = None
    encoding: str | None = None
    # This is set once reading has skipped a row of empty cells that other rows follow.
    skipped_inner_row = False
    # If this is set to one of the table's `sections`, only that part is read.
    section: Section | None = None

    def __init__(self, location: str, options: ReadOptions) -> None:
        self.location = location
        self.decimal = DecimalMark(location, options.decimal)
        self.na_values = options.na_values
        # These lower-case words stand for a missing category.
        self.missing_words: tuple[str, ...] = () if self.typed else MISSING_CATEGORY
        if options.na_values is not None:
            self.missing_words = ("",)
        self.indexes: set[int] = set()  # the row labels of the pandas frame that was saved
        self.copies: set[int] = set()  # the columns that equal answers or ids passed as arrays
        self.categories: set[int] = set()  # the columns that the file declares categorical
        self.folder_keys: dict[int, str | None] = {}
        self.ranges: dict[int, range] = {}  # indexes that the file describes but does not hold
        self.float_vectors: set[int] = set()  # dense list columns whose type needs no offsets
        self.only_kept: set[int] = set()  # the columns that are just copied, and may hold any bytes
        self.unseen: set[str] = set()  # the names from `expect` that no row has had so far

    @abstractmethod
    def _chunks(self, row: int, positions: list[int], numbers: Collection[int]) -> Iterator[Chunk]:
        """Yield the file's own columns at `positions`, in chunks that begin at `row`.

        `row` is the first row of one of the `groups`, or 0 if there are none. Columns in `numbers`
        may come already parsed.
        """

    def read(
        self, positions: Sequence[int], numbers: Collection[int] = (), start: int = 0
    ) -> Iterator[tuple[int, Chunk]]:
        """Yield chunks of the columns at `positions`, each with the number of its first row.

        The first chunk may begin before `start`. Each of `--na-values` becomes a null. Columns in
        `numbers` may come already parsed.
        """
        row = max(edge for edge in accumulate(self.groups or (), initial=0) if edge <= start)
        for chunk in self._chunks(row, self._own(positions), numbers):
            if chunk.rows:
                yield row, self._completed(chunk, row, positions)
            row += chunk.rows

    def read_wanted(self, wanted: Callable[[int], bool], start: int) -> Iterator[tuple[int, Chunk]]:
        """Read as `read` does, taking every column of the file whose position passes `wanted`."""
        return self.read(list(filter(wanted, range(len(self.names)))), (), start)

    def sample(self, positions: Sequence[int]) -> Chunk | None:
        """Return the first chunk of these columns, or None if the file has no rows."""
        return next((chunk for _, chunk in self.read(positions)), None)

    @property
    def own_names(self) -> list[str]:
        """Return the names of the columns that the file itself stores."""
        return [self.names[at] for at in self._own(range(len(self.names)))]

    def expect(self, names: Collection[str]) -> None:
        """Give a ragged table these columns, with nulls in the rows that lack them."""
        if self.ragged:
            known, twins = set(map(fold, self.names)), Counter(map(fold, names))
            absent = set(names) - set(self.names)
            self.unseen = {n for n in absent if fold(n) not in known or twins[fold(n)] > 1}
            self.names += sorted(self.unseen)

    def add_folder_keys(self, keys: dict[str, str | None]) -> None:
        """Add each folder key as a constant column, unless the file has a column of that name."""
        own = set(map(fold, self.names)) if keys else set()
        for name in [name for name in keys if fold(name) not in own]:
            self.folder_keys[len(self.names)] = keys[name]
            self.names.append(name)

    def missing_words_of(self, position: int) -> tuple[str, ...]:
        """Return the lower-case words that stand for a missing category in one column."""
        return () if position in self.folder_keys else self.missing_words

    def sections(self, size: int) -> list[Section]:
        """Cut the file into parts of about `size` bytes that can be read apart, if it allows that.

        Their rows are not counted. A cut inside a quoted value cannot pass unnoticed, because the
        section before it then ends inside quotes and fails.
        """
        return line_sections(self.location, self.encoding, size) if self.encoding else []

    def split(self, rows: int) -> list[tuple[int, int]]:
        """Cut a file into (start, stop) ranges of whole `groups`, of about `rows` rows each."""
        edges, end = [0], 0
        for size in self.groups or ():
            if size and end > edges[-1] and end - edges[-1] + size / 2 > rows:
                edges.append(end)
            end += size
        return list(pairwise([*edges, end]))

    def _own(self, positions: Sequence[int]) -> list[int]:
        return [at for at in positions if at not in self.folder_keys and at not in self.ranges]

    def _completed(self, chunk: Chunk, row: int, positions: Sequence[int]) -> Chunk:
        """Add folder keys and range indexes to a chunk at `row`, and apply `--na-values`."""
        if not (self.folder_keys or self.ranges or self.na_values):
            return chunk
        columns = dict(chunk.columns)
        for at in self.folder_keys.keys() & set(positions):
            columns[at] = pa.repeat(pa.scalar(self.folder_keys[at], pa.string()), chunk.rows)
        for at in self.ranges.keys() & set(positions):
            columns[at] = pa.array(self.ranges[at][row : row + chunk.rows], pa.int64())
        if self.na_values:
            columns = {at: cells.without(c, self.na_values) for at, c in columns.items()}
        return replace(chunk, columns=columns)
