"""This step sets the planner's costs of exact search beside the times that it takes."""

import numpy as np

from benchmarks import tables
from benchmarks.gpu.searching import build, search
from benchmarks.gpu.setting import Setting, normal
from lknn.index.queries import SearchParams
from lknn.index.thresholds import Plan
from lknn.kernels.topk import LEFT_TO_CPU

# These are the rows, their columns and their kind, and then each k with its number of queries.
_CASES = [
    (1_000_000, 16, "normal", {10: 200_000}),
    (1_000_000, 64, "normal", {1: 1, 10: 200_000, 100: 50_000, 1000: 5000}),
    (30_000, 128, "normal", {10: 500_000}),
    (300_000, 768, "normal", {10: 50_000, 100: 20_000}),
    (1_000_000, 24, "bits", {10: 50_000}),
]


def costs(setting: Setting) -> None:
    header = ["Rows", "k", "Queries", "Card", "Planned", "CPUs", "Planned", "Left to CPUs"]
    print(f"Exact search, in microseconds a query:\n{tables.table(header, [])}", end="")
    for count, width, kind, searches in _CASES[: 1 if setting.is_tiny else None]:
        values = normal(setting.rows(count) + max(searches.values()), width, 0)
        if kind == "bits":  # Such rows have many copies, and many ties.
            values = (values > 1).astype(np.float32)
        rows, others = np.split(values, [setting.rows(count)])
        index = build(rows)
        planner, on_cpu = index.searcher().planner, index.survey.costs
        for k, many in searches.items():
            queries = others[: setting.queries(many)]
            some = queries[: max(len(queries) // 20, 256 * setting.cores)]
            plans = Plan(SearchParams("scan", k, on_gpu=True)), Plan(on_cpu.exact_search(k))
            times = (
                setting.seconds(search, index, queries, plans[0], runs=1) / len(queries),
                planner.gpu.scan(k, len(queries)) / 1e9 / len(queries),
                setting.seconds(search, index, some, plans[1], runs=1) / len(some),
                on_cpu.exact / 1e9 / setting.cores,
            )
            left = search(index, some, plans[0]).work[LEFT_TO_CPU] / len(some)
            case = f"{len(rows):,} x {width} {kind}", k, f"{len(queries):,}"
            print(tables.row([*case, *(f"{t * 1e6:,.2f}" for t in times), f"{left:.1%}"]), end="")
