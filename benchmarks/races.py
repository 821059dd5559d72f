"""Whole jobs, from files to results, against the scripts that users could write instead.

    python -m benchmarks.races [RACE...]

Every side has all the cores. lknn has its defaults and the recall, and a script's settings are
tuned beforehand. Commands start cold, and each side counts its best of some alternating rounds.
"""

from benchmarks.blas import use_quickest_kernel

_KERNEL = use_quickest_kernel() if __name__ == "__main__" else ""

import compileall
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import lknn
from benchmarks import datasets, scale, tables
from benchmarks.contenders import timed
from benchmarks.scripts import faiss_job
from benchmarks.tuning import Truth, faiss_settings

_RECALL, _ROUNDS = 0.95, int(os.environ.get("ROUNDS", 2))
_SCRIPTS = Path(__file__).parent / "scripts"
Line = list[str]


def run(*arguments: object, **environment: str) -> float:
    line = [sys.executable, *map(str, arguments)]
    call = functools.partial(subprocess.run, check=True, capture_output=True)
    return timed(lambda: call(line, env=os.environ | environment))[1]


def whole_job(folder: Path, build: list[object], answer: list[object], **environment: str) -> float:
    """Time `lknn build` into a new index, and then one command that uses it."""
    index, out = folder / "index", folder / "out"
    for place in (index, out):
        shutil.rmtree(place, ignore_errors=True)
    seconds = run("-m", "lknn", "build", *build, "--index", index, **environment)
    return seconds + run("-m", "lknn", answer[0], index, *answer[1:], "--out", out, **environment)


def alternate(*sides: Callable[[], float]) -> list[float]:
    return list(np.min([[side() for side in sides] for _ in range(_ROUNDS)], axis=0))


def line(job: str, ours: str, theirs: str, ratio: float) -> Line:
    print(cells := [job, ours, theirs, f"**{ratio:.2f}x**"], flush=True)
    return cells


def saved(folder: Path, values: np.ndarray) -> Path:
    folder.mkdir()
    np.save(folder / "0.npy", values)
    return folder


def against_faiss(job: str, folder: Path, rows: Path, queries: Path, k: int) -> Line:
    """Race `build` and `neighbors`, which is a self-join if the queries are the rows."""
    values = faiss_job.read(str(rows))
    asked = values if queries == rows else faiss_job.read(str(queries))
    truth = Truth.of(values, asked, k)
    settings = faiss_settings(job, values, asked, truth, _RECALL)
    del values, asked
    build, answer = [rows, "-k", k, "--recall", _RECALL], ["neighbors", *{queries} - {rows}]
    script = _SCRIPTS / "faiss_job.py", rows, queries, folder / "faiss.parquet", k, *settings
    ours, theirs = alternate(lambda: whole_job(folder, build, answer), lambda: run(*script))

    def outcome(seconds: float, file: Path) -> str:
        found = pd.read_parquet(file, columns=["neighbor"]).to_numpy().reshape(-1, k)
        return f"{seconds:.1f} s, recall {truth.recall(found[truth.positions]):.3f}"

    (result,) = (folder / "out").glob("*.parquet")
    peer = f"FAISS `{settings[0]}`: {outcome(theirs, folder / 'faiss.parquet')}"
    return line(job, outcome(ours, result), peer, theirs / ours)


def clustered(folder: Path) -> list[Line]:
    for name, count, seed in (("rows", 5_000_000, 1), ("queries", 10**6, 2), ("few", 1000, 3)):
        scale.write_rows(folder / name, count, seed)
    job = "5,000,000 x 64 clustered, 1,000,000 queries"
    raced = against_faiss(job, folder, folder / "rows", folder / "queries", 10)
    scale.write_rows(folder / "small", 16_000, 1)
    run("-m", "lknn", "build", folder / "small", "--index", folder / "small-index", "-k", 10)

    def few_queries(index: str) -> float:
        return run("-m", "lknn", "neighbors", folder / index, folder / "few", "--out", folder / "o")

    large, small = alternate(lambda: few_queries("index"), lambda: few_queries("small-index"))
    times = f"{large:.1f} s", f"On 16,000 rows: {small:.1f} s"
    return [raced, line("1,000 queries on that index", *times, small / large)]


def held_out(name: str, folder: Path) -> list[Line]:
    values = np.random.default_rng(0).permutation(datasets.vectors(name))
    queries, rows = saved(folder / "q", values[:100_000]), saved(folder / "r", values[100_000:])
    job = f"{name}, {len(values) - 100_000:,} rows, 100,000 queries"
    return [against_faiss(job, folder, rows, queries, 10)]


def graph(name: str, folder: Path) -> list[Line]:
    from pynndescent import NNDescent

    values, k = datasets.vectors(name), 15
    truth, found = Truth.of(values, values, k), {}

    def ours(rows: np.ndarray = values) -> float:
        model = lknn.NearestNeighbors(n_neighbors=k, recall=_RECALL, n_jobs=-1)
        found["ours"], seconds = timed(lambda: model.fit(rows).kneighbors()[1])
        return seconds

    def theirs(width: int, rows: np.ndarray = values) -> float:
        descend = functools.partial(NNDescent, n_neighbors=width, n_jobs=-1, random_state=0)
        index, seconds = timed(descend, rows)
        found["theirs"] = index.neighbor_graph[0][:, 1 : k + 1]
        return seconds

    def outcome(side: str) -> float:
        return truth.recall(found[side][truth.positions])

    ours(values[:20_000]), theirs(k + 1, values[:5000])  # Both compile their kernels.
    width = next(n for n in range(k + 1, 100, 2) if theirs(n) and outcome("theirs") >= _RECALL)
    seconds = alternate(ours, lambda: theirs(width))
    cells = [
        f"{s:.1f} s, recall {outcome(side):.3f}" for s, side in zip(seconds, found, strict=True)
    ]
    job = f"The 15-NN graph of {name}"
    in_memory = line(
        f"{job}, in memory", cells[0], f"pynndescent: {cells[1]}", seconds[1] / seconds[0]
    )
    rows = saved(folder / "rows", values)
    return [in_memory, against_faiss(f"{job}, from files", folder, rows, rows, k)]


def classified(name: str, folder: Path) -> list[Line]:
    table, label, training_rows = datasets.labelled_table(name)
    train, test = folder / "train.csv", folder / "test.csv"
    table[:training_rows].to_csv(train, index=False)
    table[training_rows:].to_csv(test, index=False)
    build: list[object] = [train, "--label", label]
    script = _SCRIPTS / "sklearn_job.py", train, test, label, folder / "sklearn.csv"
    ours, theirs = alternate(
        lambda: whole_job(folder, build, ["predict", test]), lambda: run(*script)
    )
    accuracy = json.loads((folder / "out" / "report.json").read_text())["accuracy"]
    predicted = pd.read_csv(folder / "sklearn.csv")["prediction"].to_numpy()
    their_accuracy = (predicted == table[label][training_rows:]).mean()
    peer = f"scikit-learn: {theirs:.1f} s, accuracy {their_accuracy:.4f}"
    return [
        line(
            f"Classify {name} from CSV",
            f"{ours:.1f} s, accuracy {accuracy:.4f}",
            peer,
            theirs / ours,
        )
    ]


def first_run(folder: Path) -> list[Line]:
    """The table has the shape of the UCI letter table: 16,000 rows of 16 small integers."""
    values = np.random.default_rng(0).integers(16, size=(20_000, 16))
    table = pd.DataFrame(values).add_prefix("x").assign(y=values.argmax(axis=1))
    table[:16_000].to_csv(train := folder / "train.csv", index=False)
    table[16_000:].to_csv(test := folder / "test.csv", index=False)
    cache = {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    first, second = (
        whole_job(folder, [train, "--label", "y"], ["predict", test], **cache) for _ in "12"
    )
    times = f"{first:.1f} s", f"The second: {second:.1f} s"
    return [line("A first small job, with no compiled kernels", *times, second / first)]


def small_workers(folder: Path) -> list[Line]:
    scale.write_rows(rows := folder / "rows", 10_000_000, 1)
    scale.write_rows(queries := folder / "queries", 1_000_000, 2)
    small, ample = (("--workers", 2, "--memory", memory) for memory in ("1GB", "10GB"))
    run("-m", "lknn", "build", rows, "--index", folder / "i", "-k", 10, "--recall", _RECALL, *small)
    job = "-m", "lknn", "neighbors", folder / "i", queries, "--out", folder / "out"
    cramped, roomy = alternate(lambda: run(*job, *small), lambda: run(*job, *ample))
    name = "1,000,000 queries of 10,000,000 x 64, on two workers of 1 GB"
    return [line(name, f"{cramped:.1f} s", f"With 10 GB each: {roomy:.1f} s", roomy / cramped)]


RACES: dict[str, Callable[[Path], list[Line]]] = {
    "clustered": clustered,
    **{name: functools.partial(held_out, name) for name in ("glove100", "xlmr768")},
    **{f"{n}-graph": functools.partial(graph, n) for n in ("wordnet384", "fashion_mnist")},
    **{f"{n}-csv": functools.partial(classified, n) for n in ("adult", "fashion_mnist")},
    "first-run": first_run,
    "small-workers": small_workers,
}


def main() -> None:
    # An installed package has its bytecode, as the peers do. An editable one may lack it.
    compileall.compile_dir(Path(lknn.__file__).parent, quiet=1)
    lines = []
    for name in sys.argv[1:] or RACES:
        with tempfile.TemporaryDirectory() as scratch:
            lines += RACES[name](Path(scratch))
    print(f"\n{tables.hardware()}. FAISS's BLAS kernel: {_KERNEL}.\n")
    print(tables.table(["Job", "lknn", "Against", "Their time / lknn's"], lines))


if __name__ == "__main__":
    main()
