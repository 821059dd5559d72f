"""A profile counts what each column holds, so that the column's kind can be decided.

Profiles of parts add up to the profile of the whole in any order. So the order of the rows and of
the files changes no decision.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from lknn.io.readers.names import fold, names_an_id

# A column's lowest values are a sample of it that does not depend on the order of its rows.
KEPT_WORDS = 1024  # more than a category may have, so that a category's counts are exact
KEPT_NUMBERS = 1024  # enough to tell whether the numbers repeat
FEW_NUMBERS = 64  # kept instead once the numbers repeat often or include fractions

Key = TypeVar("Key", str, int)


@dataclass
class ColumnProfile:
    """This counts one column's numbers, words and vectors, and samples the lowest of them."""

    name: str
    rows: int = 0
    missing: int = 0
    copied_rows: int = 0  # rows that equal labels, targets or ids passed as arrays
    first_gap: str | None = None  # the first file with a missing value
    types: set[str] = field(default_factory=set)  # value types; "text" where a file has none
    other_type: str | None = None  # describes an Arrow type that cannot be a feature
    declared_category: bool = False

    numbers: int = 0
    whole: int = 0
    zero_padded: int = 0  # the digits of the longest number with a leading zero
    # The ends are Python integers where float64 might round them, and may otherwise be floats.
    low: int | float | None = None
    high: int | float | None = None
    lowest: np.ndarray = field(default_factory=lambda: np.zeros(0))
    lowest_counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    repeats_often: bool = False

    words: int = 0  # values that are neither numbers nor vectors
    lowest_words: list[tuple[str, int]] = field(default_factory=list)
    stray: tuple[str, str] | None = None  # the lowest word that is no missing number, and its file

    vectors: int = 0
    lengths: list[tuple[int, int]] = field(default_factory=list)  # (vector length, count)
    # Only vectors of 64-bit integers need the lowest and highest value at each position.
    vector_range: tuple[list[int], list[int]] | None = None
    # These count the vectors in a form that can be sparse, and the values that those list.
    sparse_vectors: int = 0
    stored: int = 0
    open_width: int = 0  # that LIBSVM rows need, which give no length

    def add(self, other: "ColumnProfile") -> None:
        """Merge in the profile of other rows of the same column."""
        for name in ("rows", "missing", "copied_rows", "numbers", "whole", "words", "vectors"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.add_sparse(other.sparse_vectors, other.stored, other.open_width)
        self.zero_padded = max(self.zero_padded, other.zero_padded)
        self.first_gap = self.first_gap or other.first_gap
        self.types |= other.types
        self.other_type = self.other_type or other.other_type
        self.declared_category |= other.declared_category
        self.repeats_often |= other.repeats_often
        if other.low is not None and other.high is not None:
            self.add_range(other.low, other.high)
            self.add_lowest(other.lowest, other.lowest_counts)
        if other.words:
            self.add_words(other.lowest_words, other.stray)
        if other.vectors:
            self.add_vectors(other.lengths, other.vector_range)

    def add_range(self, low: float, high: float) -> None:
        self.low = low if self.low is None else min(self.low, low)
        self.high = high if self.high is None else max(self.high, high)

    def add_lowest(self, values: np.ndarray, counts: np.ndarray) -> None:
        """Merge distinct, ascending `values` and their counts into the sample of lowest numbers."""
        if self.is_settled:
            return
        if len(self.lowest):
            values, positions = np.unique(
                np.concatenate([self.lowest, values]), return_inverse=True
            )
            counts = np.bincount(positions, np.concatenate([self.lowest_counts, counts])).astype(
                int
            )
        values, counts = values[:KEPT_NUMBERS], counts[:KEPT_NUMBERS]
        many = counts.sum() - len(counts) > KEPT_NUMBERS
        self.repeats_often |= bool(many) and not names_an_id(self.name)
        kept = FEW_NUMBERS if self.repeats_often or self.whole < self.numbers else KEPT_NUMBERS
        self.lowest, self.lowest_counts = values[:kept].copy(), counts[:kept].copy()

    def add_words(self, counted: list[tuple[str, int]], stray: tuple[str, str] | None) -> None:
        """Merge (word, count) pairs into the sample of lowest words, and keep the lower stray."""
        self.lowest_words = sorted(_summed(self.lowest_words, counted))[:KEPT_WORDS]
        self.stray = min(filter(None, (self.stray, stray)), key=lambda s: s[0], default=None)

    def add_vectors(
        self, lengths: list[tuple[int, int]], ends: tuple[list[int], list[int]] | None
    ) -> None:
        """Merge (length, count) pairs, and widen `vector_range` to include `ends`."""
        self.lengths = _summed(self.lengths, lengths)
        if ends and (known := self.vector_range):
            ends = list(map(min, known[0], ends[0])), list(map(max, known[1], ends[1]))
        self.vector_range = ends or self.vector_range

    def add_sparse(self, vectors: int, stored: int, open_width: int = 0) -> None:
        self.sparse_vectors += vectors
        self.stored += stored
        self.open_width = max(self.open_width, open_width)

    @property
    def is_settled(self) -> bool:
        """Return whether the sample of numbers is large enough and rules out a running number."""
        return len(self.lowest) >= FEW_NUMBERS and (self.repeats_often or self.whole < self.numbers)

    @property
    def distinct_share(self) -> float:
        """Return the number of distinct values per row in the sample of lowest numbers."""
        return len(self.lowest) / max(int(self.lowest_counts.sum()), 1)


@dataclass
class Profile:
    """This is the profile of some training rows, with columns in the order they were met."""

    rows: int = 0
    columns: list[ColumnProfile] = field(default_factory=list)
    # Each distinct header is kept with one file that has it. JSON Lines files have none.
    headers: list[tuple[str, list[str]]] = field(default_factory=list)
    indexes: set[str] = field(default_factory=set)  # the columns that hold pandas' row labels
    folder_keys: set[str] = field(default_factory=set)
    arrays: ColumnProfile = field(default_factory=lambda: ColumnProfile(""))  # of array files

    def add(self, other: "Profile") -> None:
        """Merge in the profile of other rows, matching columns by exact name and then by `fold`."""
        self.rows += other.rows
        exact = {column.name: column for column in self.columns}
        loose = {fold(name): exact[name] for name in exact.keys() - {c.name for c in other.columns}}
        for column in other.columns:
            if own := exact.get(column.name) or loose.get(fold(column.name)):
                own.add(column)
            else:
                self.columns.append(column)
        known = [names for _, names in self.headers]
        self.headers += [header for header in other.headers if header[1] not in known]
        self.indexes |= other.indexes
        self.folder_keys |= other.folder_keys
        self.arrays.add(other.arrays)


def _summed(left: list[tuple[Key, int]], right: list[tuple[Key, int]]) -> list[tuple[Key, int]]:
    return list((Counter(dict(left)) + Counter(dict(right))).items())
