"""Routing and training on the GPU, against the same on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

import lknn
from lknn.config import Training
from lknn.core.metrics import make_metric
from lknn.core.nearest import LEFT_TO_CPU, ROWS_COMPARED
from lknn.gpu import cards
from lknn.index.memory import Index
from lknn.index.shard import Search
from lknn.learned import training
from lknn.learned.calibration import calibrate
from lknn.learned.schedule import make_schedule
from tests import oracle
from tests.samples import clustered

ROWS, QUERIES = clustered(4000, 21, 0)[0], clustered(2000, 21, 1)[0]


@pytest.fixture(scope="module")
def index():
    return Index.build(ROWS, make_metric("euclidean"), cell_rows=40)


def trained(index, groups, steps, device="cpu", **resuming):
    lesson = index.lesson(ROWS, 10)
    starts = np.arange(groups + 1) * len(lesson.cell_sizes) // groups
    lesson = replace(lesson, group_starts=starts)
    schedule = make_schedule(lesson, Training(train_steps=steps))
    return training.train(lesson, schedule, 0, device, **resuming)


@pytest.mark.parametrize("groups", [1, 3])
def test_the_card_takes_the_routes_of_the_cpu(index, groups):
    router, queries = trained(index, groups, 100), QUERIES[:12]
    for k, logit, left in ((5, -3.0, 0), (1, np.inf, 0), (300, 0.0, 12)):
        search = Search("learned", k, logit=logit)
        found, work = index.shard.search(queries, replace(search, on_gpu=True), router)
        np.testing.assert_array_equal(
            found.numbers, index.shard.search(queries, search, router)[0].numbers
        )
        assert work[LEFT_TO_CPU] == left
        if not left:
            rows = router.count_work(index.points(queries), logit, k)[0]
            assert work[ROWS_COMPARED] / 12 == pytest.approx(rows, rel=0.05)


def test_a_card_that_fails_its_rehearsal_is_not_used_until_it_passes(monkeypatch):
    training.rehearse("cpu" if cards.is_interpreted() else "cuda")
    cards._rehearse_until_passed.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr("lknn.gpu.section.launch", lambda *_, **__: 1 / 0)
        card = cards.inspect_card("cuda")
    assert (card.searches, card.problem[:38]) == (False, "searching fails with ZeroDivisionError")
    assert cards.inspect_card("cuda").searches


def test_a_card_that_is_too_full_to_train_on_is_explained(index, monkeypatch):
    def allocate(*arguments):
        raise training.torch.OutOfMemoryError

    monkeypatch.setattr(training._Trainer, "_tensor", allocate)
    with pytest.raises(lknn.LknnError, match="too little free memory to train"):
        trained(index, 1, 10)


def test_an_estimator_searches_on_the_card():
    model = lknn.NearestNeighbors(n_neighbors=3, device="cuda").fit(ROWS[:300])
    oracle.assert_nearest(*model.kneighbors(QUERIES[:5]), ROWS[:300], QUERIES[:5])
    assert model._index.shard._scanner is not None


@pytest.mark.card
@pytest.mark.parametrize("groups", [1, 3])
def test_a_router_trained_on_the_card_is_as_good_and_can_be_resumed(index, groups):
    def rows_scanned(router):
        found = index.search(QUERIES, Search("scan", 10))
        cells = index.shard.cell_of(found.places).reshape(-1, 10)
        calibration = calibrate(router, index.points(QUERIES), cells)
        return calibration.work(calibration.threshold(0.95, 10))[0]

    saved = []
    on_card = rows_scanned(trained(index, groups, 4100, "cuda", save=saved.append))
    assert on_card < 1.1 * rows_scanned(trained(index, groups, 4100))
    for device in ("cuda", "cpu"):
        resumed = trained(index, groups, 4100, device, resume=saved[0])
        assert rows_scanned(resumed) == pytest.approx(on_card, rel=0.1)
