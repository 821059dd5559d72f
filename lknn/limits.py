"""These are the limits on the inputs and systems that lknn accepts. See docs/reference.md."""

import sys

from lknn.errors import InputError

MAX_COLUMNS = 65_536  # keeps the scan's 8-bit dot products inside 32-bit sums
MAX_SPARSE_COLUMNS = (1 << 31) - 1
MAX_K = 10_000
MAX_EXPLAINED = 100
MAX_CLASSES = 1_000_000
MAX_PROBA_CLASSES = 10_000
MAX_CATEGORIES = 1_000  # distinct values in one category column
MAX_PARTITIONS = 10_000
MAX_LINE_BYTES = 16 << 20
MAX_MAGNITUDE = 1e150  # squares must stay finite in float64
MAX_WEIGHT = 1e100  # of a row, which can then be multiplied by any target
MAX_RADIUS_NEIGHBORS = 1_000_000  # for one query


def require_supported_system() -> None:
    """Refuse Windows, since jobs rely on POSIX signals, folder syncing and slashes in paths."""
    if sys.platform == "win32":
        raise InputError(
            "lknn does not run on Windows itself. Install it in WSL, the Windows Subsystem for "
            "Linux: `wsl --install` sets that up."
        )
