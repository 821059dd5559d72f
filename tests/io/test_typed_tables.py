"""Parquet, JSON Lines and xlsx."""

import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from lknn.errors import InputError
from tests.io.reading import collect, read, read_queries, saved, schema_of, source_of


def parquet(folder, columns, name="a.parquet", **options):
    pq.write_table(pa.table(columns), folder / name, **options)
    return folder / name


def workbook(folder, **sheets):
    with xlsxwriter.Workbook(folder / "a.xlsx") as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for at, row in enumerate(rows):
                sheet.write_row(at + 1, 1, row)
    return folder / "a.xlsx"


def test_parquet_from_pandas(tmp_path):
    frame = pd.DataFrame(
        {
            "size": pd.array([1, None], "Int16"),
            "ripe": [True, False],
            "colour": pd.Categorical(["red", None]),
            "kind": [" a ", "NA"],
        },
        index=[7, 3],
    )
    frame.to_parquet(tmp_path / "a.parquet", index=True)
    rows = read(tmp_path / "a.parquet", label="kind")
    assert rows.numbers == [[1, 1], [None, 0]]
    assert (rows.categories, rows.labels) == ([("red",), (None,)], [" a ", "NA"])


@pytest.mark.parametrize(
    "values",
    [
        pa.array([-(2**63), 7]),
        pa.array([2**64 - 1, 0], pa.uint64()),
        pa.array([0.1, 3], pa.float32()),
        pa.array([True, False]),
    ],
)
def test_typed_labels_and_ids_cast_back(tmp_path, values):
    path = parquet(tmp_path, {"a": [1, 2], "kind": values, "key": values})
    schema = schema_of(path, label="kind", id="key")
    rows = collect((source := source_of(path, schema)).batches(5))
    assert pa.array(rows.labels).cast(schema.label_type).to_pylist() == values.to_pylist()
    assert pa.array(rows.ids).cast(*source.id_types).to_pylist() == values.to_pylist()


def test_text_labels_take_the_training_files_type(tmp_path):
    schema = schema_of(parquet(tmp_path, {"a": [1], "kind": [True]}), label="kind")
    assert read_queries(saved(tmp_path, "a,kind\n1,True\n"), schema).labels == ["true"]
    assert read_queries(saved(tmp_path, "a,kind\n1,cat\n"), schema).labels == ["cat"]


def test_parquet_splits_at_row_groups(tmp_path):
    path = parquet(tmp_path, {"a": np.arange(95, dtype=np.float32)}, row_group_size=10)
    source = source_of(path, schema_of(path))
    assert (source.rows, source.splittable) == (95, True)
    assert source.split(30) == [(0, 30), (30, 60), (60, 90), (90, 95)]
    assert collect(source.batches(8, 25, 61)).numbers == [[row] for row in range(25, 61)]
    assert next(source.batches(8)).numbers.dtype == np.float32


def test_a_list_column(tmp_path):
    path = parquet(tmp_path, {"v": [[1, 2], None, [3, None]], "note": ["a", "b", "c"]})
    with pytest.raises(InputError, match="--features 'v'"):
        read(path)
    assert read(path, features=("v",)).numbers == [[1, 2], [None, None], [3, None]]
    with pytest.raises(InputError, match="row 1, column 'v': the vector has 1 numbers"):
        read(parquet(tmp_path, {"v": [[1, 2], [3], [4, 5, 6]]}))


def test_broken_parquet(tmp_path):
    path = parquet(tmp_path, {"a": [1.0]})
    with pytest.raises(InputError, match="cut short"):
        read(saved(tmp_path, path.read_bytes()[:-9], "cut.parquet"))
    with pytest.raises(InputError, match="no data rows"):
        read(parquet(tmp_path, {"a": pa.array([], pa.int8())}))
    with pytest.raises(InputError, match="'day' holds dates"):
        read(parquet(tmp_path, {"day": np.array(["2024-01-01"], "M8[s]")}))


def test_json_lines(tmp_path):
    content = (
        '{"a": 1, "b": 0.5, "kind": "2024-01-01"}\n\n'
        '{"kind": 7, "a": "NA", "b": 2}\n'
        '{"a": 1.5, "kind": null}\n'
    )
    rows = read(saved(tmp_path, content, "a.jsonl"), label="kind")
    assert rows.numbers == [[1, 0.5], [None, 2], [1.5, None]]
    assert rows.labels == ["2024-01-01", "7", None]


def test_json_vectors(tmp_path):
    schema = schema_of(saved(tmp_path, '{"v": [1, 2.5], "key": 9}\n', "a.jsonl"), id="key")
    assert read_queries(saved(tmp_path, "[3, 4]\n", "b.jsonl"), schema).numbers == [[3, 4]]


@pytest.mark.parametrize(
    "second", ['{"v": [1', '{"v": [1]}', '{"v": 3}', '{"v": [1, "x"]}', "3", '{"v": 1, "v": 2}']
)
def test_broken_json_names_the_line(tmp_path, second):
    with pytest.raises(InputError, match=r"a\.jsonl, line 2"):
        read(saved(tmp_path, '{"v": [1, 2]}\n' + second, "a.jsonl"))


def test_xlsx(tmp_path):
    table = [
        ["Survey"],
        [],
        ["key", "a", "b", "ripe", "kind"],
        ["00005", 0.1234567890123456, 1.234, True, "NA"],
        [],
        [6, 1e-12, "NA", False, 3],
    ]
    rows = read(
        workbook(tmp_path, notes=[["Read me"], ["first"]], data=table), label="kind", id="key"
    )
    assert rows.numbers == [[0.1234567890123456, 1.234, 1], [1e-12, None, 0]]
    assert (rows.ids, rows.labels) == (["00005", "6"], ["NA", "3"])


def test_xlsx_numbers_typed_as_text(tmp_path):
    path = workbook(tmp_path, data=[["a", "b", "c"], ["3.750", "0,5", 1.234]])
    assert read(path).numbers == [[3750, 0.5, 1.234]]


def test_a_sheet_of_queries_counts_without_its_label(tmp_path):
    labelled = [["x", "y", "z", "kind"], [1, 2, 3, "a"]]
    legend = [["kind", "count"], *([name, "its meaning"] for name in labelled[0])]
    schema = schema_of(path := workbook(tmp_path, data=labelled), label="kind")
    assert read_queries(workbook(tmp_path, legend=legend, data=labelled), schema).labels == ["a"]
    workbook(tmp_path, old=labelled, new=[["x", "y", "z"], [4, 5, 6]])
    with pytest.raises(InputError, match="several sheets"):
        read_queries(path, schema)


def test_xlsx_problems(tmp_path, monkeypatch):
    table = [["kind", "a"], ["x", 1], ["y", 2]]
    with pytest.raises(InputError, match="several sheets"):
        read(workbook(tmp_path, one=table, two=table))
    with pytest.raises(InputError, match="several sheets"):
        read(workbook(tmp_path, one=table, rest=table[1:]), label="kind")
    with pytest.raises(InputError, match="sheet row 5: the last row begins with 'Total'"):
        read(workbook(tmp_path, one=[*table, ["Total", 3]]), label="kind")
    with pytest.raises(InputError, match="no data rows"):
        read(workbook(tmp_path, one=[]))
    monkeypatch.setitem(sys.modules, "fastexcel", None)
    with pytest.raises(InputError, match="`xlsx` extra"):
        read(tmp_path / "a.xlsx")
