"""A wide table of numbers has a quicker reader, which must read just what Arrow does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lknn import InputError
from lknn.io.readers import delimited, wide
from lknn.kernels.text import split_cells
from tests.io.reading import read, saved

WIDTH = 40
ODD_CELLS = [
    *("", "NA", "-", "-0", "+3", " 4", "007", "1.", ".5", "1e5", "1E-30", "2e", "1.0", "1,5"),
    *("0.12345678901234567", "9007199254740993", "inf", "abc", '"6"', "1.5.2", "٣", "Total"),
]


@given(
    st.lists(st.from_regex(r"-?[0-9]{0,17}(\.[0-9]{0,9})?([eE][+-]?[0-9]{0,4})?", fullmatch=True))
)
def test_a_plain_number_is_rounded_as_python_rounds_it(texts):
    texts = [*texts, "0.1", "-123456789012345e-22", "4.35e+2"]
    cells = split_cells(f"{','.join(texts)}\n".encode(), ord(","), 1, len(texts))
    assert cells.is_plain[-3:].all()
    expected = [float(text or "nan") for text in np.compress(cells.is_plain, texts)]
    np.testing.assert_array_equal(cells.numbers[0, cells.is_plain], expected)


def outcome(path, **roles):
    try:
        return read(path, **roles)
    except InputError as error:
        return str(error)


@settings(max_examples=80)
@given(
    st.sampled_from(",;\t"),
    st.sampled_from(["%d", "%.1f", "%.3f", "%.4e"]),
    st.sampled_from([{"label": "c0", "id": "c1"}, {"target": "c2"}, {"categories": ("c3",)}]),
    st.lists(
        st.tuples(st.integers(0, 29), st.integers(0, 5), st.sampled_from(ODD_CELLS)), max_size=3
    ),
    st.sampled_from(["", "\n", "1,2\n", "," * (WIDTH - 1) + "\n"]),
)
def test_both_readers_give_the_same_rows_or_the_same_error(
    tmp_path_factory, delimiter, form, roles, odd_cells, ending
):
    values = np.random.default_rng(0).integers(-50, 50, (30, WIDTH)) / (1 + 7 * (form == "%.3f"))
    rows = np.char.mod(form, values).astype(object)
    for row, column, cell in odd_cells:
        rows[row, column] = cell
    lines = [[f"c{column}" for column in range(WIDTH)], *rows]
    text = "".join(delimiter.join(line) + "\n" for line in lines) + ending.replace(",", delimiter)
    path = saved(tmp_path_factory.mktemp("wide"), text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BLOCK_CHARACTERS", 2500)
        quick = outcome(path, **roles)
        patch.setattr(wide, "FEWEST_COLUMNS", WIDTH + 1)
        assert quick == outcome(path, **roles)


def test_a_table_of_numbers_with_a_label_and_gaps_needs_no_arrow(tmp_path, monkeypatch):
    monkeypatch.delattr(delimited.pyarrow.csv, "read_csv")
    header = ",".join(f"x{column}" for column in range(WIDTH))
    rows = read(saved(tmp_path, f"{header},y\n{'1.5,' * WIDTH}é\n,{'-2,' * 39}dog\n"), label="y")
    assert rows.numbers == [[1.5] * WIDTH, [None] + [-2] * 39]
    assert rows.labels == ["é", "dog"]


def test_blank_lines_take_no_room():
    assert split_cells(b"\n" * 10**6, ord(","), 10**6, 60_000) is None
