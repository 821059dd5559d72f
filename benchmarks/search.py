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

from benchmarks import datasets, peers, tables
from benchmarks.contenders import Lknn, Peer, Point, Remote
from benchmarks.workloads import MANY_NEIGHBORS, MANY_QUERIES, Workload

APPROXIMATE = [*datasets.EMBEDDINGS, "gauss20", "glove100", "protein", "fashion_mnist"]
EXACT = ["normal-200000x20", "glove100", "wordnet384", "fashion_mnist", "geonames"]
EXACT += ["normal-1000000x3", "protein-manhattan", "bits1024"]
WORKLOADS = [Workload(0.95), Workload(0.99)]
ON_EMBEDDINGS = [Workload(target, MANY_QUERIES) for target in (0.95, 0.99)]
ON_EMBEDDINGS += [Workload(0.95, k=MANY_NEIGHBORS)]
ROUNDS = 3

Entry = tuple[Remote, Point, int | None]


def start_peers(
    name: str, builders: dict[tuple[str, str], peers.Builder], threads: int, missing: dict[str, str]
) -> dict[str, Remote]:
    started = {}
    for key, builder in builders.items():
        print(f"{name}: building {' '.join(key)}", flush=True)
        remote = Remote(Peer, name)
        try:
            remote("build", builder, threads)
            started["|".join(key)] = remote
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


def approximate(name: str, options: argparse.Namespace) -> dict[str, Any]:
    data, result = datasets.load(name), dict[str, Any](missing={}, workloads={}, indexes={})
    wanted = tuple(options.peers or peers.NEAR.get(name, peers.LIBRARIES))
    builders = {k: b for k, b in peers.approximate(data).items() if " ".join(k).startswith(wanted)}
    workloads = WORKLOADS + ON_EMBEDDINGS * (name in datasets.EMBEDDINGS)
    for workload in workloads:
        workload.limits(data)
    del data
    (ours := Remote(Lknn, name))("build", workloads[0].target, options.build_threads)
    rivals = start_peers(name, builders, options.build_threads, result["missing"])
    for workload in workloads:
        print(f"{name}: {workload}", flush=True)
        for remote in (ours, *rivals.values()):
            remote("take", workload)
        (way, check), target = ours("plan"), workload.target
        entries: dict[str, Entry] = {"lknn": (ours, Point(way, 0, 0, (target, "auto")), None)}
        trials = {
            key: point for key, remote in rivals.items() if (point := remote("sweep", target))
        }
        leader = max((trial.rate for trial in trials.values()), default=0)
        for key, trial in trials.items():
            is_near = trial.rate > leader / 2
            if point := rivals[key]("refine", target, trial) if is_near else trial:
                entries[key] = rivals[key], point, None if is_near else 1000
        result["workloads"][str(workload)] = {"rates": race(entries), "check": check}
        if workload in WORKLOADS:
            if workload == WORKLOADS[0]:
                ours("trace")
            for key, remote in (rivals | {"lknn": ours}).items():
                own, earlier = remote("figures"), result["indexes"].get(key, {"swept": []})
                result["indexes"][key] = own | {"swept": own["swept"] + earlier["swept"]}
    for remote in (ours, *rivals.values()):
        remote.close()
    return result


def exact(name: str, options: argparse.Namespace) -> dict[str, Any]:
    data, missing = datasets.load(name), dict[str, str]()
    rivals = start_peers(name, peers.exact(data), options.build_threads, missing)
    (ours := Remote(Lknn, name))("build", 1.0, options.build_threads)
    for remote in (ours, *rivals.values()):
        remote("take", Workload(1.0))
    entries: dict[str, Entry] = {}
    for engine in ("auto", *ours("engines")):
        used = ours("plan", engine)[0]
        if engine == "auto" or used != entries["lknn"][1].setting:
            label = "lknn" if engine == "auto" else "lknn other"
            entries[label] = ours, Point(used, 0, 0, (1.0, engine)), None
    for key, remote in rivals.items():
        count = remote("affordable_queries")
        entries[key.split("|")[0]] = remote, Point(f"{count} queries", 0, 0, (0, 0)), count
    rates = race(entries)
    for remote in (ours, *rivals.values()):
        remote.close()
    return {"metric": data.metric, "missing": missing, "rates": rates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", help="names of sets, or ann-benchmarks HDF5 files")
    parser.add_argument("--only", choices=["approximate", "exact"])
    parser.add_argument("--peers", nargs="+", help='beginnings of names, such as "ScaNN SOAR"')
    parser.add_argument("--build-threads", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {
        "hardware": f"{tables.hardware()}; FAISS's BLAS kernel: {_KERNEL}",
        "build_threads": options.build_threads,
        "approximate": {},
        "exact": {},
    }
    for kind, measure, usual in (
        ("exact", exact, EXACT),
        ("approximate", approximate, APPROXIMATE),
    ):
        for name in (options.sets or usual) if options.only in (None, kind) else ():
            results[kind][Path(name).stem] = measure(name, options)
            (options.out / "search.json").write_text(json.dumps(results))
    results = json.loads((options.out / "search.json").read_text())
    (options.out / "search.md").write_text(text := tables.search_tables(results))
    if results["approximate"]:
        tables.plot_rates(results, options.out / "search.png")
    print(text)


if __name__ == "__main__":
    main()
