"""Data far larger than the workers' memory: `python -m benchmarks.scale ROWS QUERIES [QUERIES...]`.

Clustered float32 rows of 64 columns, on two worker processes of 1 GB each.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import tables

_WIDTH, _CLUSTERS, _FILE_ROWS = 64, 2000, 1_000_000
_CLUSTER = "--workers", "2", "--memory", "1GB"


def write_rows(folder: Path, count: int, seed: int) -> None:
    centres = np.random.default_rng(0).standard_normal((_CLUSTERS, _WIDTH), np.float32)
    folder.mkdir()
    for number, start in enumerate(range(0, count, _FILE_ROWS)):
        rng, size = np.random.default_rng([seed, number]), min(_FILE_ROWS, count - start)
        noise = rng.standard_normal((size, _WIDTH), np.float32)
        np.save(folder / f"{number}.npy", centres[rng.integers(_CLUSTERS, size=size)] + noise * 0.7)


def watched(*arguments: object) -> list[str]:
    """Seconds, the peak memory of the driver and of any worker, and how many workers ever ran."""
    line, started = (
        [sys.executable, "-m", "lknn", *map(str, arguments), *_CLUSTER],
        time.monotonic(),
    )
    job, driver, workers = psutil.Popen(line, stdout=subprocess.DEVNULL), 0, dict[int, int]()
    while job.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            driver = max(driver, job.memory_info().rss)
            for child in job.children():
                if "spawn_main" in " ".join(child.cmdline()):
                    workers[child.pid] = max(workers.get(child.pid, 0), child.memory_info().rss)
        time.sleep(0.1)
    if job.returncode:
        sys.exit(job.returncode)
    peaks = (f"{size / 1e6:.0f} MB" for size in (driver, max(workers.values())))
    return [f"{time.monotonic() - started:.0f} s", *peaks, str(len(workers) - 2)]


def main() -> None:
    rows, *counts = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_rows(folder / "rows", rows, 1)
        options = "--engine", "learned", "--recall", 0.95, "-k", 10
        results = [
            [
                f"Build, {rows:,} rows",
                *watched("build", folder / "rows", "--index", folder / "index", *options),
                "",
                "",
            ]
        ]
        for count in counts:
            write_rows(queries := folder / f"queries-{count}", count, 2)
            figures = watched("neighbors", folder / "index", queries, "--out", folder / "out")
            report = json.loads((folder / "out" / "report.json").read_text())
            figures += [
                f"{report['recall']['measured']:.4f}",
                f"{report['scanned_per_query']:,.0f}",
            ]
            results.append([f"{count:,} queries", *figures])
    header = ["Job", "Time", "Driver", "Largest worker", "Workers lost", "Recall", "Rows scanned"]
    print(f"{tables.hardware()}.\n\n{tables.table(header, results)}")


if __name__ == "__main__":
    main()
