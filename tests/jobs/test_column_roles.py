"""Only measurements become features, and one error says how to settle all the other columns."""

import shlex

import numpy as np
import pandas as pd
import polars
import pytest
from typer.testing import CliRunner

import lknn
from lknn.cli.commands import app
from lknn.stages.ingest import file_parts
from tests.forms import in_form
from tests.jobs.harness import command, features

RANDOM = np.random.default_rng(0)
NOISE = pd.DataFrame(RANDOM.standard_normal((3000, 2)), columns=["a", "b"])
SORTED = NOISE.assign(y=np.repeat(list("pqr"), 1000))
NUMBERED = np.arange(1, 3001)


def columns(jobs, data, **options):
    built = lknn.build(data, jobs.path(), **{"label": "y", "k": 1, **options})
    return list(features(built)), built["id"]


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl", "xlsx", "pandas", "polars"])
def test_a_numbered_id_does_not_leak_the_order_of_the_classes(jobs, form):
    data = jobs.given(form, SORTED.assign(Id=NUMBERED))
    report = lknn.tune(data, jobs.path(), label="y", folds=2, max_k=5)
    assert 0.3 < report["best"]["score"] < 0.38
    assert "'Id' names the rows" in report["notes"][0]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("PassengerId", NUMBERED[::-1]),
        ("id_client", NUMBERED * 7919 % 100_003),
        ("tweet id", 2**60 + NUMBERED),
        ("ID", NUMBERED.astype(float)),
        ("customerid", NUMBERED),
        ("index", NUMBERED * 3),
        ("Id", [f"{number:,}" for number in NUMBERED]),
    ],
)
def test_a_column_named_as_an_id_is_the_id(jobs, name, values):
    assert columns(jobs, jobs.file(SORTED.assign(**{name: values}))) == (["a", "b"], name)


def test_a_second_id_is_no_feature_either(jobs):
    file = jobs.file(SORTED.assign(user_id=NUMBERED + 9, id=NUMBERED))
    assert columns(jobs, file) == (["a", "b"], "id")
    assert columns(jobs, file, id="user_id") == (["a", "b"], "user_id")
    assert columns(jobs, file, numbers="user_id") == (["a", "b", "user_id"], "id")


def test_measurements_that_resemble_ids_stay_features(jobs):
    table = SORTED.assign(
        paid=NUMBERED * 97 % 100_003, price=RANDOM.integers(1, 6000, 3000), inner_id=NOISE["a"] + 3
    )
    assert columns(jobs, jobs.file(table)) == (["a", "b", "paid", "price", "inner_id"], None)
    assert columns(jobs, jobs.file({"x": NUMBERED, "y": NUMBERED % 2})) == (["x"], None)


@pytest.mark.parametrize("form", ["csv", "pandas"])
@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("n", RANDOM.permutation(NUMBERED), r"'n' is a running number \(1 to 3000\)"),
        ("n", RANDOM.permutation(6000)[:3000], "'n' is a running number"),
        ("No", NUMBERED % 1000, "'No' is a running number"),
        ("sku", [f"{n % 5:03}" for n in NUMBERED], "'sku' looks like codes"),
        ("store_id", NUMBERED % 40, "'store_id' is named as an id, but its numbers repeat"),
        ("zip", [f"{2000 + n % 50:05}" for n in NUMBERED], "'zip' looks like codes"),
    ],
)
def test_an_ambiguous_number_is_named_and_can_be_settled(jobs, form, name, values, message):
    data = jobs.given(form, SORTED.assign(**{name: values}))
    with pytest.raises(lknn.InputError, match=message):
        columns(jobs, data)
    assert columns(jobs, data, numbers=name) == (["a", "b", name], None)


def test_a_running_number_in_a_file_with_no_header(jobs):
    rows = "".join(f"{n},{n * 37 % 11 / 4},{n // 20}\n" for n in range(40))
    with pytest.raises(lknn.InputError, match="'column1' is a running number"):
        columns(jobs, jobs.file(rows), label="column3")


@pytest.mark.parametrize("ids", [RANDOM.permutation(3000) * 3, pd.RangeIndex(5, 3005)])
@pytest.mark.parametrize("form", ["parquet", "pandas", "dask"])
def test_a_stored_index_is_no_feature_and_can_be_the_id(jobs, form, ids):
    frame = SORTED.set_axis(pd.Index(ids, name="player"))
    frame.to_parquet(file := jobs.path(".parquet"))
    data = file if form == "parquet" else in_form(form, frame, file)
    assert columns(jobs, data) == (["a", "b"], None)
    lknn.build(data, index := jobs.path(), label="y", id="player", k=1)
    table = lknn.neighbors(index, data, jobs.path()).to_pandas()
    assert list(table["player"]) == list(table["neighbor_id"]) == list(ids)


@pytest.mark.parametrize("make", [pd.DataFrame, polars.DataFrame])
def test_the_column_that_the_labels_were_taken_from_is_no_feature(jobs, make):
    frame = make({"a": NOISE["a"].to_numpy(), "y": NUMBERED % 2})
    assert columns(jobs, frame, label=frame["y"].to_numpy()) == (["a"], None)


@pytest.mark.parametrize(
    "twice", ["--target a --target b", "-k 3 -k=3", "--header --no-header", "--index other"]
)
def test_a_single_option_given_twice_is_an_error(jobs, twice):
    result = CliRunner().invoke(app, f"build {jobs.file(NOISE)} --index {jobs.path()} {twice}")
    assert result.exit_code == 2
    assert "is given twice" in result.output


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet", "arrow"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_kind_follows_from_all_the_rows(jobs, form, order):
    values = ["<0.1"] * 10_500 + [f"{value:.3f}" for value in RANDOM.uniform(1, 9, 2000)]
    data = jobs.given(form, {"lead": values[::order], "y": 1})
    with pytest.raises(lknn.InputError, match=r"'lead' holds numbers, but '<0\.1'"):
        columns(jobs, data)


def test_a_stray_word_in_a_file_that_is_read_in_sections_gets_its_own_line(jobs, monkeypatch):
    monkeypatch.setattr(file_parts, "PART_BYTES", 20_000)
    table = SORTED.astype({"a": object})
    table.loc[2500, "a"] = "n.d."
    with pytest.raises(lknn.InputError, match=r"'n\.d\.' at line 2502"):
        columns(jobs, jobs.file(table))


@pytest.mark.parametrize("order", [1, -1])
def test_a_column_that_only_some_training_files_have_is_not_dropped(jobs, order):
    files = [jobs.file(SORTED), jobs.file(SORTED.assign(c=1.5))][::order]
    with pytest.raises(lknn.InputError, match="'c' is in other training files, but not in"):
        columns(jobs, files)
    assert columns(jobs, files, ignore="c") == (["a", "b"], None)


def test_a_categorical_of_numbers_is_a_category(jobs):
    frame = SORTED.assign(zone=pd.Categorical(NUMBERED % 3))
    for form in ("parquet", "pandas"):
        assert features(lknn.build(jobs.given(form, frame), jobs.path(), label="y")) == {
            "a": "number",
            "b": "number",
            "zone": "category",
        }


MESSY = SORTED[::10].assign(
    customer=[f"C{n:04}" for n in range(300)],
    **{"notes, if any": [f"rang on day {n} about the bill again" for n in range(300)]},
    b=NOISE["b"].mask(NUMBERED % 100 == 1),
)


def test_one_error_lists_every_problem_and_the_corrected_command_runs(tmp_path):
    MESSY.to_csv(tmp_path / "my table.csv", index=False)
    failed = command("build", "my table.csv", "--index", "ix", "--label=y", "-k", 3, cwd=tmp_path)
    assert failed.returncode == 2
    for problem in ("'customer' looks like an id", "any' looks like free text", "'b' is empty"):
        assert problem in failed.stderr
    program, *arguments = shlex.split(failed.stderr.splitlines()[-1])
    assert (program, command(*arguments, cwd=tmp_path).returncode) == ("lknn", 0)
    built = lknn.info(tmp_path / "ix")
    assert (list(features(built)), built["id"], built["k"]) == (["a", "b"], "customer", 3)


def test_the_corrected_call_runs(jobs):
    with pytest.raises(lknn.InputError, match="the data in memory: say how") as raised:
        lknn.build(MESSY, index := jobs.path(), label="y")
    eval(str(raised.value).splitlines()[-1].strip(), {"lknn": lknn, "data": MESSY})
    assert lknn.info(index)["imputed"] == 30


@pytest.mark.parametrize("form", ["pandas", "dask", "duckdb"])
@pytest.mark.parametrize(("value", "where"), [(None, "row 2500.*'a'"), ("x", "row 2500")])
def test_an_error_about_a_table_in_memory_names_no_scratch_file(jobs, form, value, where):
    frame = SORTED.astype({"a": "str"})
    index, frame.loc[2500, "a"] = jobs.build(SORTED, label="y"), value
    for job in (
        lambda data: lknn.build(data, jobs.path(), label="y"),
        lambda data: lknn.predict(index, data, jobs.path()),
    ):
        with pytest.raises(lknn.InputError, match=f"(?s)^the data in memory.*{where}") as raised:
            job(jobs.given(form, frame))
        assert "'a'" in str(raised.value)
        assert "given" not in raised.value.args[0]


@pytest.mark.parametrize(("count", "spread"), [(30_000, 9000), (400_000, 100_000)])
def test_a_measurement_whose_lowest_values_all_differ_stays_a_feature(jobs, count, spread):
    amounts = np.random.default_rng(1).normal(0, spread, count).astype(int)
    table = pd.DataFrame({"amount_no": amounts, "a": 0.5, "y": 1})
    assert columns(jobs, table, engine="kdtree") == (["amount_no", "a"], None)


def test_a_feature_that_equals_the_labels_in_some_partitions_stays(jobs):
    labels = NUMBERED % 2
    frame = NOISE.assign(test=np.where(NUMBERED < 9, 1 - labels, labels))
    assert columns(jobs, jobs.given("dask", frame), label=labels)[0] == ["a", "b", "test"]


def test_words_that_resemble_numbers_are_categories(jobs):
    rows = "x,age,role,y\n" + "1,[18-25],INF,INF\n2,[26-35],OF,P\n" * 9
    built = lknn.build(jobs.file(rows), jobs.path(), label="y")
    assert (list(features(built).values()), built["classes"]) == (
        ["number", "category", "category"],
        2,
    )


def test_two_columns_of_one_name_in_a_frame(jobs):
    with pytest.raises(lknn.InputError, match="both named 'a'"):
        columns(jobs, SORTED.set_axis(["a", "a", "y"], axis=1))
