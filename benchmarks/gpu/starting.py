"""These steps describe the machine, and measure what a process pays to start using its card."""

import os
import shutil
import subprocess
import time
from importlib.metadata import version

from benchmarks import tables
from benchmarks.gpu.setting import RECALL, K, Setting, normal
from lknn.gpu.devices import SEARCHING, TRAINING, inspect_gpu
from lknn.gpu.pool import START
from lknn.index.check import Request
from lknn.index.memory import Index
from lknn.index.queries import QueryBatch
from lknn.metrics import make_metric
from lknn.runtime.budget import BASELINE, CUDA_BASELINE


def machine(setting: Setting) -> None:
    print(f"Processor: {tables.hardware()}")
    if tool := shutil.which("nvidia-smi"):
        fields = "--query-gpu=name,memory.total,driver_version,compute_cap"
        subprocess.run([tool, fields, "--format=csv"], check=False)
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "numba", "dask")))
    print(f"A first start, which compiles: {_rehearse(SEARCHING):.1f} s")

    import torch

    slowness = inspect_gpu(SEARCHING).slowness
    print(f"CUDA {torch.version.cuda}; planned as {slowness:.1f} times as slow as an H100")


def start(setting: Setting) -> None:
    print(f"Starting to search: {_rehearse(SEARCHING):.1f} s; planned as {START / 1e9:.1f} s")
    print(f"Then starting to train: {_rehearse(TRAINING):.1f} s")
    # CUDA loads each kernel when it is first used, so every kind of work must have run.
    rows, queries = normal(setting.rows(20_000), 32, 0), normal(setting.queries(2000), 32, 1)
    if not setting.is_tiny:
        index = Index.build(rows, make_metric("euclidean"), K, "learned", RECALL, device="cuda")
        batch, request = QueryBatch(queries), Request(K, None, "learned", RECALL)
        index.search(batch, index.plan(batch, request, device="cuda"))
    peak = tables.peak_memory(os.getpid())
    print(
        f"Main memory after training and searching: {peak >> 20:,} MiB, which is "
        f"{peak - BASELINE >> 20:,} over a worker's own; {CUDA_BASELINE >> 20:,} is set aside"
    )


def _rehearse(work: str) -> float:
    started = time.perf_counter()
    if problem := inspect_gpu(work).problem:
        raise RuntimeError(problem)
    return time.perf_counter() - started
