"""A pin says which version of an index a job is reading, so that no build deletes it."""

import contextlib
import time
import uuid
from collections.abc import Iterator

from lknn import paths
from lknn.store.renewing import renewing

# A killed job's pin lapses after this time, which is long because hosts' clocks may differ.
PIN_SECONDS = 3600.0


@contextlib.contextmanager
def pinned(root: str, version: str) -> Iterator[None]:
    """Pin a version until the block ends.

    A job that may not write to the index runs without a pin, and so survives just one rebuild.
    """
    location = f"{root}/readers/{uuid.uuid4().hex}.json"

    def renew() -> None:
        pin = {"version": version, "until": time.time() + PIN_SECONDS}
        paths.write_json(location, pin, durable=False)

    with contextlib.suppress(OSError):
        renew()
    try:
        with renewing(renew, PIN_SECONDS / 60):
            yield
    finally:
        # A pin that cannot be deleted lapses by itself, so that does not fail the job.
        with contextlib.suppress(Exception):
            paths.remove(location)


def pinned_versions(root: str) -> set[str]:
    """Return the versions that jobs are reading, and delete the pins that have lapsed."""
    versions = set()
    for name in paths.children(f"{root}/readers"):
        with contextlib.suppress(FileNotFoundError, ValueError):  # just ended, or being written
            pin = paths.read_json(location := f"{root}/readers/{name}")
            if pin["until"] > time.time():
                versions.add(pin["version"])
            else:
                paths.remove(location)
    return versions
