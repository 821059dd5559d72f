"""This module finds a machine's GPUs, and tests what a process can do with one."""

import functools
import importlib
import os
import shutil
import subprocess
import textwrap
from dataclasses import dataclass

SEARCHING, TRAINING = "searching", "training"
_MODULES = {SEARCHING: "lknn.gpu.scanner", TRAINING: "lknn.learned.training"}
# These are the half-precision operations of one multiprocessor in a cycle, by compute capability.
# Cards for graphics and inference have the last figure, and none is taken to beat an H100.
_TENSOR_RATES, _OTHER_RATE = {(8, 0): 2048, (9, 0): 4096, (10, 0): 4096, (10, 3): 4096}, 1024
_H100_RATE = 132 * 4096

# The kinds of work that this process's GPU has passed. A failure is not remembered: a worker
# outlives the job, and its GPU may be free for the next. A forked child cannot use CUDA at all.
_passed = set[str]()
os.register_at_fork(after_in_child=_passed.clear)


@dataclass(frozen=True)
class Device:
    """This is where a process can do one kind of work. Reports show its `name`."""

    name: str = "cpu"
    problem: str = ""  # why it cannot use its GPU
    slowness: float = 1.0  # how many times as long as an H100 it takes to scan

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"


CPU = Device()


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


def is_interpreted() -> bool:
    """Say whether Triton's interpreter stands in for a GPU, on tensors in main memory."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def has_passed(work: str) -> bool:
    """Say whether this process has already started its GPU for a kind of work."""
    return work in _passed


def inspect_gpu(work: str) -> Device:
    """Find whether this process can do a kind of work on its GPU, by trying a tiny piece of it.

    A GPU that torch sees can still be too old or full, or Triton can lack its C compiler.
    """
    import torch

    if is_interpreted() and work == TRAINING:
        return CPU
    if not torch.cuda.is_available() and not is_interpreted():
        return Device(problem=f"torch {torch.__version__} sees no GPU")
    if work not in _passed:
        try:
            importlib.import_module(_MODULES[work]).rehearse()
        except Exception as error:
            cause = f"{type(error).__name__}: {textwrap.shorten(str(error), 300).rstrip('.')}"
            return Device(problem=f"{work} fails with {cause}")
        _passed.add(work)
    if is_interpreted():
        return Device("Triton's interpreter")
    card = torch.cuda.get_device_properties(0)
    rate = card.multi_processor_count * _TENSOR_RATES.get((card.major, card.minor), _OTHER_RATE)
    return Device("cuda", slowness=max(_H100_RATE / rate, 1))
