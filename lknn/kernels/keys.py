"""This module groups rows or queries by their keys, in a time that is linear in their number."""

from typing import NamedTuple

import numpy as np

from lknn.kernels.jit import kernel, plain
from lknn.kernels.tags import HIDDEN

_SPREAD = np.uint64(0x9E3779B97F4A7C15)


class Keys(NamedTuple):
    """Key `keys[i]` has the items `order[starts[i]:starts[i + 1]]`, in ascending order."""

    keys: np.ndarray
    starts: np.ndarray
    order: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.starts)

    def take(self, places: np.ndarray) -> "Keys":
        """Keep the keys at some places, in that order."""
        counts = self.starts[places + 1] - self.starts[places]
        starts = np.r_[0, np.cumsum(counts)]
        taken = Keys(self.keys[places], starts, np.empty(starts[-1], np.int64))
        _take(self, plain(places, np.int64), taken)
        return taken


def group_by_key(keys: np.ndarray) -> Keys:
    """Group the items that are not hidden. The keys come in the order of their first items."""
    items, slots = np.flatnonzero(keys != HIDDEN), 1 << 12
    keys, places = (
        plain(keys[items] if len(items) < len(keys) else keys),
        np.empty(len(items), np.int32),
    )
    while True:
        table, found = np.full(slots, -1, np.int32), np.zeros(1, np.int64)
        distinct, starts = np.empty(slots // 2, np.int64), np.zeros(slots // 2 + 2, np.int64)
        _number(keys, table, distinct, starts, places, found)
        if found[0] < len(distinct):
            break
        slots *= 16
    starts, order = np.cumsum(starts[: found[0] + 2]), np.empty(len(items), np.int64)
    _deal(items, places, starts, order)
    return Keys(distinct[: found[0]], starts[:-1], order)


@kernel
def _number(
    keys: np.ndarray,
    table: np.ndarray,
    distinct: np.ndarray,
    counts: np.ndarray,
    places: np.ndarray,
    found: np.ndarray,
) -> None:
    """Number the distinct keys by a hash table, or stop when that is half full.

    The count of key i is written to `counts[i + 2]`.
    """
    mask = np.uint64(len(table) - 1)
    for item in range(len(keys)):
        slot = (np.uint64(keys[item]) * _SPREAD >> np.uint64(32)) & mask
        while table[slot] >= 0 and distinct[np.uint32(table[slot])] != keys[item]:
            slot = (slot + np.uint64(1)) & mask
        if table[slot] < 0:
            table[slot], distinct[found[0]] = found[0], keys[item]
            found[0] += 1
            if found[0] == len(distinct):
                return
        places[item] = table[slot]
        counts[np.uint32(table[slot] + 2)] += 1


@kernel
def _deal(items: np.ndarray, places: np.ndarray, starts: np.ndarray, order: np.ndarray) -> None:
    """Put key i's items in `order` from `starts[i + 1]` on, which then holds their end."""
    for at in range(len(items)):
        place = np.uint32(places[at] + 1)
        order[np.uint64(starts[place])] = items[at]
        starts[place] += 1


@kernel
def _take(every: Keys, places: np.ndarray, out: Keys) -> None:
    for turn in range(len(places)):
        start = every.starts[places[turn]]
        for at in range(out.starts[turn + 1] - out.starts[turn]):
            out.order[np.uint64(out.starts[turn] + at)] = every.order[np.uint64(start + at)]
