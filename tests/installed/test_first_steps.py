"""What a new user runs first."""

import json
import re
import sqlite3
import subprocess
from pathlib import Path

import httpx
import pandas as pd
import psutil
import pytest
from sklearn.datasets import load_wine

import lknn
from tests.processes.watching import AUDIT, wait_for_line

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path):
    """The files that the README speaks of."""
    wine = load_wine(as_frame=True).frame.rename(columns={"target": "species"})
    wine[::2].to_csv(tmp_path / "labelled.csv", index=False)
    (tmp_path / "incoming").mkdir()
    wine[1::2].to_csv(tmp_path / "incoming" / "new.csv", index=False)
    return tmp_path


def test_the_demo_runs_as_prefect_flows_and_touches_only_loopback(
    installed, tmp_path, prefect_home
):
    (tmp_path / "sitecustomize.py").write_text(AUDIT)
    # lknn must turn the telemetry off by itself. The audit hook refuses any call that slips out.
    environment = {
        name: value
        for name, value in installed.items()
        if not name.startswith(("PREFECT", "DO_NOT"))
    }
    environment |= {
        "PREFECT_HOME": prefect_home,
        "PYTHONPATH": str(tmp_path),
        "SOCKET_LOG": str(tmp_path / "log"),
    }
    done = subprocess.run(
        ["lknn", "demo"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(
        r"Accuracy +9[6-9]\.\d\d%.*\nClasses .*\n.*\nReport .*report\.html\n$", done.stdout
    )
    assert {line.split()[-1] for line in (tmp_path / "log").read_text().splitlines()} <= {
        "127.0.0.1",
        "::1",
        "localhost",
    }

    report = json.loads((tmp_path / "lknn-demo/results/report.json").read_text())
    assert (report["engine"], len(report["files"]), report["index"]["partitions"]) == (
        "learned",
        3,
        4,
    )
    database = sqlite3.connect(f"{prefect_home}/prefect.db")
    tasks = {name.split("-")[0] for (name,) in database.execute("select name from task_run")}
    assert {
        "ingest",
        "preprocess",
        "partition",
        "trees",
        "labels",
        "train",
        "calibrate",
        "query",
    } <= tasks
    assert any("queries" in text for (text,) in database.execute("select data from artifact"))


def test_the_readmes_examples(installed, folder):
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    examples = [block for block in blocks if not re.search("^(make|pip) ", block[1], re.M)]
    assert [language for language, _ in examples] == ["sh", "python"]
    for language, code in examples:
        line = ["sh", "-ec", code] if language == "sh" else ["python", "-c", code]
        subprocess.run(line, cwd=folder, env=installed, check=True)
    assert len(pd.read_csv(folder / "results" / "new.csv")) == 89
    assert json.loads((folder / "results" / "report.json").read_text())["accuracy"] > 0.9


def test_the_example_flow_script(installed, folder):
    script = (ROOT / "flows" / "classify.py").read_text()
    (folder / "classify.py").write_text(script.replace('label="label"', 'label="species"'))
    line = ["python", "classify.py", "labelled.csv", "incoming", "out"]
    subprocess.run(line, cwd=folder, env=installed, check=True)
    assert json.loads((folder / "out/results/report.json").read_text())["accuracy"] > 0.9


def test_a_temporary_server_needs_a_password_and_takes_thousands_of_file_names(installed, folder):
    """Together these names are longer than all the parameters that Prefect stores for a run."""
    (deep := folder / ("d" * 200) / ("d" * 200)).mkdir(parents=True)
    files = [deep / f"{number}.csv" for number in range(1300)]
    for number, file in enumerate(files):
        file.write_text(f"a,b\n{number % 7},{number % 11}\n")
    line = ["lknn", "build", *files, "--index", "index", "--prefect"]
    with psutil.Popen(line, cwd=folder, env=installed, stderr=subprocess.PIPE, text=True) as job:
        assert wait_for_line(job, "ingest: ")
        job.suspend()
        try:
            (server,) = [child.cmdline() for child in job.children() if "--port" in child.cmdline()]
            url = f"http://127.0.0.1:{server[server.index('--port') + 1]}/api/flows/filter"
            assert httpx.post(url, trust_env=False).status_code == 401
        finally:
            job.resume()
        log = job.stderr.read()
        assert job.wait() == 0, log
    assert lknn.info(folder / "index")["rows"] == len(files)
