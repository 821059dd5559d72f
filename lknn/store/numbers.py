"""A block's numbers are stored in the least space that loses nothing.

Writing them is most of the cost of ingest. So rows that lie in a local .npy file are left there,
and small whole numbers that were read as floats are stored as integers.
"""

from dataclasses import dataclass

import numpy as np

from lknn.io import InputFile
from lknn.io.errors import reading
from lknn.io.stamps import require_unchanged
from lknn.kernels.sparse_rows import SparseRows
from lknn.store.codec import from_json, to_json
from lknn.store.groups import Group, write_group


@dataclass(frozen=True)
class InFile:
    """This locates consecutive rows that a user's file holds just as they are in memory."""

    file: InputFile
    offset: int  # in bytes


def write_block_group(location: str, arrays: dict[str, np.ndarray], place: InFile | None) -> None:
    """Write a block's arrays. `place` is where its `numbers` lie already, if they do."""
    if isinstance(numbers := arrays["numbers"], SparseRows):
        write_group(location, arrays)
        return
    stored = numbers[:0] if place else _narrowed(numbers)
    value = {"dtype": numbers.dtype.name, "place": to_json(place)}
    write_group(location, arrays | {"numbers": stored}, value)


def read_numbers(group: Group, start: int, stop: int, rows: np.ndarray | slice) -> np.ndarray:
    """Read these `rows` among `start:stop` of a block's numbers, in the type they were given in."""
    if "numbers" in group.sparse:
        return group.read("numbers", start, stop)[rows]
    if group.value["place"] is None:
        return group.read("numbers", start, stop)[rows].astype(group.value["dtype"], copy=False)
    place, numbers = from_json(group.value["place"], InFile), group.empty("numbers", stop - start)
    with reading(location := place.file.location), open(location, "rb") as stream:
        stream.seek(place.offset + start * numbers.shape[1] * numbers.itemsize)
        stream.readinto(numbers.reshape(-1).view(np.uint8).data)
    require_unchanged(place.file)
    return numbers[rows]


def _narrowed(numbers: np.ndarray) -> np.ndarray:
    def as_type(some: np.ndarray, kind: type) -> np.ndarray | None:
        with np.errstate(invalid="ignore"):
            narrow: np.ndarray = some.astype(kind)
        return narrow if (narrow == some).all() else None

    for kind in (np.uint8, np.int16) if numbers.dtype.kind == "f" else ():
        # A few rows are tried first, since most numbers are not whole.
        if (
            as_type(numbers[:8], kind) is not None
            and (narrow := as_type(numbers, kind)) is not None
        ):
            return narrow
    return numbers
