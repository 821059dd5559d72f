"""A job joins a Dask cluster that is already running, or starts one of its own."""

import contextlib
import logging
import os
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import dask
from distributed import Client, LocalCluster, Security
from distributed.comm import CommClosedError
from distributed.utils import silence_logging_cmgr

from lknn import credentials, paths
from lknn.errors import InputError, LknnError
from lknn.runtime import machine
from lknn.runtime.backlog import Backlog
from lknn.runtime.budget import CUDA_BASELINE
from lknn.runtime.dask_workers import DaskWorkers
from lknn.runtime.placement import LocalPlan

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
def join_cluster(
    cluster: str | Client, workspace: str, needs: Sequence[str]
) -> Iterator[DaskWorkers]:
    """Yield the workers of a scheduler's address or of a client, once they have been checked.

    Each must see the `workspace`, and the locations in `needs`.
    """
    given = connect(cluster) if isinstance(cluster, str) else contextlib.nullcontext(cluster)
    with given as client, Backlog(client, "lknn") as backlog:
        # This makes an adaptive cluster start its first worker, and keep one between stages.
        backlog.show(1)
        # The name is fresh, so that a worker's own folder at the same path cannot have it.
        paths.write_json(token := f"{workspace}/start/{uuid.uuid4().hex}.json", None)
        (workers := DaskWorkers(client, may_grow=True)).require([token, *needs])
        yield workers


@contextlib.contextmanager
def connect(address: str) -> Iterator[Client]:
    """Yield a client of the scheduler at `address`."""
    with _named_client(address) as client, _explaining_a_lost_scheduler(client, address):
        yield client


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


@contextlib.contextmanager
def embed_cluster(plan: LocalPlan) -> Iterator[DaskWorkers]:
    """Start worker processes on this machine for one job."""
    processes, threads, memory, gpus = plan
    with (
        _embedded_settings,
        tempfile.TemporaryDirectory(prefix="lknn-dask-") as scratch,
        _start_cluster(
            n_workers=0 if gpus else processes,  # With GPUs, all the workers start together below.
            threads_per_worker=threads,
            processes=True,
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
            preload=["lknn.runtime.warm_start"],
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        if gpus:
            _add_gpu_workers(cluster, gpus, memory)
            cluster.scale(processes + len(gpus))
            client.wait_for_workers(processes + len(gpus))
        yield DaskWorkers(client)


def _start_cluster(**settings: Any) -> LocalCluster:
    try:
        return LocalCluster(**settings)
    except RuntimeError as error:
        raise LknnError(
            f"The embedded Dask cluster did not start: {error}\nA worker may have been killed, or "
            'a script may lack its `if __name__ == "__main__":` guard. Run the job again.'
        ) from error


def _add_gpu_workers(cluster: LocalCluster, gpus: list[str], memory: int) -> None:
    """Specify one worker process for each GPU, which sees only that GPU."""
    for gpu in gpus:
        own = {
            "resources": {"GPU": 1},
            "env": {"CUDA_VISIBLE_DEVICES": gpu},
            # A GPU answers a block quicker than one thread can read and write it.
            "nthreads": max(min(_GPU_THREADS, machine.cores() // len(gpus), memory >> 31), 1),
            "memory_limit": memory + CUDA_BASELINE,
        }
        spec = {"cls": cluster.new_spec["cls"], "options": cluster.new_spec["options"] | own}
        cluster.worker_spec[f"gpu-{gpu}"] = spec
