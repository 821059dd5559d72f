"""Where `auto` searches, for sizes that only a real card has time for. Most are only planned."""

import multiprocessing
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import lknn
from lknn.gpu.devices import Device, has_passed
from lknn.gpu.pool import START, GpuPool
from lknn.index.check import Request, check
from lknn.index.memory import Index
from lknn.index.planner import Costs
from lknn.index.queries import QueryBatch
from lknn.metrics import make_metric
from tests import oracle
from tests.samples import clustered


class Cards(GpuPool):
    def __init__(self, present=1, slowness=1.0, is_started=False, setting="auto"):
        super().__init__(setting)
        self.present, self.slowness, self.is_started = present, slowness, is_started

    def _present(self):
        return self.present

    def _ask(self, function, work):
        if function is has_passed:
            return [self.is_started]
        self.is_started = True
        return [Device("cuda", slowness=self.slowness)]

    def _report(self, problem):
        raise AssertionError(problem)


def test_a_gpu_is_not_started_for_less_than_its_start_costs():
    cards = Cards()
    assert not cards.quicker(0.9 * START, 0, 0).is_gpu
    assert not cards.is_started
    assert Cards().quicker(1.1 * START, 0, 0).is_gpu
    assert not Cards().quicker(1.1 * START, 0, 0.2 * START).is_gpu
    assert Cards(is_started=True).quicker(2, 1, 0).is_gpu


def test_many_small_searches_repay_the_start_between_them():
    cards = Cards()
    chosen = [cards.quicker(0.4 * START, 0.1 * START, 0).is_gpu for _ in range(6)]
    assert chosen == [False] * 3 + [True] * 3
    assert not cards.quicker(1, 2, 0).is_gpu


def test_the_gpus_number_and_speed_count():
    on_cpus, on_gpu = 10 * START, 2 * START
    assert Cards().quicker(on_cpus, on_gpu, 0).is_gpu
    assert not Cards(slowness=8).quicker(on_cpus, on_gpu, 0).is_gpu
    assert Cards(present=2, slowness=8).quicker(on_cpus, on_gpu, 0).is_gpu
    assert not Cards(present=0).quicker(on_cpus, 0, 0).is_gpu
    assert not Cards(setting="cpu").quicker(on_cpus, 0, 0).is_gpu


@pytest.fixture(scope="module")
def index():
    rows = clustered(4000, 21, 0)[0]
    return Index.build(rows, make_metric("euclidean"), 5, "learned", 0.9, cell_rows=40)


def planned(index, costs, queries, request, cards, threads=8):
    """Plan for a million rows that cost so much, and as if there were so many queries."""
    searcher = index.searcher(threads)
    searcher.gpus, searcher.row_count = cards, 10**6
    few = searcher.keep(QueryBatch(clustered(3, 21, 1)[0]))
    params = check(searcher, costs, None, few, queries, request).params
    return params.engine, params.on_gpu


@pytest.mark.parametrize(
    ("costs", "queries", "request_", "expected"),
    [
        (Costs(1e5, None), 10**7, Request(5), ("scan", True)),
        (Costs(1e5, None), 10**4, Request(5), ("scan", False)),
        (Costs(1e5, 5e4), 10**7, Request(5), ("scan", True)),
        (Costs(1e5, 500), 10**9, Request(5), ("kdtree", False)),
        (Costs(1e5, 5e4), 10**7, Request(5, engine="kdtree"), ("kdtree", False)),
        (Costs(1e5, None), 10**7, Request(None, radius=1.0), ("scan", False)),
    ],
)
def test_the_check_takes_the_quickest_engine_on_either_device(
    index, costs, queries, request_, expected
):
    cards = Cards()
    assert planned(index, costs, queries, request_, cards) == expected
    assert cards.is_started == expected[1]


def test_more_threads_leave_less_for_a_gpu_to_save(index):
    job = index, Costs(1e5, None), 200_000, Request(5)
    assert planned(*job, Cards(), threads=1) == ("scan", True)
    assert planned(*job, Cards(), threads=16) == ("scan", False)


def test_a_gpu_scans_outright_where_cpus_would_route(index):
    queries = QueryBatch(clustered(20_000, 21, 1)[0])
    costs, plans = replace(index.survey.costs, scan=1e6, kdtree=None), []
    for cards in (Cards(present=0), Cards(is_started=True)):
        (searcher := index.searcher()).gpus = cards
        known = costs, index.calibration, searcher.keep(queries), len(queries)
        plans.append(check(searcher, *known, Request(5, recall=0.9)))
    assert [(plan.params.engine, plan.params.on_gpu) for plan in plans] == [
        ("learned", False),
        ("scan", True),
    ]


@pytest.mark.parametrize("failing", ["streams.upload", "Section"])
def test_an_estimator_leaves_a_full_card_for_cpus_unless_told_to_use_it(monkeypatch, failing):
    def run_out(*arguments):
        tries.append(arguments)
        raise torch.OutOfMemoryError

    monkeypatch.setattr("lknn.index.memory.own_gpu", lambda s: Cards(is_started=True, setting=s))
    monkeypatch.setattr("lknn.index.gpu_costs.GpuCosts.scan", lambda *_: 0)
    rows, queries, tries = clustered(1000, 21, 0)[0], clustered(3000, 21, 1)[0], []
    model = lknn.NearestNeighbors(engine="scan", n_jobs=1).fit(rows)
    monkeypatch.setattr(f"lknn.gpu.scanner.{failing}", run_out)
    oracle.assert_nearest(*model.kneighbors(queries), rows, queries)
    assert tries
    with pytest.raises(lknn.LknnError, match="too little free memory"):
        model.set_params(device="cuda").kneighbors(queries)


def test_an_unpickled_estimator_uses_the_card_that_it_was_told_to_from_its_first_query():
    rows = clustered(300, 21, 0)[0]
    saved = pickle.dumps(lknn.NearestNeighbors().fit(rows).set_params(device="cuda"))
    model = pickle.loads(saved)
    oracle.assert_nearest(*model.kneighbors(rows[:2]), rows, rows[:2])
    assert model._index.index.shard.is_on_gpu


def _nearest_in_child(model, queries, sender):
    sender.send(model.kneighbors(queries)[1])


@pytest.mark.card
@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_estimator_takes_the_card_by_itself_and_its_forked_copy_does_not(monkeypatch):
    monkeypatch.setattr("lknn.gpu.pool.START", 0)
    rows, queries = np.split(np.random.default_rng(0).random((105_000, 64), np.float32), [100_000])
    model = lknn.NearestNeighbors(n_jobs=1).fit(rows)
    model.kneighbors(queries[:1])
    assert not model._index.index.shard.is_on_gpu
    found = model.kneighbors(queries)[1]
    assert model._index.index.shard.is_on_gpu

    forking = multiprocessing.get_context("fork")
    receiver, sender = forking.Pipe(duplex=False)
    forking.Process(target=_nearest_in_child, args=(model, queries, sender), daemon=True).start()
    assert receiver.poll(60)
    np.testing.assert_array_equal(receiver.recv(), found)
