"""`auto` against each forced engine, on one thread: `python -m benchmarks.planning [SET...]`.

Each engine has an index built for it. A search is timed with its plan and its check, at the
default recall, and each engine counts its best of three alternating rounds.
"""

import math
import sys

import numpy as np

from benchmarks import datasets, tables
from benchmarks.contenders import timed
from lknn.core.metrics import make_metric, narrowest_for
from lknn.index.memory import Index

_SETS = ["geonames", *(f"normal-200000x{width}" for width in (3, 4, 5, 6, 8, 12, 20))]
_SETS += ["normal-5000x16", "protein"]
_K, _RECALL, _ROUNDS = 10, 0.99, 3
_COUNTS = 1000, 50_000
_HOPELESS = 3  # times the quickest, on the smallest job


def compare(name: str) -> list[list[str]]:
    data = datasets.load(name)
    metric = make_metric(data.metric, 2, narrowest_for(data.rows))
    engines = ["auto", *["kdtree"] * metric.has_tree, "scan", "learned"]
    indexes = {engine: Index.build(data.rows, metric, _K, engine, _RECALL) for engine in engines}

    def job(engine: str, queries: np.ndarray) -> str:
        search = indexes[engine].plan(queries, _K, engine, _RECALL)
        indexes[engine].search(queries, search)
        return search.engine

    lines, racing = [], engines
    for count in _COUNTS:
        queries = metric.encode_queries(np.resize(data.queries, (count, data.rows.shape[1])))
        best = dict.fromkeys(racing, math.inf)
        for engine in racing * _ROUNDS:
            best[engine] = min(best[engine], timed(job, engine, queries)[1])
        forced = min(seconds for engine, seconds in best.items() if engine != "auto")
        cells = [f"{1e6 * best[e] / count:.1f}" if e in best else "" for e in engines]
        cells[0] += f" ({job('auto', queries)})"
        lines.append([name, f"{count:,}", *cells, f"**{best['auto'] / forced:.2f}**"])
        racing = [e for e in racing if e != "kdtree" or best[e] < _HOPELESS * forced]
    return lines


def main() -> None:
    header = ["Set", "Queries", "auto", "kdtree", "scan", "learned", "auto / best"]
    lines = [line for name in sys.argv[1:] or _SETS for line in compare(name)]
    print(f"{tables.hardware()}; microseconds a query.\n\n{tables.table(header, lines)}")


if __name__ == "__main__":
    main()
