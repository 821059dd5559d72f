"""Files from R, pandas, Spark and instruments, where one program's habits meet another's."""

import uuid
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import lknn
from lknn.cli.commands import app


def parquet(path, **columns):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def predictions(jobs, index, queries, **options):
    return list(jobs.predict(index, queries, **options)[0]["prediction"])


def test_a_decimal_mark_is_inherited_only_by_files_saved_the_same_way(jobs):
    index = jobs.build("x;c\n1,125;a\n1000;b\n", label="c", decimal=",")
    assert predictions(jobs, index, "x;c\n1,250;a\n1.250;b\n") == ["a", "b"]
    assert predictions(jobs, index, "x,c\n1.250,a\n") == ["a"]
    assert predictions(jobs, index, "x,c\n1.250,b\n", decimal=",") == ["b"]
    tabs = jobs.file("x\tc\n1.250\tb\n")
    index = jobs.build("x;c\n1,125;a\n1000;b\n", label="c", decimal=",", validate=tabs)
    assert lknn.info(index)["validation"]["score"] == 1


@pytest.mark.parametrize(("typed", "respelled"), [("True False", "TRUE FALSE"), ("1 0", "1.0 0.0")])
def test_training_files_that_spell_a_class_differently_share_it(jobs, typed, respelled):
    files = [
        jobs.file(f"x,c\n{x},{names.split()[0]}\n{x + 10},{names.split()[1]}\n")
        for x, names in enumerate((typed, respelled))
    ]
    index = jobs.path()
    assert lknn.build(files, index, label="c", k=2)["classes"] == 2
    for file in files:
        table, report = jobs.predict(index, file)
        assert (report["accuracy"], list(table["confidence"])) == (1, [1, 1])


def test_spellings_that_one_file_tells_apart_stay_apart(jobs, monkeypatch):
    monkeypatch.setattr("lknn.stages.ingest.rows.block_rows", lambda schema: 1)
    files = [
        jobs.file("x,c\n0,1\n10,1.0\n"),
        jobs.file("x,c\n20,1.1\n"),
        jobs.file("x,c\n30,1.10\n"),
    ]
    for some, expected in ((files, "1 1.0 1.1 1.10"), (files[1:], "1.1 1.1 1.1 1.10")):
        lknn.build(some, index := jobs.path(), label="c", k=1)
        assert predictions(jobs, index, "x\n0\n10\n20\n30\n") == expected.split()


def test_rs_row_names_and_missing_labels(jobs):
    file = jobs.file('"","x","c"\n"s1",1,"a"\n"s2",8,NA\n')
    with pytest.raises(lknn.InputError, match=r"--id is empty.*'Unnamed: 0'"):
        jobs.build(file, label="c", id="")
    index = jobs.build(file, label="c", id="Unnamed: 0", missing="drop")
    assert list(jobs.predict(index, file)[0]["Unnamed: 0"]) == ["s1", "s2"]
    saved_twice = jobs.build(",Unnamed: 0,x\n0,s1,1\n1,s2,8\n", id="Unnamed: 0")
    assert list(jobs.neighbors(saved_twice, "x\n7\n")["neighbor_id"]) == ["s2"]


def test_the_report_counts_categories_that_no_training_row_has(jobs):
    index = jobs.build("x,f,c\n1,Red,a\n1,Blue,b\n", label="c", missing="impute")
    assert jobs.predict(index, "x,f\n1,Red\n1,\n")[1]["notes"] == []
    (note,) = jobs.predict(index, "x,f\n1,RED\n1,Blue\n1,RED\n")[1]["notes"]
    assert note.startswith("2 rows have a value of 'f' that no training row has, such as 'RED'")


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        (pa.array([Decimal(2), Decimal("1.5")], pa.decimal128(4, 2)), "1.50"),
        (pa.array([Decimal(2), Decimal(10)], pa.decimal128(38, 10)), "10"),
        (pa.array([0.2, 0.1], pa.float32()), "0.1"),
        (pa.array([float("nan"), 4006381333931.0]), "4006381333931"),
    ],
)
def test_a_stored_number_is_the_category_that_its_text_is(jobs, stored, typed):
    file = parquet(jobs.path(".parquet"), f=stored, c=["a", "b"])
    index = jobs.build(file, label="c", categories="f", missing="impute")
    assert list(jobs.neighbors(index, f"f\n{typed}\n").loc[0, ["neighbor", "distance"]]) == [1, 0]


def test_a_spark_folder_with_an_empty_part(jobs):
    folder, index = jobs.path(), jobs.path()
    empty = parquet(folder / "part-0.parquet", x=pa.array([], "f8"), c=pa.array([], "string"))
    parquet(folder / "part-1.parquet", x=[1.0, 9.0], c=["a", "b"])
    assert lknn.build(folder, index, label="c", k=1)["rows"] == 2
    for form in ("csv", "parquet", "zarr"):
        report = lknn.predict(index, folder, jobs.path(), format=form)
        assert [file["rows"] for file in report["files"]] == [0, 2]
        assert list(report.to_pandas()["prediction"]) == ["a", "b"]
        assert report.to_pandas()["confidence"].dtype != object
    with pytest.raises(lknn.InputError, match="no column named 'x'"):
        lknn.predict(index, [empty, jobs.file("y,z\n1,2\n")], jobs.path())
    assert pd.read_parquet(lknn.predict(index, folder, jobs.path())["files"][0]["output"]).empty
    for job in (lambda: jobs.build(empty, label="c"), lambda: jobs.predict(index, empty)):
        with pytest.raises(lknn.InputError, match="no data rows"):
            job()


def test_a_delta_table_is_not_read_as_its_files(jobs):
    part = parquet(jobs.path() / "part-0.parquet", x=[1.0, 9.0])
    (part.parent / "_delta_log").mkdir()
    with pytest.raises(lknn.InputError, match="Delta Lake table"):
        lknn.build(part.parent, jobs.path(), k=1)
    assert lknn.build(f"{part.parent}/*.parquet", jobs.path(), k=1)["rows"] == 2


def test_uuids(jobs):
    keys = [uuid.UUID(int=2**128 - n) for n in (1, 2)]
    raw = pa.array([key.bytes for key in keys], pa.binary(16))
    typed = parquet(jobs.path(".parquet"), x=[1, 9], key=raw.cast(pa.uuid()))
    assert list(jobs.neighbors(jobs.build(typed, id="key"), "x\n8\n")["neighbor_id"]) == [
        str(keys[1])
    ]
    with pytest.raises(lknn.InputError, match="column 'key' holds bytes"):
        jobs.build(parquet(jobs.path(".parquet"), x=[1, 9], key=raw), id="key")


def test_a_repeated_list_option_adds_up(jobs, monkeypatch):
    monkeypatch.setattr("lknn.runtime.progress.log.propagate", True)  # the command turns it off
    file, index = jobs.file("a,b,c,x\n1,2,3,4\n"), jobs.path()
    line = f"build {file} --index {index} -k 1 --ignore a,b --ignore c"
    assert CliRunner().invoke(app, line).exit_code == 0
    assert [column["name"] for column in lknn.info(index)["features"]] == ["x"]


def test_an_accent_stored_apart_is_the_same_class_and_other_likenesses_are_noted(jobs):
    file = jobs.file("x,f,c\n0,Red,caf\u00e9\n1,red,cafe\u0301\n")
    built = lknn.build(file, index := jobs.path(), label="c", k=2)
    assert (built["classes"], jobs.predict(index, file)[1]["accuracy"]) == (1, 1)
    assert "has both 'Red' and 'red'" in built["notes"][0]
