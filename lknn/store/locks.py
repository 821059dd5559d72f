"""Locks allow one writer at a time in an index or an output folder."""

import contextlib
import errno
import time
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from filelock import FileLock, Timeout

from lknn import paths
from lknn.errors import InputError
from lknn.fence import Fence, fenced
from lknn.store.renewing import renewing

LEASE_SECONDS = 20.0  # a lock on S3 that has not changed for this long is taken over


def locked(folder: str) -> contextlib.AbstractContextManager[None]:
    """Hold `folder/lock`, or raise `InputError` if another job does."""
    return _lease(folder) if paths.is_remote(folder) else _file_lock(folder)


def remove_lock_file(folder: str) -> None:
    """Delete the holder's local lock file. A lock on S3 is deleted when it is released."""
    if not paths.is_remote(folder):
        paths.remove(f"{folder}/lock")


def _busy(folder: str) -> InputError:
    return InputError(
        f"Another lknn job is writing to {folder}. Wait for it, or use another folder."
    )


@contextlib.contextmanager
def _file_lock(folder: str) -> Iterator[None]:
    """Hold a local lock, which the system frees if its process dies."""
    try:
        paths.make_folder(folder)
        held = FileLock(f"{folder}/lock", timeout=0, thread_local=False).acquire()
    except Timeout:
        raise _busy(folder) from None
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EEXIST, errno.ENOTDIR, errno.EROFS):
            raise
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another folder."
        ) from None
    with held:
        yield


@contextlib.contextmanager
def _lease(folder: str) -> Iterator[None]:
    """Hold a lock on S3, and keep rewriting it to show that this job is alive.

    S3 cannot tell that a job has died, so a lock that stops changing is taken over. If this job
    loses the lock that way, its fence stops it from writing any more.
    """
    lease = _Lease(folder)
    with paths.reaching(folder):
        took_over = lease.acquire()
    try:
        with renewing(lease.renew, LEASE_SECONDS / 5), fenced(lease.fence):
            if took_over:  # The last holder may be alive, and still trust its last check.
                time.sleep(2 * lease.fence.trusted_seconds)
            yield
    finally:
        # A lock that cannot be deleted now is taken over later, so that does not fail the job.
        with contextlib.suppress(Exception):
            lease.release()


class _LockState(NamedTuple):
    etag: str
    is_ours: bool


class _Lease:
    """A lease is a lock object on S3. Every change to it is conditional on its ETag.

    A write can land and yet fail, if its reply is lost and the retry meets the write itself. So the
    owner in the object's metadata, and not the outcome of a request, says who holds it.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._fs = folder, paths.filesystem(folder)
        self.fence = Fence(f"{folder}/lock", uuid.uuid4().hex, LEASE_SECONDS / 8)
        bucket, key, _ = self._fs.split_path(self.fence.location)
        self._object = {"Bucket": bucket, "Key": key}

    def acquire(self) -> bool:
        """Take the lock, and return whether it was taken over from another job."""
        # Watching for a change needs no agreement between two hosts' clocks.
        seen, deadline = self._read(), time.monotonic() + LEASE_SECONDS
        while seen and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 40)
            if (now := self._read()) not in (seen, None):
                raise _busy(self._folder)
            seen = now
        try:
            self._replace(seen)
        except Exception:
            if (now := self._read()) == seen:
                raise
            if not (now and now.is_ours):
                raise _busy(self._folder) from None
        return seen is not None

    def renew(self) -> None:
        # A request that hangs is given up in time for the next renewal.
        if (now := self._read(LEASE_SECONDS / 5)) and now.is_ours:
            self._replace(now, LEASE_SECONDS / 5)

    def release(self) -> None:
        if (now := self._read(LEASE_SECONDS)) and now.is_ours:
            self._fs.call_s3(
                "delete_object", timeout=LEASE_SECONDS, IfMatch=now.etag, **self._object
            )

    def _read(self, timeout: float | None = None) -> _LockState | None:
        try:
            reply = self._fs.call_s3("head_object", timeout=timeout, **self._object)
        except FileNotFoundError:
            return None
        return _LockState(reply["ETag"], reply["Metadata"].get("owner") == self.fence.owner)

    def _replace(self, seen: _LockState | None, timeout: float | None = None) -> None:
        """Write the lock as ours, provided that it is still in the state `seen`."""
        condition = {"IfMatch": seen.etag} if seen else {"IfNoneMatch": "*"}
        content = {"Body": uuid.uuid4().hex, "Metadata": {"owner": self.fence.owner}}
        self._fs.call_s3("put_object", timeout=timeout, **content, **condition, **self._object)
