"""`auto` against each forced engine, on one thread: `python -m benchmarks.planning [SET...]`.

Each engine has an index built for it. A search is timed with its plan and its check, at the
default recall, and each engine counts its best of several alternating rounds.
"""

import math
import sys

import numpy as np

from benchmarks import datasets, tables
from benchmarks.contenders import timed
from lknn.index.check import Request
from lknn.index.memory import Index
from lknn.index.queries import QueryBatch
from lknn.metrics import make_metric, narrowest_for

_SETS = ["geonames", *(f"normal-200000x{width}" for width in (3, 4, 6, 8, 20))]
_SETS += ["normal-5000x16", "normal-16000x16", "protein"]
_ENGINES = "auto", "kdtree", "scan", "learned"
_K, _RECALL = 10, 0.99
_ROUNDS = {1000: 9, 50_000: 3}  # by the number of queries
_HOPELESS = 3  # times the quickest, on the smallest job


def compare(name: str) -> list[list[str]]:
    data = datasets.load(name)
    metric, width = make_metric(data.metric, 2, narrowest_for(data.rows)), data.rows.shape[1]
    racing = [e for e in _ENGINES if e != "kdtree" or (metric.has_tree and width <= 16)]
    indexes = {engine: Index.build(data.rows, metric, _K, engine, _RECALL) for engine in racing}

    def job(engine: str, queries: np.ndarray) -> str:
        plan = indexes[engine].plan(QueryBatch(queries), Request(_K, None, engine, _RECALL))
        indexes[engine].search(QueryBatch(queries), plan)
        return plan.params.engine

    lines = []
    for count, rounds in _ROUNDS.items():
        queries = metric.encode_queries(np.resize(data.queries, (count, width)))
        best = dict.fromkeys(racing, math.inf)
        for engine in racing * rounds:
            best[engine] = min(best[engine], timed(job, engine, queries)[1])
        forced = min(seconds for engine, seconds in best.items() if engine != "auto")
        cells = [f"{1e6 * best[e] / count:.1f}" if e in best else "" for e in _ENGINES]
        cells[0] += f" ({job('auto', queries)})"
        lines.append([name, f"{count:,}", *cells, f"**{best['auto'] / forced:.2f}**"])
        racing = [e for e in racing if e != "kdtree" or best[e] < _HOPELESS * forced]
    return lines


def main() -> None:
    header = ["Set", "Queries", *_ENGINES, "auto / best"]
    lines = [line for name in sys.argv[1:] or _SETS for line in compare(name)]
    print(f"{tables.hardware()}; microseconds a query.\n\n{tables.table(header, lines)}")


if __name__ == "__main__":
    main()
