"""This module names kernels' machine code in the user's cache, by all that it depends on."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite

from lknn import user_cache
from lknn.kernels.target import CPU_FEATURES, CPU_NAME

_PACKAGE = Path(__file__).parent.parent


def machine_code(function: Callable[..., Any], kinds: Any, make: Callable[[], bytes]) -> bytes:
    """Return a kernel's machine code for arguments of these kinds, from the cache or `make`."""
    source = _source_digest(function.__module__), _source_digest("lknn.kernels.compiler")
    name = f"{_target()}/{function.__name__}-{_digest(repr((source, kinds)))}.o"
    if (code := user_cache.read(name)) is None:
        user_cache.write(name, code := make())
    return code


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
