"""Starting lknn as a process, and seeing what it and its children do."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from lknn.runtime.cluster import connect

INFRA = Path(__file__).parents[2] / "infra"

# Loaded by every Python process of a job. It records, and refuses, any address off this machine.
AUDIT = """
import os, sys

def audit(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else "127.0.0.1"
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    with open(os.environ["SOCKET_LOG"], "a") as log:
        log.write(f"{event} {host}\\n")
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise OSError(f"{host} is not loopback")

sys.addaudithook(audit)
"""


def start(*arguments, environment=None, **options):
    line = [sys.executable, "-m", "lknn", *map(str, arguments)]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen(line, env=os.environ | (environment or {}), **pipes, **options)


def wait_for_line(process, text, earlier=None):
    """Read the log up to a line with this text, keeping those before. False if the job ends."""
    for line in iter(process.stderr.readline, ""):
        if text in line:
            return True
        if earlier is not None:
            earlier.append(line)
    return False


def wait_until(condition, seconds=60, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def worker_processes(process):
    workers = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                workers += [child] if "spawn_main" in " ".join(child.cmdline()) else []
    return workers


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def local_services(environment, folder, *services):
    """Runs infra/local.sh, and yields the scheduler's address once every worker has joined."""
    (port,) = free_ports(1)
    own = {"LKNN_SCHEDULER_PORT": str(port), "LKNN_MEMORY": "2GB"}
    own["XDG_CONFIG_HOME"] = os.environ["XDG_CONFIG_HOME"]
    script = psutil.Popen([INFRA / "local.sh", *services], env=environment | own, cwd=folder)
    try:
        wait_until(lambda: is_listening(port) or not is_running(script), 90, 0.2)
        with connect(address := f"tcp://127.0.0.1:{port}") as client:
            client.wait_for_workers(services.count("worker"), timeout=90)
        yield address
    finally:
        script.terminate()
        script.wait(60)
