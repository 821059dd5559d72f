"""Compiles, for a card that is not here, the kernels that a search would launch on it.

`python -m tests.gpu.compiling CAPABILITY SHARED_BYTES DTYPE:WIDTH:METRIC...` prints a line of JSON
for each. It needs a process of its own, since Triton's interpreter is chosen on import.
"""

import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from lknn.gpu import streams
from lknn.gpu.rows import RowSource
from lknn.kernels.distances import Rows
from lknn.metrics import make_metric


def compile_only(kernel, programs, *arguments, **settings):
    compiled = kernel.warmup(*arguments, grid=(programs,), **settings)
    instructions = set(re.findall(r"^\s+([a-z][\w.]+)\s", compiled.asm["ptx"], re.MULTILINE))
    facts = {"kernel": compiled.name, "shared": compiled.metadata.shared}
    print(json.dumps(facts | {"instructions": sorted(instructions)}))


def launch_each_kernel(dtype, width, metric):
    from lknn.gpu.section import TILE, Section, Visits, make_vectors

    values, code = np.arange(TILE * width).reshape(TILE, width), make_metric(metric).code
    rows = Rows(values.astype(dtype), np.arange(TILE), np.array([0, TILE]), 0, code, 0, 2.0)
    section = Section(RowSource.of(rows), range(TILE))
    queries = make_vectors(streams.upload(values.astype(np.promote_types(dtype, "f4"))), code)
    for visitors in (10, 5000):  # few and many are tiled differently
        zeros = torch.zeros(visitors, dtype=torch.int32)
        visits = Visits(zeros, zeros, zeros + TILE)
        section.bound_tiles(queries, visits, 1)
    section.bound_rows(queries, visits)
    section.distances(queries, torch.zeros((TILE, 1), dtype=torch.int64))


def main(capability, shared_bytes, *cases):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
    )
    triton.runtime.driver.set_active(driver)
    streams.DEVICE, streams.launch = torch.device("cpu"), compile_only
    streams.shared_bytes = lambda: int(shared_bytes)
    for dtype, width, metric in (case.split(":") for case in cases):
        launch_each_kernel(dtype, int(width), metric)


if __name__ == "__main__":
    main(*sys.argv[1:])
