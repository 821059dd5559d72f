"""Filters in whole jobs: what they find, how they read values, and what they refuse."""

import datetime
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lknn
from lknn import pipeline
from lknn.config import PredictOptions
from lknn.reports.attention import problems
from lknn.runtime.job import Hooks
from lknn.search import cluster
from tests import oracle
from tests.jobs.harness import Harness, command, features
from tests.samples import clustered

ROWS, LABELS = clustered(12_000, 16, 0)
QUERIES = clustered(3000, 16, 1)[0]
SHOPS = np.random.default_rng(0).choice(
    ["big", "mid", *"abcdefghij"], 15_000, p=[0.6, 0.3] + [0.01] * 10
)
SHARDS = [(0, 1), (1, 3), (3, 4), (4, 5)]  # The last has only the added rows.


def listed(table):
    return [None if pd.isna(row) else int(row) for row in table["neighbor"]]


def test_rows_are_filtered_before_the_k_are_chosen(jobs):
    (folder := jobs.path()).mkdir()
    pd.DataFrame({"x": range(100), "colour": ["blue"] * 98 + ["red"] * 2}).to_csv(
        folder / "a.csv", index=False
    )
    options = {"features": "x", "carry": "colour", "scale": "none"}
    index = jobs.build(folder, **options)
    (folder / "b.csv").write_text("x,colour\n0.5,blue\n")
    assert lknn.build(folder, index, k=1, **options)["change"]["added"] == 1
    assert listed(jobs.neighbors(index, {"x": [0]}, k=2, where="colour=red")) == [98, 99]


@pytest.mark.parametrize("engine", ["scan", "kdtree", "learned"])
def test_a_query_gets_the_few_eligible_rows_or_keeps_its_place_marked(jobs, engine):
    rows = {"x": [0.0, 1, 2, 3.5], "shop": list("aaab"), "y": list("pppq")}
    index, queries = (
        jobs.build(rows, label="y", carry="shop", k=3),
        {"x": [0.0, 0], "shop": ["b", "c"], "y": ["q", "q"]},
    )
    table = jobs.neighbors(index, queries, same="shop", engine=engine)
    assert (listed(table), list(table["status"])) == ([3, None], ["ok", "no neighbor"])
    assert table["distance"].isna().tolist() == [False, True]
    table, report = jobs.predict(index, queries, same="shop", engine=engine, proba=True)
    assert table["prediction"][0] == "q" and table.iloc[1, 1:-1].isna().all()
    assert (report["rows"], report["unanswered"], report["accuracy"]) == (1, 1, 1)
    assert problems(report) == [
        "1 row got no answer. The filter, radius or group left 1 row no neighbour."
    ]
    table, report = jobs.predict(index, queries, where="shop=z", engine=engine)
    assert list(table["status"]) == ["no neighbor"] * 2 and report["filter"]["rows"] == 0
    assert "no row has 'z'" in " ".join(report["notes"])


def test_a_file_with_no_usable_query_is_filtered_too(jobs):
    index = jobs.build({"x": [0.5, 1], "y": [1, 2], "shop": ["a", "b"]}, carry="shop")
    table = jobs.neighbors(
        index, {"x": [None], "y": [1], "shop": ["a"]}, same="shop", missing="drop"
    )
    assert list(table["status"]) == ["missing value"]


def test_values_that_differ_only_in_case_are_kept_apart_with_a_note(jobs):
    index = jobs.build({"x": [0.5, 1], "shop": ["Oslo", "oslo"]}, carry="shop")
    report = lknn.neighbors(index, None, jobs.path(), same="shop")
    assert report["without_neighbors"] == 2 and "both 'Oslo' and 'oslo'" in report["notes"][0]


def test_a_radius_with_k_gives_at_most_k_within_it(jobs):
    index = jobs.build([0, 1, 2, 3])
    table = jobs.neighbors(index, [0, 2.9, 50], k=2, radius=1.05)
    assert (list(table["row"]), listed(table)) == ([0, 0, 1, 1, 2], [0, 1, 3, 2, None])
    (config := jobs.path(".toml")).write_text("k = 1")
    assert listed(jobs.neighbors(index, [0], radius=2, config=config)) == [0, 1, 2]


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl", "pandas"])
def test_values_are_compared_by_meaning_whichever_program_saved_them(jobs, form):
    days = pd.to_datetime(["2019-12-31 23:00", "2020-01-01 00:00", "2020-01-01 08:30", None])
    rows = {
        "x": [0.5, 1.5, 2.5, 3.5],
        "year": [999, 2020, None, 10_000],
        "land": ["NA", "FR", "DE, east", "007"],
        "price": ["1.50", "1.5", "15", "1.05"],
        "sent": [
            "2020-03-01T23:30:00-05:00",
            "2020-03-02 01:00+02:00",
            "NaT",
            "2020-03-02T00:00:00Z",
        ],
        "open": [True, False, True, False],
        "ns": [2**60, 2**60 + 1, 2**60 + 2, 0],
        "day": days.strftime("%Y-%m-%dT%H:%M:%S") if form == "jsonl" else days,
    }
    lknn.build(jobs.given(form, rows), index := jobs.path(), carry=list(rows)[1:], k=1)
    assert list(features(lknn.info(index))) == ["x"]
    for where, expected in {
        "year>=2020": [1, 3],
        "year = 999.0, 2020": [0, 1],
        "year!=999": [1, 3],
        'land=NA,"DE, east"': [0, 2],
        "LAND='FR'": [1],
        "land=7": [None],
        "price!=1.5": [2, 3],
        "sent<=2020-03-02T00:00:00Z": [1, 3],
        "open=TRUE": [0, 2],
        f"ns>{2**60 + 1}": [2],
        "day<=2020-01-01": [0, 1],
        "day>2020-01-01T08:00": [2],
        "day<2020-01": [0],
    }.items():
        assert listed(jobs.neighbors(index, {"x": [0]}, k=4, where=where)) == expected, where
    queries = {"x": [0, 0], "year": [2020, 999], "day": [datetime.date(2020, 1, 1)] * 2}
    assert listed(jobs.neighbors(index, queries, k=4, same="year,day")) == [1, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "x>1"}, "stores no column 'x'.*'y', 'shop'.*\n.*--carry"),
        ({"where": "shop"}, "is not a condition"),
        ({"where": "shop="}, "has no value"),
        ({"where": "shop=a and y=p"}, "two operators"),
        ({"where": "shop>__import__('os')"}, "one number, or with a date"),
        ({"where": "shop>3"}, "holds 'a', which is not a number"),
        ({"same": "shop", "different": "shop"}, "in both"),
        ({"same": "shop"}, "no column named 'shop' .--same or --different"),
    ],
)
def test_a_filter_that_cannot_be_applied_is_refused_with_the_cause(jobs, options, message):
    index = jobs.build(
        {"x": [0.5, 1], "shop": ["a", "b"], "y": ["p", "q"]}, label="y", carry="shop"
    )
    with pytest.raises(lknn.InputError, match=message):
        jobs.neighbors(index, {"x": [0]}, **options)


@pytest.fixture(scope="module")
def routed(client, tmp_path_factory):
    """An index with a router, a later segment and deleted rows, and the mask of its live rows."""
    jobs, live = Harness(tmp_path_factory.mktemp("routed")), np.arange(len(ROWS)) % 50 > 0
    (folder := jobs.path()).mkdir()
    options = {
        "k": 10,
        "engine": "learned",
        "recall": 0.95,
        "partition_rows": 3000,
        "cell_rows": 50,
        "train_steps": 100,
    }
    options |= {"id": "key", "label": "y", "carry": "shop"}
    for name, some in (("a", slice(11_500)), ("b", slice(11_500, 12_000))):
        np.savez(
            folder / name,
            X=ROWS[some],
            y=LABELS[some],
            shop=SHOPS[some],
            key=np.arange(12_000)[some],
        )
        exclude = jobs.file({"key": np.flatnonzero(~live)}) if name == "b" else None
        built = lknn.build(folder, jobs.folder / "index", exclude=exclude, **options)
    assert (built["partitions"], built["segments"], built["deleted"]) == (5, 2, 230), built[
        "change"
    ]
    return jobs.folder / "index", live


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("kind", ["none", "where", "same", "different", "radius"])
def test_the_recall_is_promised_against_the_filtered_truth(
    jobs, routed, monkeypatch, kind, sharded
):
    if sharded:
        monkeypatch.setattr(cluster, "plan_shards", lambda *_: SHARDS)
    (index, live), shops, classes = routed, SHOPS[12_000:], clustered(3000, 16, 1)[1]
    every = oracle.distances(ROWS, QUERIES)
    options, allowed = {
        "none": ({}, True),
        "where": ({"where": "y<20"}, LABELS < 20),
        "same": ({"same": {"shop": shops}}, shops[:, None] == SHOPS[:12_000]),
        "different": ({"different": "y", "label": classes}, classes[:, None] != LABELS),
        "radius": ({"radius": 3.5}, every <= 3.5),
    }[kind]
    every = np.where(allowed & live, every, np.inf)
    truth = np.zeros(every.shape, bool)
    np.put_along_axis(truth, np.argsort(every, axis=1)[:, :10], True, axis=1)
    truth &= every < np.inf
    report = lknn.neighbors(index, QUERIES, jobs.path(), k=10, **options)
    table = report.to_pandas().dropna(subset="neighbor")
    pairs = table["row"].to_numpy(int), table["neighbor"].to_numpy(int)
    np.testing.assert_allclose(table["distance"], every[pairs], rtol=1e-12)
    assert report["engine"] == "learned" and not table.duplicated(["row", "neighbor"]).any()
    assert truth[pairs].sum() >= 0.95 * truth.sum()
    assert report["recall"]["measured"] == pytest.approx(truth[pairs].sum() / truth.sum(), abs=0.02)
    if kind != "radius":
        assert len(table) == truth.sum()
    if kind == "same":  # A rare shop's queries scan its own rows, and so miss none.
        assert truth[pairs][~np.isin(shops, ["big", "mid"])[pairs[0]]].all()


@pytest.mark.parametrize("engine", ["scan", "kdtree", "learned"])
def test_a_sharded_self_join_gives_each_query_all_its_k(jobs, routed, monkeypatch, engine):
    options = {"same": "shop", "different": "y", "where": "key>=100", "engine": engine}
    whole = jobs.neighbors(routed[0], recall=1, **options)
    monkeypatch.setattr(cluster, "plan_shards", lambda *_: SHARDS)
    if engine != "learned":
        pd.testing.assert_frame_equal(jobs.neighbors(routed[0], **options), whole)
        return
    narrow = jobs.neighbors(routed[0], threshold=0.9, **options)
    assert (
        list(narrow["row"]) == list(whole["row"])
        and not narrow.duplicated(["row", "neighbor"]).any()
    )
    assert (SHOPS[narrow["row"]] == SHOPS[narrow["neighbor"]]).all()


def test_a_rare_value_scans_only_its_own_rows(jobs, routed):
    report = lknn.neighbors(routed[0], QUERIES, jobs.path(), where="shop=a")
    assert (report["engine"], report["recall"]["measured"]) == ("scan", 1)
    assert report["scanned_per_query"] == report["filter"]["rows"] < 200


def test_a_watched_folder_is_filtered(jobs):
    index = jobs.build(
        {"x": [0.5, 9], "shop": ["a", "b"], "y": [1.0, 2.0]}, target="y", carry="shop"
    )
    (folder := jobs.path()).mkdir()
    (folder / "in.csv").write_text("x,shop\n0,b\n0,c\n")
    places = map(str, (index, folder, out := jobs.path()))
    pipeline.classify_new_files(*places, PredictOptions(same=("shop",)), 0, Hooks())
    assert (out / "in.csv").read_text().replace('"', "").split()[1] == "0,2,ok"
    assert list(pd.read_csv(out / "in.csv")["status"]) == ["ok", "no neighbor"]


def test_the_guides_nearest_city_in_the_same_country(tmp_path):
    (tmp_path / "cities.csv").write_text(
        "geonameid,name,latitude,longitude,country\n1,Strasbourg,48.58,7.75,FR\n"
        "2,Kehl,48.57,7.82,DE\n3,Colmar,48.08,7.36,FR\n4,Berlin,52.52,13.41,DE\n5,Windhoek,-22.56,17.08,NA\n"
    )
    guide = (Path(__file__).parents[2] / "docs/guide.md").read_text()
    for line in re.findall(r"^lknn (.*cities.*)$", guide, re.MULTILINE):
        assert (done := command(*shlex.split(line), cwd=tmp_path)).returncode == 0, done.stderr
    table = pd.read_parquet(tmp_path / "nearest/neighbors.parquet")
    assert list(table["neighbor_id"].fillna(0)) == [3, 4, 1, 2, 0]
    assert table["distance"][0] == pytest.approx(62.6, abs=0.1)
    assert "same country" in done.stdout
