"""What a worker keeps in memory from one task to the next."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.Lock()
_kept: dict[Hashable, tuple[Any, int]] = {}  # least recently used first


def cached(key: Hashable, size: int, capacity: int, load: Callable[[], T]) -> T:
    """Room is made before loading, so that the old and the new are never held together."""
    with _lock:
        if key not in _kept:
            while _kept and size + sum(held for _, held in _kept.values()) > capacity:
                del _kept[next(iter(_kept))]
            _kept[key] = load(), size
        _kept[key] = _kept.pop(key)
        value: T = _kept[key][0]
        return value


def clear() -> None:
    with _lock:
        _kept.clear()
