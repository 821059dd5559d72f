"""lknn's engines beside their peers, on one thread: `python -m benchmarks.search [SET...]`.

Speed is compared in alternating rounds, each side's best, so that a busy spell on the machine
cannot favour one.
"""

import os

from benchmarks.blas import use_quickest_kernel

# These must be set before NumPy loads. The peers' processes inherit them.
os.environ.update(
    dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
)
_KERNEL = use_quickest_kernel() if __name__ == "__main__" else ""

import argparse
import json
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import datasets, peers, tables
from benchmarks.contenders import Lknn, Peer, Point, Remote
from benchmarks.peers import K

APPROXIMATE = ["gauss20", "glove100", "protein", "fashion_mnist"]
EXACT = ["normal-200000x20", "glove100", "fashion_mnist", "geonames", "normal-1000000x3"]
EXACT += ["protein-manhattan", "bits1024"]
TARGETS = (0.95, 0.99)
ROUNDS = 3

Entry = tuple[Remote, Point, int | None]


def true_limits(data: datasets.Dataset) -> np.ndarray:
    """Each query's k-th squared distance, in float64, from a shortlist that FAISS makes."""
    import faiss

    if data.metric != "euclidean":
        return np.zeros(0)
    centre = data.rows.mean(axis=0)
    rows, queries = ((part - centre).astype(np.float32) for part in (data.rows, data.queries))
    if rows.shape[1] <= 4:
        from scipy.spatial import cKDTree

        shortlist = cKDTree(data.rows).query(data.queries, K)[1]
    else:
        shortlist = faiss.knn(queries, rows, 2 * K)[1]
    gaps = [
        ((data.rows[column].astype(np.float64) - data.queries) ** 2).sum(1)
        for column in shortlist.T
    ]
    return np.sort(gaps, axis=0)[K - 1]


def start_peers(
    name: str,
    truth: np.ndarray,
    builders: dict[tuple[str, str], peers.Builder],
    missing: dict[str, str],
) -> dict[tuple[str, str], Remote]:
    started = {}
    for key, builder in builders.items():
        print(f"{name}: building {' '.join(key)}", flush=True)
        remote = Remote(Peer, name, truth)
        try:
            remote("build", builder)
            started[key] = remote
        except (ImportError, BrokenProcessPool, RuntimeError, AssertionError) as error:
            missing[key[0]] = f"{type(error).__name__}: {error}"
            remote.close()
    return started


def race(entries: dict[str, Entry]) -> dict[str, dict[str, Any]]:
    """Entries under half the best rate of their side are not worth a second round."""
    best: dict[str, Point] = {}
    for _ in range(ROUNDS):
        leader = max(
            (p.rate for label, p in best.items() if not label.startswith("lknn")), default=0
        )
        for label, (remote, point, count) in entries.items():
            if label not in best or label.startswith("lknn") or best[label].rate > leader / 2:
                measured = remote("measure", point.setting, point.arguments, count)
                best[label] = max(best.get(label, measured), measured, key=lambda p: p.rate)
    return {label: asdict(replace(point, arguments=())) for label, point in best.items()}


def figures_of(remote: Remote) -> dict[str, Any]:
    figures = remote("figures")
    return figures | {"swept": [(point.recall, point.rate) for point in figures["swept"]]}


def approximate(name: str) -> dict[str, Any]:
    data = datasets.load(name)
    truth, result = true_limits(data), dict[str, Any](missing={}, targets={}, gain={}, check={})
    rivals = start_peers(name, truth, peers.approximate(data), result["missing"])
    ours = Remote(Lknn, name, truth)
    ours("build", min(TARGETS))
    for target in TARGETS:
        engine, result["check"][target] = ours("plan", target)
        entries: dict[str, Entry] = {"lknn": (ours, Point(engine, 0, 0, (target, "auto")), None)}
        print(f"{name}: sweeping for recall {target}", flush=True)
        trials = {
            key: point for key, remote in rivals.items() if (point := remote("sweep", target))
        }
        leader = max((trial.rate for trial in trials.values()), default=0)
        for key, trial in trials.items():
            point = rivals[key]("refine", target, trial) if trial.rate > leader / 2 else trial
            if point:
                entries["|".join(key)] = rivals[key], point, None
        result["targets"][target], result["gain"][target] = (
            race(entries),
            ours("routing_gain", target),
        )
    curve = [ours("measure", "", (r, "auto")) for r in (0.8, 0.9, 0.95, 0.98, 0.99)]
    result["indexes"] = {"|".join(key): figures_of(remote) for key, remote in rivals.items()}
    result["indexes"]["lknn"] = figures_of(ours) | {"swept": [(p.recall, p.rate) for p in curve]}
    for remote in (ours, *rivals.values()):
        remote.close()
    return result | {"shape": data.rows.shape}


def exact(name: str) -> dict[str, Any]:
    data = datasets.load(name)
    truth, missing = true_limits(data), dict[str, str]()
    rivals, ours = start_peers(name, truth, peers.exact(data), missing), Remote(Lknn, name, truth)
    ours("build", 1.0)
    entries: dict[str, Entry] = {}
    for engine in ("auto", *ours("engines")):
        used = ours("plan", 1.0, engine)[0]
        if engine == "auto" or used != entries["lknn"][1].setting:
            label = "lknn" if engine == "auto" else "lknn other"
            entries[label] = ours, Point(used, 0, 0, (1.0, engine)), None
    for (library, _), remote in rivals.items():
        count = remote("affordable_queries")
        entries[library] = remote, Point(f"{count} queries", 0, 0, (0, 0)), count
    rates = race(entries)
    for remote in (ours, *rivals.values()):
        remote.close()
    return {"shape": data.rows.shape, "metric": data.metric, "missing": missing, "rates": rates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", help="names of sets, or ann-benchmarks HDF5 files")
    parser.add_argument("--only", choices=["approximate", "exact"])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {
        "hardware": f"{tables.hardware()}; FAISS's BLAS kernel: {_KERNEL}",
        "approximate": {},
        "exact": {},
    }
    for kind, measure, usual in (
        ("exact", exact, EXACT),
        ("approximate", approximate, APPROXIMATE),
    ):
        for name in (options.sets or usual) if options.only in (None, kind) else ():
            results[kind][Path(name).stem] = measure(name)
            (options.out / "search.json").write_text(json.dumps(results))
    results = json.loads((options.out / "search.json").read_text())
    (options.out / "search.md").write_text(text := tables.search_tables(results))
    if results["approximate"]:
        tables.plot_rates(results, options.out / "search.png")
    print(text)


if __name__ == "__main__":
    main()
