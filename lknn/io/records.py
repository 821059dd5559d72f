"""These records are what the readers hand to the rest of lknn, whatever the file's format."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa

from lknn.kernels.sparse_rows import SparseRows

ValueType = Literal["string", "int64", "uint64", "float64", "bool"]
TEXT = np.dtypes.StringDType()
CARRIED, WEIGHTS = "carried.", "weights."
# A batch, and so a block of a dataset, has about so many values at most: dense, and sparse.
BATCH_VALUES, BATCH_STORED = 1 << 21, 1 << 19


@dataclass(frozen=True)
class InputFile:
    """This is a user's file or Zarr folder, as it was when it was found.

    When its content changes, so does `stamp` or `touched`. `stamp` comes from its size and its
    modification time or ETag. `touched` follows a local file's ctime, which a move to another disk
    or a new owner also changes.
    """

    location: str
    size: int
    stamp: str
    touched: str = ""


@dataclass(frozen=True)
class Column:
    """This is one feature column of a table. A flag holds yes or no."""

    name: str
    kind: Literal["number", "flag", "category"]


@dataclass(frozen=True)
class Schema:
    """A schema says how the training files were read, and so how every query file must be.

    A table has `columns`. Vectors (an array or a list column) have none, and `vectors` names the
    array or column that held them. `width` is the width of `Batch.numbers`.
    """

    width: int
    columns: tuple[Column, ...] = ()
    vectors: str | None = None
    label: str | None = None
    target: str | None = None
    id: str | None = None
    label_type: ValueType = "string"
    id_type: ValueType = "string"
    # This lists all the training table's columns in order, to name those of a file with no header.
    layout: tuple[str, ...] = ()
    # The build's --decimal holds for later files only if they have the training table's delimiter.
    delimiter: str | None = None
    decimal: str | None = None
    # Labels that came from a text file have no type, so 1 and True may stand for a number and a
    # flag.
    untyped_labels: bool = False
    # Among labels that are numbers, a word such as NA can only mean a missing label.
    numbered_labels: bool = False
    # Each pair is a position in `Batch.numbers` and an integer to subtract from that column, whose
    # values float64 would otherwise round.
    offsets: tuple[tuple[int, int], ...] = ()
    # Each pair is a category column and a lower-case word, such as "na", that usually means a
    # missing value but is a category in the training rows.
    literal_words: tuple[tuple[str, str], ...] = ()
    # These columns are not features, because they are further ids or copies of the answers.
    left_out: tuple[str, ...] = ()
    # These columns are read as text and kept beside the features. Every file must have them.
    carried: tuple[str, ...] = ()
    # These are two of the carried columns, in which no training row may lack a value.
    row_weight: str | None = None
    group: str | None = None
    is_sparse: bool = False  # The vectors are wide and mostly zeros, and are kept as `SparseRows`.
    # They came from LIBSVM text. The last column is then a spare one, for queries' higher indices.
    is_libsvm: bool = False

    @property
    def numbers(self) -> tuple[Column, ...]:
        """Return the table columns that make up `Batch.numbers`, in order."""
        return tuple(column for column in self.columns if column.kind != "category")

    @property
    def payload(self) -> tuple[str, ...]:
        """Name the arrays that an index stores with each row, beside its values."""
        has = {"targets": self.label or self.target, "ids": self.id, "categories": self.categories}
        carried = map(carried_array, range(len(self.carried)))
        return (*filter(has.get, has), *carried, *filter(None, [self.weights_array]))

    @property
    def weights_array(self) -> str | None:
        """Name the stored array that has the row weights as numbers, if there are any."""
        return self.row_weight and f"{WEIGHTS}{self.carried.index(self.row_weight)}"

    def array_of(self, carried: str) -> str:
        return carried_array(self.carried.index(carried))

    @property
    def categories(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.kind == "category")


def carried_array(position: int) -> str:
    """Name the stored array of the carried column at a position of `Schema.carried`."""
    return f"{CARRIED}{position}"


@dataclass(frozen=True)
class Coded:
    """This holds text values as int32 positions in `names`, with -1 for a missing value."""

    codes: np.ndarray
    names: tuple[str, ...]


@dataclass(frozen=True)
class Batch:
    """A batch holds consecutive data rows of one file.

    `numbers` is C-ordered (rows, width), at the file's own precision, with NaN for a missing value
    and 0 or 1 for a flag. `targets` is float64 with NaN for a missing value. `ids` is a string
    array. `labels`, `targets` and `ids` are None where the file lacks that column. Under a sparse
    schema `numbers` is `SparseRows`.
    """

    numbers: np.ndarray
    categories: tuple[Coded, ...] = ()
    labels: Coded | None = None
    targets: np.ndarray | None = None
    ids: pa.Array | None = None
    carried: tuple[pa.Array, ...] = ()  # as text, with a null for a missing value
    kept: dict[str, pa.Array] = field(default_factory=dict)  # the columns of `--keep`

    @property
    def stored(self) -> int:
        return count_stored(self.numbers)


def count_stored(numbers: np.ndarray) -> int:
    """Count the values of sparse rows. Dense ones give 0, since their shape tells their size."""
    return len(numbers.values) if isinstance(numbers, SparseRows) else 0
