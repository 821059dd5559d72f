"""A background thread keeps a lock or a pin alive."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def renewing(renew: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `renew` every `seconds` until the block ends, whether or not the last call worked."""
    stop = threading.Event()

    def keep_renewing() -> None:
        while not stop.wait(seconds):
            # A failed connection to S3 raises the errors of botocore or aiohttp, not an OSError.
            with contextlib.suppress(Exception):
                renew()

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        stop.set()
        renewer.join()
