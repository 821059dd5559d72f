"""Whole jobs, file to file, as commands: `python -m benchmarks.jobs`."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lknn
from benchmarks import datasets, tables
from benchmarks.contenders import timed

_QUERIES = 1_000_000
_ROUNDS = 3  # alternating; each side counts its best


def command(*arguments: object) -> float:
    line = [sys.executable, "-m", "lknn", *map(str, arguments)]
    return timed(lambda: subprocess.run(line, check=True, capture_output=True))[1]


def bulk(folder: Path) -> list[tuple[str, str]]:
    """gauss20's rows in two classes, at the default recall."""
    rows = datasets.load("gauss20").rows
    labels = (rows[:, 0] > 0).astype(np.int8)
    queries = np.random.default_rng(1).standard_normal((_QUERIES, rows.shape[1]), np.float32)
    np.savez(folder / "rows.npz", X=rows, y=labels)
    np.save(folder / "queries.npy", queries)
    command("build", folder / "rows.npz", "--index", folder / "bulk", "--label", "y", "-k", 10)
    model = lknn.KNeighborsClassifier(10, recall=0.99, n_jobs=-1).fit(rows, labels)
    predict = "predict", folder / "bulk", folder / "queries.npy", "--out", folder / "out"

    def on_workers(count: int) -> tuple[float, float]:
        seconds = command(*predict, "--workers", count)
        return seconds, json.loads((folder / "out" / "report.json").read_text())["stages"]["query"]

    rounds = [
        (timed(model.predict, queries)[1], command(*predict), *on_workers(1), *on_workers(2))
        for _ in range(_ROUNDS)
    ]
    in_memory, in_files, one, one_query, two, two_query = np.min(rounds, axis=0)
    return [
        (
            f"`lknn predict`, {_QUERIES:,} queries, against `KNeighborsClassifier.predict`",
            f"{in_files:.1f} s / {in_memory:.1f} s = **{in_files / in_memory:.2f}x** its time",
        ),
        (
            "The same on one worker process, against two",
            f"{one:.1f} s / {two:.1f} s = **{one / two:.2f}x**",
        ),
        (
            "Its query stage alone, without starting the workers and loading the index",
            f"{one_query:.1f} s / {two_query:.1f} s = **{one_query / two_query:.2f}x**",
        ),
    ]


def small(folder: Path, table: Path, label: str) -> list[tuple[str, str]]:
    """Start-up costs and tuning, on a small labelled CSV."""
    build = "build", table, "--label", label, "--index"
    predict = "predict", folder / "first", table, "--out", folder / "small"
    command(*build, folder / "first")
    command(*predict)
    startup = [command("--help"), command(*build, folder / "second"), command(*predict)]

    tune = partial(lknn.tune, table, folder / "tuned", label=label)
    tune()  # compiles the kernels; and GridSearchCV is timed with its libraries loaded too
    ours = command("tune", table, "--label", label, "--out", folder / "tuned")
    in_process = timed(tune)[1]
    frame, folds = pd.read_csv(table), pd.read_parquet(folder / "tuned" / "folds.parquet")["fold"]
    grid = {"n_neighbors": range(1, 31), "weights": ["uniform", "distance"]}
    search = GridSearchCV(
        make_pipeline(StandardScaler(), KNeighborsClassifier()),
        {f"kneighborsclassifier__{name}": values for name, values in grid.items()},
        cv=PredefinedSplit(folds),
        refit=False,
    )
    theirs = timed(search.fit, frame.drop(columns=label), frame[label])[1]
    candidates = pd.DataFrame(
        json.loads((folder / "tuned" / "report.json").read_text())["candidates"]
    )
    tried = len(candidates)
    candidates = candidates.query("k <= 30 and weights != 'smooth' and class_weight == 'none'")
    gaps = (candidates["score"] - search.cv_results_["mean_test_score"]).abs()
    weighted = gaps[candidates["weights"] == "distance"]
    return [
        (
            "`lknn --help`; a second `build`; a second `predict`",
            "; ".join(f"{s:.2f} s" for s in startup),
        ),
        (
            f"`GridSearchCV` on 60 candidates against `lknn tune` on {tried}, the same 5 folds",
            f"{theirs:.0f} s / {ours:.1f} s = **{theirs / ours:.1f}x**",
        ),
        (
            "The same against the function `lknn.tune`",
            f"{theirs:.0f} s / {in_process:.1f} s = **{theirs / in_process:.1f}x**",
        ),
        (
            "Their largest gap in accuracy: distance weights; uniform, where votes tie",
            f"{100 * weighted.max():.2f}; {100 * gaps.max():.2f} points",
        ),
    ]


def main() -> None:
    """With no arguments, the small table is made up. Else: a CSV, and its label column."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        table, label = (
            (Path(sys.argv[1]), sys.argv[2]) if len(sys.argv) == 3 else (folder / "table.csv", "y")
        )
        if not table.exists():
            values = np.random.default_rng(0).standard_normal((16_000, 16))
            pd.DataFrame(values).add_prefix("x").assign(y=values.argmax(axis=1)).to_csv(
                table, index=False
            )
        rows = small(folder, table, label) + bulk(folder)
    print(f"{tables.hardware()}.\n\n{tables.table(['Job', 'Result'], rows)}")


if __name__ == "__main__":
    main()
