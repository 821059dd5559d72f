"""This module decides where a job runs: on a given cluster, in new processes, or in this one."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lknn.config import RunOptions
from lknn.errors import InputError
from lknn.gpu.devices import visible_gpus
from lknn.runtime import cache, machine
from lknn.runtime.budget import Budget, beside_cuda, parse_memory
from lknn.runtime.local import LocalThreads
from lknn.runtime.workers import Worker, Workers


class LocalPlan(NamedTuple):
    """This describes the workers that a job starts on this machine. `memory` is each one's."""

    processes: int  # without a GPU; 0 if the worker is this process
    threads: int
    memory: int
    gpus: list[str]


@contextlib.contextmanager
def start_workers(options: RunOptions, workspace: str, needs: Sequence[str]) -> Iterator[Workers]:
    """Yield the workers that the options name, or else the caller's Dask client, or else threads.

    `needs` lists the locations that the workers of someone else's cluster must be able to see.
    """
    given = options.scheduler
    if given is None and options.workers is None:
        given = _callers_client()
    if given is not None:
        from lknn.runtime.cluster import join_cluster

        with join_cluster(given, workspace, needs) as workers:
            yield workers
    elif (plan := plan_locally(options)).processes:
        from lknn.runtime.cluster import embed_cluster

        with embed_cluster(plan) as workers:
            yield workers
    else:
        try:
            yield LocalThreads(Worker(plan.threads, plan.memory, bool(plan.gpus)))
        finally:
            cache.clear()


def _callers_client() -> Any:
    """Return the caller's Dask client, if any. Whoever has one has imported Dask already."""
    with contextlib.suppress(KeyError, ValueError):
        return sys.modules["distributed"].get_client()
    return None


def plan_locally(options: RunOptions) -> LocalPlan:
    """Share this machine's cores, memory and GPUs among workers.

    A process drives one GPU, so searching on several GPUs needs processes, as `--workers` does.
    `auto` cannot tell in advance whether they would repay their start, and uses just the first GPU.
    """
    gpus = [] if options.device == "cpu" else visible_gpus()
    gpus = gpus if options.device == "cuda" else gpus[:1]
    if options.device == "cuda" and not gpus:
        raise InputError("--device cuda was given, but this machine shows no GPU. Use auto or cpu.")
    processes = options.workers or int(len(gpus) > 1)
    memory = int(machine.memory() * 0.8) // (processes + len(gpus) if processes else 1)
    memory = memory if options.memory is None else parse_memory(options.memory)
    usable = beside_cuda(memory) if gpus and not processes else memory
    most = 1 if options.workers else machine.cores()
    threads = next((count for count in range(most, 1, -1) if Budget.allows(usable, count)), 1)
    Budget(memory, threads)  # This refuses too little memory before any process starts.
    return LocalPlan(processes, threads, memory, gpus)
