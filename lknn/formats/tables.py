"""What the readers of table formats have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from lknn.formats.records import ValueType
from lknn.formats.spelling import DecimalMark
from lknn.formats.text import Section

SAMPLE_ROWS = 10_000


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows. `place` says where one of them lies in the file, for a message."""

    rows: int
    columns: dict[int, pa.Array]
    place: Callable[[int], str]


class Table(ABC):
    """A file of named columns. It holds nothing open between calls."""

    location: str
    names: list[str]
    decimal: DecimalMark
    delimiter: str | None = None
    has_header = True
    # Values that a program stored are kept exactly; those that people type are trimmed.
    typed = False
    rows: int | None = None
    # The rows in each part that can be read by itself.
    groups: list[int] | None = None
    # A text file's encoding, and the one of its `line_sections` that `chunks` keeps to.
    encoding: str | None = None
    section: Section | None = None

    @abstractmethod
    def chunks(self, positions: Sequence[int], numbers: Collection[int]) -> Iterator[Chunk]:
        """The columns at `positions`. Those in `numbers` may come already parsed."""

    def chunks_from(
        self, start: int, positions: Sequence[int], numbers: Collection[int]
    ) -> tuple[int, Iterator[Chunk]]:
        """Chunks that begin at or before row `start`, and the row at which they do."""
        return 0, self.chunks(positions, numbers)

    def value_type(self, position: int) -> ValueType:
        return "string"

    def sample(self, positions: Sequence[int]) -> Chunk | None:
        """The first rows, or None if the file has none."""
        return next((chunk for chunk in self.chunks(positions, ()) if chunk.rows), None)
