"""What the readers hand to the rest of lknn, whatever the file's format."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

ValueType = Literal["string", "int64", "uint64", "float64", "bool"]
TEXT = np.dtypes.StringDType()


@dataclass(frozen=True)
class InputFile:
    """A user's file, or a Zarr folder. `stamp` changes whenever its content may have."""

    location: str
    size: int
    stamp: str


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

    @property
    def numbers(self) -> tuple[Column, ...]:
        """The table columns in `Batch.numbers`, in order."""
        return tuple(column for column in self.columns if column.kind != "category")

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
