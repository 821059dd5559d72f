"""Schedules that really fire, on a real Prefect server and a real Dask cluster."""

import contextlib
import itertools
import json
import re
import signal
import subprocess
import time
from pathlib import Path

import httpx
import pandas as pd
import psutil
import pytest
import yaml

from tests.processes.watching import AUDIT, free_ports, is_running, local_services, wait_until
from tests.samples import clustered

ROOT = Path(__file__).parents[2]
ROWS, LABELS = clustered(900, 4, 0, clusters=3)
TABLE = pd.DataFrame(ROWS, columns=list("abcd")).assign(label=LABELS)
PATIENCE = 240


class Api(httpx.Client):
    """The server answers 503 while SQLite is locked, and Prefect's own client then asks again."""

    def __init__(self, url):
        super().__init__(base_url=url, trust_env=False, timeout=60)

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
        with Api(f"{address[1]}/api") as api:
            yield api
    finally:
        children = job.children(recursive=True) if is_running(job) else []
        job.send_signal(signal.SIGTERM)
        status = job.wait(90)
        print(Path(log.name).read_text()[-6000:])
    assert status == 0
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
        deploy = ["prefect", "--no-prompt", "deploy", "--all"]
        subprocess.run(deploy, cwd=tmp_path, env=environment, check=True)
        for flow in ("lknn-build", "lknn-classify-new-files"):
            deployment = api.get(f"/deployments/name/{flow}/pooled").json()
            at_once = {"parameters": {"settle_seconds": 0}}
            run = api.post(f"/deployments/{deployment['id']}/create_flow_run", json=at_once).json()
            assert final_state(api, run)["type"] == "COMPLETED"
    assert handled(tmp_path)["new.csv"]["accuracy"] > 0.95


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
    ],
)
def test_a_bad_config_is_refused_before_anything_starts(installed, tmp_path, table, message):
    (tmp_path / "lknn.toml").write_text(f"[serve]\n{table}")
    line = ["lknn", "serve", "lknn.toml"]
    done = subprocess.run(line, cwd=tmp_path, env=installed, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
