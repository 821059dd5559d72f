"""Which cards a machine has, and what a process can do with one."""

import functools
import os
import shutil
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    trains: bool
    searches: bool
    problem: str = ""  # why it cannot do both


NO_CARD = Card(trains=False, searches=False)


def visible_gpus() -> list[str]:
    """Asked of the driver's own tool, since importing torch takes seconds."""
    present, named = _count_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is None or not present:
        return [str(number) for number in range(present)]
    return [gpu for gpu in named.split(",") if gpu.strip() not in ("", "-1")]


@functools.cache
def _count_gpus() -> int:
    if not (tool := shutil.which("nvidia-smi")):
        return 0
    listing = subprocess.run([tool, "-L"], capture_output=True, text=True, check=False).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def is_interpreted() -> bool:
    """Triton's own switch. Its interpreter stands in for a card, on tensors in main memory."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def inspect_card() -> Card:
    """Runs a kernel, since Triton also needs a C compiler and a card that it knows."""
    import torch

    trains = torch.cuda.is_available()
    if not trains and not is_interpreted():
        return Card(False, False, f"torch {torch.__version__} sees no GPU")
    try:
        from lknn.gpu.scanner import rehearse

        rehearse()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
        return Card(trains, False, f"Triton cannot run ({cause})")
    return Card(trains, True)
