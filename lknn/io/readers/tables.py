"""What the readers of table formats have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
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
    """Consecutive rows. `place` says where one of them lies in the file, for a message."""

    rows: int
    columns: dict[int, pa.Array]
    place: Callable[[int], str]


class Table(ABC):
    """A file of named columns, known by their positions in `names`.

    It holds nothing open between calls.
    """

    names: list[str]
    delimiter: str | None = None
    has_header = True
    # Whether the format tells numbers from text, and has a null of its own.
    typed = False
    # Text that people type is trimmed; what a program stored is kept exactly.
    trimmed = True
    # Whether each row names its own columns, so that a file need not have them all.
    ragged = False
    rows: int | None = None
    # The rows in each part that can be read by itself.
    groups: list[int] | None = None
    encoding: str | None = None
    # Whether reading has skipped a row of empty cells that other rows follow.
    skipped_inner_row = False
    # The one of its `sections` that reading keeps to.
    section: Section | None = None

    def __init__(self, location: str, options: ReadOptions) -> None:
        self.location = location
        self.decimal = DecimalMark(location, options.decimal)
        self.na_values = options.na_values
        # The lower-case words that stand for a missing category.
        self.missing_words: tuple[str, ...] = () if self.typed else MISSING_CATEGORY
        if options.na_values is not None:
            self.missing_words = ("",)
        self.indexes: set[int] = set()  # the row labels of the pandas frame that was saved
        self.copies: set[int] = set()  # the columns that equal labels which were given apart
        self.categories: set[int] = set()  # the columns that the file declares to be such
        self.folder_keys: dict[int, str | None] = {}
        self.ranges: dict[int, range] = {}  # indexes that the file describes but does not hold
        self.float_vectors: set[int] = set()  # as the file's types show, with no value read
        self.unseen: set[str] = set()  # the names from `expect` that no row has had so far

    @abstractmethod
    def _chunks(self, row: int, positions: list[int], numbers: Collection[int]) -> Iterator[Chunk]:
        """The file's own columns, from row `start` or before it, each chunk with its first row."""

    def read(
        self, positions: Sequence[int], numbers: Collection[int] = (), start: int = 0
    ) -> Iterator[tuple[int, Chunk]]:
        """The columns at `positions`, with `--na-values` as nulls. Those in `numbers` may come
        already parsed. Each chunk comes with its first row, which may be before `start`."""
        row = max(edge for edge in accumulate(self.groups or (), initial=0) if edge <= start)
        for chunk in self._chunks(row, self._own(positions), numbers):
            if chunk.rows:
                yield row, self._completed(chunk, row, positions)
            row += chunk.rows

    def read_wanted(self, wanted: Callable[[int], bool], start: int) -> Iterator[tuple[int, Chunk]]:
        """Like `read`, for all the wanted columns that the file turns out to have."""
        return self.read(list(filter(wanted, range(len(self.names)))), (), start)

    def sample(self, positions: Sequence[int]) -> Chunk | None:
        """The first rows, or None if the file has none."""
        return next((chunk for _, chunk in self.read(positions)), None)

    @property
    def own_names(self) -> list[str]:
        """The names of the columns that the file itself holds."""
        return [self.names[at] for at in self._own(range(len(self.names)))]

    def expect(self, names: Collection[str]) -> None:
        """Give a ragged table these columns, with nulls in the rows that lack them."""
        if self.ragged:
            known, twins = set(map(fold, self.names)), Counter(map(fold, names))
            absent = set(names) - set(self.names)
            self.unseen = {n for n in absent if fold(n) not in known or twins[fold(n)] > 1}
            self.names += sorted(self.unseen)

    def add_folder_keys(self, keys: dict[str, str | None]) -> None:
        """A column of the file itself overrides a folder's key of the same name."""
        own = set(map(fold, self.names)) if keys else set()
        for name in [name for name in keys if fold(name) not in own]:
            self.folder_keys[len(self.names)] = keys[name]
            self.names.append(name)

    def missing_words_of(self, position: int) -> tuple[str, ...]:
        return () if position in self.folder_keys else self.missing_words

    def sections(self, size: int) -> list[Section]:
        """Runs of about `size` bytes that can be read apart, though their rows are not counted.

        In text, one that begins inside a quoted value follows one that ends there, which fails.
        """
        return line_sections(self.location, self.encoding, size) if self.encoding else []

    def split(self, rows: int) -> list[tuple[int, int]]:
        """Ranges of about that many rows that cover a file of `groups`."""
        edges, end = [0], 0
        for size in self.groups or ():
            if size and end > edges[-1] and end - edges[-1] + size / 2 > rows:
                edges.append(end)
            end += size
        return list(pairwise([*edges, end]))

    def _own(self, positions: Sequence[int]) -> list[int]:
        return [at for at in positions if at not in self.folder_keys and at not in self.ranges]

    def _completed(self, chunk: Chunk, row: int, positions: Sequence[int]) -> Chunk:
        columns = dict(chunk.columns)
        for at in self.folder_keys.keys() & set(positions):
            columns[at] = pa.repeat(pa.scalar(self.folder_keys[at], pa.string()), chunk.rows)
        for at in self.ranges.keys() & set(positions):
            columns[at] = pa.array(self.ranges[at][row : row + chunk.rows], pa.int64())
        if self.na_values:
            columns = {at: cells.without(c, self.na_values) for at, c in columns.items()}
        return replace(chunk, columns=columns)
