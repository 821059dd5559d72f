"""`make gpu-check` runs, at a tiny size, and carries on past a failure."""

import subprocess
import sys
from pathlib import Path

from benchmarks.gpu.__main__ import STEPS


def test_the_check_goes_on_past_a_failure_and_writes_it_all_down(tmp_path):
    # The first step needs the index that `job` has yet to build.
    steps, out = ["learned", *STEPS], tmp_path / "check.txt"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--out", out, *steps],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
    )
    _, failure, *sections, verdict = out.read_text().split("\n== ")
    assert failure.startswith("learned: FAILED")
    assert "Traceback" in failure
    assert [section.split(" after ")[0] for section in sections] == [
        f"{step}: passed" for step in STEPS
    ], done.stdout
    assert "addmm + topk" in out.read_text()
    assert (done.returncode, verdict.split(", ")[1]) == (1, "these steps failed: learned.\n")
