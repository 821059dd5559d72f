"""These steps time whole commands, from files to results."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import scale, tables
from benchmarks.gpu.setting import RECALL, K, Setting, normal
from lknn.store.versions import open_index


def on_dask(setting: Setting) -> None:
    """Build and search on an embedded Dask cluster, of one GPU worker and several CPU workers."""
    folder, rows, queries = setting.folder, setting.rows(10**7), setting.queries(10**6)
    scale.write_rows(folder / "rows", rows, 1)
    scale.write_rows(folder / "queries", queries, 2)
    workers = max(setting.cores // 2, 2)
    cluster = "--workers", workers, "--device", "cuda"
    options = "--index", folder / "clustered", "--engine", "learned", "--recall", RECALL, "-k", K
    # The interpreter would take minutes to label even a tiny index.
    seconds = _lknn("build", folder / "rows", *options, *(() if setting.is_tiny else cluster))
    built = open_index(str(folder / "clustered"))
    print(f"On {workers} CPU workers and one GPU worker:")
    print(f"build, {rows:,} x 64: {seconds:.1f} s; {_stages(built.stages, built.devices)}")
    seconds, report = _neighbors(folder, "clustered", "queries", *cluster)
    print(
        f"neighbors, {queries:,} queries: {seconds:.1f} s, at recall "
        f"{report['recall']['measured']:.3f}; {_stages(report['stages'], report['devices'])}"
    )
    assert report["devices"]["query"] != "cpu"


def by_device(setting: Setting) -> None:
    """Run some searches under each `--device`, to see whether `auto` chooses the quicker."""
    folder = setting.folder
    np.save(folder / "normal.npy", normal(setting.rows(10**6), 128, 0))
    _lknn("build", folder / "normal.npy", "--index", folder / "normal", "-k", K, "--recall", 1)
    for count in (20_000, 500_000):
        np.save(folder / f"{count}.npy", normal(setting.queries(count), 128, 1))
    jobs = {
        "Exact, 1,000,000 x 128, 20,000 queries": ("normal", "20000.npy"),
        "Exact, 1,000,000 x 128, 500,000 queries": ("normal", "500000.npy"),
        f"Recall {RECALL}, 10,000,000 x 64, 1,000,000 queries": ("clustered", "queries"),
    }
    print("The whole command, and in brackets its query stage:")
    print(tables.table(["lknn neighbors", "cpu", "cuda", "auto", "which chose"], []), end="")
    for name, (index, queries) in list(jobs.items())[: 1 if setting.is_tiny else None]:
        runs = [_neighbors(folder, index, queries, "--device", d) for d in ("cpu", "cuda", "auto")]
        chosen = runs[-1][1]["devices"]["query"]
        times = (f"{whole:.1f} s ({report['stages']['query']:.1f})" for whole, report in runs)
        print(tables.row([name, *times, chosen]), end="")


def _neighbors(folder: Path, index: str, queries: str, *options: object) -> tuple[float, Any]:
    out = folder / f"out-{time.monotonic_ns()}"
    seconds = _lknn("neighbors", folder / index, folder / queries, "--out", out, *options)
    return seconds, json.loads((out / "report.json").read_text())


def _lknn(*arguments: object) -> float:
    line, started = [sys.executable, "-m", "lknn", *map(str, arguments)], time.perf_counter()
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(line)} failed:\n{done.stderr}")
    return time.perf_counter() - started


def _stages(seconds: dict[str, float], devices: dict[str, str]) -> str:
    return ", ".join(f"{stage} {seconds[stage]:.1f} ({devices[stage]})" for stage in seconds)
