"""Preloaded by worker processes, so that they all import at once and not each at its first task."""

import gc
import importlib

from distributed import Worker


def dask_setup(worker: Worker) -> None:
    gc.disable()  # importing makes many objects and no garbage
    for module in ("lknn.pipeline", "pandas"):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
