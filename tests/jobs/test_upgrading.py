"""What 0.1.0 stored stays as it was. It wrote tests/stored/format-1-jobs: never make that again.

There, under /tmp/example, `index` is of train.csv by cosine with k = 3, `results` holds the
neighbours of `incoming`, and `watched` is the output of a run that watched `incoming`.
"""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import lknn
from lknn import pipeline
from lknn.config import BuildOptions, PredictOptions
from lknn.formats import find_files
from lknn.runtime.job import Hooks
from lknn.store import migrations
from lknn.store.versions import open_index
from tests.jobs.harness import features

WRITTEN = 1_700_000_000  # the inputs' time of writing, which git does not keep


@pytest.fixture
def old(jobs):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1-jobs", folder := jobs.path())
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
