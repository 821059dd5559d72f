"""This module has the decorators that compile kernels, and helpers for the arrays they take."""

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
    """Compile a function that only kernels call, and inline it into them."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and keep its machine code between runs."""
    compiled = numba.njit(**_OPTIONS)(function)
    enable_caching(compiled)
    return compiled


def plain(array: Any, dtype: Any = None) -> np.ndarray:
    """Make an array C-ordered, writable and aligned, since Numba recompiles for any other kind."""
    return np.require(array, dtype, ["C", "W", "A", "E"])


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Allocate zeros that start on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
