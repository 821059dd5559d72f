"""What a build does with changed files, when it starts afresh, and what `compact` leaves."""

import os

import numpy as np
import pandas as pd
import pytest

import lknn
from lknn.store.versions import reading_index
from tests import oracle
from tests.jobs.harness import command, snapshot
from tests.samples import clustered

ROWS, LABELS = clustered(3000, 6, 0, clusters=5)
TABLE = pd.DataFrame(ROWS, columns=list("abcdef")).assign(y=LABELS, key=np.arange(3000))


class Living:
    def __init__(self, jobs):
        self.jobs, self.folder, self.index = jobs, jobs.path(), jobs.path()
        self.folder.mkdir()

    def write(self, name, table):
        table, path = pd.DataFrame(table), self.folder / name
        table.to_csv(path, index=False) if name.endswith(".csv") else table.to_parquet(
            path, index=False
        )

    def build(self, **options):
        return lknn.build(self.folder, self.index, **{"k": 1, **options})

    def nearest(self, x, k):
        table = self.jobs.neighbors(self.index, {"x": [x]}, k=k)
        return list(zip(table["neighbor_id"], table["distance"], strict=True))

    def holds(self, content):
        return any(content in f.read_bytes() for f in self.index.rglob("*") if f.is_file())


@pytest.fixture
def living(jobs):
    return Living(jobs)


def test_an_id_that_is_deleted_and_added_again_is_found_once(living):
    living.write("1.csv", {"key": ["a"], "x": [0]})
    living.write("2.csv", {"key": ["b"], "x": [10]})
    living.build(id="key", scale="none")
    (living.folder / "2.csv").unlink()
    living.build(id="key", scale="none")
    living.write("3.csv", {"key": ["b"], "x": [4]})
    assert living.build(id="key", scale="none")["rows"] == 2
    assert living.nearest(5, 2) == [("b", 1), ("a", 5)]


def test_a_corrected_row_replaces_the_old_one_and_a_withdrawn_one_restores_it(living):
    options = {"id": "key", "scale": "none"}
    living.write("1.csv", {"key": ["a", "b"], "x": [0, 10]})
    living.build(**options)
    living.write("2.csv", {"key": ["a"], "x": [100]})
    assert living.build(**options)["repeated_ids"] == 1
    assert "1 row(s) share an id" in command("info", living.index).stdout
    built = living.build(latest=True, **options)
    assert (built["superseded"], built["repeated_ids"], built["change"]["files_read"]) == (1, 0, 0)
    assert living.nearest(0, 2) == [("b", 10), ("a", 100)]
    lknn.compact(living.index)
    (living.folder / "2.csv").unlink()
    living.build(latest=True, **options)
    assert living.nearest(0, 2) == [("a", 0), ("b", 10)]


def test_only_new_files_are_read_and_the_scaling_and_stored_rows_are_kept(living, jobs):
    living.write("2.csv", TABLE[:2900])
    first = living.build(label="y", id="key", pca=4)
    before = {f: digest for f, digest in snapshot(living.index).items() if "/trees/" in f}
    distances = jobs.neighbors(living.index, TABLE[:50], k=2)["distance"]
    living.write("1.csv", TABLE[2900:].assign(y="new"))
    built = living.build(label="y", id="key", pca=4)
    assert built["change"] == {
        "kind": "update",
        "reason": None,
        "files_read": 1,
        "added": 100,
        "deleted": 0,
    }
    assert (built["fitted_version"], built["classes"]) == (first["version"], 6)
    assert before.items() <= snapshot(living.index).items()
    old = jobs.neighbors(living.index, TABLE[:50], k=2, where="y!=new")
    assert list(old["distance"]) == list(distances) and list(old["neighbor"][::2]) == list(
        range(100, 150)
    )
    assert set(jobs.predict(living.index, TABLE[2900:])[0]["prediction"]) == {"new"}
    assert (
        f"scaling are those of version {first['version']}" in command("info", living.index).stdout
    )
    full = living.build(label="y", id="key", pca=4, full=True)
    assert (full["fitted_version"], full["segments"]) == (full["version"], 1)


@pytest.mark.parametrize(
    ("later", "reason"),
    [
        (TABLE[1000:1500].assign(a=lambda table: table["a"] + 9), "column 'a' has drifted"),
        (TABLE[1000:1010].assign(f=2.0), "column 'f' was constant"),
        (TABLE[1000:].pipe(lambda table: pd.concat([table, table])), "most of the rows"),
        (TABLE[1000:1010].assign(y="word"), "labels have another type"),
    ],
)
def test_a_build_starts_afresh_when_the_fit_no_longer_holds(living, later, reason):
    living.write("1.parquet", TABLE[:1000].assign(f=1.0))
    living.build(label="y", id="key")
    living.write("2.parquet", later if "'f'" in reason else later.assign(f=1.0))
    built = living.build(label="y", id="key")
    assert built["change"]["kind"] == "full" and reason in built["change"]["reason"]
    assert built["fitted_version"] == built["version"]


@pytest.mark.parametrize(
    "options", [{"scale": "zscore"}, {"scale": "minmax"}, {"metric": "mahalanobis"}]
)
def test_deleting_a_wrong_value_mends_the_scaling_that_it_ruined(living, jobs, options):
    living.write("1.parquet", TABLE[:300].assign(a=np.r_[1e6, TABLE["a"][1:300]]))
    options = options | {"label": "y", "id": "key"}
    living.build(**options)
    assert living.build(exclude=jobs.file({"key": [1, 2]}), **options)["change"]["kind"] == "update"
    assert (
        "deleted rows"
        in living.build(exclude=jobs.file({"key": [0, 1, 2]}), **options)["change"]["reason"]
    )


def test_a_new_file_whose_rows_are_all_dropped_still_takes_its_row_numbers(living):
    living.write("2.csv", TABLE[:100])
    living.build(label="y", id="key", missing="drop")
    living.write("1.csv", TABLE[100:103].assign(a=None))
    built = living.build(label="y", id="key", missing="drop")
    assert (built["change"]["kind"], built["dropped"], built["files"][1]["first_row"]) == (
        "update",
        3,
        3,
    )


def test_values_that_the_stored_type_cannot_hold_are_not_rounded(living, jobs):
    np.save(living.folder / "1.npy", np.random.default_rng(0).integers(0, 256, (50, 128)))
    living.build()
    np.save(living.folder / "2.npy", row := np.full((1, 128), 0.25))
    assert "kept as bytes" in living.build()["change"]["reason"]
    assert list(jobs.neighbors(living.index, row)["distance"]) == [0]


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (TABLE[:9].assign(g=1.5), "'g' is in other training files"),
        (TABLE[:9].assign(a="x"), "holds numbers, but 'x'"),
    ],
)
def test_a_bad_new_file_gets_a_fresh_builds_error_and_changes_nothing(living, later, message):
    living.write("1.csv", TABLE[:500])
    living.build(label="y", id="key")
    before = snapshot(living.index)
    living.write("2.csv", later)
    with pytest.raises(lknn.InputError, match=message):
        living.build(label="y", id="key")
    assert snapshot(living.index) == before


def test_an_update_under_the_floor_is_not_made_current(living, jobs):
    options = {
        "label": "y",
        "id": "key",
        "latest": True,
        "validate": jobs.file(TABLE[2000:]),
        "floor": 0.8,
    }
    living.write("1.csv", TABLE[:1000])
    version = living.build(**options)["version"]
    living.write("2.csv", TABLE[:600].assign(y=0))
    with pytest.raises(lknn.BelowFloorError):
        living.build(**options)
    assert lknn.info(living.index)["version"] == version
    lknn.verify(living.index)


def test_segments_are_merged_as_work_grows_and_drifted_rows_are_found(living, jobs):
    rows, queries = clustered(9000, 16, 0)[0], clustered(3000, 16, 1)[0]
    options = {
        "k": 5,
        "engine": "learned",
        "recall": 0.95,
        "train_steps": 50,
        "partition_rows": 2500,
    }
    np.save(living.folder / "0.npy", rows[:6000])
    living.build(**options)
    changes = []
    for day in range(1, 11):
        np.save(living.folder / f"{day}.npy", rows[5900 + 100 * day :][:100] + 30 * (day == 10))
        changes.append((built := living.build(**options))["change"])
        assert built["segments"] <= 8
    assert {change["kind"] for change in changes} >= {"update", "merge"}
    assert all(bool(c["reason"]) == (c["kind"] != "update") for c in changes)
    rows = np.vstack([rows[:6900], rows[6900:7000] + 30])
    queries[:500] += 30
    found = jobs.neighbors(living.index, queries)["neighbor"].to_numpy().reshape(-1, 5)
    truth = oracle.nearest(rows, queries, 5)[1]
    assert min(oracle.recall(found, truth), oracle.recall(found[:500], truth[:500])) >= 0.95


def test_a_segment_larger_than_a_partition_is_reached_by_the_router(living, jobs, monkeypatch):
    monkeypatch.setattr("lknn.index.merging.MOST_SLOWDOWN", 99)
    options = {"engine": "learned", "train_steps": 20, "partition_rows": 400}
    for name, rows in (("1", ROWS[:2000]), ("2", ROWS[2000:])):
        np.save(living.folder / name, rows)
        built = living.build(**options)
    assert (built["segments"], built["partitions"]) == (2, 8)
    assert list(jobs.neighbors(living.index, ROWS[2000:], threshold=1)["neighbor"]) == list(
        range(2000, 3000)
    )


@pytest.mark.parametrize("how", ["exclude", "latest", "file"])
def test_compact_leaves_no_byte_of_a_deleted_row(living, jobs, how):
    table = TABLE[:400].astype({"y": str, "key": str}).assign(kind=["u", "v"] * 200, note="")
    table[list("abcdef")] = table[list("abcdef")].astype(float)
    secret = table[:1].assign(
        a=1234.56789, key="id-secret", y="y-secret", kind="k-secret", note="n-secret"
    )
    traces = [np.float64(1234.56789).tobytes(), b"y-secret", b"k-secret", b"n-secret"]
    traces += [b"id-secret"] * (how != "latest")
    options = {"label": "y", "id": "key", "carry": "note", "scale": "none", "latest": True}
    living.write("1.csv", table)
    living.write("2.csv", secret)
    living.build(**options)
    assert all(map(living.holds, traces))
    with reading_index(str(living.index)) as pinned:
        if how == "exclude":
            options["exclude"] = jobs.file({"key": ["id-secret"]})
        elif how == "latest":
            living.write("3.csv", table[:1].assign(key="id-secret"))
        else:
            (living.folder / "2.csv").unlink()
        living.build(**options)
        assert lknn.compact(living.index)["still_read"] == [pinned.version]
    expected = jobs.neighbors(living.index, k=3)
    os.rename(living.folder, elsewhere := jobs.path())
    assert command("compact", living.index).returncode == 0
    assert not any(map(living.holds, traces))
    pd.testing.assert_frame_equal(jobs.neighbors(living.index, k=3), expected)
    assert len(os.listdir(living.index / "versions")) == 1 and elsewhere.exists()


def test_compact_removes_marked_rows_and_leaves_nothing_for_the_next_build(living, jobs):
    living.write("1.parquet", TABLE.assign(note=[f"note-{n}-" for n in range(3000)]))
    options = {"label": "y", "id": "key", "carry": "note", "cell_rows": 50}
    living.build(**options)
    options["exclude"] = jobs.file("key\n7.0\n99999\n")
    built = living.build(**options)
    assert (built["deleted"], built["excluded"]) == (1, 1) and living.holds(b"note-7-")
    assert "1 of the ids in --exclude" in built["notes"][0]
    compacted = lknn.compact(living.index)
    assert (compacted["deleted"], compacted["rows"], compacted["cells"]) == (0, 2999, 60)
    assert not living.holds(b"note-7-") and not living.build(**options)["changed"]


def test_lists_of_ids_may_be_empty_or_bare_or_among_the_training_files(living, jobs):
    living.write("1.csv", TABLE[:100])
    for content, rows in (
        ("key\n", 100),
        ("3\n4\n", 98),
        ("3.00\n", 99),
        ("why;KEY\nasked;5\n", 99),
    ):
        (listing := living.folder / "gone.csv").write_text(content)
        assert living.build(label="y", id="key", exclude=listing)["rows"] == rows
    for content, message in (
        ("", "is empty"),
        ("name\nx\n", "no column named 'key'"),
        ("k1\n", "no column named 'key'"),
    ):
        listing.write_text(content)
        with pytest.raises(lknn.InputError, match=message):
            living.build(label="y", id="key", exclude=listing)
    with pytest.raises(lknn.InputError, match="Name them with --id"):
        jobs.build([1, 2], latest=True)


@pytest.mark.parametrize("metric", ["hamming", "jaccard", "cosine", "inner_product"])
def test_new_and_missing_categories_give_a_fresh_builds_distances(living, jobs, metric):
    rng = np.random.default_rng(0)
    options = {"metric": metric, "missing": "impute", "scale": "none"}
    for name, colours in (
        ("2.csv", ["red", "green", None]),
        ("1.csv", ["red", None]),
        ("3.csv", ["blue"]),
    ):
        count = 200 if name == "2.csv" else 12
        living.write(name, {"n": rng.integers(0, 3, count), "colour": rng.choice(colours, count)})
        living.build(**options)
        fresh = jobs.build(living.folder, **options)
        pd.testing.assert_frame_equal(
            jobs.neighbors(living.index, k=150), jobs.neighbors(fresh, k=150)
        )
