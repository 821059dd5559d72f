import numpy as np
import pytest

from lknn.errors import InputError
from lknn.io import Column
from tests.io.reading import read, read_queries, saved, schema_of, source_of

MIXED = "size,ripe,colour,zone,kind\n1,Yes,red,1,a\n2,no,NA,2.0,\n3,,green,1,b\n"


def test_numbers_flags_and_categories(tmp_path):
    path = saved(tmp_path, MIXED)
    schema = schema_of(path, label="KIND", categories=("zone",))
    assert (schema.width, schema.label) == (2, "kind")
    assert schema.columns == (
        Column("size", "number"),
        Column("ripe", "flag"),
        Column("colour", "category"),
        Column("zone", "category"),
    )
    rows = read_queries(path, schema)
    assert rows.numbers == [[1, 1], [2, 0], [3, None]]
    assert rows.categories == [("red", "1"), (None, "2"), ("green", "1")]
    assert rows.labels == ["a", None, "b"]


def test_features_ignore_and_target(tmp_path):
    path = saved(tmp_path, MIXED)
    assert read(path, features=("zone", "size")).numbers == [[1, 1], [2, 2], [1, 3]]
    rows = read(path, target="size", ignore=("ripe", "colour", "kind"))
    assert (rows.numbers, rows.targets) == ([[1], [2], [1]], [1, 2, 3])
    assert read(path, features=("colour",)).numbers == [[], [], []]
    with pytest.raises(InputError, match="cannot be a feature too"):
        schema_of(path, label="kind", features=("kind", "size"))


def test_one_error_names_every_doubtful_column(tmp_path):
    lines = [
        f"u{row}x,2024-01-{row + 1:02},it was day {row} of the trip,{'oops' if row == 4 else row},"
        f"{row:05},{row}.5 kg,{row}\n"
        for row in range(12)
    ]
    path = saved(tmp_path, "user,day,note,age,code,mass,fine\n" + "".join(lines))
    with pytest.raises(InputError) as raised:
        schema_of(path)
    user, day, note, age, code, mass = str(raised.value).splitlines()[1:7]
    assert "--id" in user and "--id" in code
    assert "dates" in day and "free text" in note and "units" in mass
    assert "'oops' at line 6" in age
    schema = schema_of(path, id="user", ignore=("note", "age", "code", "mass"), categories=("day",))
    assert [column.name for column in schema.columns] == ["day", "fine"]


@pytest.mark.parametrize("values", ["<0.1 <0.1 <0.1 <0.1 0.2 5.0 9.0", "10% 10% 20% 80%"])
def test_a_few_measurements_do_not_pass_for_categories(tmp_path, values):
    with pytest.raises(InputError, match="say how to use"):
        schema_of(saved(tmp_path, "x,y\n" + "".join(f"{value},1\n" for value in values.split())))
    assert schema_of(saved(tmp_path, "x,y\n1st,1\n2nd,1\n1st,1\n")).categories


def test_query_columns_match_by_name(tmp_path):
    schema = schema_of(saved(tmp_path, "a,b,kind\n1,2,x\n", "train.csv"), label="kind")
    path = saved(tmp_path, "note, B ,a\nhello,20,10\n")
    rows = read_queries(path, schema)
    assert (rows.numbers, rows.labels) == ([[10, 20]], [])
    with pytest.raises(InputError, match=r"no column named 'kind' \(--label\)"):
        source_of(path, schema, training=True)


def test_names_that_differ_only_in_case_stay_apart(tmp_path):
    schema = schema_of(saved(tmp_path, "x,X\n1,2\n", "train.csv"))
    assert read_queries(saved(tmp_path, "X,x\n1,2\n"), schema).numbers == [[2, 1]]
    with pytest.raises(InputError, match="letter case"):
        read_queries(saved(tmp_path, "x,y\n1,2\n"), schema)


def test_a_flag_column_refuses_other_words(tmp_path):
    schema = schema_of(saved(tmp_path, "ripe,size\ntrue,1\n", "train.csv"))
    with pytest.raises(InputError, match="line 3, column 'ripe': 'maybe'"):
        read_queries(saved(tmp_path, "ripe,size\n0,1\nmaybe,2\n"), schema)


def test_tables_and_arrays_of_one_width_stand_in_for_each_other(tmp_path):
    table, array = saved(tmp_path, "a,b\n1,2\n"), tmp_path / "a.npy"
    np.save(array, [[3, 4]])
    assert read_queries(table, schema_of(array)).numbers == [[1, 2]]
    assert read_queries(array, schema_of(table)).numbers == [[3, 4]]
    wide = saved(tmp_path, "a,b,c\n1,2,3\n", "wide.csv")
    with pytest.raises(InputError, match="has 3 features in a row, but the training rows have 2"):
        read_queries(wide, schema_of(array))
    with pytest.raises(InputError, match="has 2 features"):
        read_queries(array, schema_of(wide))
    with pytest.raises(InputError, match="category columns"):
        read_queries(array, schema_of(saved(tmp_path, MIXED), label="kind"))
