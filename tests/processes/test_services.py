"""The Dask services of infra/, as they are started on one machine and in Kubernetes."""

import contextlib
import os
import re
import socket
import ssl
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from distributed import Client, Security

import lknn
from lknn import credentials
from lknn.runtime.cluster import connect
from tests.processes.watching import INFRA, free_ports, is_listening, local_services, wait_until

ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def test_local_services_admit_only_the_holder_of_their_key(tmp_path):
    with local_services(ENVIRONMENT, tmp_path, "scheduler", "worker") as address:
        key = credentials.scheduler_key_file(port := int(address.rsplit(":", 1)[1]))
        assert key.stat().st_mode & 0o777 == 0o600
        with connect(f"tls://127.0.0.1:{port}") as client:
            scheduler = client.scheduler_info()
            (worker,) = scheduler["workers"].values()
            assert client.submit(abs, -1).result() == 1
        assert worker["nanny"].startswith("tls://")
        assert next(iter(scheduler["workers"])).startswith("tls://")
        page = f"http://127.0.0.1:{scheduler['services']['dashboard']}/info/main/logs.html"
        assert httpx.get(page, trust_env=False).status_code == 404

        with pytest.raises(OSError):
            Client(address, timeout=1, set_as_default=False)
        # Another user may read the certificate off the connection, but has a key of their own.
        other = Security.temporary()
        (tmp_path / "other.pem").write_text(other.tls_client_key + other.tls_client_cert)
        context = ssl.create_default_context(cafile=key)
        context.check_hostname = False
        context.load_cert_chain(tmp_path / "other.pem")
        with (
            socket.create_connection(("127.0.0.1", port)) as plain,
            contextlib.suppress(ssl.SSLError, ConnectionError),
        ):
            assert context.wrap_socket(plain).recv(1) == b""  # Dask would open with a greeting
    assert not key.exists()


def test_a_secret_that_others_can_read_is_not_used():
    password = credentials.stored_password()
    assert password == credentials.stored_password()
    credentials.password_file().chmod(0o644)
    with pytest.raises(lknn.InputError, match="Other users can read"):
        credentials.stored_password()
    credentials.password_file().unlink()
    assert credentials.stored_password() != password


def test_the_scheduler_starts_among_the_variables_of_kubernetes_and_has_a_dashboard(tmp_path):
    port, dashboard = free_ports(2)
    own = {"LKNN_SCHEDULER_PORT": "tcp://127.0.0.1:1", "LKNN_DASHBOARD_PORT": str(dashboard)}
    # The default port may be taken on this machine, so a later argument moves it.
    line = [INFRA / "service.sh", "scheduler", "--port", str(port)]
    with psutil.Popen(line, env=ENVIRONMENT | own, cwd=tmp_path) as scheduler:
        try:
            wait_until(lambda: is_listening(port) or scheduler.poll() is not None)
            assert "tcp://127.0.0.1:1" not in scheduler.cmdline()
            page = httpx.get(f"http://127.0.0.1:{dashboard}/status", trust_env=False, timeout=60)
            assert "Bokeh.embed" in page.text
        finally:
            scheduler.terminate()


def test_no_two_compose_services_build_one_tag():
    services = yaml.safe_load((INFRA / "compose.yaml").read_text())["services"]
    tags = [own.get("image", name) for name, own in services.items() if "build" in own]
    assert len(tags) == len(set(tags)) == 5


@pytest.mark.parametrize("source", ["pip's own", "PyTorch's", None])
def test_torchs_cpu_build_is_taken_from_wherever_it_can_be_had(tmp_path, source):
    """A real pip looks in folders that stand for the indexes, one of which has an empty wheel."""
    pinned = re.search(r"^torch==(.*)", (INFRA.parent / "constraints.txt").read_text(), re.M)[1]
    name = f"torch-{pinned}+cpu"
    if source:
        (folder := tmp_path / source / "torch").mkdir(parents=True)
        (folder / "index.html").write_text(f'<a href="{name}-py3-none-any.whl">torch</a>')
        with zipfile.ZipFile(folder / f"{name}-py3-none-any.whl", "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {pinned}+cpu\n"
            wheel.writestr(f"{name}.dist-info/METADATA", metadata)
            wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}.dist-info/RECORD", "")
    environment = {
        "PATH": os.environ["PATH"],
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_TARGET": str(tmp_path / "installed"),
        "PIP_INDEX_URL": (tmp_path / "pip's own").as_uri(),
        "TORCH_INDEX": (tmp_path / "PyTorch's").as_uri(),
    }
    line = [INFRA / "install-torch.sh", sys.executable]
    done = subprocess.run(line, env=environment, capture_output=True, text=True, check=True)
    assert (tmp_path / "installed" / f"{name}.dist-info").exists() == bool(source)
    assert ("default build will be used" in done.stderr) == (source is None)
