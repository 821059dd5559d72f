"""The router and the recall promise, in memory."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_digits

from lknn.config import Training
from lknn.index.check import Request
from lknn.index.memory import Index
from lknn.index.queries import QueryBatch, SearchParams
from lknn.learned import training
from lknn.learned.calibration import interval_of_shares, safe_threshold
from lknn.learned.schedule import make_schedule
from lknn.metrics import make_metric
from tests import oracle
from tests.index.searching import points, search_shard, training_set
from tests.samples import clustered


@pytest.fixture(scope="module")
def rows():
    return clustered(20_000, 24, 0)[0]


@pytest.fixture(scope="module")
def index(rows):
    return Index.build(rows, make_metric("euclidean"), 10, "learned", 0.95, cell_rows=64)


def delivered(index, rows, queries, k, recall, metric="euclidean", p=2):
    batch = QueryBatch(index.shard.metric.encode_queries(queries))
    plan = index.plan(batch, Request(k, None, "learned", recall))
    found, _, work = index.search(batch, plan)
    # A row at the same distance as the k-th is as good as it.
    limits = oracle.nearest(rows, queries, k, metric, p)[0][:, -1:] + 1e-9
    return (
        (found.distances.reshape(-1, k) <= limits).mean(),
        work[0] / len(queries) / len(rows),
        plan,
    )


@pytest.mark.parametrize(("k", "target"), [(1, 0.9), (10, 0.95), (10, 0.99), (200, 0.95)])
def test_the_target_is_met_from_a_small_share_of_the_rows(index, rows, k, target):
    recall, scanned, _ = delivered(index, rows, clustered(3000, 24, 1)[0], k, target)
    assert target <= recall < 1
    assert scanned < 0.06


def test_strange_queries_widen_the_threshold(index, rows):
    strange = 2 * np.random.default_rng(2).standard_normal((3000, 24)).astype(np.float32)
    stored = index.calibration.threshold(0.95, 10)
    unchecked = search_shard(
        index.shard, strange, SearchParams("learned", 10, logit=stored), index.router
    )[0].row_ids.reshape(-1, 10)
    assert oracle.recall(unchecked, oracle.nearest(rows, strange, 10)[1]) < 0.9
    recall, _, plan = delivered(index, rows, strange, 10, 0.95)
    assert recall >= 0.95
    assert plan.params.logit < stored


@pytest.mark.parametrize(("name", "p"), oracle.METRICS[1:])
def test_every_distance_can_be_learned(name, p):
    digits = load_digits().data[np.random.default_rng(0).permutation(1797)]
    values = digits // 6 if name in ("hamming", "jaccard") else digits
    index = Index.build(values[:1400], make_metric(name, p), 5, "learned", 0.9, cell_rows=16)
    recall, scanned, _ = delivered(index, values[:1400], values[1400:], 5, 0.9, name, p)
    assert recall >= 0.9
    assert scanned < 0.25


def test_the_search_widens_until_it_has_k_rows(index):
    found = search_shard(
        index.shard,
        clustered(500, 24, 3)[0],
        SearchParams("learned", 700, logit=np.inf),
        index.router,
    )[0]
    assert (found.counts == 700).all()


def test_no_threshold_is_exact_search(index, rows):
    queries = clustered(200, 24, 4)[0]
    found = search_shard(
        index.shard, queries, SearchParams("learned", 10, logit=-np.inf), index.router
    )[0]
    np.testing.assert_array_equal(found.row_ids, oracle.nearest(rows, queries, 10)[1].ravel())


def in_groups(index, groups):
    examples = training_set(index, 10)
    return replace(
        examples, group_starts=np.arange(groups + 1) * len(examples.start.cell_sizes) // groups
    )


@pytest.mark.parametrize("groups", [1, 4])
def test_needed_predicts_what_a_search_finds(index, rows, groups):
    examples, shard, queries = in_groups(index, groups), index.shard, clustered(1000, 24, 5)[0]
    router = training.train(examples, make_schedule(examples, Training()), seed=0)
    true = search_shard(shard, queries, SearchParams("scan", 10))[0]
    needed = router.needed(points(index, queries), shard.cell_of(true.positions).reshape(-1, 10))
    for logit in (-2.0, -5.0):
        found, work = search_shard(shard, queries, SearchParams("learned", 10, logit=logit), router)
        recall = oracle.recall(found.row_ids.reshape(-1, 10), true.row_ids.reshape(-1, 10))
        assert recall == pytest.approx((needed >= logit).mean(), abs=1e-3)
    assert recall > 0.97
    assert work[0] / 1000 < 0.05 * len(rows)


def test_training_resumed_from_a_checkpoint_ends_the_same(index, monkeypatch):
    monkeypatch.setattr(training, "_CHECKPOINT_STEPS", 30)
    examples, saved = in_groups(index, 2), []
    schedule = make_schedule(examples, Training(train_steps=70))
    whole = training.train(examples, schedule, 0, save=saved.append)
    assert [checkpoint["step"][0] for checkpoint in saved] == [30, 60]
    resumed = training.train(examples, schedule, 0, resume=saved[0])
    np.testing.assert_array_equal(resumed.cell_weights, whole.cell_weights)


def test_the_interval_covers_the_truth_though_misses_come_together():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        _, low, high = interval_of_shares(rng.binomial(10, rng.beta(1.9, 0.1, 500)) / 10)
        covered += low <= 0.95 <= high
    assert covered >= 0.93 * 400


def test_a_sample_too_small_to_vouch_for_the_target_means_exact_search():
    assert safe_threshold(np.zeros((50, 1)), 0.999, margin=2.5) == -np.inf
