"""Users' rows after ingest: a sequence of Zarr groups, the blocks, numbered end to end."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lknn.index.ranges import Range, slice_ranges
from lknn.io.records import TEXT
from lknn.store.classes import as_trained
from lknn.store.codec import load
from lknn.store.groups import Group, read_ranges

_RECORD_VALUES = 1 << 21
DROPPED = -2  # the fold of a row with a missing value


@dataclass(frozen=True)
class Vocabulary:
    """The training rows' class labels and category values. A code is a position in these."""

    classes: np.ndarray
    categories: tuple[np.ndarray, ...]


@functools.lru_cache(maxsize=4)
def load_vocabulary(location: str) -> Vocabulary:
    return load(location, Vocabulary)


@dataclass(frozen=True)
class Block:
    """A group with the array `numbers` and, where they apply: `kept` and `filled`, masks of the
    rows that can be used and that are imputed; `targets`; `ids`; `labels`, which are codes into
    the block's own `labels.names`; and likewise `categories.N` and `categories.N.names`.
    """

    location: str
    first: int
    rows: int


@dataclass(frozen=True)
class Source:
    """An input file's place among the rows."""

    location: str
    first: int
    rows: int
    id_type: str | None = None  # None if it has no id column


@dataclass(frozen=True)
class Fold:
    """One side of one fold."""

    dealt: tuple[Range, ...]  # of the array `folds`, which has every row's
    number: int
    inside: bool


@dataclass(frozen=True)
class Records:
    """Some of a dataset's kept rows, with categories as codes of the vocabulary."""

    row_numbers: np.ndarray
    numbers: np.ndarray
    categories: tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Dataset:
    """Rows `start:stop`, with just the blocks and sources that they touch."""

    blocks: tuple[Block, ...]
    sources: tuple[Source, ...]
    vocabulary: str
    width: int
    start: int
    stop: int
    fold: Fold | None = None

    def __len__(self) -> int:
        return self.stop - self.start

    def slice(self, start: int, stop: int) -> "Dataset":
        start, stop = self.start + start, min(self.start + stop, self.stop)
        blocks = tuple(b for b in self.blocks if b.first < stop and b.first + b.rows > start)
        sources = tuple(s for s in self.sources if s.first < stop and s.first + s.rows > start)
        return replace(self, blocks=blocks, sources=sources, start=start, stop=stop)

    def as_one_input(self, name: str) -> "Dataset":
        """With its files taken for the parts of one input."""
        kinds = {source.id_type for source in self.sources} - {None}
        id_type = "string" if len(kinds) > 1 else next(iter(kinds), None)
        return replace(self, sources=(Source(name, self.start, len(self), id_type),))

    def runs(self, rows: int) -> list["Dataset"]:
        return [self.slice(start, start + rows) for start in range(0, len(self), rows)]

    def records(self, width: int = 1) -> Iterator[Records]:
        """A block at a time; or less, where encoding will widen the rows to `width`."""
        known, step = load_vocabulary(self.vocabulary).categories, max(_RECORD_VALUES // width, 1)
        for block, group, span in self._spans():
            kept = self._kept(block, group, span)
            rows = slice(None) if kept.all() else kept
            numbers = group.read("numbers", *span)[rows]
            row_numbers = block.first + span[0] + np.flatnonzero(kept)
            categories = []
            for position, names in enumerate(known):
                codes = group.read(f"categories.{position}", *span)[rows]
                categories.append(recode(group.read(f"categories.{position}.names"), names)[codes])
            for start in range(0, max(len(numbers), 1), step):
                some = slice(start, start + step)
                yield Records(row_numbers[some], numbers[some], tuple(c[some] for c in categories))

    def kept(self) -> np.ndarray:
        return np.concatenate([self._kept(*span) for span in self._spans()])

    def column(self, name: str, absent: object) -> np.ndarray:
        """`filled`, `targets` or `ids` of every row, with `absent` where its file has none."""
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
        """Give the kept rows' `ids`, or their `targets`, which for a classifier are its classes."""
        is_class = name == "targets" and len(load_vocabulary(self.vocabulary).classes)
        whole = self.classes() if is_class else self.column(name, "" if name == "ids" else np.nan)
        return whole[self.kept()]

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Every row's label as a code (-1 if it has none), and the names of the codes."""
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
        """Every row's label as a code of the vocabulary."""
        (codes, names), known = self.labels(), load_vocabulary(self.vocabulary).classes
        return recode(as_trained(names.tolist(), known), known)[codes]

    def _spans(self) -> Iterator[tuple[Block, Group, tuple[int, int]]]:
        for block in self.blocks:
            span = max(self.start - block.first, 0), min(self.stop - block.first, block.rows)
            yield block, Group(block.location), span

    def _kept(self, block: Block, group: Group, span: tuple[int, int]) -> np.ndarray:
        if self.fold is not None:
            dealt = read_folds(self.fold.dealt, block.first + span[0], block.first + span[1])
            return (dealt != DROPPED) & ((dealt == self.fold.number) == self.fold.inside)
        whole = "kept" not in group.arrays
        return np.ones(span[1] - span[0], bool) if whole else group.read("kept", *span)


def read_folds(dealt: Sequence[Range], start: int, stop: int) -> np.ndarray:
    return read_ranges(slice_ranges(dealt, start, stop), ["folds"])["folds"]


def recode(names: Sequence[str] | np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each name's position among the known, or -1. A last entry takes the code -1 to -1."""
    positions = {name: position for position, name in enumerate(known.tolist())}
    return np.array([*(positions.get(name, -1) for name in names), -1], np.int32)
