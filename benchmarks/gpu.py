"""Search and training on one CUDA card: `python -m benchmarks.gpu`.

Searches are timed from queries in main memory to sorted neighbours in main memory, with the rows
already on the card. Each figure is the median of three runs after a first that compiles.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from dask.system import CPU_COUNT

from benchmarks import scale, tables
from lknn.config import Training
from lknn.index.check import Request
from lknn.index.learning import find_labels, training_set
from lknn.index.memory import Index
from lknn.index.queries import QueryBatch, SearchParams
from lknn.index.shard import SearchResult
from lknn.index.thresholds import Plan
from lknn.kernels.topk import LEFT_TO_CPU, ROWS_COMPARED
from lknn.learned.calibration import calibrate
from lknn.learned.router import Router
from lknn.learned.schedule import make_schedule
from lknn.learned.training import train
from lknn.metrics import make_metric
from lknn.store.layout import load_router
from lknn.store.stored_shard import StoredShard
from lknn.store.versions import open_index

K, RECALL = 10, 0.95
QUERIES = 1_000_000
EXACT = Plan(SearchParams("scan", K, on_gpu=True))

Row = tuple[str, str]


def seconds(function: Callable[..., Any], *arguments: Any, runs: int = 3) -> float:
    times = []
    for _ in range(runs + 1):
        torch.cuda.synchronize()
        started = time.perf_counter()
        function(*arguments)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def half_precision_rate() -> float:
    left, right = torch.randn((2, 8192, 8192), dtype=torch.float16, device="cuda")
    return 20 * 2 * 8192**3 / seconds(lambda: [left @ right for _ in range(20)])


def addmm_and_topk(rows: torch.Tensor, queries: np.ndarray, chunk: int) -> np.ndarray:
    sizes, found = rows.square().sum(dim=1), []
    for some in torch.from_numpy(queries).cuda().split(chunk):
        found.append(torch.addmm(sizes, some, rows.T, alpha=-2).topk(K, largest=False).indices)
    return torch.cat(found).cpu().numpy()


def search(index: Index, queries: np.ndarray, plan: Plan) -> SearchResult:
    return index.search(QueryBatch(queries), plan, CPU_COUNT)


def same_as_cpu(index: Index, queries: np.ndarray) -> str:
    found, _, work = search(index, queries, EXACT)
    expected = search(index, queries, Plan(SearchParams("scan", K))).neighbors
    same = all(map(np.array_equal, found, expected))
    return f"**{'the same' if same else 'DIFFERENT'}**; {work[LEFT_TO_CPU]:,} left to the CPU"


def exactness() -> list[Row]:
    rng = np.random.default_rng(0)
    normal = rng.standard_normal((110_000, 128), np.float32)
    cases = {
        "each about 20 times": (normal[rng.integers(5000, size=len(normal))], "euclidean"),
        "float32, offset by 1e5": (normal + np.float32(1e5), "euclidean"),
        "float64, offset by 1e11": (normal + np.float64(1e11), "euclidean"),
        "cosine": (normal, "cosine"),
    }
    return [
        (
            f"Rows and distances against the CPU's: 100,000 x 128, {name}",
            same_as_cpu(Index.build(values[10_000:], make_metric(metric)), values[:10_000]),
        )
        for name, (values, metric) in cases.items()
    ]


def exact(rows: np.ndarray, queries: np.ndarray) -> list[Row]:
    index = Index.build(rows, make_metric("euclidean"), K)
    ours = len(queries) / seconds(search, index, queries, EXACT)
    on_card, some = torch.from_numpy(rows).cuda(), queries[:16_384]
    theirs = len(some) / min(seconds(addmm_and_topk, on_card, some, n) for n in (256, 1024, 4096))
    reached, possible = ours * 2 * rows.size, half_precision_rate()
    return [
        ("The same, 1,000,000 x 128", same_as_cpu(index, queries[:10_000])),
        (
            "Exact, 1,000,000 x 128, against float32 `addmm` + `topk` at its best chunk",
            f"{ours:,.0f} / {theirs:,.0f} queries a second = **{ours / theirs:.1f}x**",
        ),
        (
            "Its share of the card's half-precision matrix rate",
            f"{reached / 1e12:.0f} / {possible / 1e12:.0f} TFLOP/s = **{reached / possible:.0%}**",
        ),
    ]


def whole_jobs(folder: Path) -> list[Row]:
    """On a Dask cluster of CPU workers and one GPU worker."""
    scale.write_rows(folder / "rows", 10_000_000, 1)
    scale.write_rows(folder / "queries", QUERIES, 2)
    cluster = "--workers", 10, "--device", "cuda"
    options = "--engine", "learned", "--recall", RECALL, "-k", K
    build = scale.watched("build", folder / "rows", "--index", folder / "index", *options, *cluster)
    places = folder / "index", folder / "queries", "--out", folder / "out"
    searched = scale.watched("neighbors", *places, *cluster)
    report = json.loads((folder / "out" / "report.json").read_text())

    def on_card(devices: dict[str, str]) -> str:
        return ", ".join(stage for stage, device in devices.items() if device == "cuda")

    return [
        (
            "`lknn build --workers 10`, 10,000,000 x 64 clustered rows",
            f"{build.seconds:.0f} s; on the card: {on_card(open_index(f'{folder}/index').devices)}",
        ),
        (
            f"`lknn neighbors --workers 10`, {QUERIES:,} queries",
            f"{searched.seconds:.0f} s, audited recall {report['recall']['measured']:.3f}; "
            f"on the card: {on_card(report['devices'])}",
        ),
    ]


def load_index(location: str) -> Index:
    manifest = open_index(location)
    layout = manifest.layout
    assert layout.router
    shard = StoredShard(layout, 0, len(layout.partitions))
    return Index(shard, manifest.survey, load_router(layout.router), manifest.load_calibration())


def learned(index: Index, queries: np.ndarray) -> list[Row]:
    plan = index.plan(QueryBatch(queries), Request(K, None, "learned", RECALL), device="cuda")
    some = queries[:100_000]
    routed = len(queries) / seconds(search, index, queries, plan)
    scanned = len(some) / seconds(search, index, some, EXACT)
    (found, _, work), true = search(index, some, plan), search(index, some, EXACT).neighbors
    both = np.hstack([part.row_ids.reshape(-1, K) for part in (found, true)])
    recall = (np.diff(np.sort(both)) == 0).sum() / (len(some) * K)
    return [
        (
            f"Learned, on that index (recall {recall:.3f}, from "
            f"{work[ROWS_COMPARED] / len(some):,.0f} rows), against exact on the card",
            f"{routed:,.0f} / {scanned:,.0f} queries a second = **{routed / scanned:.1f}x**",
        )
    ]


def training(index: Index, queries: np.ndarray) -> list[Row]:
    searcher, some = index.searcher(CPU_COUNT, "cuda"), queries[:4000]
    examples = training_set(searcher, find_labels(searcher, index.survey, K, 0))
    schedule, true = make_schedule(examples, Training()), search(index, some, EXACT).neighbors
    known = searcher.encoder.project(some), index.shard.cell_of(true.positions).reshape(-1, K)

    def run(steps: int, device: str, threads: int) -> tuple[float, Router]:
        started = time.perf_counter()
        router = train(examples, replace(schedule, steps=steps), 0, device, threads)
        return time.perf_counter() - started, router

    def rows_scanned(router: Router) -> float:
        logit = calibrate(router, known[0], {"cells": known[1]}).threshold(RECALL, K)
        return router.count_work(known[0], logit, K)[0]

    run(schedule.steps, "cuda", 1)
    threads = min((CPU_COUNT, CPU_COUNT // 2 or 1), key=lambda n: run(200, "cpu", n)[0])
    (slow, on_cpu), (quick, on_card) = (run(schedule.steps, d, threads) for d in ("cpu", "cuda"))
    return [
        (
            f"Training its router once, on {threads} CPU threads against the card",
            f"{slow:.1f} s / {quick:.2f} s = **{slow / quick:.1f}x**",
        ),
        (
            f"Rows that those two routers scan for recall {RECALL}",
            f"{rows_scanned(on_cpu):,.0f}; {rows_scanned(on_card):,.0f}",
        ),
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        jobs = whole_jobs(Path(scratch))
        index, queries = load_index(f"{scratch}/index"), np.load(f"{scratch}/queries/0.npy")
    normal = np.random.default_rng(0).standard_normal((1_000_000 + QUERIES, 128), np.float32)
    results = exactness() + exact(normal[QUERIES:], normal[:QUERIES]) + jobs
    results += learned(index, queries) + training(index, queries)
    print(f"{torch.cuda.get_device_name()}; {tables.hardware()}.\n")
    print(tables.table(["Measure", "Result"], results))


if __name__ == "__main__":
    main()
