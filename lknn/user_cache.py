"""This module keeps compiled code between runs, in a folder that machines may share.

An entry is its content and then a checksum, which covers the entry's name too. One that is missing,
cut short or misplaced is simply made again.
"""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

_CHECKSUM_BYTES = 32


def read(name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = _entry(name).read_bytes()
        if stored == _signed(name, content := stored[:-_CHECKSUM_BYTES]):
            return content
    return None


def write(name: str, content: bytes) -> None:
    """Store an entry. A folder that is full or read-only costs later runs time, and no more."""
    draft = (entry := _entry(name)).with_name(f"{uuid.uuid4().hex}.draft")
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_signed(name, content))
            draft.replace(entry)
        finally:
            draft.unlink(missing_ok=True)


def _signed(name: str, content: bytes) -> bytes:
    return content + hashlib.sha256(name.encode() + content).digest()


def _entry(name: str) -> Path:
    named = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(named or os.path.expanduser("~/.cache"), "lknn", name)
