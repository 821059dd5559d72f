"""What 0.1.0 stored stays as it was. It wrote all of tests/stored: never make that again.

Each folder in format-1-kinds has an index, with what 0.1.0 found in it. In format-1-jobs, under
/tmp/example, `index` is of train.csv by cosine with k = 3, `results` holds the
neighbours of `incoming`, and `watched` is the output of a run that watched `incoming`.
"""

import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import pytest

import lknn
from lknn import paths, pipeline
from lknn.config import BuildOptions, PredictOptions
from lknn.index.encoder import Encoder
from lknn.io import find_files
from lknn.learned.calibration import Calibration
from lknn.learned.router import Router
from lknn.options import option
from lknn.runtime.job import Hooks
from lknn.store import migrations
from lknn.store.codec import load
from lknn.store.dataset import Vocabulary
from lknn.store.groups import digest, write_group
from lknn.store.versions import open_index
from tests.jobs.harness import features, snapshot

STORED = Path(__file__).parents[1] / "stored"
WRITTEN = 1_700_000_000  # the inputs' time of writing, which git does not keep


@pytest.fixture
def old(jobs):
    shutil.copytree(STORED / "format-1-jobs", folder := jobs.path())
    for file in [folder / "train.csv", *(folder / "incoming").rglob("*.csv")]:
        os.utime(file, (WRITTEN, WRITTEN))
    return folder


def test_an_index_keeps_its_own_columns_and_scaling(jobs, old):
    described = lknn.info(old / "index")
    assert (list(features(described)), described["scale"]) == (["a", "b", "c", "Id"], "zscore")
    assert described["format"] == 1
    table = jobs.neighbors(old / "index", old / "incoming/b.csv")
    pd.testing.assert_frame_equal(table, pd.read_csv(old / "results/b.csv"))
    predicted = jobs.predict(old / "index", old / "incoming/b.csv")[0]["prediction"]
    assert list(predicted) == list(pd.read_csv(old / "watched/b.csv")["prediction"])


def test_an_upgrade_alone_rebuilds_nothing(old, monkeypatch):
    as_then = replace(find_files([str(old / "train.csv")])[0], location="/tmp/example/train.csv")
    options = BuildOptions(label="y", metric=("cosine",), k=3)
    keys = migrations.released_keys([[as_then], [], []], options)
    assert keys == open_index(str(old / "index")).keys

    def build():
        return lknn.build(old / "train.csv", old / "index", label="y", metric="cosine", k=3)

    monkeypatch.setattr(migrations, "released_keys", lambda *_: keys)  # the folder has moved
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "last_touched", lambda file: WRITTEN)
        assert not build()["changed"]
    monkeypatch.setattr(migrations, "last_touched", lambda file: 2**40)
    rebuilt = build()
    assert (rebuilt["changed"], rebuilt["id"], rebuilt["scale"]) == (True, "Id", "none")


def test_an_output_folder_still_knows_whose_its_results_are(old):
    shutil.copy(old / "train.csv", old / "b.csv")
    with pytest.raises(lknn.InputError, match=r"holds the result of .*incoming/b\.csv"):
        lknn.neighbors(old / "index", old / "b.csv", old / "results")
    assert lknn.neighbors(old / "index", old / "incoming", old / "results")["rows"] == 13


def test_a_watched_folder_answers_only_what_has_changed(old):
    def run():
        places = (str(old / name) for name in ("index", "incoming", "watched"))
        files = pipeline.classify_new_files(*places, PredictOptions(), 0, Hooks()).files
        return [Path(file["input"]).name for file in files]

    history = old / "watched/.lknn/history.json"
    history.write_text(history.read_text().replace("/tmp/example/incoming", f"{old}/gone"))
    assert run() == []
    (file := old / "incoming/b.csv").chmod(0o600)
    assert run() == []
    file.write_text(file.read_text().replace("40\n", "49\n"))
    os.utime(file, (WRITTEN, WRITTEN))
    assert [run(), run()] == [["b.csv"], []]
    assert json.loads((old / "watched/report.json").read_text())["rows"] == 13


@pytest.mark.parametrize("kind", ["bits", "hamming-bits", "bytes", "gated", "regressor"])
def test_each_kind_of_index_gives_its_old_answers_and_is_not_written_to(jobs, kind, monkeypatch):
    shutil.copytree(STORED / "format-1-kinds" / kind, folder := jobs.path())
    expected, before = json.loads((folder / "expected.json").read_text()), snapshot(folder)
    index, (queries,) = folder / "index", folder.glob("queries.*")
    write_whole = paths.write_whole

    def read_only(location, *arguments, **keywords):
        # Root can write anywhere, so the folder's permissions would show nothing.
        if location.startswith(str(index)):
            raise PermissionError(location)
        return write_whole(location, *arguments, **keywords)

    monkeypatch.setattr(paths, "write_whole", read_only)
    lknn.verify(index)
    described = lknn.info(index)
    if router := described["router"]:
        assert (router.pop("network"), router.pop("network_saved")) == (True, None)
    assert {key: described[key] for key in expected["info"]} == expected["info"] | {
        "path": str(index)
    }
    report = lknn.neighbors(index, queries, jobs.path())
    table, earlier = report.to_pandas(), pd.DataFrame(expected["neighbors"])
    if kind == "gated":  # The check may widen the search further than that of 0.1.0 did.
        assert (table["distance"] <= earlier["distance"]).all()
        assert report["engine"] == "learned" and report["scanned_per_query"] < 60
    else:
        pd.testing.assert_frame_equal(table, earlier, check_dtype=False)
    if "prediction" in expected:
        predicted = jobs.predict(index, queries)[0]["prediction"]
        assert list(predicted) == pytest.approx(expected["prediction"])
    assert snapshot(folder) == before


def test_a_new_version_shares_the_rows_of_one_in_format_1(jobs, old, monkeypatch):
    keys = open_index(str(old / "index")).keys
    monkeypatch.setattr(migrations, "released_keys", lambda *_: replace(keys, router="", whole=""))
    monkeypatch.setattr(migrations, "last_touched", lambda file: WRITTEN)
    built = lknn.build(old / "train.csv", old / "index", label="y", metric="cosine", k=2)
    assert (built["format"], "trees" in built["stages"]) == (2, False)
    table = jobs.neighbors(old / "index", old / "incoming/b.csv", k=3)
    pd.testing.assert_frame_equal(table, pd.read_csv(old / "results/b.csv"))


def test_an_index_in_format_1_is_added_to_and_deleted_from(jobs, old, monkeypatch):
    """The sample's manifest is pointed at its copy of the training file."""
    options, (file,) = (
        {"label": "y", "metric": ("cosine",), "k": 3},
        (old / "index/versions").iterdir(),
    )
    manifest = (document := json.loads(file.read_text()))["manifest"]
    manifest["sources"][0]["location"] = training = str(old / "train.csv")
    manifest["keys"] = vars(
        migrations.released_keys([find_files([training]), [], []], BuildOptions(**options))
    )
    file.write_text(json.dumps(document | {"sha256": digest(manifest)}))
    monkeypatch.setattr(migrations, "last_touched", lambda file: WRITTEN)
    before, expected = lknn.info(old / "index"), pd.read_csv(old / "results/b.csv")
    pd.read_csv(old / "incoming/b.csv")[:1].assign(y="new").to_csv(
        added := old / "new.csv", index=False
    )

    built = lknn.build([added, training], old / "index", **options)
    assert (built["format"], built["change"]["added"]) == (2, 1)
    assert (built["fitted_version"], built["features"]) == (before["version"], before["features"])
    table = jobs.neighbors(old / "index", old / "incoming/b.csv")
    assert list(table["neighbor"][:3]) == [0, *(expected["neighbor"][:2] + 1)]
    assert lknn.build(training, old / "index", **options)["change"]["deleted"] == 1
    lknn.compact(old / "index")
    pd.testing.assert_frame_equal(jobs.neighbors(old / "index", old / "incoming/b.csv"), expected)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda manifest: manifest.update(tenants=["a"]), "tenants"),
        (lambda manifest: manifest["schema"].update(weight="w"), "schema.weight"),
        (lambda manifest: manifest["layout"].update(storage="tiered"), "layout.storage"),
        (lambda manifest: manifest["layout"]["partitions"][0].update(tags="x"), "0.tags"),
        (lambda manifest: manifest["layout"]["payload"].append("year"), "layout.payload"),
        (lambda manifest: manifest["keys"].pop("rows"), "keys"),
        (lambda manifest: manifest["defaults"]["reading"].update(input_format="orc"), "format"),
    ],
)
def test_an_index_with_anything_unknown_is_refused_by_name(jobs, change, named):
    (file,) = ((index := jobs.build([1, 2, 3])) / "versions").iterdir()
    change((document := json.loads(file.read_text()))["manifest"])
    file.write_text(json.dumps(document | {"sha256": digest(document["manifest"])}))
    with pytest.raises(lknn.InputError, match=f"does not understand, at '.*{named}.*Upgrade lknn"):
        lknn.info(index)


@pytest.mark.parametrize("kind", [Encoder, Router, Calibration, Vocabulary])
def test_each_stored_part_is_checked_too(kind, tmp_path):
    write_group(str(tmp_path), {}, {"unknown": 1})
    with pytest.raises(lknn.InputError, match="does not understand"):
        load(str(tmp_path), kind)


def test_a_later_release_with_a_new_option_rebuilds_nothing(jobs, monkeypatch):
    @dataclass(frozen=True)
    class Later(BuildOptions):
        added: int = option("Index", "N", "An option that this release lacks.", default=1)

    file, index = jobs.file([1, 2, 3]), jobs.path()
    lknn.build(file, index, k=1)
    for module in ("pipeline.building", "pipeline.steps", "runtime.job"):
        monkeypatch.setattr(f"lknn.{module}.VERSION", "9.9")
    assert not pipeline.build([str(file)], str(index), Later(k=1), Hooks())["changed"]
    assert (
        "trees" in pipeline.build([str(file)], str(index), Later(k=1, added=2), Hooks())["stages"]
    )
