"""An index in memory and a stored one are built and planned by the same functions."""

import numpy as np
import pytest

import lknn
from lknn.index.check import Request
from lknn.index.memory import Index
from lknn.index.queries import QueryBatch
from lknn.learned import schedule
from lknn.learned.router import to_threshold
from lknn.metrics import make_metric
from lknn.store.layout import load_router
from lknn.store.versions import open_index
from tests.samples import clustered


@pytest.mark.parametrize("partition_rows", [None, 2000])
def test_both_kinds_of_index_give_the_same_plan(jobs, monkeypatch, partition_rows):
    monkeypatch.setattr(schedule, "_GROUP_CELLS", 100)  # With several partitions, there are gates.
    # Training's sums depend on its threads.
    monkeypatch.setattr("lknn.runtime.machine.cores", lambda: 1)
    (rows, labels), queries = clustered(6000, 24, 0), clustered(4000, 24, 1)[0]
    queries[::10] *= 1.5  # These are unlike the rest, and get thresholds of their own.
    settings = {"k": 5, "engine": "learned", "recall": 0.9, "cell_rows": 25}
    settings["partition_rows"] = partition_rows
    lknn.build(rows, stored := jobs.path(), label=labels, **settings)
    report, manifest = lknn.predict(stored, queries, explain=5), open_index(str(stored))
    in_memory = Index.build(rows, make_metric("euclidean"), payload={"targets": labels}, **settings)

    assert in_memory.survey == manifest.survey
    router = load_router(manifest.layout.router)
    assert (router.gates is None) == (partition_rows is None)
    np.testing.assert_array_equal(in_memory.router.cell_weights, router.cell_weights)
    plan = in_memory.plan(
        batch := QueryBatch(queries), Request(5, None, "learned", 0.9, votes=True)
    )
    assert len(np.unique(plan.thresholds.logits)) > 1
    assert to_threshold(plan.params.logit) == report["threshold"]
    assert plan.widened == report["recall"]["widened"]
    found, explained = in_memory.search(batch, plan), report.to_pandas()
    np.testing.assert_array_equal(
        explained.filter(regex=r"^neighbor_\d$"), found.neighbors.row_ids.reshape(-1, 5)
    )
    # Which blocks a scan can skip also depends on how its rows and queries happen to be grouped.
    assert found.work[0] / len(queries) == pytest.approx(report["scanned_per_query"], rel=1e-3)
