"""`--metric learned`: what it gains, when it stands aside, and that its scores are honest."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import lknn
from lknn.learned import map_training
from lknn.learned.map_training import RECIPES, Recipe
from lknn.preprocessing.distance_map import Inputs, hat_peaks, hats
from lknn.store.layout import load_encoder
from lknn.store.versions import open_index
from tests import oracle


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    recipes = Recipe(100, 5e-2, batch=256), Recipe(160, 1e-2, (64, 32), 8, 0.1, batch=256)
    monkeypatch.setattr(map_training, "RECIPES", recipes)


def hidden_among_noise(count, seed):
    """Only two of ten columns matter, and a category with them."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(count, 10))).add_prefix("x")
    table["side"] = rng.choice(["left", "right"], count)
    return table.assign(y=(table["x3"] * table["x7"] > 0) ^ (table["side"] == "left"))


def test_a_map_finds_the_columns_that_matter_and_every_engine_searches_it(jobs):
    rows, queries = hidden_among_noise(2000, 0), hidden_among_noise(500, 1)
    plain = jobs.predict(jobs.build(rows, label="y", k=5), queries)[1]["accuracy"]
    index = jobs.build(rows, label="y", k="auto", metric="learned", partition_rows=700)
    report = jobs.predict(index, queries)[1]
    assert report["accuracy"] > 0.9 > 0.8 > plain
    leading = {own["column"] for own in report["index"]["distance"]["influence"][:3]}
    assert leading == {"x3", "x7", "side"}

    transform = load_encoder(open_index(str(index)).layout.encoder).transform
    mapped = [
        transform.apply(own.filter(like="x").to_numpy(), [(own["side"] == "right").to_numpy(int)])
        for own in (rows, queries)
    ]
    for engine in ("scan", "kdtree"):
        found = jobs.neighbors(index, queries, k=3, engine=engine)
        lists = (found[name].to_numpy().reshape(-1, 3) for name in ("distance", "neighbor"))
        oracle.assert_nearest(*lists, *mapped)
    alone = jobs.neighbors(index, queries[7:8], k=3)
    assert list(alone["distance"]) == list(found["distance"][21:24])

    script = "import sys, lknn; lknn.predict(*sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script, index, jobs.file(queries), jobs.path()], check=True
    )


def test_a_map_tells_a_columns_particular_values_apart(jobs, monkeypatch):
    """Each of 100 amounts has a label of its own, unrelated to those of the amounts beside it."""
    monkeypatch.setattr(map_training, "RECIPES", [RECIPES[-1]._replace(steps=100, batch=256)])
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(3000, 4))).add_prefix("x")
    table["amount"] = rng.integers(100, size=len(table)) * 25
    table["y"] = rng.integers(2, size=2500)[table["amount"]]
    plain, learned = (
        jobs.predict(jobs.build(table[:2500], label="y", k=5, metric=metric), table[2500:])[1]
        for metric in ("euclidean", "learned")
    )
    assert learned["accuracy"] > 0.97 > 0.7 > plain["accuracy"]


def test_hat_functions_interpolate_between_their_peaks():
    inputs = np.array([[-9, 5, 7], [0, 5, 7], [0.25, 6, 7], [1, 5, 7], [2.5, 5, 7], [9, 4, 7]])
    peaks = [hat_peaks(np.array([3.0, 0, 1, 1, 0]), 8), hat_peaks(np.full(4, 5.0), 8)]
    expected = [np.interp(inputs[:, 0], [0, 1, 3], row) for row in np.eye(3)] + [np.ones(6)]
    heights = hats(inputs, peaks)
    np.testing.assert_allclose(heights / heights.max(), np.transpose(expected))
    assert list(hat_peaks(np.arange(101), 3)) == [0, 50, 100]


def test_pure_noise_keeps_the_plain_distance(jobs):
    rows = hidden_among_noise(600, 0).assign(y=np.random.default_rng(1).normal(size=600))
    learned, plain = (jobs.build(rows, target="y", k=5, metric=m) for m in ("learned", "euclidean"))
    assert lknn.info(learned)["distance"]["map"] == "none"
    queries = hidden_among_noise(50, 2).drop(columns="y")
    pd.testing.assert_frame_equal(jobs.neighbors(learned, queries), jobs.neighbors(plain, queries))
    few = jobs.build(rows[:20], target="y", metric="learned")
    assert lknn.info(few)["distance"]["losses"] == {}


def test_no_score_comes_from_rows_that_the_map_trained_on(jobs, monkeypatch):
    """The map is forced on random labels of wide rows, which it learns by heart."""
    by_width = "lknn.index.distance_learning._Judge.losses"
    monkeypatch.setattr(by_width, lambda _, vectors: np.full(2, vectors.shape[1]))
    rng = np.random.default_rng(0)
    values, labels = rng.normal(size=(500, 300)), rng.integers(2, size=500)
    options = {"label": labels, "metric": "learned", "partition_rows": 200}
    lknn.build(values, index := jobs.path(), k="auto", **options)
    rows = (report := lknn.inspect(index)).to_pandas()
    trained, right = rows["trained"], rows["prediction"] == labels
    assert right[trained].mean() > 0.95
    assert report["labelled"] == (~trained).sum() == 75
    assert report["accuracy"] == pytest.approx(right[~trained].mean())
    assert report["accuracy"] < 0.7
    assert lknn.predict(index, rng.normal(size=(50, 300)), abstain=0.9)["abstain"]["answered"] < 0.2
    assert lknn.tune(values, folds=2, max_k=5, **options)["best"]["score"] < 0.62


def test_an_update_and_compacting_keep_the_map_and_know_its_rows(jobs):
    first, second = (jobs.file(hidden_among_noise(count, count)) for count in (1500, 100))
    index, queries, options = (
        jobs.path(),
        hidden_among_noise(20, 1),
        {"label": "y", "metric": "learned"},
    )
    lknn.build(first, index, **options)
    before, trained = (
        jobs.neighbors(index, queries, k=1),
        lknn.inspect(index).to_pandas()["trained"],
    )
    assert lknn.build([first, second], index, **options)["change"]["kind"] != "full"
    lknn.compact(index)
    after = jobs.neighbors(index, queries, k=101).query("neighbor < 1500").groupby("row").head(1)
    assert list(after["distance"]) == list(before["distance"])
    assert list(lknn.inspect(index).to_pandas()["trained"]) == [*trained, *[False] * 100]


def test_training_takes_a_bounded_sample_and_far_rows_stay_far(jobs, monkeypatch):
    monkeypatch.setattr("lknn.index.distance_learning._MOST_ROWS", 2000)
    index = jobs.build(hidden_among_noise(12_000, 0), label="y", metric="learned", k=5)
    distance, far = lknn.info(index)["distance"], hidden_among_noise(30, 1)
    assert distance["rows"] + distance["held_out"] == pytest.approx(2000, rel=0.1)
    far["x3"] = np.geomspace(30, 1e100, 30)
    assert set(jobs.predict(index, far, abstain=0.9)[0]["status"]) == {"far"}


def test_the_supervised_estimators_learn_a_distance():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(1500, 8)) * np.geomspace(1, 1000, 8)
    for kind, answers in (
        (lknn.KNeighborsRegressor, values[:, 0]),
        (lknn.KNeighborsClassifier, values[:, 0] > 0),
    ):
        plain, model = (
            kind(metric=m).fit(values[:1000], answers[:1000]) for m in ("euclidean", "learned")
        )
        score = pickle.loads(pickle.dumps(model)).score(values[1000:], answers[1000:])
        assert score > 0.9 > 0.6 > plain.score(values[1000:], answers[1000:])
    with pytest.raises(lknn.InputError, match="needs a classifier or regressor"):
        lknn.NearestNeighbors(metric="learned").fit(values)


@pytest.mark.parametrize("truth", [torch.arange(12) % 3, torch.linspace(-1, 2, 12).double()])
def test_the_written_gradient_is_autograds(truth):
    vectors = torch.tensor(np.random.default_rng(0).normal(size=(12, 4)), requires_grad=True)
    shares = (-torch.cdist(vectors, vectors) - 1e9 * torch.eye(12)).softmax(dim=1)
    if truth.is_floating_point():
        (shares @ truth - truth).square().mean().backward()
    else:
        (-((shares * (truth[:, None] == truth)).sum(dim=1) + 1e-4).log()).mean().backward()
    np.testing.assert_allclose(map_training._gradient(vectors.detach(), truth), vectors.grad, 1e-6)


def test_the_stored_map_is_the_trained_network():
    values = np.random.default_rng(0).exponential(size=(50, 5))
    inputs, recipe = Inputs.fit(values, 3, True), Recipe(1, 0.1, (16, 8), 4, hats=10)
    network = map_training._Network(inputs, rows := inputs.apply(values), recipe, 0, "cpu")
    expected = network(rows).detach()
    np.testing.assert_allclose(network.as_map().apply(values), expected, atol=1e-4)
