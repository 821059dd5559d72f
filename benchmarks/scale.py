"""Data far larger than the workers' memory: `python -m benchmarks.scale [ROWS[:QUERIES...]...]`.

Clustered float32 rows of 64 columns, on two worker processes of 1 GB each.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks import tables
from lknn.runtime.machine import cores

_USUAL = ["1000000", "10000000:100000:1000000", "20000000:1000000"]
_WIDTH, _CLUSTERS, _FILE_ROWS = 64, 2000, 1_000_000
CLUSTER = "--workers", 2, "--memory", "1GB", "--device", "cpu"


class Usage(NamedTuple):
    seconds: float
    driver: int  # peak bytes
    workers: list[int]  # the same, of every worker that ever ran

    def cells(self) -> list[str]:
        peaks = (f"{size / 1e6:.0f} MB" for size in (self.driver, max(self.workers)))
        return [f"{self.seconds:.0f} s", *peaks, str(len(self.workers) - 2)]


def clustered(count: int, *seed: int) -> np.ndarray:
    centres = np.random.default_rng(0).standard_normal((_CLUSTERS, _WIDTH), np.float32)
    noise = (rng := np.random.default_rng(seed)).standard_normal((count, _WIDTH), np.float32)
    return centres[rng.integers(_CLUSTERS, size=count)] + noise * 0.7


def write_rows(folder: Path, count: int, seed: int) -> None:
    folder.mkdir()

    def write(number: int) -> None:
        rows = clustered(min(_FILE_ROWS, count - number * _FILE_ROWS), seed, number)
        np.save(folder / f"{number}.npy", rows)

    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(write, range(-(-count // _FILE_ROWS))))


def watched(*arguments: object) -> Usage:
    line, started = [sys.executable, "-m", "lknn", *map(str, arguments)], time.monotonic()
    job, driver, workers = psutil.Popen(line, stdout=subprocess.DEVNULL), 0, dict[int, int]()
    while job.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            driver = max(driver, tables.peak_memory(job.pid))
            for child in job.children():
                if "spawn_main" in " ".join(child.cmdline()):
                    peak = tables.peak_memory(child.pid)
                    workers[child.pid] = max(workers.get(child.pid, 0), peak)
        time.sleep(0.25)
    if job.returncode:
        sys.exit(job.returncode)
    return Usage(time.monotonic() - started, driver, list(workers.values()))


def measure(folder: Path, rows: int, *counts: int) -> list[list[str]]:
    write_rows(folder / "rows", rows, 1)
    index, options = folder / "index", ("--engine", "learned", "--recall", 0.95, "-k", 10)
    build = watched("build", folder / "rows", "--index", index, *options, *CLUSTER)
    results = [[f"Build, {rows:,} rows", *build.cells(), "", ""]]
    for count in counts:
        write_rows(queries := folder / f"queries-{count}", count, 2)
        out = folder / f"out-{count}"  # One input's result never replaces another's.
        search = watched("neighbors", index, queries, "--out", out, *CLUSTER)
        report = json.loads((out / "report.json").read_text())
        figures = f"{report['recall']['measured']:.4f}", f"{report['scanned_per_query']:,.0f}"
        results.append([f"{count:,} queries of them", *search.cells(), *figures])
    return results


def main() -> None:
    results = []
    for sizes in sys.argv[1:] or _USUAL:
        with tempfile.TemporaryDirectory() as scratch:
            results += measure(Path(scratch), *map(int, sizes.split(":")))
    header = ["Job", "Time", "Driver", "Largest worker", "Workers lost", "Recall", "Rows scanned"]
    print(f"{tables.hardware()}.\n\n{tables.table(header, results)}")


if __name__ == "__main__":
    main()
