"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from lknn.kernels.cache import enable_caching

# Kernels never allocate, so they can run without reference counts, which cost an atomic
# operation each time an array is passed along.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_ALIGNMENT = 64


def inlined(function: Callable[..., Any]) -> Any:
    """A piece of a kernel."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """A compiled function that Python calls. Its machine code is kept between runs."""
    compiled = numba.njit(**_OPTIONS)(function)
    enable_caching(compiled)
    return compiled


def plain(array: Any, dtype: Any = None) -> np.ndarray:
    """The array C-ordered and writable: any other kind would compile the kernel again."""
    return np.require(array, dtype, ["C", "W", "A", "E"])


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
