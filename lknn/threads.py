"""Long loops over rows share their work among the threads that the caller allows.

The kernels release Python's lock, so this keeps every core busy even when a stage has one task.
Work is cut in the same way however many threads there are, so results never depend on that.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import TypeVar

from lknn.fence import active_fence, fenced

Item = TypeVar("Item")
T = TypeVar("T")

# A pool's own threads see the default, so a loop inside a shared loop is not shared again.
allowed_threads: ContextVar[int] = ContextVar("threads", default=1)


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    token = allowed_threads.set(count)
    try:
        yield
    finally:
        allowed_threads.reset(token)


def map_in_threads(function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """Call a function on each item, and return the results in order, or raise the first error."""
    items, count = list(items), allowed_threads.get()
    if count == 1 or len(items) < 2:
        return list(map(function, items))
    fence = active_fence.get()

    def call(item: Item) -> T:
        with fenced(fence):
            return function(item)

    futures = [_pool(count).submit(call, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:  # No call may outlive an error, since its caller may then delete what it writes.
        wait([future for future in futures if not future.cancel()])


def chunks(count: int, size: int) -> list[slice]:
    """Cut `count` items into consecutive slices of at most `size`, which is at least 1."""
    size = max(size, 1)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


_pool = functools.cache(ThreadPoolExecutor)
os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the pool's threads.
