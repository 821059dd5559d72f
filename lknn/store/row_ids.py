"""Stored rows never change, so a later version says what has become of their row ids.

A `Numbering` gives the ids that they have now, and a `RowSet` those of them that are deleted.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lknn.store.codec import load

GONE = 1 << 62  # the id of a row whose file is no longer among the training files


class Run(NamedTuple):
    """The ids `start:stop` have become consecutive ones that begin at `first`."""

    start: int
    stop: int
    first: int


@dataclass(frozen=True)
class Numbering:
    """A numbering maps earlier row ids to present ones. An id in none of its runs is `GONE`."""

    runs: tuple[Run, ...] = (Run(0, GONE, 0),)  # in order

    @classmethod
    def of(cls, runs: Iterable[Run]) -> "Numbering":
        """Sort the runs, and join those that continue each other."""
        joined: list[Run] = []
        for run in sorted(run for run in runs if run.start < run.stop):
            last = joined[-1] if joined else None
            if last and (last.stop, last.first - last.start) == (run.start, run.first - run.start):
                run = joined.pop()._replace(stop=run.stop)
            joined.append(run)
        return cls(tuple(joined))

    def then(self, later: "Numbering") -> "Numbering":
        """Return the numbering that applies this one and then a later one."""
        runs = []
        for start, stop, first in self.runs:
            for own in later.runs:
                low, high = max(first, own.start), min(first + stop - start, own.stop)
                runs.append(
                    Run(start + low - first, start + high - first, own.first + low - own.start)
                )
        return Numbering.of(runs)

    def apply(self, row_ids: np.ndarray) -> np.ndarray:
        if self == UNCHANGED:
            return row_ids
        # The edges part the runs from the gaps between them, whose ids are shifted past `GONE`.
        edges = np.array([(run.start, run.stop) for run in self.runs], np.int64).ravel()
        shifts = np.full(len(edges) + 1, GONE)
        shifts[1::2] = [run.first - run.start for run in self.runs]
        shifted: np.ndarray = shifts[edges.searchsorted(row_ids, "right")]
        shifted += row_ids
        return np.minimum(shifted, GONE, out=shifted)


UNCHANGED = Numbering()


@dataclass(frozen=True)
class RowSet:
    """This is a set of row ids or positions, which takes a bit for each possible one."""

    bits: np.ndarray

    @classmethod
    def of(cls, count: int, parts: Iterable[np.ndarray]) -> "RowSet":
        """Make a set of the numbers, all under `count`, in some arrays."""
        bits = np.zeros(count // 8 + 1, np.uint8)
        for part in parts:
            np.bitwise_or.at(bits, part >> 3, (1 << (part & 7)).astype(np.uint8))
        return cls(bits)

    def contains(self, numbers: np.ndarray) -> np.ndarray:
        bits = np.append(self.bits, np.uint8(0)).take(numbers >> 3, mode="clip")
        return (bits >> (numbers & 7).astype(np.uint8) & 1).view(bool)

    def members(self) -> np.ndarray:
        places = np.flatnonzero(self.bits)
        turns, bits = np.nonzero(np.unpackbits(self.bits[places, None], axis=1, bitorder="little"))
        return places[turns] * 8 + bits


def load_row_set(location: str | None) -> RowSet:
    """Read a stored set. With no location, the set is empty."""
    return load(location, RowSet) if location else RowSet.of(0, ())
