"""This module has the threads that feed the GPU.

Each has a CUDA stream, so one's copies overlap another's kernels. The whole process shares them,
which bounds the GPU's working memory however many tasks search at once.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from lknn.gpu.devices import is_interpreted

# A plain "cuda" is each thread's current card, which a caller may have changed for its own thread.
DEVICE = torch.device("cpu" if is_interpreted() else "cuda:0")
SEARCHING_STREAMS = 3
_INTERPRETED_BYTES = 1 << 30
_launching = threading.Lock()  # a first launch compiles, and the interpreter patches globals


def _take_stream() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())


searching = ThreadPoolExecutor(SEARCHING_STREAMS, "lknn-gpu", _take_stream)
loading = ThreadPoolExecutor(1, "lknn-gpu-rows", _take_stream)


def launch(kernel: Any, programs: int, *arguments: Any, **settings: Any) -> None:
    """Launch a Triton kernel as a one-dimensional grid of `programs`."""
    with _launching, np.errstate(all="ignore"):  # the interpreter computes masked lanes too
        kernel[(programs,)](*arguments, **settings)


def upload(array: np.ndarray) -> torch.Tensor:
    # Unlike `from_numpy`, this takes a read-only mapping without copying it in main memory first.
    return torch.tensor(np.require(array, requirements="C"), device=DEVICE)


def finish() -> None:
    """Wait for this thread's stream, before another reads what it wrote."""
    if DEVICE.type == "cuda":
        torch.cuda.current_stream(DEVICE).synchronize()


def free_bytes() -> int:
    """Return the GPU's free memory, counting what torch has reserved but does not use."""
    if DEVICE.type != "cuda":
        return _INTERPRETED_BYTES
    idle = torch.cuda.memory_reserved(DEVICE) - torch.cuda.memory_allocated(DEVICE)
    return int(torch.cuda.mem_get_info(DEVICE)[0] + idle)


def shared_bytes() -> int:
    """Return the shared memory that one program of a kernel may have."""
    if DEVICE.type != "cuda":
        return 0
    properties: Any = torch.cuda.get_device_properties(DEVICE)
    return int(properties.shared_memory_per_block_optin)
