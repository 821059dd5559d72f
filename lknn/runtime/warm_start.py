"""Worker processes preload this, so that they all import at once and not at their first tasks."""

import gc
import importlib

from distributed import Worker


def dask_setup(worker: Worker) -> None:
    gc.disable()  # Importing makes many objects and no garbage.
    for module in ("lknn.pipeline", "pandas"):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
