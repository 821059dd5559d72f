"""A fence stops a job from writing to S3 once its lock there has gone to another job.

S3 cannot make a write to one object depend on another object. So every process of a job sends a
write only if it has just seen that the lock is still the job's, and a job that takes a lock over
waits for longer than that before its own first write.
"""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from lknn.errors import LockLostError


class Fence:
    """A fence checks that the metadata of the lock at `location` still names `owner`.

    A successful check is trusted for `trusted_seconds`.
    """

    def __init__(self, location: str, owner: str, trusted_seconds: float) -> None:
        self.location, self.owner, self.trusted_seconds = location, owner, trusted_seconds
        self._seen_at = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker must check for itself, since its clock may differ from this one.
        return Fence, (self.location, self.owner, self.trusted_seconds)

    async def check(self, fs: Any) -> None:
        """Raise unless the job holds the lock. `fs` is the S3 file system that wants to write."""
        # The wall clock is used because the monotonic one stands still while a machine sleeps.
        while abs((now := time.time()) - self._seen_at) > self.trusted_seconds:
            if await fs.owner_of(self.location) != self.owner:
                raise LockLostError(
                    f"Another job took over {self.location} while this one stalled or could not "
                    "reach S3, so this one has stopped writing. Run it again."
                )
            self._seen_at = now


active_fence: ContextVar[Fence | None] = ContextVar("active_fence", default=None)


@contextlib.contextmanager
def fenced(fence: Fence | None) -> Iterator[None]:
    """Have `fence` checked before each write to S3 that this block makes."""
    token = active_fence.set(fence)
    try:
        yield
    finally:
        active_fence.reset(token)
