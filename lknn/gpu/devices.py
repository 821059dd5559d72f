"""Which cards a machine has, and what a process can do with one."""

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
    trains: bool
    searches: bool
    problem: str = ""  # why it cannot do both
    name: str = "cuda"  # for reports

    @property
    def training_device(self) -> str:
        return "cuda" if self.trains else "cpu"


NO_GPU = Device(trains=False, searches=False)


def visible_gpus() -> list[str]:
    """Asked of the driver's own tool, since importing torch takes seconds."""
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
    """The search kernels have run only under Triton's interpreter, so `auto` leaves them out."""
    return device == "cuda"


def is_interpreted() -> bool:
    """Triton's own switch. Its interpreter stands in for a card, on tensors in main memory."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def inspect_gpu(device: str) -> Device:
    """By trying: a card can be too old or full, or Triton lack its C compiler."""
    import torch

    if not torch.cuda.is_available() and not is_interpreted():
        return Device(False, False, f"torch {torch.__version__} sees no GPU")
    searching = _rehearse("lknn.gpu.scanner", "searching") if may_search(device) else ""
    searches = may_search(device) and not searching
    if is_interpreted():
        return Device(False, searches, searching, "Triton's interpreter")
    training = _rehearse("lknn.learned.training", "training")
    return Device(not training, searches, training or searching)


def weakest(cards: Sequence[Device]) -> Device:
    """What they can all do."""
    problem = next((card.problem for card in cards if card.problem), "")
    trains, searches = all(card.trains for card in cards), all(card.searches for card in cards)
    return Device(trains, searches, problem, cards[0].name)


def _rehearse(module: str, work: str) -> str:
    try:
        _rehearse_until_passed(module)
    except Exception as error:
        return f"{work} fails with {type(error).__name__}: {textwrap.shorten(str(error), 300)}"
    return ""


@functools.cache
def _rehearse_until_passed(module: str) -> None:
    """A failure is not cached: a worker outlives the job, and its card may be free for the next."""
    importlib.import_module(module).rehearse()
