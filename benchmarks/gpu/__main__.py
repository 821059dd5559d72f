"""Test and measure one CUDA card, and write every figure and traceback to one file.

Each step has a process of its own, since an error in CUDA spoils the process that met it. So the
check goes on past a step that fails or hangs, and then exits with status 1.
"""

import argparse
import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.setting import Setting

_MOST_SECONDS = 470
# Each step has its function, and the seconds after which it is taken to hang. The steps from
# `learned` on use the index that `job` builds.
STEPS = {
    "machine": ("starting.machine", 60),
    "start": ("starting.start", 60),
    "tests": ("", 150),
    "exact": ("searching.exact", 90),
    "costs": ("planning.costs", 90),
    "job": ("jobs.on_dask", 150),
    "learned": ("searching.learned", 150),
    "auto": ("jobs.by_device", 150),
}


def _command(step: str, setting: Setting) -> list[str]:
    if step != "tests":
        options = ["--scratch", str(setting.folder), *["--tiny"] * setting.is_tiny]
        return [sys.executable, "-u", "-m", "benchmarks.gpu", step, *options]
    # The tests that the interpreter can run say more on a card, so they are run there too.
    chosen = ["-m", "card"] if setting.is_tiny else ["--numprocesses", str(min(setting.cores, 8))]
    options = ["--quiet", "--tb=short", "--ignore=tests/gpu/test_check.py"]
    return [sys.executable, "-u", "-m", "pytest", "tests/gpu", *options, *chosen]


def _run(command: list[str], seconds: float, environment: dict[str, str]) -> tuple[str, str]:
    """Run a step, and return how it ended and all that it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, start_new_session=True
        )
        try:
            outcome = "FAILED" if process.wait(max(seconds, 0)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "STOPPED at its time limit"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its workers must not keep the card.
            process.wait()
        output.seek(0)
        return outcome, output.read()


def _interpreter_as_card(folder: Path) -> dict[str, str]:
    """Return an environment in which jobs find one GPU, and Triton's interpreter does its work."""
    (tool := folder / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: the interpreter'\n")
    tool.chmod(0o755)
    return {"TRITON_INTERPRET": "1", "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def check(steps: list[str], out: Path, is_tiny: bool) -> bool:
    """Run the steps in order, writing to `out` as each ends, and say whether they all passed."""
    out.parent.mkdir(parents=True, exist_ok=True)
    began, failed = time.monotonic(), []
    with tempfile.TemporaryDirectory() as scratch, out.open("w", buffering=1) as report:

        def say(text: str) -> None:
            for stream in (report, sys.stdout):
                print(text, file=stream, flush=True)

        # Triton's cache starts empty, so that the first start is a new user's.
        environment = os.environ | {"TRITON_CACHE_DIR": f"{scratch}/triton"}
        if is_tiny:
            environment |= _interpreter_as_card(Path(scratch))
            say("This is a tiny run under Triton's interpreter. Its figures mean nothing.\n")
        for step in steps:
            started = time.monotonic()
            seconds = min(STEPS[step][1], began + _MOST_SECONDS - started)
            command = _command(step, Setting(Path(scratch), is_tiny))
            outcome, output = _run(command, seconds, environment)
            say(f"== {step}: {outcome} after {time.monotonic() - started:.0f} s\n{output}")
            failed += [step] * (outcome != "passed")
        verdict = f"these steps failed: {', '.join(failed)}" if failed else "every step passed"
        say(f"== After {time.monotonic() - began:.0f} s, {verdict}.")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(STEPS)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/gpu-check.txt"))
    parser.add_argument("--tiny", action="store_true", help="run under Triton's interpreter")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)  # in a step's own process
    given = parser.parse_args()
    if unknown := set(given.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)}")
    if not given.scratch:
        sys.exit(not check(given.steps or list(STEPS), given.out, given.tiny))
    module, function = STEPS[given.steps[0]][0].split(".")
    step = getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)
    step(Setting(given.scratch, given.tiny))


if __name__ == "__main__":
    main()
