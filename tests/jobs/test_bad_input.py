"""Bad input is named, and nothing that was there before is lost."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lknn
from lknn.cli.summaries import _answers
from lknn.store.versions import writing_index
from tests.jobs.harness import snapshot
from tests.samples import clustered

GOOD = "a,b,y\n" + "".join(f"{n},{n % 7},{'pq'[n % 2]}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (GOOD, {"label": "why"}, "why"),
        (GOOD + "1,nan,p\n", {}, r"data row 40 .*column 'b' is empty or NaN"),
        (GOOD + "1,1e200,p\n", {}, "past the limit"),
        (GOOD + "1,2,\n", {}, r"the label 'y' is empty.\nUse --missing drop"),
        ("", {}, "empty"),
        ("a,b,y\n", {}, "no (data )?rows"),
        (GOOD, {"k": 41}, "k is 41"),
        (GOOD, {"k": 0}, "-k is 0"),
        (GOOD, {"engine": "fast"}, "--engine 'fast'.*'kdtree'"),
        (GOOD, {"metric": "taxi"}, "Unknown metric 'taxi'"),
        (GOOD, {"recall": 1.2}, "--recall is 1.2"),
        (GOOD, {"pca": 3}, "more components than the 2 columns"),
        (GOOD, {"pca": 1, "metric": "hamming"}, "Leave out --scale and --pca"),
        (GOOD, {"target": "a"}, "--label or --target, not both"),
        (GOOD, {"p": 3}, "--metric minkowski"),
        (GOOD, {"memory": "10MB"}, "Raise --memory"),
        (GOOD, {"memory": "lots"}, "not a size"),
        (GOOD, {"wieghts": "distance"}, "Did you mean 'weights'"),
    ],
)
def test_a_bad_build_leaves_the_index_as_it_was(jobs, text, options, message):
    index, fresh = jobs.build(GOOD, label="y"), jobs.path()
    before = snapshot(index)
    for folder in (index, fresh):
        with pytest.raises(lknn.InputError, match=message):
            lknn.build(jobs.file(text), folder, **{"label": "y", **options})
    assert snapshot(index) == before
    assert not fresh.exists()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a\n1\n", {}, "'b'"),
        ("a,b\n1,inf\n", {}, "column 'b' is infinite"),
        ("a,b\n1,2\n3\n", {}, "line 3"),
        ("", {}, "empty"),
        (GOOD, {"k": 99}, "k is 99"),
        (GOOD, {"format": "xml"}, "--format"),
        (GOOD, {"recall": 0.9, "threshold": 0.1}, "not both"),
    ],
)
def test_a_bad_prediction_leaves_the_results_as_they_were(jobs, text, options, message):
    index, queries, out = jobs.build(GOOD, label="y"), jobs.file(GOOD), jobs.path()
    lknn.predict(index, queries, out)
    before = snapshot(out)
    queries.write_text(text)
    with pytest.raises(lknn.InputError, match=message):
        lknn.predict(index, queries, out, **options)
    changed = {Path(name).name for name, _ in snapshot(out).items() ^ before.items()}
    # Bad options start no run. A run whose input fails says so in its report.
    assert changed == (set() if options else {"report.json", "report.html", "written.json"})


def test_a_wrong_width_a_missing_file_and_a_plain_index(jobs):
    index = jobs.build(np.zeros((5, 3)))
    with pytest.raises(lknn.InputError, match=r"\.npy.*4.*3"):
        jobs.neighbors(index, np.zeros((2, 4)))
    with pytest.raises(lknn.InputError, match=r"absent\.npy"):
        jobs.neighbors(index, jobs.folder / "absent.npy")
    with pytest.raises(lknn.InputError, match="nothing to predict"):
        jobs.predict(index, np.zeros((2, 3)))
    with pytest.raises(lknn.InputError, match="not an lknn index"):
        lknn.info(jobs.folder)


def test_one_bad_file_does_not_stop_the_others(jobs):
    files = [jobs.file(text) for text in (GOOD, GOOD + "1,nan,p\n", GOOD + "1,2,3,4\n", GOOD)]
    with pytest.raises(lknn.FilesFailedError, match="2 of 4 files failed") as failure:
        lknn.predict(jobs.build(GOOD, label="y"), files, out := jobs.path())
    assert [file["rows"] for file in failure.value.report["files"]] == [40, 0, 0, 40]
    assert "80 from 2 file(s)" in _answers(failure.value.report, str(out))["Rows"]
    assert sorted(path.name for path in out.glob("*.csv")) == [files[0].name, files[3].name]
    assert files[1].name in json.loads((out / "report.json").read_text())["files"][1]["error"]


def test_a_users_own_files_are_never_overwritten(jobs):
    index, queries = jobs.build(GOOD, label="y"), jobs.file(GOOD)
    (theirs := jobs.path()).mkdir()
    (theirs / queries.name).write_text("mine")
    before = snapshot(jobs.folder)
    with pytest.raises(lknn.InputError, match="not written by lknn"):
        lknn.predict(index, queries, theirs)
    with pytest.raises(lknn.InputError):
        lknn.predict(index, queries, jobs.folder)
    with pytest.raises(lknn.InputError, match="not an lknn index"):
        lknn.build(queries, theirs, label="y")
    assert snapshot(jobs.folder) == before


def test_a_result_that_the_user_has_edited_is_not_replaced(jobs):
    index, queries, out = jobs.build(GOOD, label="y"), jobs.file(GOOD), jobs.path()
    for _ in range(2):
        lknn.predict(index, queries, out)
    (out / queries.name).write_text("my corrections")
    with pytest.raises(lknn.InputError, match="changed since lknn wrote it"):
        lknn.predict(index, queries, out)
    with pytest.raises(lknn.InputError, match="Cannot write to"):
        lknn.predict(index, queries, queries / "below")


@pytest.mark.parametrize("damage", ["delete", "flip"])
def test_case_22_damage_to_any_file_is_named(jobs, damage):
    rows = clustered(300, 4, 0)[0]
    index = jobs.build(rows, engine="learned", train_steps=5, partition_rows=200)
    files = [path for path in index.rglob("*") if path.is_file() and path.name != "lock"]
    chunks = [path for path in files if "c" in path.parts]
    assert len(chunks) > 20
    for path in chunks + [
        p for p in files if "versions" in p.parts or p.parent.parent.parent.name == "parts"
    ]:
        content = path.read_bytes()
        middle = len(content) // 2
        path.unlink()
        if damage == "flip":
            path.write_bytes(
                content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
            )
        with pytest.raises(lknn.DamagedStoreError, match=str(path)):
            lknn.verify(index)
        path.write_bytes(content)
    lknn.verify(index)

    shutil.copytree(index, copy := jobs.path())
    (chunk := next(copy.glob("parts/trees/*/values/c/0/0"))).unlink()
    with pytest.raises(lknn.DamagedStoreError, match=str(chunk)):
        jobs.neighbors(copy, rows)


@pytest.mark.parametrize("victim", ["parts/trees/*/values/c/0/0", "lknn-index.json", "versions/*"])
def test_building_again_mends_a_damaged_index(jobs, victim):
    file = jobs.file(GOOD)
    index = jobs.build(file, label="y")
    next(index.glob(victim)).write_bytes(b"")
    lknn.build(file, index, label="y", k=1)
    assert jobs.predict(index, file)[1]["accuracy"] == 1


def test_a_newer_format_is_refused(jobs):
    index = jobs.build(GOOD, label="y")
    pointer = json.loads((index / "lknn-index.json").read_text())
    (index / "lknn-index.json").write_text(json.dumps(pointer | {"format": 3}))
    before = snapshot(index)
    for attempt in (
        lambda: lknn.info(index),
        lambda: lknn.build(jobs.file(GOOD), index, label="y"),
    ):
        with pytest.raises(lknn.InputError, match=r"format 3.*Upgrade lknn"):
            attempt()
    assert snapshot(index) == before


def test_a_second_build_into_one_index_is_refused(jobs):
    index = jobs.build(GOOD, label="y")
    with writing_index(str(index)), pytest.raises(lknn.InputError, match="Another lknn job"):
        lknn.build(jobs.file(GOOD), index, label="y")
    lknn.verify(index)
