"""Schedules that really fire, on a real Prefect server and a real Dask cluster."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import pandas as pd
import psutil
import pytest
import yaml

from lknn import credentials
from tests.processes.watching import (
    AUDIT,
    INFRA,
    free_ports,
    is_listening,
    is_running,
    local_services,
    wait_until,
)
from tests.samples import clustered

ROOT = Path(__file__).parents[2]
ROWS, LABELS = clustered(900, 4, 0, clusters=3)
TABLE = pd.DataFrame(ROWS, columns=list("abcd")).assign(label=LABELS)
PATIENCE = 240


class Api(httpx.Client):
    """The server answers 503 while SQLite is locked, and Prefect's own client then asks again."""

    def __init__(self, url):
        super().__init__(base_url=url, trust_env=False, timeout=60)
        self.auth = tuple(credentials.stored_password().split(":"))

    def check_that_it_needs_the_password(self):
        assert self.post("/flows/filter").status_code == 200
        assert self.post("/flows/filter", auth=None).status_code == 401
        assert self.post("/flows/filter", auth=("lknn", "a guess")).status_code == 401

    def send(self, request, **options):
        for _ in range(10):
            if (response := super().send(request, **options)).status_code != 503:
                break
            time.sleep(1)
        return response


def drop(path, table):
    path.parent.mkdir(exist_ok=True)
    table.to_csv(path.with_name(".arriving"), index=False)
    path.with_name(".arriving").rename(path)


def handled(folder):
    report = folder / "results" / "report.json"
    files = json.loads(report.read_text())["files"] if report.exists() else []
    return {Path(file["input"]).name: file for file in files}


@contextlib.contextmanager
def serving(config, environment):
    """Yields the server's API. On the way out, SIGTERM must stop every process."""
    with open(config.with_name("serve.log"), "w") as log:
        job = psutil.Popen(
            ["lknn", "serve", config], cwd="/", env=environment, stdout=log, stderr=log
        )
    try:
        wait_until(lambda: "Serving" in Path(log.name).read_text() or not is_running(job), PATIENCE)
        address = re.search(
            r"^Prefect: (http://127\.0\.0\.1:\d+)$", Path(log.name).read_text(), re.M
        )
        assert address, Path(log.name).read_text()
        assert f"password is in {credentials.password_file()}" in Path(log.name).read_text()
        assert credentials.password_file().stat().st_mode & 0o777 == 0o600
        with Api(f"{address[1]}/api") as api:
            api.check_that_it_needs_the_password()
            yield api
    finally:
        children = job.children(recursive=True) if is_running(job) else []
        job.send_signal(signal.SIGTERM)
        status = job.wait(90)
        print(Path(log.name).read_text()[-6000:])
    assert status == 0
    assert credentials.stored_password() not in Path(log.name).read_text()
    wait_until(lambda: not any(map(is_running, children)), 30)


def runs_of(api, flow, state):
    wanted = {
        "flows": {"name": {"any_": [flow]}},
        "flow_runs": {"state": {"type": {"any_": state}}},
    }
    return api.post("/flow_runs/filter", json=wanted | {"sort": "START_TIME_ASC"}).json()


def test_serve_classifies_each_file_once_and_a_rebuild_takes_over(installed, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AUDIT)
    environment = installed | {
        "PYTHONPATH": str(tmp_path),
        "SOCKET_LOG": str(tmp_path / "sockets"),
        "PREFECT_RUNNER_POLL_FREQUENCY": "2",
    }
    drop(tmp_path / "training" / "rows.csv", TABLE[:300])
    drop(tmp_path / "validation.csv", TABLE[300:400])
    (incoming := tmp_path / "incoming").mkdir()
    with local_services(environment, tmp_path, "scheduler", "worker", "worker") as scheduler:
        # The example config, on quicker schedules: a sixth field gives the seconds.
        config = (ROOT / "flows" / "lknn.toml").read_text()
        config = config.replace("0 2 * * *", "* * * * * 10,40").replace(
            '"* * * * *"', '"* * * * * */20"'
        )
        config = config.replace(
            "[serve]", f'scheduler = "{scheduler}"\n[serve]\nport = 0\nsettle_seconds = 1'
        )
        (tmp_path / "lknn.toml").write_text(config)
        with serving(tmp_path / "lknn.toml", environment) as api:
            wait_until((tmp_path / "index" / "lknn-index.json").exists, PATIENCE)
            drop(incoming / "one.csv", TABLE[400:500])
            drop(incoming / "broken.csv", TABLE[["a", "b"]])
            drop(incoming / "two.csv", TABLE[500:700])
            wait_until(lambda: len(handled(tmp_path)) == 3, PATIENCE)
            first = handled(tmp_path)
            assert "'c'" in first["broken.csv"]["error"]

            def versions():
                return json.loads((tmp_path / "index" / "lknn-index.json").read_text())

            drop(tmp_path / "validation.csv", TABLE[300:400].assign(label=LABELS[300:400] + 10))
            drop(tmp_path / "training" / "rows.csv", TABLE[:300].assign(label=LABELS[:300] + 10))
            wait_until(lambda: versions()["previous"], PATIENCE)
            drop(incoming / "three.csv", TABLE[700:].drop(columns="label"))
            wait_until(lambda: len(handled(tmp_path)) == 4, PATIENCE)

            last, report = (
                handled(tmp_path),
                json.loads((tmp_path / "results/report.json").read_text()),
            )
            assert last.pop("three.csv")["index_version"] == versions()["current"]
            assert last == first
            assert first["one.csv"]["index_version"] == versions()["previous"]
            assert sum(run["files"] for run in report["runs"]) == 4
            for name, expected in (("one", LABELS[400:500]), ("three", LABELS[700:] + 10)):
                predicted = pd.read_csv(tmp_path / "results" / f"{name}.csv")["prediction"]
                assert (predicted == expected).mean() > 0.95

            flow = "lknn-classify-new-files"
            (failed,) = runs_of(api, flow, ["FAILED"])
            assert failed["auto_scheduled"]
            assert re.search(r"1 of \d files failed.*broken\.csv", failed["state"]["message"], re.S)
            ended = runs_of(api, flow, ["FAILED", "COMPLETED"])
            assert all(a["end_time"] <= b["start_time"] for a, b in itertools.pairwise(ended))
            deployment = api.get(f"/deployments/name/{flow}/default").json()
            assert deployment["global_concurrency_limit"]["limit"] == 1
            form = deployment["parameter_openapi_schema"]
            assert form["properties"]["folder"]["description"].startswith("The folder")
            assert form["definitions"]["PredictOptions"]["properties"]["proba"]["type"] == "boolean"
    hosts = {line.split()[-1] for line in (tmp_path / "sockets").read_text().splitlines()}
    assert hosts <= {"127.0.0.1", "::1", "localhost"}


def test_a_killed_serve_leaves_no_server_on_its_port(installed, tmp_path):
    (tmp_path / "lknn.toml").write_text('[serve]\nindex = "i"\nwatch = "w"\nout = "o"\nport = 0')
    line = ["lknn", "serve", "lknn.toml"]
    own = installed | {"PREFECT_HOME": str(tmp_path / "prefect")}  # its schedule is never paused
    with psutil.Popen(line, cwd=tmp_path, env=own, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline().startswith("Prefect: ")
            (server,) = [child for child in job.children() if "server" in child.cmdline()]
        finally:
            job.kill()
    wait_until(lambda: not is_running(server), 60)


def test_prefect_yaml_deploys_to_the_work_pool(installed, tmp_path):
    (port,) = free_ports(1)
    api_url = f"http://127.0.0.1:{port}/api"
    environment = installed | {"LKNN_PREFECT_PORT": str(port), "PREFECT_API_URL": api_url}
    environment |= {"PREFECT_WORKER_QUERY_SECONDS": "1"}
    drop(tmp_path / "training" / "rows.csv", TABLE[:300])
    drop(tmp_path / "incoming" / "new.csv", TABLE[300:])
    services = "scheduler", "worker", "prefect-server", "prefect-worker"
    with (
        local_services(environment, tmp_path, *services) as scheduler,
        Api(api_url) as api,
    ):
        text = (ROOT / "prefect.yaml").read_text().replace("/data/", f"{tmp_path}/")
        project = yaml.safe_load(text.replace("tcp://scheduler:8786", scheduler))
        for deployment in project["deployments"]:
            deployment["schedules"][0]["active"] = False
        (tmp_path / "prefect.yaml").write_text(yaml.safe_dump(project))

        def pool_exists():
            with contextlib.suppress(httpx.TransportError):
                return api.get("/work_pools/lknn").is_success

        wait_until(pool_exists, PATIENCE, 1)
        api.check_that_it_needs_the_password()
        deploy = ["prefect", "--no-prompt", "deploy", "--all"]
        password = {"PREFECT_API_AUTH_STRING": credentials.stored_password()}
        subprocess.run(deploy, cwd=tmp_path, env=environment | password, check=True)
        for flow in ("lknn-build", "lknn-classify-new-files"):
            deployment = api.get(f"/deployments/name/{flow}/pooled").json()
            at_once = {"parameters": {"settle_seconds": 0}}
            run = api.post(f"/deployments/{deployment['id']}/create_flow_run", json=at_once).json()
            assert final_state(api, run)["type"] == "COMPLETED"
        assert handled(tmp_path)["new.csv"]["accuracy"] > 0.95

        # lknn's own commands find the stored password, and say so if the server refuses one.
        line = ["lknn", "build", "training", "--index", "other", "--label", "label", "--prefect"]
        subprocess.run(line, cwd=tmp_path, env=environment, check=True)
        wrong = environment | {"PREFECT_API_AUTH_STRING": "lknn:a guess"}
        refused = subprocess.run(line, cwd=tmp_path, env=wrong, capture_output=True, text=True)
        assert refused.returncode == 2
        assert "refused the password" in refused.stderr


def test_the_ui_is_served_by_a_user_who_cannot_write_to_site_packages(installed):
    (port,) = free_ports(1)
    line = [INFRA / "service.sh", "prefect-server"]
    if os.geteuid() == 0:
        # This user may still read Python and the checkout, wherever root keeps them.
        reading = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
        line = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *reading, *line]
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o777)
        own = {"HOME": home, "PREFECT_HOME": f"{home}/prefect", "LKNN_PREFECT_PORT": str(port)}
        own["PREFECT_SERVER_API_AUTH_STRING"] = credentials.stored_password()
        with psutil.Popen(line, cwd=home, env=installed | own) as server:
            try:
                wait_until(lambda: is_listening(port) or server.poll() is not None, PATIENCE, 0.5)
                page = httpx.get(f"http://127.0.0.1:{port}", trust_env=False, follow_redirects=True)
                assert server.uids().real != 0
            finally:
                server.terminate()
        assert (page.status_code, "<title>Prefect" in page.text) == (200, True)
        assert list(Path(home).glob("prefect/ui/**/index.html"))


def final_state(api, run):
    def state():
        return api.get(f"/flow_runs/{run['id']}").json()["state"]

    wait_until(lambda: state()["type"] not in ("SCHEDULED", "PENDING", "RUNNING"), PATIENCE, 1)
    return state()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('index = "i"\nwatch = "w"', "needs `index`, with `training`"),
        ('index = "i"\ntraining = "t"\nport = -1', "[serve] port is -1"),
        ('index = "i"\ntraining = "t"\nbuild_cron = "daily"', "daily"),
        pytest.param(
            f'index = "i"\ntraining = {[f"{n:090}.csv" for n in range(6500)]}',
            "Name the files by their folder",
            id="more names than Prefect stores",
        ),
    ],
)
def test_a_bad_config_is_refused_before_anything_starts(installed, tmp_path, table, message):
    (tmp_path / "lknn.toml").write_text(f"[serve]\n{table}")
    line = ["lknn", "serve", "lknn.toml"]
    done = subprocess.run(line, cwd=tmp_path, env=installed, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
