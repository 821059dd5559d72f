"""This module keeps kernels' machine code between runs, in a folder that machines may share."""

import contextlib
import functools
import hashlib
import os
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite

from lknn.kernels.target import CPU_FEATURES, CPU_NAME

_PACKAGE = Path(__file__).parent.parent
_CHECKSUM_BYTES = 32


def machine_code(function: Callable[..., Any], kinds: Any, make: Callable[[], bytes]) -> bytes:
    """Return a kernel's machine code for arguments of these kinds, from the cache or from `make`.

    An entry is the code and then a checksum, which covers the entry's name too. One that is
    missing, cut short or misplaced is made again.
    """
    source = _source_digest(function.__module__), _source_digest("lknn.kernels.compiler")
    name = f"{function.__name__}-{_digest(repr((source, kinds)))}.o"

    def signed(code: bytes) -> bytes:
        return code + hashlib.sha256(f"{_target()}/{name}".encode() + code).digest()

    entry = _root() / "lknn" / _target() / name
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if stored == signed(code := stored[:-_CHECKSUM_BYTES]):
            return code
    code, draft = make(), entry.with_name(f"{uuid.uuid4().hex}.draft")
    # A folder that is full or read-only costs later runs their compiling time, and no more.
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(signed(code))
            draft.replace(entry)
        finally:
            draft.unlink(missing_ok=True)
    return code


def _root() -> Path:
    named = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(named or os.path.expanduser("~/.cache"))


@functools.cache
def _target() -> str:
    """Name the CPU and the compiler, on which machine code depends as well as on its source.

    Each release of Numba has its own of llvmlite, which is far quicker to ask.
    """
    return f"{CPU_NAME}-{_digest(repr((CPU_FEATURES, llvmlite.__version__)))}"


@functools.cache
def _source_digest(module: str) -> str:
    """Hash a module's source and that of the kernel modules it imports, which it may inline."""
    source = _PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py").read_text("utf-8")
    imported = re.findall(r"^from (lknn\.kernels\.\w+) import", source, re.MULTILINE)
    return _digest("".join([source, *map(_source_digest, imported)]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
