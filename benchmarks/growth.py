"""How the less usual jobs grow: `python -m benchmarks.growth [JOB...]`.

Each is timed at one size and at ten times that, through the Python functions, on all the cores.
A job whose time grows much more than tenfold has a cost that outruns its work.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import lknn
from benchmarks import tables
from benchmarks.contenders import fit_in_full, timed

_WIDTH, _CLASSES, _INDEX_ROWS = 16, 20, 100_000


def table(rows: int, seed: int, width: int = _WIDTH) -> pd.DataFrame:
    centres = np.random.default_rng(0).standard_normal((10 * _CLASSES, width))
    rng = np.random.default_rng(seed)
    clusters = rng.integers(len(centres), size=rows)
    values = (centres[clusters] + 0.7 * rng.standard_normal((rows, width))).astype(np.float32)
    return pd.DataFrame(values).add_prefix("x").assign(y=clusters % _CLASSES)


def saved(frame: pd.DataFrame, file: Path) -> Path:
    (frame.to_csv if file.suffix == ".csv" else frame.to_parquet)(file, index=False)
    return file


def tuning(folder: Path, rows: int) -> Callable[[], Any]:
    return partial(lknn.tune, saved(table(rows, 1), folder / "t.parquet"), folder / "o", label="y")


def with_pca(folder: Path, rows: int) -> Callable[[], Any]:
    file = saved(table(rows, 1, 256), folder / "t.parquet")
    return partial(lknn.build, file, folder / "i", label="y", pca=32)


def answering(
    job: Any, folder: Path, queries: int, suffix: str = "parquet", ids: bool = False, **options: Any
) -> Callable[[], Any]:
    frames = [table(_INDEX_ROWS, 1), table(queries, 2)]
    if ids:
        frames = [frame.assign(name=[f"customer-{n:09}" for n in frame.index]) for frame in frames]
    lknn.build(frames[0], folder / "i", label="y", id="name" if ids else None)
    return partial(
        job, folder / "i", saved(frames[1], folder / f"q.{suffix}"), folder / "o", **options
    )


def wide_fit(folder: Path, rows: int) -> Callable[[], Any]:
    values = np.random.default_rng(0).standard_normal((rows, 4096), np.float32)
    return partial(fit_in_full, lknn.NearestNeighbors(n_jobs=-1), values)


JOBS: dict[str, tuple[str, int, Callable[[Path, int], Callable[[], Any]]]] = {
    "tune": ("`tune`, rows", 100_000, tuning),
    "pca": ("`build --pca 32` of 256 columns, rows", 20_000, with_pca),
    "predict": ("`predict`, queries", 100_000, partial(answering, lknn.predict)),
    "proba": ("`predict --proba`", 100_000, partial(answering, lknn.predict, proba=True)),
    "csv": ("`predict`, CSV in and out", 100_000, partial(answering, lknn.predict, suffix="csv")),
    "ids": ("`neighbors` with text ids", 100_000, partial(answering, lknn.neighbors, ids=True)),
    "radius": ("`neighbors --radius 2`", 20_000, partial(answering, lknn.neighbors, radius=2)),
    "k": ("`neighbors -k 1000`", 2000, partial(answering, lknn.neighbors, k=1000)),
    "wide": ("`fit` on 4,096 columns, rows", 1500, wide_fit),
}


def seconds(prepare: Callable[[Path, int], Callable[[], Any]], size: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        return timed(prepare(Path(scratch), size))[1]


def main() -> None:
    lines = []
    for name in sys.argv[1:] or JOBS:
        title, size, prepare = JOBS[name]
        # The first run loads the libraries and the kernels.
        _, small, large = (seconds(prepare, count) for count in (size, size, 10 * size))
        lines.append(
            [title, f"{size:,}", f"{small:.1f} s", f"{large:.1f} s", f"{large / small:.1f}x"]
        )
        print(lines[-1], flush=True)
    print(
        tables.table(
            ["Job, and what is counted", "Count", "Time", "For ten times as many", "Growth"], lines
        )
    )


if __name__ == "__main__":
    main()
