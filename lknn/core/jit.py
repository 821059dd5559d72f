"""How kernels are compiled and cached."""

import functools
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

# Kernels never allocate, so they can run without reference counts, which cost an atomic
# operation each time an array is passed along.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_PACKAGE = Path(__file__).parent.parent
_ALIGNMENT = 64


def inlined(function: Callable[..., Any]) -> Any:
    """A piece of a kernel."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """A compiled function that Python calls. Its machine code is kept between runs."""
    compiled = numba.njit(**_OPTIONS)(function)
    configured = numba.config.CACHE_DIR
    root = configured or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # Numba notices a change to a kernel's own file only; the digest covers what it inlines.
    numba.config.CACHE_DIR = os.path.join(root, "lknn", _digest(function.__module__))
    try:
        compiled.enable_caching()
    except RuntimeError:
        pass  # nowhere is writable, so each process compiles for itself
    finally:
        numba.config.CACHE_DIR = configured
    return compiled


@functools.cache
def _digest(module: str) -> str:
    source = _PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py").read_text("utf-8")
    imported = re.findall(r"^from (lknn\.core\.\w+) import", source, re.MULTILINE)
    return hashlib.sha256("".join([source, *map(_digest, imported)]).encode()).hexdigest()[:16]


def plain(array: Any, dtype: Any = None) -> np.ndarray:
    """The array C-ordered and writable: any other kind would compile the kernel again."""
    return np.require(array, dtype, ["C", "W", "A", "E"])


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
