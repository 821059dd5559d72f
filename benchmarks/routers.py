"""What each kind of routing spares the scan: `python -m benchmarks.routers [SET...]`.

Each is set to just reach the recall on 2,000 held-out queries, over the same cells.
"""

import sys

import numpy as np

from benchmarks import datasets, tables
from benchmarks.peers import K
from lknn.config import Training
from lknn.index import learning
from lknn.index.memory import Index
from lknn.index.queries import QueryBatch
from lknn.index.survey import survey
from lknn.learned.calibration import safe_threshold
from lknn.metrics import make_metric, narrowest_for

_SETS = [*datasets.EMBEDDINGS, "gauss20", "glove100", "protein", "fashion_mnist"]
_QUERIES, _THREADS = 2000, 2


def measure(name: str) -> list[list[str]]:
    data = datasets.load(name)
    metric = make_metric("euclidean", 2, narrowest_for(data.rows))
    exact = Index.build(data.rows, metric, K, threads=_THREADS)
    shard, searcher = exact.shard, exact.searcher(_THREADS)
    surveyed, labelled = survey(searcher, K, 0.99, 0)
    linear = learning.fit_linear(searcher, labelled)
    trained = Index(shard, surveyed).with_router(K, 0, Training(), None, _THREADS)
    assert trained.router is not None

    batch, columns = QueryBatch(data.queries[:_QUERIES]), searcher.planner.label_columns
    found, known, _ = shard.search(batch, surveyed.costs.exact_search(K), None, columns)
    cells = {name: found.padded(column, K, 0) for name, column in known.items()}
    points, centroids = searcher.encoder.project(batch.values), shard.shapes.centroids
    order = np.argsort((centroids**2).sum(axis=1) - 2 * points @ centroids.T, axis=1)
    ranks, lines = np.take_along_axis(np.argsort(order, axis=1), cells["cells"], axis=1), []
    for target in (0.95, 0.99):
        probes = int(np.quantile(ranks, target, method="higher")) + 1
        rows = [float(shard.shapes.sizes[order[:, :probes]].sum(axis=1).mean())]
        for router in (linear, trained.router):
            logit = safe_threshold(router.needed(points, cells["cells"]), target, 0)
            rows.append(router.count_work(points, logit, K)[0])
        spilled = ""
        if "second_cells" in cells:  # A cell has about as many guests as rows of its own.
            both = (linear.needed(points, cells[name]) for name in ("cells", "second_cells"))
            logit = safe_threshold(np.maximum(*both), target, 0)
            spilled = f"{2 * linear.count_work(points, logit, K)[0]:,.0f}"
        counts, saved = [f"{count:,.0f}" for count in rows], f"{1 - rows[2] / rows[1]:.0%}"
        lines.append([name, str(target), *counts, f"**{saved}**", spilled])
    return lines


def main() -> None:
    header = ["Set", "Recall", "Nearest centroids", "Linear router", "Network", "Its saving"]
    header += ["Linear, with second cells"]
    lines = [line for name in sys.argv[1:] or _SETS for line in measure(name)]
    print(f"{tables.hardware()}. Rows scanned for a query:\n\n{tables.table(header, lines)}")


if __name__ == "__main__":
    main()
