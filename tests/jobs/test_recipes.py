"""The guide's recipes run as they are written."""

import itertools
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine

from tests.jobs.harness import command

GUIDE = (Path(__file__).parents[2] / "docs" / "guide.md").read_text()
# These are model-written.
COMPLAINTS = {
    "billing": ["I was charged twice for {}", "Please refund {}", "The invoice for {} is wrong"],
    "shipping": ["{} has not arrived", "Where is the parcel with {}?", "The courier lost {}"],
    "repairs": ["{} will not switch on", "{} broke after a week", "Can you fix {}?"],
}
THINGS = ["lamp", "kettle", "radio", "drill", "fan", "toaster", "heater", "clock", "mixer", "iron"]


def recipe(heading):
    return re.search(rf"### {heading}\n.*?```\w+\n(.*?)```", GUIDE, re.DOTALL)[1]


def test_triage(tmp_path):
    tickets = pd.DataFrame(
        {"text": form.format(f"{word} {thing}"), "team": team}
        for team, forms in COMPLAINTS.items()
        for form, word, thing in itertools.product(forms, ("my", "the new"), THINGS)
    ).sample(frac=1, random_state=0)
    tickets[20:].to_csv(tmp_path / "solved.csv", index=False)
    new = [*tickets["text"][:20], "Who won the chess final in Lisbon?"]
    pd.DataFrame({"text": new}).to_csv(tmp_path / "new.csv", index=False)
    # The model's libraries start threads and take memory, which other tests would count.
    script = f"{recipe('Triage texts')}\nrouted.to_parquet('routed.parquet')\nprint(len(by_hand))"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    if "couldn't connect to" in done.stderr:
        pytest.skip("the model cannot be downloaded")
    assert done.returncode == 0, done.stderr
    routed = pd.read_parquet(tmp_path / "routed.parquet")
    assert routed["status"][20] == "far"
    assert (routed["prediction"][:20].to_numpy() == tickets["team"][:20].to_numpy()).sum() >= 18
    assert int(done.stdout) == (routed["status"] != "ok").sum()
    assert routed["neighbor_1_text"].isin(tickets["text"]).all()


def test_a_rare_class(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("screened", "patients"):
        is_rare = rng.random(3000) < 0.02
        rows = pd.DataFrame(rng.normal(size=(3000, 3)) + 1.8 * is_rare[:, None]).add_prefix("x")
        rows.assign(finding=np.where(is_rare, "yes", "no")).to_csv(
            tmp_path / f"{name}.csv", index=False
        )
    for line in recipe("Find a rare class").splitlines():
        done = command(*shlex.split(line)[1:], cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "findings/report.json").read_text())["balanced_accuracy"] > 0.88
    assert {"x0", "finding", "proba_yes"} <= set(pd.read_csv(tmp_path / "findings/patients.csv"))


def test_cleaning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = load_wine(as_frame=True).frame.rename(columns={"target": "species"})
    rows.loc[10, "species"] = 2
    pd.concat([rows, rows[100:103]]).to_csv("labelled.csv", index=False)
    exec(recipe("Clean a training set"), made := {})
    assert 10 in made["to_review"].index
    assert len(made["to_review"]) < 4
    assert sorted({*made["clean"].index, *made["to_review"].index}) == list(range(len(rows)))
