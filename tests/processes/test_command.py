"""The command as users run it."""

import json
import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_wine

import lknn
from tests.jobs.harness import command
from tests.processes.watching import is_running, start, wait_for_line, wait_until
from tests.samples import clustered


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    wine = load_wine(as_frame=True).frame.rename(columns={"target": "label"})
    wine[::2].to_csv(folder / "train.csv", index=False)
    wine[1::2].to_csv(folder / "new.csv", index=False)
    (folder / "lknn.toml").write_text('k = 3\n[build]\nlabel = "label"\nweights = "distance"\n')
    built = command(
        "build", "train.csv", "--index", "index", "--config", "lknn.toml", "-k", 7, cwd=folder
    )
    assert built.returncode == 0, built.stderr
    return folder


def test_a_job_logs_plain_lines_and_closes_with_a_summary(folder):
    done = command("predict", "index", "new.csv", "--out", "out", cwd=folder)
    assert done.returncode == 0
    assert re.search(
        r"Engine +(scan|kdtree).*\nRecall +1 \(exact\)\nAccuracy +9\d\.\d\d%", done.stdout
    )
    assert str(folder / "out" / "new.csv") in done.stdout
    assert "query: done in" in done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    described = json.loads(command("info", "index", "--json", cwd=folder).stdout)
    assert (described["rows"], described["k"], described["weights"]) == (89, 7, "distance")


def test_a_terminal_gets_bars(folder):
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "lknn", "neighbors", "index", "--out", "graph"]
    job = subprocess.Popen(
        line, cwd=folder, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError, match="Input/output"):
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert job.wait() == 0
    assert "━" in screen.decode()
    assert (folder / "graph" / "neighbors.parquet").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "index", "absent.csv", "--out", "bad"], "absent.csv"),
        (["predict", "index", "new.csv", "--out", "bad", "--engine", "quick"], "--engine 'quick'"),
        (["predict", "index", "new.csv", "--out", "bad", "--device", "cuda"], "no GPU"),
        (["predict", "index", "new.csv", "lknn.toml.csv", "--out", "some"], "1 of 2 files failed"),
    ],
)
def test_bad_input_is_a_few_lines_and_status_2(folder, arguments, message):
    (folder / "lknn.toml.csv").write_text("a,b\n1,2\n")
    done = command(*arguments, cwd=folder, CUDA_VISIBLE_DEVICES="")
    error = done.stderr[done.stderr.index("lknn: ") :]
    assert done.returncode == 2
    assert message in error
    assert len(error.splitlines()) <= 4
    assert "Traceback" not in done.stderr
    assert not (folder / "bad").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_every_process(tmp_path, number):
    np.save(tmp_path / "rows.npy", clustered(20_000, 16, 0)[0])
    options = ["--engine", "learned", "--train-steps", 10**7, "--workers", 1]
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    job = start("build", tmp_path / "rows.npy", "--index", tmp_path / "index", *options, **restore)
    assert wait_for_line(job, "labels: done")
    children = job.children(recursive=True)
    job.send_signal(number)
    assert "Traceback" not in job.stderr.read()
    assert job.wait(30) != 0
    assert children
    wait_until(lambda: not any(map(is_running, children)), 15)


def test_windows_is_refused_at_once(tmp_path, monkeypatch):
    program = "import sys, lknn.cli; sys.platform = 'win32'; lknn.cli.main()"
    line = [sys.executable, "-c", program, "serve", "lknn.toml"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 2
    assert "WSL" in done.stderr
    build = lknn.build
    with monkeypatch.context() as patch, pytest.raises(lknn.InputError, match="WSL"):
        patch.setattr(sys, "platform", "win32")
        build(np.zeros((9, 2)), tmp_path / "index")
    assert not (tmp_path / "index").exists()
