"""Files as other programs write them: vectors in their many forms, ARFF, Arrow and UCI's tables."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.io import Column, open_source
from lknn.io.readers import xlsx
from tests.io.reading import collect, read, read_queries, saved, schema_of

VECTORS = [[0.5, 0.0, -2.25], [0.0, 1e-5, 4.0]]


@pytest.mark.parametrize(
    "spell",
    [list, tuple, np.array, lambda v: list(np.array(v)), lambda v: "{%r,%r,%r}" % tuple(v)],  # noqa: UP031
)
@pytest.mark.parametrize("beside", [{}, {"kind": ["a", "b"]}])
def test_a_vector_in_a_csv_cell(tmp_path, spell, beside):
    frame = pd.DataFrame({"v": [spell(vector) for vector in VECTORS], **beside})
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert read(tmp_path / "a.csv", label="kind" if beside else None).numbers == VECTORS


def test_a_vector_that_numpy_wrapped_or_shortened(tmp_path):
    pd.DataFrame({"v": [np.arange(90.0)] * 2}).to_csv(path := tmp_path / "a.csv", index=False)
    assert read(path).numbers == [list(range(90))] * 2
    pd.DataFrame({"v": [np.arange(2000.0)] * 2}).to_csv(path, index=False)
    with pytest.raises(InputError, match=r"line 2.*NumPy shortened"):
        read(path)


def test_intervals_are_not_vectors(tmp_path):
    path = saved(tmp_path, 'band,x\n"[0,10]",1\n"(10,20]",2\n"(20,30]",3\n"(10,20]",3\n')
    assert schema_of(path).categories == (Column("band", "category"),)


SPARK = pa.struct(
    [
        ("type", pa.int8()),
        ("size", pa.int32()),
        ("indices", pa.list_(pa.int32())),
        ("values", pa.list_(pa.float64())),
    ]
)
DENSE, SPARSE = (1, None, None, VECTORS[0]), (0, 3, [1, 2], VECTORS[1][1:])
TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(VECTORS).reshape(2, 3, 1))


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "arrows"])
@pytest.mark.parametrize(
    "column",
    [
        pa.array([DENSE, SPARSE, None], SPARK),
        pa.concat_arrays([TENSORS, pa.nulls(1, TENSORS.type)]),
        pa.array([*VECTORS, None], pa.list_view(pa.float64())),
        pa.array([*VECTORS, None], pa.large_list_view(pa.float64())),
    ],
)
def test_typed_vectors(tmp_path, suffix, column):
    table, path = pa.table({"features": column}), str(tmp_path / f"a.{suffix}")
    opening = {"parquet": pq.ParquetWriter, "arrow": pa.ipc.new_file, "arrows": pa.ipc.new_stream}
    with opening[suffix](path, table.schema) as writer:
        writer.write_table(table)
    assert read(path).numbers == [*VECTORS, [None] * 3]


def test_a_feather_file_is_read_in_sections(tmp_path):
    pd.DataFrame({"x": np.arange(1000.0)}).to_feather(path := tmp_path / "a.feather", chunksize=90)
    rules = str(path), schema_of(path), ReadOptions()
    sections = open_source(*rules, training=True).sections(path.stat().st_size // 3)
    sources = [open_source(*rules, training=True, section=section) for section in sections]
    assert len(sections) > 2
    assert collect(b for s in sources for b in s.batches(64)).numbers == [[n] for n in range(1000)]


ARFF = """% Weather
@RELATION weather
@ATTRIBUTE\t'wind speed'\tREAL
@attribute zone {1, 2, 'NA'}
@attribute note string
@attribute play {'no, thanks', yes}

@DATA
1.5, 2, 'it\\'s dry', yes
% a comment among the rows
?,NA,"wet, cold",'no, thanks'
{0 3, 2 'a b'}
4,1,x,? % unlabelled
"""


def test_arff(tmp_path):
    rows = read(saved(tmp_path, ARFF, "a.arff"), label="play", id="note")
    assert rows.numbers == [[1.5], [None], [3], [4]]
    assert rows.categories == [("2",), ("NA",), ("1",), ("1",)]
    assert rows.labels == ["yes", "no, thanks", "no, thanks", None]
    assert rows.ids == ["it's dry", "wet, cold", "a b", "x"]
    with pytest.raises(InputError, match="line 14: this row does not fit the 4 attributes"):
        read(saved(tmp_path, ARFF + "1,2\n", "a.arff"))


def test_ucis_tables_as_they_are_published(tmp_path):
    rows = "39, State-gov, 77516, <=50K{0}\n50, ?, 83311, >50K{0}\n38, State-gov, 2156, >50K{0}\n\n"
    schema = schema_of(saved(tmp_path, rows.format(""), "adult.data"), label="column4")
    test = read_queries(
        saved(tmp_path, "|1x3 Cross validator\n" + rows.format("."), "adult.test"), schema
    )
    assert (test.numbers[0], test.categories[1], test.labels[0]) == ([39, 77516], (None,), "<=50K.")
    digits = read(saved(tmp_path, " 47,100, 8\n  0, 89, 2\n", "pendigits.tra"), label="column3")
    assert (digits.numbers, digits.labels) == ([[47, 100], [0, 89]], ["8", "2"])


def test_input_format_settles_an_unknown_suffix(tmp_path):
    pq.write_table(pa.table({"x": [1.5]}), path := tmp_path / "000000_0")
    with pytest.raises(InputError, match="--input-format"):
        read(path)
    assert read(path, ReadOptions(input_format="parquet")).numbers == [[1.5]]
    assert read(saved(tmp_path, "x\n2\n"), ReadOptions(input_format="parquet")).numbers == [[2]]


TABLE = [["kind", "length", "mass"], ["a", 1.5, 20], ["b", 2.5, 30], ["a", 3.5, 40]]


@pytest.mark.parametrize("units", [["", "mm", "g"], ["-", "[m/s]", ""], ["", "°C", "(tonnes)"]])
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_row_of_units_is_no_row_of_data(tmp_path, units, suffix):
    frame, path = pd.DataFrame([units, *TABLE[1:]], columns=TABLE[0]), tmp_path / f"a.{suffix}"
    (frame.to_csv if suffix == "csv" else frame.to_excel)(path, index=False)
    rows = read(path, label="kind")
    assert (rows.numbers, rows.labels) == ([row[1:] for row in TABLE[1:]], ["a", "b", "a"])
    assert read_queries(path, schema_of(path, label="kind")) == rows


def test_a_first_row_of_dashes_is_ambiguous_unless_other_rows_have_them(tmp_path):
    with pytest.raises(InputError, match="holds only dashes"):
        read(saved(tmp_path, "a,b\n-,-\n1,2\n3,4\n"))
    assert read(saved(tmp_path, "a,b\n-,-\n1,-\n3,4\n")).numbers[0] == [None, None]


def test_a_first_row_of_other_words_is_not_taken_for_units(tmp_path):
    with pytest.raises(InputError, match="'length' holds numbers, but 'lost' at line 2"):
        read(saved(tmp_path, "kind,length\na,lost\nb,1\nb,2\nb,3\n"), label="kind")


@pytest.mark.parametrize("where", ["hidden", "notes", "data"])
def test_a_far_cell_is_never_loaded(tmp_path, monkeypatch, where):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheets = {name: book.add_worksheet(name) for name in ("data", "notes", "hidden")}
        sheets["hidden"].hide()
        sheets[where].write("A1", "kind")
        sheets[where].write("CV1048576", "x")
        for at, row in enumerate(TABLE):
            sheets["data"].write_row(at, 0, row)
    load, loaded = xlsx._load, set()
    monkeypatch.setattr(xlsx, "_load", lambda b, name, *a: loaded.add(name) or load(b, name, *a))
    if where == "data":
        with pytest.raises(InputError, match="row 1,048,576 and column CV"):
            read(path, label="kind")
    else:
        assert read(path, label="kind").labels == ["a", "b", "a"]
    assert loaded == {"data"} - {where}
