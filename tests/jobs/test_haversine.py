"""Distances on the Earth, in kilometres from degrees; and in radians for the estimators."""

import math

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import BallTree

import lknn
from lknn.search import cluster
from tests import oracle
from tests.jobs.harness import command

RADIUS = 6371.0088
CITIES = {"lat": [-18.14, -21.14, 78.22, 82.5], "lon": [178.44, -175.2, 15.63, -62.35]}


def places(count, seed):
    """A third lie anywhere, a third near a pole, and a third near the date line."""
    rng = np.random.default_rng(seed)
    latitude = np.degrees(np.arcsin(rng.uniform(-1, 1, count)))
    longitude = rng.uniform(-180, 180, count)
    latitude[::3] = np.sign(latitude[::3]) * (90 - rng.exponential(0.5, len(latitude[::3])))
    longitude[1::3] = (rng.normal(0, 1, len(longitude[1::3])) + 360) % 360 - 180
    return np.column_stack([latitude, longitude])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("engine", ["kdtree", "scan"])
def test_a_job_equals_the_ball_tree(jobs, monkeypatch, engine, sharded):
    rows, queries = places(3000, 0), places(300, 1)
    index = jobs.build(rows, metric="haversine", k=4, engine=engine, partition_rows=1000)
    if sharded:
        monkeypatch.setattr(cluster, "plan_shards", lambda *_: [(0, 1), (1, 2), (2, 3)])
    tree, table = BallTree(np.radians(rows), metric="haversine"), jobs.neighbors(index, queries)
    distances, row_ids = tree.query(np.radians(queries), 4)
    np.testing.assert_array_equal(table["neighbor"], row_ids.ravel())
    np.testing.assert_allclose(table["distance"], RADIUS * distances.ravel(), rtol=1e-9)
    within = tree.query_radius(np.radians(queries), 150 / RADIUS, True, sort_results=True)[0]
    found = jobs.neighbors(index, queries, radius=150)["neighbor"]
    np.testing.assert_array_equal(found, np.concatenate(within))


def test_an_estimator_equals_the_ball_tree_in_radians():
    rows, queries = np.radians(places(3000, 0)), np.radians(places(300, 1))
    model, tree = (
        lknn.NearestNeighbors(metric="haversine").fit(rows),
        BallTree(rows, 40, "haversine"),
    )
    for ours, theirs in zip(model.kneighbors(queries), tree.query(queries, 5), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)
    found, true = model.radius_neighbors(queries, 0.03)[1], tree.query_radius(queries, 0.03)
    assert list(map(set, found)) == list(map(set, true))
    with pytest.raises(lknn.InputError, match="takes two columns"):
        model.fit(np.ones((5, 3)))


def test_the_router_meets_its_recall(jobs):
    rows, queries = places(9000, 0), places(3000, 1)
    index = jobs.build(rows, metric="haversine", k=5, engine="learned", recall=0.9)
    report = lknn.neighbors(index, queries, jobs.path())
    found = report.to_pandas()["neighbor"].to_numpy().reshape(-1, 5)
    assert oracle.recall(found, oracle.nearest(rows, queries, 5, "haversine")[1]) >= 0.9
    assert (report["engine"], report["scanned_per_query"] < 900) == ("learned", True)


def test_a_pole_and_the_date_line_are_each_one_place_and_antipodes_are_half_way_round(jobs):
    index = jobs.build([[90, 17], [5, 180], [12, 86]], metric="haversine")
    table = jobs.neighbors(index, [[90, -140], [5, -180], [12, 86 - 360]])
    assert (list(table["neighbor"]), list(table["distance"])) == ([0, 1, 2], [0, 0, 0])
    table = jobs.neighbors(index, [[-12, -94]], radius=30_000)
    assert table["distance"].iloc[-1] == pytest.approx(math.pi * RADIUS)


@pytest.mark.parametrize(
    "names", [("lat", "lon"), ("Latitude", "Longitude"), ("pickup_lat", "decimalLng")]
)
@pytest.mark.parametrize("order", [1, -1])
def test_coordinates_get_it_by_default_in_either_order(jobs, names, order):
    table = pd.DataFrame(CITIES).set_axis(names, axis=1).iloc[:, ::order]
    built = lknn.build(
        jobs.file(table.assign(city=list("abcd"))), index := jobs.path(), label="city", k=1
    )
    assert (built["metric"], built["scale"]) == ("haversine", "none")
    found = jobs.neighbors(index, dict(zip(names, ([-18.0], [-179.9]), strict=True)))
    true = oracle.distances([[-18.14, 178.44]], [[-18.0, -179.9]], "haversine").item()
    assert (found["neighbor"][0], found["distance"][0]) == (0, pytest.approx(true))


def test_the_summary_says_so(jobs):
    run = command("build", jobs.file(CITIES), "--index", jobs.path(), "-k", 1)
    assert "are coordinates, so the distance is haversine, in kilometres" in run.stdout


def test_tuning_has_the_same_default(jobs):
    table = pd.DataFrame(places(60, 0), columns=["lat", "lon"]).assign(y=["a", "b"] * 30)
    assert lknn.tune(table, jobs.path(), label="y", folds=2)["best"]["metric"] == "haversine"
    assert lknn.build(table, jobs.path(), label="y", k="auto")["metric"] == "haversine"


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (CITIES | {"height": [1.5, 2.5, 3.5, 1.0]}, {}),
        ({"lateness": CITIES["lat"], "longing": CITIES["lon"]}, {}),
        (CITIES | {"lat": [5e6, 5.2e6, 5.15e6, 5.3e6]}, {}),
        (CITIES, {"metric": "euclidean"}),
        (CITIES, {"scale": "minmax"}),
    ],
)
def test_other_tables_stay_euclidean(jobs, table, options):
    assert lknn.info(jobs.build(table, **options))["metric"] == "euclidean"


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({name: np.radians(CITIES[name]) for name in CITIES}, {}, "may be in radians"),
        ({"a": CITIES["lon"], "b": CITIES["lat"]}, {"metric": "haversine"}, "'a' is the latitude"),
        (CITIES | {"z": [1.5, 2, 3, 1]}, {"metric": "haversine"}, "have 3. Choose them"),
        (CITIES, {"metric": "haversine", "scale": "zscore"}, "Leave out --scale"),
    ],
)
def test_rows_that_are_not_places_in_degrees_are_refused(jobs, table, options, message):
    with pytest.raises(lknn.InputError, match=message):
        jobs.build(table, **options)


def test_a_query_past_a_pole_is_named(jobs):
    index = jobs.build({"lon": CITIES["lon"], "lat": CITIES["lat"]})
    with pytest.raises(lknn.InputError, match=r"row 1 .*'lat' is 120, which is past 90 degrees"):
        jobs.neighbors(index, {"lon": [120.0, 10.0], "lat": [10.0, 120.0]})
