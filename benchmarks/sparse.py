"""Whole jobs on sparse rows: `python -m benchmarks.sparse [race] [scale]`.

`race` classifies TF-IDF rows of WordNet from files, beside a script on sparse_dot_topn. `scale`
builds and searches an index that is far larger than its workers' memory.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks import datasets, tables
from benchmarks.estimators import ratio, seconds
from benchmarks.scale import CLUSTER, watched
from benchmarks.scripts import sparse_top_n

_QUERIES = 40_000
_FILES, _FILE_ROWS, _SCALE_QUERIES = 20, 500_000, 2000


def _weighted_texts() -> tuple[Any, np.ndarray]:
    senses = datasets.wordnet_texts()
    order = np.random.default_rng(0).permutation(len(senses))
    return TfidfVectorizer().fit_transform(senses)[order], np.array(list(senses.values()))[order]


def _save(path: Path, rows: Any, labels: np.ndarray) -> Path:
    if path.suffix == ".libsvm":
        dump_svmlight_file(rows, labels, str(path))
    else:
        parts = {name: getattr(rows, name) for name in ("data", "indices", "indptr", "shape")}
        np.savez(path, **parts, format="csr", label=labels)
    return path


def _python(*arguments: object) -> str:
    line = [sys.executable, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=True).stdout


def _our_job(folder: Path, train: Path, queries: Path) -> float:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        options = "--label", "label", "--metric", "cosine", "-k", sparse_top_n.K
        _python("-m", "lknn", "build", train, "--index", f"{scratch}/index", *options)
        _python("-m", "lknn", "predict", f"{scratch}/index", queries, "--out", f"{scratch}/out")
        return float(json.loads(Path(scratch, "out/report.json").read_text())["accuracy"])


def race(folder: Path) -> None:
    (rows, labels), lines = _weighted_texts(), []
    for suffix in (".npz", ".libsvm"):
        train = _save(folder / f"train{suffix}", rows[_QUERIES:], labels[_QUERIES:])
        queries = _save(folder / f"queries{suffix}", rows[:_QUERIES], labels[:_QUERIES])
        ours = partial(_our_job, folder, train, queries)
        theirs = partial(_python, sparse_top_n.__file__, train, queries, folder / "out.txt")
        accuracy = f"{ours():.1%} / {float(theirs()):.1%}"
        lines.append([suffix, ratio(seconds(ours), seconds(theirs)), accuracy])
    print(tables.table([f"{_QUERIES:,} queries, from", "Time", "Accuracy"], lines))


def scale(folder: Path) -> None:
    """Each row joins two of the texts, drawn at random."""
    (rows, labels), rng = _weighted_texts(), np.random.default_rng(0)

    def joined(path: Path, count: int) -> Path:
        first, second = rng.integers(len(labels), size=(2, count))
        return _save(path, scipy.sparse.csr_array(rows[first] + rows[second]), labels[first])

    (train := folder / "train").mkdir()
    size = sum(joined(train / f"{n}.npz", _FILE_ROWS).stat().st_size for n in range(_FILES))
    index, queries = folder / "index", joined(folder / "queries.npz", _SCALE_QUERIES)
    jobs = {
        f"build, {_FILES * _FILE_ROWS:,} rows, {size / 1e9:.1f} GB": watched(
            "build", train, "--index", index, "--label", "label", "--metric", "cosine", *CLUSTER
        ),
        f"predict, {_SCALE_QUERIES:,} queries": watched(
            "predict", index, queries, "--out", folder / "out", *CLUSTER
        ),
    }
    header = ["Job", "Time", "Driver's peak", "A worker's peak", "Workers lost"]
    print(tables.table(header, [[name, *usage.cells()] for name, usage in jobs.items()]))


if __name__ == "__main__":
    for step in sys.argv[1:] or ["race", "scale"]:
        with tempfile.TemporaryDirectory() as temporary:
            {"race": race, "scale": scale}[step](Path(temporary))
