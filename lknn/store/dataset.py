"""A dataset holds ingested rows in a sequence of Zarr groups, called blocks.

Rows are numbered consecutively through the blocks.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from lknn.index.ranges import TRAINED, Range, slice_ranges
from lknn.io.readers.carried import as_weights
from lknn.io.records import CARRIED, TEXT, WEIGHTS, InputFile
from lknn.store.classes import as_trained
from lknn.store.codec import fingerprint, load
from lknn.store.coded_text import decoded, read_coded
from lknn.store.groups import Group, read_ranges
from lknn.store.numbers import read_numbers

_RECORD_VALUES = 1 << 21
DROPPED = -2  # the fold of a row with a missing value


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary lists the training rows' class labels and category values.

    The code of a label or a value is its position in the list.
    """

    classes: np.ndarray
    categories: tuple[np.ndarray, ...]

    @property
    def lists(self) -> list[list[str]]:
        """Return the classes and then each column's categories, in a form that `==` can compare."""
        return [names.tolist() for names in (self.classes, *self.categories)]


@functools.lru_cache(maxsize=4)
def load_vocabulary(location: str) -> Vocabulary:
    return load(location, Vocabulary)


@dataclass(frozen=True)
class Block:
    """A block is a Zarr group that holds `rows` rows of a dataset, starting at row `first`.

    The array `numbers` holds the number columns. These arrays are present where they apply: `kept`,
    a mask of the usable rows; `filled`, a mask of the imputed rows; `targets`; `ids`, and for
    training rows `id_hashes`; `labels`, which are codes into the block's own `labels.names`; and
    likewise `categories.N` and `carried.N`.
    """

    location: str
    first: int
    rows: int
    stored: int = 0  # the values of sparse rows


@dataclass(frozen=True)
class Source:
    """A source records which of a dataset's rows came from one input file."""

    location: str
    first: int
    rows: int
    id_type: str | None = None  # None if it has no id column
    stamp: str | None = None  # see `stamp_of`; None for data in memory, and in format 1
    dropped: int = 0
    imputed: int = 0


def stamp_of(file: InputFile) -> str:
    """Return a value that changes whenever the file does."""
    return fingerprint(file.stamp, file.touched)


def as_one_source(name: str, sources: Sequence[Source]) -> Source:
    """Merge consecutive sources. Their ids are text unless they are all of one type."""
    kinds = {source.id_type for source in sources} - {None}
    id_type = "string" if len(kinds) > 1 else next(iter(kinds), None)
    rows, dropped, imputed = (
        sum(getattr(s, n) for s in sources) for n in ("rows", "dropped", "imputed")
    )
    return Source(name, sources[0].first, rows, id_type, None, dropped, imputed)


@dataclass(frozen=True)
class Fold:
    """A fold selects the rows that were, or were not, dealt `number`, as in a cross-validation."""

    dealt: tuple[Range, ...]  # ranges of the array `folds`, which gives each row's fold
    number: int
    inside: bool


@dataclass(frozen=True)
class Records:
    """Records are some of a dataset's kept rows, with categories as codes of the vocabulary."""

    row_numbers: np.ndarray
    numbers: np.ndarray
    categories: tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Dataset:
    """A dataset is a view of rows `start:stop`, with only the blocks and sources they touch."""

    blocks: tuple[Block, ...]
    sources: tuple[Source, ...]
    vocabulary: str
    width: int
    start: int
    stop: int
    fold: Fold | None = None
    trained: str | None = None  # a group with the `rows` that a learned distance was trained on

    def __len__(self) -> int:
        return self.stop - self.start

    def slice(self, start: int, stop: int) -> "Dataset":
        """Return a view of rows `start:stop`, counted from the start of this view."""
        start, stop = self.start + start, min(self.start + stop, self.stop)
        blocks = tuple(b for b in self.blocks if b.first < stop and b.first + b.rows > start)
        sources = tuple(s for s in self.sources if s.first < stop and s.first + s.rows > start)
        return replace(self, blocks=blocks, sources=sources, start=start, stop=stop)

    @property
    def stored_per_row(self) -> float:
        """Give the mean count of a sparse row's values, in the block where that is highest."""
        return max((block.stored / block.rows for block in self.blocks), default=0)

    def as_one_input(self, name: str) -> "Dataset":
        """Return the same rows with all their files merged into one source called `name`."""
        return replace(self, sources=(as_one_source(name, self.sources),))

    def runs(self, rows: int) -> list["Dataset"]:
        """Split the dataset into consecutive views of at most `rows` rows."""
        return [self.slice(start, start + rows) for start in range(0, len(self), rows)]

    def by_block(self) -> list["Dataset"]:
        """Split the dataset into a view of each of its blocks."""
        return [
            replace(
                self,
                blocks=(b,),
                start=max(b.first, self.start),
                stop=min(b.first + b.rows, self.stop),
            )
            for b in self.blocks
        ]

    def records(self, width: int = 1, wanted: np.ndarray | None = None) -> Iterator[Records]:
        """Yield the kept rows, or those in the mask `wanted`, at most a block at a time.

        `width` is the number of columns after encoding. Wider rows come in smaller batches.
        """
        known, step = load_vocabulary(self.vocabulary).categories, max(_RECORD_VALUES // width, 1)
        every = self.kept() if wanted is None else wanted
        for block, group, span in self._spans():
            first = block.first + span[0]
            kept = every[first - self.start :][: span[1] - span[0]]
            rows = slice(None) if kept.all() else np.flatnonzero(kept)
            numbers = read_numbers(group, *span, rows)
            row_numbers = first + np.flatnonzero(kept)
            categories = [codes[rows] for codes in _categories(group, span, known)]
            for start in range(0, max(len(numbers), 1), step):
                some = slice(start, start + step)
                yield Records(row_numbers[some], numbers[some], tuple(c[some] for c in categories))

    def kept(self) -> np.ndarray:
        """Return a mask of the rows that are usable and, if there is a fold, selected by it."""
        if self.fold is not None:
            dealt = read_folds(self.fold.dealt, self.start, self.stop)
            return (dealt != DROPPED) & ((dealt == self.fold.number) == self.fold.inside)
        return self.column("kept", True)

    def column(self, name: str, absent: object) -> np.ndarray:
        """Read `filled`, `targets` or `ids` for every row, using `absent` where there is none."""
        kind = TEXT if isinstance(absent, str) else None
        return np.concatenate(
            [
                group.read(name, *span)
                if name in group.arrays
                else np.full(span[1] - span[0], absent, kind)
                for _, group, span in self._spans()
            ]
        )

    def payload(self, name: str) -> np.ndarray:
        """Return one of `Schema.payload` for the kept rows. A classifier's targets are codes."""
        vocabulary = load_vocabulary(self.vocabulary)
        if name == "categories":
            known = vocabulary.categories
            blocks = [np.column_stack(_categories(g, span, known)) for _, g, span in self._spans()]
            whole = np.concatenate(blocks).astype(np.int16)
        elif name.startswith(CARRIED):
            codes, names = self.carried(name)
            return decoded(codes[self.kept()], names)
        elif name.startswith(WEIGHTS):
            codes, names = self.carried(name.replace(WEIGHTS, CARRIED))
            whole = as_weights(pa.array(names, pa.string()))[codes]
        elif name == TRAINED:
            whole = np.zeros(len(self), bool)
            trained = Group(self.trained).read("rows") if self.trained else np.zeros(0, int)
            whole[trained[(trained >= self.start) & (trained < self.stop)] - self.start] = True
        elif name == "targets" and len(vocabulary.classes):
            whole = self.classes()
        else:
            whole = self.column(name, "" if name == "ids" else np.nan)
        return whole[self.kept()]

    def carried(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return every row's code in a carried column, and the values that the codes stand for."""
        codes, names = zip(
            *(read_coded(g, name, *span) for _, g, span in self._spans()), strict=True
        )
        firsts = np.cumsum([0, *map(len, names)])
        return np.concatenate(
            [c + at for c, at in zip(codes, firsts, strict=False)]
        ), np.concatenate(names)

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Return every row's label as a code (-1 if it has none), and the names of the codes."""
        codes, names, known = [], [np.array([], TEXT)], 0
        for _, group, (start, stop) in self._spans():
            if "labels" not in group.arrays:
                codes.append(np.full(stop - start, -1))
                continue
            own = group.read("labels", start, stop)
            codes.append(np.where(own < 0, -1, own + known))
            names.append(group.read("labels.names"))
            known += len(names[-1])
        return np.concatenate(codes), np.concatenate(names)

    def classes(self) -> np.ndarray:
        """Return every row's label as a code of the vocabulary, or -1 if it is not in it."""
        (codes, names), known = self.labels(), load_vocabulary(self.vocabulary).classes
        return recode(as_trained(names.tolist(), known), known)[codes]

    def _spans(self) -> Iterator[tuple[Block, Group, tuple[int, int]]]:
        """Yield each block, its group, and the range of its own rows that this view covers."""
        for block in self.blocks:
            span = max(self.start - block.first, 0), min(self.stop - block.first, block.rows)
            yield block, Group(block.location), span


def _categories(
    group: Group, span: tuple[int, int], known: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Read some of a block's rows of each category column, as codes of the vocabulary."""
    coded = (read_coded(group, f"categories.{at}", *span) for at in range(len(known)))
    return [recode(names, own)[codes] for (codes, names), own in zip(coded, known, strict=True)]


def read_folds(dealt: Sequence[Range], start: int, stop: int) -> np.ndarray:
    """Read the fold of each row in `start:stop`."""
    return read_ranges(slice_ranges(dealt, start, stop), ["folds"])["folds"]


def recode(names: Sequence[str] | np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return each name's position in `known`, or -1 if it is not there.

    A final -1 is appended, so that indexing the result with the code -1 gives -1.
    """
    positions = {name: position for position, name in enumerate(known.tolist())}
    return np.array([*(positions.get(name, -1) for name in names), -1], np.int32)
