"""These steps time searching and training on the card, each beside its peer.

A search is timed from queries in main memory to sorted neighbours in main memory, with the rows
already on the card.
"""

import time
from dataclasses import replace

import numpy as np
import torch

from benchmarks.gpu.setting import RECALL, K, Setting, normal
from lknn.config import Training
from lknn.gpu.devices import SEARCHING, TRAINING, inspect_gpu
from lknn.gpu.streams import DEVICE
from lknn.index.check import Request
from lknn.index.learning import find_labels, training_set
from lknn.index.memory import Index
from lknn.index.queries import QueryBatch, SearchParams
from lknn.index.shard import SearchResult
from lknn.index.thresholds import Plan
from lknn.kernels.topk import CELLS_TRIED, LEFT_TO_CPU, ROWS_COMPARED
from lknn.learned.calibration import calibrate
from lknn.learned.router import Router
from lknn.learned.schedule import make_schedule
from lknn.learned.training import train
from lknn.metrics import make_metric
from lknn.runtime.machine import cores
from lknn.store.layout import load_router
from lknn.store.stored_shard import StoredShard
from lknn.store.versions import open_index

EXACT = Plan(SearchParams("scan", K, on_gpu=True))


def build(rows: np.ndarray, metric: str = "euclidean") -> Index:
    return Index.build(rows, make_metric(metric), K, threads=cores())


def search(index: Index, queries: np.ndarray, plan: Plan) -> SearchResult:
    return index.search(QueryBatch(queries), plan, cores())


def exact(setting: Setting) -> None:
    rows, queries = normal(setting.rows(10**6), 128, 0), normal(setting.queries(10**6), 128, 1)
    some, few = rows[:100_000], queries[:10_000]
    copies = some[np.random.default_rng(0).integers(len(some) // 20, size=len(some))]
    _require_same("each about 20 times", build(copies), few)
    for offset in (np.float32(1e5), np.float64(1e11)):
        _require_same(f"{offset.dtype}, offset by {offset:g}", build(some + offset), few + offset)
    _require_same("cosine", build(some, "cosine"), few)
    _require_same("as timed below", index := build(rows), few)

    ours = len(queries) / setting.seconds(search, index, queries, EXACT)
    on_card, few = torch.from_numpy(rows).to(DEVICE), queries[:8192]
    chunks = (n for n in (256, 1024, 4096) if n == 256 or _fits(4 * n * len(rows)))
    theirs = len(few) / min(setting.seconds(_addmm_and_topk, on_card, few, n) for n in chunks)
    print(
        f"Exact search of {len(queries):,} queries: {ours:,.0f} a second, against {theirs:,.0f} "
        f"for float32 addmm + topk at its best chunk: {ours / theirs:.1f}x"
    )
    reached, possible = ours * 2 * rows.size, _half_precision_rate(setting)
    print(
        f"That is {reached / 1e12:.0f} TFLOP/s, of {possible / 1e12:.0f} measured on a "
        f"half-precision matrix product: {reached / possible:.0%}"
    )


def _require_same(name: str, index: Index, queries: np.ndarray) -> None:
    found, _, work = search(index, queries, EXACT)
    expected = search(index, queries, Plan(SearchParams("scan", K))).neighbors
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, f"The card and the CPU differ: {name}")
    print(
        f"Rows and distances equal the CPU's on {len(index.shard.cells.values):,} x 128, {name}; "
        f"{work[LEFT_TO_CPU]:,} of {len(queries):,} queries were left to the CPU"
    )


def _fits(size: int) -> bool:
    return DEVICE.type == "cuda" and 2 * size < torch.cuda.mem_get_info()[0]


def _addmm_and_topk(rows: torch.Tensor, queries: np.ndarray, chunk: int) -> np.ndarray:
    sizes, found = rows.square().sum(dim=1), []
    for some in torch.from_numpy(queries).to(DEVICE).split(chunk):
        found.append(torch.addmm(sizes, some, rows.T, alpha=-2).topk(K, largest=False).indices)
    return torch.cat(found).cpu().numpy()


def _half_precision_rate(setting: Setting) -> float:
    side = setting.rows(8192)
    left, right = torch.randn((2, side, side), dtype=torch.float16, device=DEVICE)
    seconds = setting.seconds(lambda: [left @ right for _ in range(20)][-1][0, 0].item())
    return 20 * 2 * side**3 / seconds


def learned(setting: Setting) -> None:
    manifest = open_index(str(setting.folder / "clustered"))
    layout, queries = manifest.layout, np.load(setting.folder / "queries" / "0.npy")
    assert layout.router
    shard = StoredShard(layout, 0, len(layout.partitions))
    index = Index(shard, manifest.survey, load_router(layout.router), manifest.load_calibration())
    inspect_gpu(SEARCHING)
    started, costs = time.perf_counter(), index.searcher().planner.gpu
    search(index, queries[:1], EXACT)
    print(
        f"Reading {layout.rows:,} rows and putting them on the card: "
        f"{time.perf_counter() - started:.1f} s; planned as {costs.loading / 1e9:.1f} s"
    )

    plan = index.plan(QueryBatch(queries), Request(K, None, "learned", RECALL), cores(), "cuda")
    some = queries[:100_000]
    routed = len(queries) / setting.seconds(search, index, queries, plan)
    scanned = len(some) / setting.seconds(search, index, some, EXACT)
    (found, _, work), true = search(index, some, plan), search(index, some, EXACT).neighbors
    both = np.hstack([part.row_ids.reshape(-1, K) for part in (found, true)])
    recall = (np.diff(np.sort(both)) == 0).sum() / (len(some) * K)
    rows, cells = work[[ROWS_COMPARED, CELLS_TRIED]] / len(some)
    print(
        f"Learned search, at recall {recall:.3f} from {rows:,.0f} rows: {routed:,.0f} queries a "
        f"second, against {scanned:,.0f} for exact search on the card: {routed / scanned:.1f}x"
    )
    assert index.router
    planned = costs.query(K, rows, cells, index.router.multiplications)
    print(
        f"Planned as {1e9 / planned:,.0f} and {1e9 / costs.query(K, layout.rows, 0, 0):,.0f}; "
        f"{work[LEFT_TO_CPU]:,} of {len(some):,} queries were left to the CPU"
    )
    assert recall >= RECALL
    _training(setting, index, queries[:4000])


def _training(setting: Setting, index: Index, queries: np.ndarray) -> None:
    searcher = index.searcher(cores(), "cpu" if setting.is_tiny else "cuda")
    examples = training_set(searcher, find_labels(searcher, index.survey, K, 0))
    schedule, true = make_schedule(examples, Training()), search(index, queries, EXACT).neighbors
    points = searcher.encoder.project(queries)
    known = {"cells": index.shard.cell_of(true.positions).reshape(-1, K)}

    def run(steps: int, device: str, threads: int) -> tuple[float, Router]:
        started = time.perf_counter()
        router = train(examples, replace(schedule, steps=steps), 0, device, threads)
        return time.perf_counter() - started, router

    def rows_scanned(router: Router) -> float:
        logit = calibrate(router, points, known).threshold(RECALL, K)
        return router.count_work(points, logit, K)[0]

    card = inspect_gpu(TRAINING).name
    threads = min((cores(), cores() // 2 or 1), key=lambda n: run(100, "cpu", n)[0])
    (slow, on_cpu), (quick, on_card) = (run(schedule.steps, d, threads) for d in ("cpu", card))
    print(
        f"Training its router: {quick:.2f} s, against {slow:.1f} s on {threads} CPU threads: "
        f"{slow / quick:.1f}x. For recall {RECALL} the two routers scan "
        f"{rows_scanned(on_card):,.0f} and {rows_scanned(on_cpu):,.0f} rows"
    )
