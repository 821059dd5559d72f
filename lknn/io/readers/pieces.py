"""This module regroups converted rows from the sizes that suit a reader into even batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from lknn.io.readers import cells
from lknn.io.readers.kept import KEPT
from lknn.io.records import BATCH_STORED, CARRIED, Batch, count_stored
from lknn.kernels.sparse_rows import SparseRows, as_dense


@dataclass(frozen=True)
class Piece:
    """A piece holds any number of converted rows.

    `numbers` is (rows, width), or `SparseRows`. The keys of `columns` are any of "labels",
    "targets" and "ids", the name of each carried column's array, each category's position among the
    schema's, and KEPT with the name of each kept column.
    """

    numbers: np.ndarray
    columns: dict[str | int, pa.Array]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> "Piece":
        return Piece(self.numbers[rows], {key: c[rows] for key, c in self.columns.items()})


def regroup(pieces: Iterable[Piece], rows: int, sparse: bool = False) -> Iterator[Batch]:
    """Yield the pieces' rows in order, in batches of exactly `rows` rows but for the last.

    A `sparse` batch also ends with the row that brings it to `BATCH_STORED` values.
    """
    held: list[Piece] = []
    room, values = rows, BATCH_STORED
    for piece in pieces:
        piece = replace(piece, numbers=SparseRows.of(piece.numbers)) if sparse else piece
        while len(piece):
            fitting = room
            if sparse:
                fitting = min(room, int(SparseRows.of(piece.numbers).starts.searchsorted(values)))
            held.append(piece[:fitting])
            room, values = room - len(held[-1]), values - count_stored(held[-1].numbers) * sparse
            piece = piece[fitting:]
            if not room or values <= 0:
                yield as_batch(held, sparse)
                held, room, values = [], rows, BATCH_STORED
    if held:
        yield as_batch(held, sparse)


def as_batch(pieces: list[Piece], sparse: bool) -> Batch:
    """Join pieces into one batch, and encode its categories and labels."""
    matrices = [piece.numbers if sparse else as_dense(piece.numbers) for piece in pieces]
    numbers = np.concatenate(matrices) if len(pieces) > 1 else matrices[0]
    columns = {
        key: pa.concat_arrays([piece.columns[key] for piece in pieces]) for key in pieces[0].columns
    }
    labels, targets = columns.get("labels"), columns.get("targets")
    return Batch(
        numbers=numbers,
        categories=tuple(cells.coded(c) for key, c in columns.items() if isinstance(key, int)),
        labels=None if labels is None else cells.coded(labels),
        targets=None if targets is None else targets.to_numpy(zero_copy_only=False, writable=True),
        ids=columns.get("ids"),
        carried=tuple(c for key, c in columns.items() if str(key).startswith(CARRIED)),
        kept={str(key)[len(KEPT) :]: c for key, c in columns.items() if str(key).startswith(KEPT)},
    )
