import csv
import os

import pyarrow as pa
import pytest

from lknn.io import read_result, write_result
from lknn.io.writers import results

SUFFIXES = ["csv", "parquet", "zarr"]
TABLE = pa.table(
    {
        "row": [0, 1, 2, 3],
        "key": pa.array([2**64 - 1, 1, None, 3], pa.uint64()),
        "prediction": ["007", "NA", None, 'café, "two"\nlines'],
        "flag": [True, False, None, True],
        "proba_a/../b": pa.array([0.25, 1, None, 0], pa.float32()),
    }
)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_result_reads_back_and_replaces_an_earlier_one(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(results, "GATHERED_ROWS", 2)
    location = f"{tmp_path}/sub/a.{suffix}"
    write_result(location, TABLE.schema, [])
    assert read_result(location, TABLE.schema).equals(TABLE[:0])
    write_result(location, TABLE.schema, (TABLE[row : row + 1] for row in range(4)))
    assert read_result(location, TABLE.schema).equals(TABLE)
    assert os.listdir(tmp_path / "sub") == [f"a.{suffix}"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_write_leaves_the_earlier_result(tmp_path, monkeypatch, suffix):
    def failing():
        yield TABLE
        raise RuntimeError("a worker died")

    monkeypatch.setattr(results, "GATHERED_ROWS", 2)
    location = f"{tmp_path}/a.{suffix}"
    write_result(location, TABLE.schema, [TABLE[:1]])
    with pytest.raises(RuntimeError):
        write_result(location, TABLE.schema, failing())
    assert read_result(location, TABLE.schema).equals(TABLE[:1])
    assert os.listdir(tmp_path) == [f"a.{suffix}"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_dictionary_columns(tmp_path, suffix):
    table = pa.table({"prediction": pa.array(["01", None, "01"]).dictionary_encode()})
    write_result(f"{tmp_path}/a.{suffix}", table.schema, [table])
    assert read_result(f"{tmp_path}/a.{suffix}", table.schema).to_pydict() == table.to_pydict()


def test_formulas_are_inert_in_csv(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1"]
    harmless = ["+", "-", "-1.5", "+3e-4", "a=b", "+/-"]
    table = pa.table({"=name": formulas + harmless, "value": [-1] * 12})
    write_result(f"{tmp_path}/a.csv", table.schema, [table])
    with open(tmp_path / "a.csv", newline="") as file:
        names, values = zip(*csv.reader(file), strict=True)
    assert list(names) == [f"'{cell}" for cell in ["=name", *formulas]] + harmless
    assert set(values[1:]) == {"-1"}
