"""A job connects to a named Dask scheduler, the caller's client, or an embedded cluster."""

import contextlib
import logging
import os
import tempfile
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import dask
import distributed
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Security
from distributed.comm import CommClosedError
from distributed.system import MEMORY_LIMIT
from distributed.utils import silence_logging_cmgr

from lknn import credentials
from lknn.config import RunOptions
from lknn.errors import InputError, LknnError
from lknn.gpu.devices import may_search, visible_gpus
from lknn.runtime import cache
from lknn.runtime.budget import CUDA_BASELINE, Budget, beside_cuda, parse_memory

_CONNECT_SECONDS = 15
_GPU_THREADS = 8
_SCHEDULER_PORT = 8786
_LOOPBACK = "127.0.0.1"
_EMBEDDED = {
    # Tasks return only small records, so there is nothing to spill, and a pause would never end.
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.diagnostics.nvml": False,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.limit": "1h",  # compiling a kernel holds the interpreter
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


class _EmbeddedSettings:
    """This context applies the Dask settings of an embedded cluster.

    The settings are global to the process, so where jobs overlap, the last to end restores them.
    """

    def __init__(self) -> None:
        self._lock, self._jobs, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._jobs:
                self._undo.enter_context(dask.config.set(_EMBEDDED))
                self._undo.enter_context(silence_logging_cmgr(logging.CRITICAL))
            self._jobs += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._jobs -= 1
            if not self._jobs:
                self._undo.close()


_embedded_settings = _EmbeddedSettings()


@contextlib.contextmanager
def connect(options: RunOptions) -> Iterator[tuple[Client, bool]]:
    """Yield a client, and whether its cluster was started for this job alone."""
    if options.scheduler is not None:
        client = _named_client(options.scheduler)
        with client, _explaining_a_lost_scheduler(client, options.scheduler):
            yield client, False
    elif options.workers is None and (own := _callers_client()):
        yield own, False
    else:
        with _embedded(options) as client:
            yield client, True


def _named_client(address: str) -> Client:
    """Connect to the scheduler at `address`, with the key that `infra/local.sh` stored, if any."""
    url, security, hint = address, None, ""
    try:
        parsed = urlsplit(address if "://" in address else f"tcp://{address}")
        key = credentials.scheduler_key_file(parsed.port or _SCHEDULER_PORT)
        if credentials.is_loopback(parsed.geturl()) and os.path.exists(key):
            security = Security(tls_ca_file=str(key), tls_client_cert=str(key), tls_client_key=None)
            url = f"tls://{parsed.netloc}"
            hint = f"\nIf infra/local.sh does not run that scheduler, delete {key}."
        return Client(url, timeout=_CONNECT_SECONDS, security=security, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot reach the Dask scheduler at {address}: {error}{hint}") from None


@contextlib.contextmanager
def _explaining_a_lost_scheduler(client: Client, address: str) -> Iterator[None]:
    """Replace an error that the loss of the scheduler caused with one that says so."""
    try:
        yield
    except Exception as error:
        # After a quick restart the client is running again, but its tasks are gone.
        cancelled = getattr(error, "reason", None) == "scheduler-connection-lost"
        if client.status == "running" and not (cancelled or isinstance(error, CommClosedError)):
            raise
        with silence_logging_cmgr(logging.CRITICAL):  # Closing interrupts its reconnecting.
            client.close()
        raise LknnError(
            f"The Dask scheduler at {address} was lost. Once it is back, run the job again to "
            "resume."
        ) from error


def _callers_client() -> Client | None:
    try:
        return distributed.get_client()
    except ValueError:
        return None


@contextlib.contextmanager
def _embedded(options: RunOptions) -> Iterator[Client]:
    """Start a cluster on this machine for one job, and yield its client.

    By default its worker is a set of threads in this process, which share one copy of the index.
    `--workers` gives processes instead. A process drives one GPU, so searching on several GPUs
    needs processes too. A job that only trains on a GPU uses just the first.
    """
    gpus = [] if options.device == "cpu" else visible_gpus()
    gpus = gpus if may_search(options.device) else gpus[:1]
    if options.device == "cuda" and not gpus:
        raise InputError("--device cuda was given, but this machine shows no GPU. Use auto or cpu.")
    processes = options.workers or int(len(gpus) > 1)
    memory = int(MEMORY_LIMIT * 0.8) // (processes + len(gpus) if processes else 1)
    memory = memory if options.memory is None else parse_memory(options.memory)
    shares_gpu = gpus and not processes
    threads = _threads_within(
        beside_cuda(memory) if shares_gpu else memory, 1 if options.workers else CPU_COUNT
    )
    Budget(memory, threads)  # This refuses too little memory before any process starts.
    settings: dict[str, Any] = {"resources": {"GPU": 1}} if shares_gpu else {}
    if processes:
        settings["preload"] = ["lknn.runtime.warm_start"]
    with (
        _embedded_settings,
        tempfile.TemporaryDirectory(prefix="lknn-dask-") as scratch,
        _start_cluster(
            n_workers=processes or 1,
            threads_per_worker=threads,
            processes=bool(processes),
            memory_limit=memory,
            host=_LOOPBACK,
            # Whoever reaches a scheduler can run code as its user: throwaway keys keep out
            # the machine's other users.
            protocol="tls://",
            security=True,
            dashboard_address=f"{_LOOPBACK}:0",
            worker_dashboard_address=f"{_LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
            local_directory=scratch,
            **settings,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        if processes and gpus:
            _add_gpu_workers(cluster, gpus, memory)
            client.wait_for_workers(processes + len(gpus))
        try:
            yield client
        finally:
            cache.clear()


def _start_cluster(**settings: Any) -> LocalCluster:
    try:
        return LocalCluster(**settings)
    except RuntimeError as error:
        raise LknnError(
            f"The embedded Dask cluster did not start: {error}\nA worker may have been killed, or "
            'a script may lack its `if __name__ == "__main__":` guard. Run the job again.'
        ) from error


def _threads_within(memory: int, most: int) -> int:
    """Return the most threads, from 1 to `most`, that fit in `memory`."""
    return next((threads for threads in range(most, 1, -1) if Budget.allows(memory, threads)), 1)


def _add_gpu_workers(cluster: LocalCluster, gpus: list[str], memory: int) -> None:
    """Add one worker process for each GPU, which sees only that GPU."""
    for gpu in gpus:
        own = {
            "resources": {"GPU": 1},
            "env": {"CUDA_VISIBLE_DEVICES": gpu},
            # A GPU answers a block quicker than one thread can read and write it.
            "nthreads": max(min(_GPU_THREADS, CPU_COUNT // len(gpus), memory >> 31), 1),
            "memory_limit": memory + CUDA_BASELINE,
        }
        spec = {"cls": cluster.new_spec["cls"], "options": cluster.new_spec["options"] | own}
        cluster.worker_spec[f"gpu-{gpu}"] = spec
    cluster.scale(len(cluster.worker_spec))
