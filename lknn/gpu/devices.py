"""This module finds a machine's GPUs, and tests what a process can do with one."""

import functools
import importlib
import os
import shutil
import subprocess
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """This says whether a process can train, and whether it can search, on its GPU."""

    trains: bool
    searches: bool
    problem: str = ""  # why it cannot do both
    name: str = "cuda"  # for reports

    @property
    def training_device(self) -> str:
        return "cuda" if self.trains else "cpu"


NO_GPU = Device(trains=False, searches=False)


def visible_gpus() -> list[str]:
    """List the GPUs that this process may use, as CUDA_VISIBLE_DEVICES would name them.

    They are counted by nvidia-smi, since importing torch takes seconds.
    """
    present, named = _count_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is None or not present:
        return list(map(str, range(present)))
    return [gpu for gpu in named.split(",") if gpu.strip() not in ("", "-1")]


@functools.cache
def _count_gpus() -> int:
    if not (tool := shutil.which("nvidia-smi")):
        return 0
    listing = subprocess.run([tool, "-L"], capture_output=True, text=True, check=False).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def may_search(device: str) -> bool:
    """Say whether this `--device` setting allows searching on a GPU.

    The search kernels have run only under Triton's interpreter, so `auto` leaves them out.
    """
    return device == "cuda"


def is_interpreted() -> bool:
    """Say whether Triton's interpreter stands in for a GPU, on tensors in main memory."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def inspect_gpu(device: str) -> Device:
    """Find what this process can do on its GPU, by trying a tiny search and a tiny training.

    A GPU that torch sees can still be too old or full, or Triton can lack its C compiler.
    """
    import torch

    if not torch.cuda.is_available() and not is_interpreted():
        return Device(False, False, f"torch {torch.__version__} sees no GPU")
    searching = _rehearse("lknn.gpu.scanner", "searching") if may_search(device) else ""
    searches = may_search(device) and not searching
    if is_interpreted():
        return Device(False, searches, searching, "Triton's interpreter")
    training = _rehearse("lknn.learned.training", "training")
    return Device(not training, searches, training or searching)


def weakest(devices: Sequence[Device]) -> Device:
    """Return what all the devices can do, with the first problem that any of them has."""
    problem = next((device.problem for device in devices if device.problem), "")
    trains, searches = (
        all(device.trains for device in devices),
        all(device.searches for device in devices),
    )
    return Device(trains, searches, problem, devices[0].name)


def _rehearse(module: str, work: str) -> str:
    """Run a module's `rehearse`, and describe its failure. An empty string means success."""
    try:
        _rehearse_until_passed(module)
    except Exception as error:
        return f"{work} fails with {type(error).__name__}: {textwrap.shorten(str(error), 300)}"
    return ""


@functools.cache
def _rehearse_until_passed(module: str) -> None:
    """Run a module's `rehearse`, unless it has already passed in this process.

    A failure is not cached: a worker outlives the job, and its GPU may be free for the next.
    """
    importlib.import_module(module).rehearse()
