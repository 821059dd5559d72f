"""`--keep`, `--explain`, `--show` and `--abstain`, and results that stay in memory."""

import datetime

import numpy as np
import pandas as pd
import pytest

import lknn
from tests import oracle
from tests.forms import WRITERS

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(RNG.normal(size=(300, 2)), columns=["a", "b"]).assign(
    kind=RNG.integers(3, size=300),
    key=[f"k{n}" for n in range(300)],
    zip=RNG.choice(["007", "010"], 300),
)
QUERIES = pd.DataFrame(RNG.normal(size=(40, 2)), columns=["a", "b"])
ROLES = {"label": "kind", "id": "key", "carry": "zip", "scale": "none"}


@pytest.mark.parametrize("format", ["csv", "parquet", "zarr"])
def test_an_explanation_has_the_nearest_rows_and_leaves_the_vote_alone(jobs, format, monkeypatch):
    if format != "csv":
        monkeypatch.setattr("lknn.search.cluster.plan_shards", lambda *_: [(0, 1), (1, 3)])
    index = jobs.build(ROWS, k=3, partition_rows=100, **ROLES)
    queries = pd.concat([QUERIES] * (5 if format == "csv" else 1), ignore_index=True)
    queries.loc[0] = 50.0
    result, report = jobs.predict(index, queries, explain=4, format=format)
    distances, near = oracle.nearest(ROWS[["a", "b"]].to_numpy(), queries.to_numpy(), 4)
    for rank in range(4):
        name, rows = f"neighbor_{rank + 1}", ROWS.iloc[near[:, rank]]
        assert list(result[name]) == list(near[:, rank])
        np.testing.assert_allclose(result[f"{name}_distance"], distances[:, rank])
        for ours, theirs in (("id", "key"), ("kind", "kind"), ("zip", "zip")):
            assert list(result[f"{name}_{ours}"]) == list(rows[theirs])
    assert result["far"][0]
    assert result["far"].mean() == report["files"][0]["far_share"] < 0.2
    assert report["k"] == 3
    pd.testing.assert_frame_equal(
        result.iloc[:, :3], jobs.predict(index, queries, format=format)[0]
    )


def test_an_explanation_of_more_rows_than_there_are_has_gaps(jobs):
    index = jobs.build({"x": [0.5, 1.5], "distance": [3.0, 4.0]}, target="distance", scale="none")
    (row,) = jobs.predict(index, {"x": [0.0]}, explain=3)[0].to_dict("records")
    assert (row["neighbor_2_distance"], row["neighbor_2_distance_"]) == (1.5, 4.0)
    assert pd.isna(row["neighbor_3"])


def test_neighbors_show_their_columns(jobs):
    index = jobs.build(ROWS, k=2, partition_rows=100, **ROLES)
    for queries in (QUERIES, None):
        result = jobs.neighbors(index, queries, show="KIND,zip")
        rows = ROWS.iloc[result["neighbor"]]
        assert list(result["neighbor_kind"]) == list(rows["kind"])
        assert list(result["neighbor_zip"]) == list(rows["zip"])
    with pytest.raises(lknn.InputError, match=r"stores no column 'a'.*'key', 'kind', 'zip'"):
        jobs.neighbors(index, QUERIES, show="a")
    with pytest.raises(lknn.InputError, match="--keep copies columns of query files"):
        jobs.neighbors(index, keep="zip")


@pytest.mark.parametrize("form", [*WRITERS, "pandas"])
def test_kept_columns_stay_with_their_rows(jobs, form, monkeypatch):
    monkeypatch.setattr("lknn.stages.ingest.rows.block_rows", lambda schema: 16)
    monkeypatch.setattr("lknn.search.cluster._MOST_QUERIES", 11)
    queries = QUERIES.assign(note=[f"-n {n}," for n in range(40)], distance=np.arange(40))
    queries.loc[5, "b"] = queries.loc[7, "note"] = None
    index, given = jobs.build(ROWS, **ROLES), jobs.given(form, queries)
    result = lknn.predict(index, given, jobs.path(), keep="all", missing="drop").to_pandas()
    assert list(result.columns[:5]) == ["row", "a", "b", "note", "input_distance"]
    np.testing.assert_allclose(result[["a", "b"]].astype(float), queries[["a", "b"]])
    assert list(result["note"].fillna("")) == list(queries["note"].fillna(""))
    assert list(result["prediction"].isna()) == [row == 5 for row in range(40)]
    lines = lknn.neighbors(
        index, given, jobs.path(), k=2, keep="distance", missing="drop"
    ).to_pandas()
    assert list(lines["input_distance"].astype(int)) == list(lines["row"])
    assert len(lines) == 79


def test_small_files_keep_their_own_columns_and_text(jobs):
    (folder := jobs.path()).mkdir()
    (folder / "1.csv").write_text("a;b;code;key\n1,50;2;007;q\n")
    (folder / "2.csv").write_text("b,a,other\n1,2,x\n3,4,y\n")
    index, out = jobs.build(ROWS, **ROLES), jobs.path()
    assert lknn.predict(index, folder, out, keep="all").to_pandas()["code"][0] == "007"
    first, second = (pd.read_csv(out / f"{n}.csv", dtype=str).iloc[:, 1:-2] for n in (1, 2))
    assert first.to_dict("records") == [{"key": "q", "a": "1,50", "b": "2", "code": "007"}]
    assert second.to_dict("list") == {"b": ["1", "3"], "a": ["2", "4"], "other": ["x", "y"]}
    with pytest.raises(lknn.FilesFailedError, match=r"2.csv has no column named 'code' \(--keep\)"):
        lknn.predict(index, folder, jobs.path(), keep="code")


@pytest.mark.parametrize("format", ["parquet", "csv", "zarr"])
def test_kept_columns_of_any_type(jobs, format):
    queries = QUERIES[:2].assign(day=datetime.date(2024, 3, 1), tags=[[1, 2], None], raw=b"\x90")
    index, given = jobs.build(ROWS, **ROLES), jobs.given("parquet", queries)
    result = lknn.predict(index, given, jobs.path(), keep="day,tags,raw", format=format).to_pandas()
    assert str(result["day"][0]) == "2024-03-01"
    if format == "parquet":
        assert (list(result["tags"][0]), result["raw"][0]) == ([1, 2], b"\x90")
    else:
        assert (result["tags"][0], result["raw"][0]) == ("[1, 2]", "90")


def test_an_array_file_keeps_its_other_arrays(jobs):
    np.savez(path := jobs.path(".npz"), X=QUERIES.to_numpy(), name=np.arange(40).astype(str))
    index = jobs.build(ROWS[["a", "b"]].to_numpy())
    assert list(jobs.neighbors(index, path, keep="all")["name"]) == list(map(str, range(40)))
    assert "name" not in jobs.neighbors(index, QUERIES.to_numpy(), keep="all")


def overlapping(count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    return pd.DataFrame(rng.normal(size=(count, 3)) + 2.2 * np.eye(3)[labels]).assign(y=labels)


@pytest.mark.parametrize(("accuracy", "k", "partition_rows"), [(0.95, 1, None), (0.98, 15, 3000)])
def test_abstaining_gives_the_accuracy_on_new_rows(jobs, accuracy, k, partition_rows):
    index = jobs.build(overlapping(10_000, 0), label="y", k=k, partition_rows=partition_rows)
    queries = overlapping(10_000, 1)
    result, report = jobs.predict(index, queries, abstain=accuracy, explain=1)
    answered = result["status"] == "ok"
    right = result["prediction"][answered] == queries["y"][answered]
    assert right.mean() == report["accuracy"] == pytest.approx(accuracy, abs=0.008)
    assert 0.3 < answered.mean() == pytest.approx(report["abstain"]["answered"], abs=0.03)
    assert list(result["prediction"].notna()) == list(answered)
    assert result["neighbor_1"].notna().all()
    assert list(result["status"] == "far") == list(result["far"])
    counts = {"ok": report["rows"], "unsure": report["unsure"], "far": report["too_far"]}
    assert result["status"].value_counts().to_dict() == counts
    everyone = jobs.predict(index, queries)[0]["prediction"]
    assert list(everyone[answered]) == list(result["prediction"][answered])
    assert report["attention"] == []


def test_repeated_training_rows_do_not_make_the_rule_lax(jobs):
    rows, queries = overlapping(4000, 0), overlapping(6000, 1)
    index = jobs.build(pd.concat([rows] * 3), label="y", k=3)
    assert jobs.predict(index, queries, abstain=0.97)[1]["accuracy"] == pytest.approx(
        0.97, abs=0.01
    )
    assert set(jobs.predict(index, rows[:200], abstain=0.97)[0]["status"]) == {"ok"}


def test_rows_that_all_have_many_copies_can_be_answered(jobs):
    rows = pd.DataFrame({"x": np.arange(1000) % 5 / 2}).eval("y = x > 1")
    result, report = jobs.predict(jobs.build(rows, label="y", k=3), rows[:10], abstain=0.95)
    assert (set(result["status"]), report["attention"]) == ({"ok"}, [])


def test_noise_is_refused_as_far_and_a_shift_is_pointed_out(jobs):
    index, queries = jobs.build(overlapping(3000, 0), label="y", k=9), overlapping(1000, 1)
    noise = pd.DataFrame(np.random.default_rng(0).uniform(20, 30, (50, 3)))
    result, report = jobs.predict(index, noise, abstain=0.9)
    assert set(result["status"]) == {"far"}
    assert report["attention"] == ["The rows of 1 file lie far from the training data."]
    queries.loc[:300, "y"] = 0
    assert "is under the 95.0%" in jobs.predict(index, queries, abstain=0.95)[1]["attention"][0]


def test_an_accuracy_that_cannot_be_had_answers_nothing(jobs):
    result, report = jobs.predict(jobs.build(ROWS, **ROLES), QUERIES, abstain=0.99)
    assert result["prediction"].isna().all()
    assert report["attention"][0].startswith("No share of 300 held-out training rows shows")
    with pytest.raises(lknn.InputError, match="--abstain needs a classifier"):
        jobs.predict(jobs.build(ROWS[["a", "b"]], target="b"), QUERIES, abstain=0.9)


def test_the_surest_mistakes_are_listed_with_their_neighbours(jobs, monkeypatch):
    monkeypatch.setattr("lknn.search.cluster._MOST_QUERIES", 90)
    rows, queries = overlapping(500, 0), overlapping(400, 1)
    result, report = jobs.predict(jobs.build(rows, label="y", k=5), queries, explain=1)
    wrong = result[result["prediction"] != queries["y"]]
    surest = wrong.sort_values(["confidence", "neighbor_1_distance"], ascending=[False, True])[:20]
    assert [own["row"] for own in report["mistakes"]] == list(surest["row"])
    for own, near in zip(report["mistakes"], surest["neighbor_1"], strict=True):
        assert own["true"] == str(queries["y"][own["row"]])
        assert (own["neighbors"][0]["row"], own["neighbors"][0]["value"]) == (
            near,
            str(rows["y"][near]),
        )


def test_a_training_file_is_said_to_have_found_itself(jobs):
    index = jobs.build(file := jobs.file(rows := overlapping(200, 0)), label="y")
    for given in (file, rows[::-1]):
        assert "has found itself" in lknn.predict(index, given, jobs.path())["attention"][0]
    assert lknn.predict(index, overlapping(200, 1))["attention"] == []


def test_data_in_memory_needs_no_folder_and_keeps_its_index(jobs, tmp_path, monkeypatch):
    index, queries = jobs.build(ROWS, **ROLES), QUERIES.set_axis([f"q{n % 30}" for n in range(40)])
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    report = lknn.predict(index, queries)
    assert (report["files"][0]["output"], list(scratch.iterdir())) == (None, [])
    assert report.to_pandas().index.equals(queries.index)
    assert list(report.to_pandas()["prediction"]) == list(
        jobs.predict(index, QUERIES)[0]["prediction"]
    )
    assert lknn.neighbors(index, queries, k=2).to_pandas().index.equals(queries.index.repeat(2))
    with pytest.raises(lknn.InputError, match="A job on files needs `out`"):
        lknn.predict(index, jobs.file(QUERIES))
