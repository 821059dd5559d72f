"""Routing and training on the GPU, against the same on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

import lknn
from lknn.config import Training
from lknn.gpu import devices
from lknn.index.memory import Index
from lknn.index.queries import SearchParams
from lknn.kernels.topk import LEFT_TO_CPU, ROWS_COMPARED
from lknn.learned import training
from lknn.learned.calibration import calibrate
from lknn.learned.schedule import make_schedule
from lknn.metrics import make_metric
from tests import oracle
from tests.index.searching import points, search_shard, training_set
from tests.samples import clustered

ROWS, QUERIES = clustered(4000, 21, 0)[0], clustered(2000, 21, 1)[0]


@pytest.fixture(scope="module")
def index():
    return Index.build(ROWS, make_metric("euclidean"), cell_rows=40)


def trained(index, groups, steps, device="cpu", **resuming):
    examples = training_set(index, 10)
    starts = np.arange(groups + 1) * len(examples.start.cell_sizes) // groups
    examples = replace(examples, group_starts=starts)
    schedule = make_schedule(examples, Training(train_steps=steps))
    return training.train(examples, schedule, 0, device, **resuming)


@pytest.mark.parametrize("groups", [1, 3])
def test_the_card_takes_the_routes_of_the_cpu(index, groups):
    router, queries = trained(index, groups, 100), QUERIES[:12]
    for k, logit in ((5, -3.0), (1, np.inf)):
        search = SearchParams("learned", k, logit=logit)
        found, work = search_shard(index.shard, queries, replace(search, on_gpu=True), router)
        np.testing.assert_array_equal(
            found.row_ids, search_shard(index.shard, queries, search, router)[0].row_ids
        )
        assert work[LEFT_TO_CPU] == 0
        rows = router.count_work(points(index, queries), logit, k)[0]
        assert work[ROWS_COMPARED] / 12 == pytest.approx(rows, rel=0.05)


def test_a_route_of_too_few_rows_is_widened_on_the_card_within_the_cpus(index):
    router, queries, k = trained(index, 3, 100), QUERIES[:4], 120
    search = SearchParams("learned", k, logit=0.0)
    found, work = search_shard(index.shard, queries, replace(search, on_gpu=True), router)
    assert (list(found.counts), work[LEFT_TO_CPU]) == ([k] * 4, 0)
    # Queries go only to the shards that the CPU's router names, so the card must keep to those.
    edges = np.arange(router.cells + 1)
    allowed = router.visitors(points(index, queries), 0.0, k, edges)
    assert allowed[index.shard.cell_of(found.positions), found.query_ids].all()


def test_a_k_past_the_rows_of_a_group_is_left_to_the_cpu(index):
    router, k = trained(index, 40, 1), 150
    assert router.group_rows.min() < k
    queries = index.shard.cells.values[:: len(ROWS) // 6]
    search = SearchParams("learned", k, logit=0.0, on_gpu=True)
    found, work = search_shard(index.shard, queries, search, router)
    assert set(found.counts) == {k}
    homes = router.home_groups(points(index, queries))
    assert work[LEFT_TO_CPU] == (router.group_rows[homes] < k).sum() > 0


def test_the_card_rounds_a_linear_routers_inputs_as_the_cpu_does():
    rows, queries = clustered(4000, 32, 0)[0], clustered(12, 32, 1)[0]
    index = Index.build(rows, make_metric("euclidean"), cell_rows=40)
    router, search = training_set(index, 10).start, SearchParams("learned", 5, logit=-3.0)
    assert router.rounded_columns == 32
    found, work = search_shard(index.shard, queries, replace(search, on_gpu=True), router)
    on_cpu = search_shard(index.shard, queries, search, router)[0]
    np.testing.assert_array_equal(found.row_ids, on_cpu.row_ids)
    assert work[LEFT_TO_CPU] == 0


def test_a_card_that_fails_its_rehearsal_is_not_used_until_it_passes(monkeypatch):
    training.rehearse("cpu" if devices.is_interpreted() else "cuda")
    devices._passed.clear()
    with monkeypatch.context() as patch:
        patch.setattr("lknn.gpu.section.launch", lambda *_, **__: 1 / 0)
        card = devices.inspect_gpu(devices.SEARCHING)
    assert (card.is_gpu, card.problem[:38]) == (False, "searching fails with ZeroDivisionError")
    assert not devices.has_passed(devices.SEARCHING)
    assert devices.inspect_gpu(devices.SEARCHING).is_gpu
    assert devices.has_passed(devices.SEARCHING)


def test_a_card_that_is_too_full_to_train_on_is_explained(index, monkeypatch):
    def allocate(*arguments):
        raise training.torch.OutOfMemoryError

    monkeypatch.setattr(training._Trainer, "_tensor", allocate)
    with pytest.raises(lknn.LknnError, match="too little free memory to train"):
        trained(index, 1, 10)


def test_an_estimator_searches_on_the_card(monkeypatch):
    model = lknn.NearestNeighbors(n_neighbors=3, device="cuda").fit(ROWS[:300])
    monkeypatch.setattr("lknn.index.engines.scans.scan", None)  # The CPU's scan must not be used.
    oracle.assert_nearest(*model.kneighbors(QUERIES[:5]), ROWS[:300], QUERIES[:5])


@pytest.mark.card
@pytest.mark.parametrize("groups", [1, 3])
def test_a_router_trained_on_the_card_is_as_good_and_can_be_resumed(index, groups):
    def rows_scanned(router):
        found = search_shard(index.shard, QUERIES, SearchParams("scan", 10))[0]
        cells = index.shard.cell_of(found.positions).reshape(-1, 10)
        calibration = calibrate(router, points(index, QUERIES), {"cells": cells})
        return calibration.work(calibration.threshold(0.95, 10))[0]

    saved = []
    on_card = rows_scanned(trained(index, groups, 4100, "cuda", save=saved.append))
    assert on_card < 1.1 * rows_scanned(trained(index, groups, 4100))
    for device in ("cuda", "cpu"):
        resumed = trained(index, groups, 4100, device, resume=saved[0])
        assert rows_scanned(resumed) == pytest.approx(on_card, rel=0.1)


@pytest.mark.card
def test_a_distance_is_learned_on_the_card(tmp_path):
    values = np.random.default_rng(0).normal(size=(5000, 10))
    labels, index = values[:, 3] * values[:, 7] > 0, tmp_path / "index"
    built = lknn.build(values[:4000], index, label=labels[:4000], metric="learned")
    assert (built["devices"]["preprocess"], built["distance"]["map"] != "none") == ("cuda", True)
    assert lknn.predict(index, values[4000:], label=labels[4000:])["accuracy"] > 0.95
