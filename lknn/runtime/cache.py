"""The cache keeps data in a worker's memory from one task to the next."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass
class _Entry:
    value: Any
    size: int
    users: int = 0


_changed = threading.Condition()
_kept: dict[Hashable, _Entry] = {}  # least recently used first


@contextlib.contextmanager
def cached(key: Hashable, size: int, capacity: int, load: Callable[[], T]) -> Iterator[T]:
    """Yield the value for `key`, calling `load` if it is not cached.

    Before loading, the least recently used entries are evicted until `size` fits in `capacity`. An
    entry that another thread is using is never evicted, so this may wait for that thread.
    """
    with _changed:
        while key not in _kept:
            if not _kept or size + sum(entry.size for entry in _kept.values()) <= capacity:
                _kept[key] = _Entry(load(), size)
            elif idle := [old for old in _kept if not _kept[old].users]:
                del _kept[idle[0]]
            else:
                _changed.wait()
        entry = _kept[key] = _kept.pop(key)
        entry.users += 1
    try:
        yield entry.value
    finally:
        with _changed:
            entry.users -= 1
            _changed.notify_all()


def clear() -> None:
    with _changed:
        _kept.clear()
        _changed.notify_all()
