"""No part of an input is silently left out, or read as something else."""

import json
import os
import shutil

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import lknn
from tests.jobs.harness import features

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.standard_normal((1000, 4))
REGIONS = pd.DataFrame({"x": ROWS[:, 0], "region": RANDOM.choice(["NA", "a/b", "west"], 1000)})
REGIONS["y"] = REGIONS["region"].str.upper()


def predictions(jobs, index, data, **options):
    return list(lknn.predict(index, data, jobs.path(), **options).to_pandas()["prediction"])


def nearest(jobs, index, data):
    return list(lknn.neighbors(index, data, jobs.path()).to_pandas()["neighbor"])


@pytest.mark.parametrize("form", ["arrow", "polars", "duckdb", "feather"])
def test_an_arrow_table_is_matched_by_name(jobs, form):
    training = jobs.given(form, {"a": [0, 9], "b": [9, 0], "y": ["A", "B"]})
    lknn.build(training, index := jobs.path(), label="y", k=1)
    assert predictions(jobs, index, jobs.given(form, {"b": [9, 0], "a": [0, 9]})) == ["A", "B"]


def test_a_stream_that_can_be_read_only_once_takes_labels_by_position(jobs):
    batches = pa.table({"x": ROWS[:, 0]}).to_batches(max_chunksize=70)
    stream = pa.RecordBatchReader.from_batches(batches[0].schema, iter(batches))
    lknn.build(stream, index := jobs.path(), label=np.arange(1000) % 7, k=1)
    assert predictions(jobs, index, ROWS[:, :1]) == list(np.arange(1000) % 7)


def test_folder_keys_are_columns(jobs):
    REGIONS.to_parquet(folder := jobs.folder / "run=7" / "table", partition_cols=["region"])
    built = lknn.build(folder, index := jobs.path(), label="y")
    assert features(built) == {"x": "number", "region": "category"}
    for queries in (folder, folder / "region=NA", REGIONS, jobs.file(REGIONS)):
        assert lknn.predict(index, queries, jobs.path())["accuracy"] == 1
    named_one_by_one = sorted(folder.rglob("*.parquet"))
    assert features(lknn.build(named_one_by_one, jobs.path(), label="y")) == features(built)


def test_a_folder_key_can_be_the_label(jobs):
    for value in (0, 1):
        for name, save in (("csv", np.savetxt), ("npy", np.save)):
            (folder := jobs.folder / name / f"y={value}").mkdir(parents=True)
            save(folder / f"part.{name}", ROWS[:50] + 20 * value)
    for name in ("csv", "npy"):
        lknn.build(jobs.folder / name, index := jobs.path(), label="y")
        assert list(map(int, predictions(jobs, index, ROWS[:2] + np.array([[0], [20]])))) == [0, 1]


@pytest.mark.parametrize("named", ["", "data"])
def test_an_iceberg_table_is_refused(jobs, named):
    (table := jobs.path()).joinpath("data").mkdir(parents=True)
    (table / "metadata").mkdir()
    REGIONS.to_parquet(table / "data" / "0.parquet")
    assert lknn.build(table, jobs.path(), label="y")["rows"] == 1000
    (table / "metadata" / "00001-a.metadata.json").write_text("{}")
    with pytest.raises(lknn.InputError, match="is an Iceberg table"):
        lknn.build(table / named, jobs.path(), label="y")


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


@pytest.fixture
def virtual(jobs):
    layout = h5py.VirtualLayout(ROWS.shape, ROWS.dtype)
    for name, rows in (("first.h5", slice(400)), ("second.h5", slice(400, None))):
        write_hdf5(jobs.folder / name, X=ROWS[rows])
        layout[rows] = h5py.VirtualSource(name, "X", ROWS[rows].shape)
    with h5py.File(jobs.folder / "whole.h5", "w") as file:
        file.create_virtual_dataset("X", layout)
    return jobs.folder / "whole.h5"


def test_a_virtual_dataset_follows_its_sources(jobs, virtual):
    index = jobs.build(virtual)
    assert nearest(jobs, index, ROWS) == list(range(1000))
    assert not lknn.build(virtual, index, k=1)["changed"]
    write_hdf5(jobs.folder / "first.h5", X=ROWS[:400][::-1])
    assert lknn.build(virtual, index, k=1)["changed"]
    assert nearest(jobs, index, ROWS[:1]) == [399]
    with pytest.raises(lknn.InputError, match="its rows would count twice"):
        lknn.build(f"{jobs.folder}/*.h5", index)
    (jobs.folder / "second.h5").unlink()
    with pytest.raises(lknn.InputError, match=r"its source second\.h5 is missing"):
        lknn.build(virtual, index, k=1)


@pytest.mark.parametrize("link", [h5py.SoftLink("/raw/rows"), h5py.ExternalLink("far.h5", "/rows")])
def test_an_hdf5_link_is_followed(jobs, link):
    write_hdf5(jobs.folder / "far.h5", rows=ROWS)
    file = write_hdf5(
        jobs.path(".h5"),
        **{"raw/rows": ROWS, "other": -ROWS, "X": link, "loop": h5py.SoftLink("/loop")},
    )
    assert nearest(jobs, jobs.build(file), ROWS[:5]) == [0, 1, 2, 3, 4]
    (jobs.folder / "far.h5").unlink()
    with pytest.raises(lknn.InputError, match=r"'X' is a link to .*which is missing"):
        jobs.build(write_hdf5(file, other=-ROWS, X=link))


def json_lines(jobs, rows):
    (path := jobs.path(".jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_json_key_that_first_appears_late_is_read(jobs):
    early = [{"a": n % 9 / 7, "padding": "x" * 30} for n in range(60_000)]
    late = [{"a": n % 9 / 7, "b": n % 2 * 9.5, "y": n % 2} for n in range(1000)]
    file, options = json_lines(jobs, early + late), {"label": "y", "ignore": "padding"}
    with pytest.raises(lknn.InputError, match=r"column 'b' is empty.*60,000 rows"):
        jobs.build(file, **options)
    index = jobs.build(file, **options, missing="impute")
    assert list(features(lknn.info(index))) == ["a", "b"]
    report = lknn.predict(index, file, jobs.path())
    assert (report["labelled"], report["accuracy"]) == (1000, 1)
    with pytest.raises(lknn.InputError, match="no column named 'b'"):
        lknn.predict(index, json_lines(jobs, early), jobs.path())


def half_written(path, kind):
    if kind == "hdf5":
        with h5py.File(path := path.with_suffix(".h5"), "w") as file:
            file.create_dataset("X", ROWS.shape, "f8", chunks=(100, 2))[:600] = ROWS[:600]
        return path
    layout = (
        {"zarr_format": 2} if kind == "zarr 2" else {"shards": (500, 4)} if kind == "shards" else {}
    )
    zarr.create_array(path, shape=ROWS.shape, chunks=(100, 2), dtype="f8", **layout)[:600] = ROWS[
        :600
    ]
    return path


@pytest.mark.parametrize("kind", ["zarr 2", "zarr 3", "shards", "hdf5"])
def test_rows_that_were_never_written_are_an_error_unless_meant(jobs, kind):
    file = half_written(jobs.path(".zarr"), kind)
    for job in (lambda: jobs.build(file), lambda: jobs.neighbors(jobs.build(ROWS), file)):
        with pytest.raises(lknn.InputError, match=r"(?s)for row 600.*--allow-absent-chunks"):
            job()
    assert lknn.build(file, jobs.path(), allow_absent_chunks=True)["rows"] == 1000


def test_zeros_that_were_written_need_no_option(jobs):
    rows = ROWS.copy()
    rows[:, :2], rows[150] = 0, 0
    zarr.create_array(file := jobs.path(".zarr"), data=rows, chunks=(100, 2))
    assert nearest(jobs, jobs.build(file), rows[149:152]) == [149, 150, 151]


@pytest.mark.parametrize("form", ["parquet", "jsonl", "pandas", "polars"])
def test_in_typed_data_only_null_is_missing(jobs, form):
    table = REGIONS.assign(region=pd.Categorical(REGIONS["region"].mask(REGIONS.index < 3)))
    built = lknn.build(jobs.given(form, table), jobs.path(), label="y", missing="drop")
    assert (built["dropped"], built["classes"]) == (3, 3)


def test_na_values_settles_what_is_missing_in_text(jobs):
    file = jobs.file(REGIONS.assign(x=REGIONS["x"].mask(REGIONS.index < 4, -999)))
    with pytest.raises(lknn.InputError, match=r"'region' is 'NA'.*--na-values"):
        jobs.build(file, label="y")
    for codes, dropped in (("", 0), ("-999", 4), ([-999, "WEST"], None)):
        built = lknn.build(file, index := jobs.path(), label="y", missing="drop", na_values=codes)
        assert built["classes"] == (2 if dropped is None else 3)
        assert dropped in (None, built["dropped"], jobs.predict(index, file)[1]["unanswered"])


@pytest.mark.parametrize("labels", [('"a"', '"NA"'), ("0", "1")])
def test_rs_bare_na_is_a_missing_label(jobs, labels):
    cells = [*["NA"] * 75, *labels * 12]
    file = jobs.file('"x","y"\n' + "".join(f"{n % 9}.5,{cell}\n" for n, cell in enumerate(cells)))
    with pytest.raises(lknn.InputError, match="the label 'y' is empty"):
        jobs.build(file, label="y")
    report = jobs.predict(jobs.build(file, label="y", missing="drop"), file)[1]
    assert report["labelled"] == 24
    assert {entry["label"] for entry in report["classes"]} == {label.strip('"') for label in labels}


def test_small_numbers_in_a_workbook_are_different_labels(jobs):
    file = jobs.given("xlsx", {"x": [0.5, 9.5], "y": [1e-10, 2e-10]})
    assert predictions(jobs, jobs.build(file, label="y"), file) == [1e-10, 2e-10]


def test_a_file_replaced_by_one_of_the_same_size_and_time_is_a_change(jobs):
    file, other = jobs.file("x,y\n0,a\n9,b\n"), jobs.file("x,y\n0,b\n9,a\n")
    os.utime(other, ns=(file.stat().st_mtime_ns,) * 2)
    index = jobs.build(file, label="y")
    shutil.copy2(other, file)
    assert lknn.build(file, index, label="y", k=1)["changed"]
    assert predictions(jobs, index, file) == ["b", "a"]


def test_files_that_a_folders_search_passes_over_are_named_or_read(jobs):
    (folder := jobs.path()).mkdir()
    for name in ("a.csv", "b.export", "README.txt", "plot.png"):
        REGIONS[["x"]].to_csv(folder / name, index=False)
    built = lknn.build(folder, jobs.path())
    assert built["rows"] == 1000
    assert [
        note for note in built["notes"] if "1 file(s) were not read" in note and "b.export" in note
    ]
    assert lknn.build(folder, jobs.path(), input_format="csv")["rows"] == 2000


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", [pa.null(), pa.list_(pa.float64())])
def test_a_part_whose_vectors_are_all_null(jobs, order, kind):
    parts = [pa.array([None] * 3, kind), pa.array(ROWS[:20].tolist())][::order]
    (folder := jobs.path()).mkdir()
    for number, part in enumerate(parts):
        pq.write_table(pa.table({"v": part}), folder / f"{number}.parquet")
    built = lknn.build(folder, jobs.path(), missing="drop")
    assert (built["rows"], built["columns"], built["dropped"]) == (20, 4, 3)


def test_vectors_in_a_frame_and_in_the_csv_that_it_writes(jobs):
    frame = pd.DataFrame({"id": np.arange(50), "embedding": ROWS[:50].tolist()})
    for form in ("csv", "pandas", "polars"):
        lknn.build(data := jobs.given(form, frame), index := jobs.path(), k=1)
        assert nearest(jobs, index, data) == nearest(jobs, index, ROWS[:50]) == list(range(50))


def test_labels_whose_writer_stopped_are_an_error_but_chunks_of_class_0_are_not(jobs):
    group = zarr.open_group(file := jobs.path(".zarr"), mode="w")
    group["X"], labels = ROWS, group.create_array("y", shape=(1000,), chunks=(100,), dtype="i8")
    labels[:600] = 1 + np.arange(600) % 2
    with pytest.raises(lknn.InputError, match="'y' has no stored chunk for row 600"):
        jobs.build(file, label="y")
    labels[550:] = 0
    assert lknn.build(file, jobs.path(), label="y")["classes"] == 3


def test_a_file_that_holds_several_arrays_or_streams_is_refused(jobs):
    table = pa.table({"x": [1.5]})
    with (
        open(array := jobs.path(".npy"), "wb") as one,
        open(arrow := jobs.path(".arrows"), "wb") as other,
    ):
        for _ in range(2):
            np.save(one, ROWS)
            with pa.ipc.new_stream(other, table.schema) as writer:
                writer.write_table(table)
    for file in (array, arrow):
        with pytest.raises(lknn.InputError, match="goes on past the end"):
            jobs.build(file)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f,y\nred,a\nf,y\nblue,b\n", "line 3 repeats the header"),
        ("x,y\n1,a\n2,b\n3,Total\n", "the last row has 'Total'"),
    ],
)
def test_a_row_that_is_no_data_does_not_become_a_class(jobs, text, message):
    with pytest.raises(lknn.InputError, match=message):
        jobs.build(text, label="y")


@pytest.mark.parametrize("form", ["csv", "xlsx"])
def test_a_skipped_row_of_empty_cells_is_noted(jobs, form):
    index = jobs.build("x,z\n0,0\n")
    for values, noted in (([3, None, 0], True), ([3, 0, None], False)):
        report = lknn.neighbors(index, jobs.given(form, {"x": values, "z": values}), jobs.path())
        assert any("rows of empty cells" in note for note in report["notes"]) == noted


def test_the_output_folders_name_gives_data_in_memory_no_column(jobs):
    index = jobs.build(REGIONS[["x", "y"]], label="y", na_values="")
    assert lknn.predict(index, REGIONS[["x"]], jobs.folder / "y=WEST")["labelled"] == 0


def test_late_vectors_and_a_late_key_that_differs_only_in_case(jobs):
    early = [{"t": n % 7 / 3, "padding": "x" * 90} for n in range(25_000)]
    file = json_lines(jobs, early + [{"t": 0.5, "T": n / 7, "v": [n, 0.5, 1]} for n in range(9)])
    built = lknn.build(file, jobs.path(), ignore="padding,v", missing="drop")
    assert (list(features(built)), built["rows"]) == (["t", "T"], 9)
    built = lknn.build(file, jobs.path(), features="v", missing="drop")
    assert (built["columns"], built["rows"]) == (3, 9)
