"""This module has the decorators that mark kernels, and helpers for the arrays they take.

A kernel is compiled when it is first called with arguments of some kinds, and its machine code is
kept between runs. Numba takes longer to import than a small job takes to run, so only `compiler`
imports it, and only when the cache lacks a kernel.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lknn.kernels.arguments import Kind, pack
from lknn.kernels.cache import machine_code
from lknn.kernels.target import load

_ALIGNMENT = 64


@dataclass(frozen=True)
class Inlined:
    """This is a function that only kernels call."""

    function: Callable[..., Any]


def inlined(function: Callable[..., Any]) -> Any:
    """Mark a function that only kernels call, to be inlined into them."""
    return Inlined(function)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Mark a function that Python calls, with arrays, numbers and named tuples of those.

    It may not allocate, and it gives its results by writing to its arrays.
    """
    loaded: dict[tuple[Kind, ...], Callable[[bytes], int]] = {}
    lock = threading.Lock()

    def make(kinds: tuple[Kind, ...]) -> bytes:
        from lknn.kernels.compiler import compile_kernel

        return compile_kernel(function, kinds)

    @functools.wraps(function)
    def call(*arguments: Any) -> None:
        kinds, table = pack(arguments)
        with lock:
            if kinds not in loaded:
                loaded[kinds] = load(machine_code(function, kinds, lambda: make(kinds)))
        if loaded[kinds](table):
            raise RuntimeError(f"The kernel {function.__name__} failed. This is a bug.")

    return call


def plain(array: Any, dtype: Any = None) -> np.ndarray:
    """Make an array C-ordered and aligned, as kernels need. It is copied only if it must be."""
    return np.require(array, dtype, ["C", "A", "E"])


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Allocate zeros that start on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
