"""`lknn serve` runs the scheduled build and the watched folder as deployments of one process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import httpx
import prefect
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments import run_deployment
from prefect.deployments.runner import EntrypointType, RunnerDeployment
from prefect.schedules import Cron
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)

from lknn.config import ServeOptions
from lknn.config_file import Served
from lknn.errors import InputError, LknnError
from lknn.flows.jobs import build, classify_new_files
from lknn.flows.parameters import require_storable
from lknn.flows.passwords import explaining_a_refused_password, server_password

_LOOPBACK = "127.0.0.1"
_START_SECONDS = 180  # a first start creates the database
_STOP_SECONDS = 20
_LEASES_ON_DISK = "prefect.server.concurrency.lease_storage.filesystem"
# A server left behind would hold the port, so this script stops it when its stdin closes, which
# happens however `serve` ends.
_PREFECT_UNTIL_ORPHANED = """
import os, runpy, signal, threading
def watch():
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
threading.Thread(target=watch, daemon=True).start()
runpy.run_module("prefect", run_name="__main__")
"""
# A run that comes due while the last is still going is dropped: the next does its work.
_ONE_AT_A_TIME = ConcurrencyLimitConfig(
    limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
)


def deployments(served: Served) -> list[RunnerDeployment]:
    """Make deployments for the build and the watched folder, each only if it is configured."""
    own, made = served.serve, []
    if own.training:
        parameters = {"files": list(own.training), "options": asdict(served.build)}
        made.append(_deploy(build, own, own.build_cron, parameters))
    if own.watch:
        parameters = {"folder": own.watch, "out": own.out, "options": asdict(served.predict)}
        made.append(_deploy(classify_new_files, own, own.classify_cron, parameters))
    return made


def serve(served: Served) -> None:
    """Serve the deployments until Ctrl-C or SIGTERM. A first build starts at once."""
    made = deployments(served)
    # Otherwise a closed terminal would leave the server running.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    with _server(served.serve.port), explaining_a_refused_password():
        for deployment in made:
            identifier = str(deployment.apply())
            with prefect.get_client(sync_client=True) as client:
                # This drops the runs that a crash left overdue, with their old parameters.
                client.pause_deployment(identifier)
            if deployment.flow_name == build.name:
                run_deployment(identifier, timeout=0)
            print(f"Serving {deployment.full_name}", flush=True)
        prefect.serve(*made, print_starting_message=False)


def _deploy(flow: Any, own: ServeOptions, cron: str, given: dict[str, Any]) -> RunnerDeployment:
    """Make a deployment that runs a flow on a cron schedule, one run at a time."""
    parameters = given | {"index": own.index, "settle_seconds": own.settle_seconds}
    require_storable(parameters, flow.name)
    try:
        deployment: RunnerDeployment = flow.to_deployment(
            own.name,
            paused=False,
            schedule=Cron(cron, timezone=own.timezone),
            concurrency_limit=_ONE_AT_A_TIME,
            parameters=parameters,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
    except ValueError as error:
        reason = next((line for line in str(error).splitlines() if "nvalid" in line), str(error))
        raise InputError(f"[serve]: cannot schedule {flow.name}: {reason.strip()[:200]}") from None
    return deployment


@contextlib.contextmanager
def _server(port: int) -> Iterator[None]:
    """Use the configured server, or else run a local one until the block ends, and say which."""
    settings = get_current_settings()
    if settings.api.url:
        with prefect.get_client(sync_client=True) as client:
            if error := client.api_healthcheck():
                raise InputError(f"Cannot reach the Prefect server at {settings.api.url}: {error}")
        print(f"Prefect: {settings.ui_url or settings.api.url}", flush=True)
        yield
        return
    address = f"http://{_LOOPBACK}:{(port := _free_port(port))}"
    line = [sys.executable, "-c", _PREFECT_UNTIL_ORPHANED, "server", "start", "--host", _LOOPBACK]
    password, whereabouts = server_password()
    api = f"{address}/api"
    required = {"PREFECT_API_URL": api, "PREFECT_SERVER_API_AUTH_STRING": password}
    own = {
        # By default any web page that the user opens could call the server.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": address,
        "PREFECT_UI_API_URL": "/api",
        # By default it copies its UI into site-packages, where many users may not write.
        "PREFECT_UI_STATIC_DIRECTORY": str(settings.home / "ui"),
        # Leases kept in memory die with the server, and a run's slot would stay taken for ever.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": _LEASES_ON_DISK,
    }
    with (
        tempfile.TemporaryFile("w+") as log,
        # In a session of its own, it outlasts Ctrl-C until the schedules have been paused.
        subprocess.Popen(
            [*line, "--port", str(port)],
            env=own | os.environ | required,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as server,
    ):
        try:
            if not _comes_up(server, address):
                log.seek(0)
                raise LknnError(f"The Prefect server did not start:\n{log.read()[-600:]}")
            print(f"Prefect: {address}\nIts password is {whereabouts}", flush=True)
            with temporary_settings({PREFECT_API_URL: api, PREFECT_API_AUTH_STRING: password}):
                yield
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_SECONDS)
            server.kill()


def _free_port(port: int) -> int:
    """Return `port` if it is free, or any free port if it is 0."""
    try:
        with socket.create_server((_LOOPBACK, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise InputError(
            f"Port {port} is not free ({os.strerror(error.errno or 0)}). If a Prefect server runs "
            f"there, set PREFECT_API_URL=http://{_LOOPBACK}:{port}/api; else set another port "
            "under [serve]."
        ) from None


def _comes_up(server: subprocess.Popen[Any], address: str) -> bool:
    """Wait for the server to answer, and return False if it exits or takes too long."""
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(f"{address}/api/health", trust_env=False).is_success:
                return True
        time.sleep(0.5)
    return False
