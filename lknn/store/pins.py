"""Jobs say which version of an index they are reading, so that no build deletes it."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator

from lknn import paths

PIN_SECONDS = 3600.0  # a killed job's pin lapses then; hosts' clocks may differ by most of it


@contextlib.contextmanager
def pinned(root: str, version: str) -> Iterator[None]:
    """A job that may not write to the index goes unpinned, and so survives just one rebuild."""
    location, stop = f"{root}/readers/{uuid.uuid4().hex}.json", threading.Event()

    def renew() -> None:
        with contextlib.suppress(OSError):
            paths.write_json(location, {"version": version, "until": time.time() + PIN_SECONDS})

    def keep_renewing() -> None:
        while not stop.wait(PIN_SECONDS / 12):
            renew()

    renew()
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        stop.set()
        renewer.join()
        with contextlib.suppress(OSError):
            paths.remove(location)


def pinned_versions(root: str) -> set[str]:
    """Lapsed pins are deleted."""
    versions = set()
    for name in paths.children(f"{root}/readers"):
        with contextlib.suppress(FileNotFoundError, ValueError):  # just ended, or being written
            pin = paths.read_json(location := f"{root}/readers/{name}")
            if pin["until"] > time.time():
                versions.add(pin["version"])
            else:
                paths.remove(location)
    return versions
