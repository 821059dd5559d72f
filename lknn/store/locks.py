"""One writer at a time for an index or an output folder."""

import contextlib
import errno
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from filelock import FileLock, Timeout

from lknn import paths
from lknn.errors import InputError, LknnError

LEASE_SECONDS = 20.0


@contextlib.contextmanager
def locked(folder: str) -> Iterator[Callable[[], None]]:
    """Hold `folder/lock`. Yields a function that raises if the lock has been lost."""
    hold = _lease if paths.is_remote(folder) else _file_lock
    with hold(f"{folder}/lock") as confirm:
        yield confirm


def _busy(location: str) -> InputError:
    folder = location.rsplit("/", 1)[0]
    return InputError(
        f"Another lknn job is writing to {folder}. Wait for it, or use another folder."
    )


@contextlib.contextmanager
def _file_lock(location: str) -> Iterator[Callable[[], None]]:
    """The system frees it when its process dies."""
    folder = os.path.dirname(location)
    try:
        os.makedirs(folder, exist_ok=True)
        held = FileLock(location, timeout=0, thread_local=False).acquire()
    except Timeout:
        raise _busy(location) from None
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EEXIST, errno.ENOTDIR, errno.EROFS):
            raise
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another folder."
        ) from None
    with held:
        yield lambda: None


@contextlib.contextmanager
def _lease(location: str) -> Iterator[Callable[[], None]]:
    """An object that its holder keeps rewriting. One that stops changing was a dead job's.

    Writes are conditional on the object's ETag, and no two hosts' clocks are compared.
    """
    fs, stop, lost = paths.filesystem(location), threading.Event(), threading.Event()
    bucket, key, _ = fs.split_path(location)

    def write(**condition: str) -> str:
        body = uuid.uuid4().hex
        return str(fs.call_s3("put_object", Bucket=bucket, Key=key, Body=body, **condition)["ETag"])

    def current() -> str | None:
        try:
            return str(fs.info(location, refresh=True)["ETag"])
        except FileNotFoundError:
            return None

    seen, deadline = current(), time.monotonic() + LEASE_SECONDS
    while seen and time.monotonic() < deadline:
        time.sleep(LEASE_SECONDS / 40)
        if (now := current()) not in (seen, None):
            raise _busy(location)
        seen = now
    with paths.reaching(location.removesuffix("/lock")):
        try:
            tag = write(IfMatch=seen) if seen else write(IfNoneMatch="*")
        except OSError:
            if current() != seen:
                raise _busy(location) from None
            raise
    guard = threading.Lock()

    def renew() -> None:
        nonlocal tag
        with guard:
            try:
                tag = write(IfMatch=tag)
            except OSError:
                if current() != tag:
                    lost.set()

    def keep_renewing() -> None:
        while not stop.wait(LEASE_SECONDS / 5):
            with contextlib.suppress(OSError):
                renew()

    def confirm() -> None:
        renew()
        if lost.is_set():
            raise LknnError(
                f"Another job took over {location} while this one stalled. Run it again."
            )

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield confirm
    finally:
        stop.set()
        renewer.join()
        if not lost.is_set():
            paths.remove(location)
