"""This is the command line. It imports nothing heavy until a command runs."""

import gc
import os
import signal
import sys
from types import FrameType

from lknn.errors import InputError, LknnError
from lknn.limits import require_supported_system


def main() -> None:
    """Run a command, and turn any error into a message on stderr and an exit status."""
    # Importing the libraries makes a million objects, none of them garbage. Collecting among
    # them, on the way in and on the way out, would be a third of a small job's time.
    gc.set_threshold(200_000)
    signal.signal(signal.SIGTERM, _stop)
    try:
        require_supported_system()
        from lknn.cli.commands import app

        app()
    except Exception as error:
        if os.environ.get("LKNN_DEBUG"):
            raise
        message = str(error)
        if not isinstance(error, LknnError):
            message = f"{type(error).__name__}: {error}\nSet LKNN_DEBUG=1 for a traceback."
        print(f"lknn: {message}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        gc.freeze()


def _stop(number: int, frame: FrameType | None) -> None:
    """Unwind as Ctrl-C does, so that workers and servers are stopped on the way out."""
    sys.exit(128 + number)
