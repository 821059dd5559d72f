"""What the readers hand to the rest of lknn, whatever the file's format."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

ValueType = Literal["string", "int64", "uint64", "float64", "bool"]
TEXT = np.dtypes.StringDType()


@dataclass(frozen=True)
class InputFile:
    """A user's file, or a Zarr folder. When its content changes, so does `stamp` or `touched`.

    `stamp` is its size with its time of writing or its ETag. `touched` follows a local file's time
    of change, which a move to another disk or a new owner also changes.
    """

    location: str
    size: int
    stamp: str
    touched: str = ""


@dataclass(frozen=True)
class Column:
    name: str
    kind: Literal["number", "flag", "category"]


@dataclass(frozen=True)
class Schema:
    """How the training files were read, and so how every query file must be.

    A table has `columns`; vectors (an array or a list column) have none, and `vectors` names
    where they were found. `width` is the width of `Batch.numbers`.
    """

    width: int
    columns: tuple[Column, ...] = ()
    vectors: str | None = None
    label: str | None = None
    target: str | None = None
    id: str | None = None
    label_type: ValueType = "string"
    id_type: ValueType = "string"
    # Every column of the training table, in order: it names those of a file with no header.
    layout: tuple[str, ...] = ()
    # The build's --decimal holds for later files only if they have the training table's delimiter.
    delimiter: str | None = None
    decimal: str | None = None
    # Whether the labels came from text, in which 1 and True stand for a number and a flag.
    untyped_labels: bool = False
    # Whether the labels are numbers, among which a word such as NA can only mean a missing one.
    numbered_labels: bool = False
    # (position in `Batch.numbers`, integer): taken off a column whose integers float64 would round.
    offsets: tuple[tuple[int, int], ...] = ()
    # (category column, lower-case word): such as NA, where the training rows have it as a value.
    literal_words: tuple[tuple[str, str], ...] = ()
    # Columns that are no features, since they name the rows too or repeat the label.
    left_out: tuple[str, ...] = ()

    @property
    def numbers(self) -> tuple[Column, ...]:
        """The table columns in `Batch.numbers`, in order."""
        return tuple(column for column in self.columns if column.kind != "category")

    @property
    def payload(self) -> tuple[str, ...]:
        """Name the arrays that an index stores with each row, for results and for votes."""
        return ("targets",) * bool(self.label or self.target) + ("ids",) * bool(self.id)

    @property
    def categories(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.kind == "category")


@dataclass(frozen=True)
class Coded:
    """Text values as int32 positions in `names`; -1 where the value is missing."""

    codes: np.ndarray
    names: tuple[str, ...]


@dataclass(frozen=True)
class Batch:
    """Consecutive data rows of one file.

    `numbers` is C-ordered (rows, width), at the file's own precision, with NaN for a missing
    value and 0 or 1 for a flag. `targets` is float64 with NaN for a missing value. `ids` is a
    string array. The last three are None where the file lacks that column.
    """

    numbers: np.ndarray
    categories: tuple[Coded, ...] = ()
    labels: Coded | None = None
    targets: np.ndarray | None = None
    ids: pa.Array | None = None
