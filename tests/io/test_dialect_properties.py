import csv
import io

from hypothesis import HealthCheck, example, given, seed, settings
from hypothesis import strategies as st

from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.io.readers import delimited
from tests.io.reading import read, saved

NUMBERS = st.one_of(
    st.none(),
    st.integers(-5000, 5000),
    st.integers(-9_999_999, 9_999_999).map(lambda value: value / 1000),
    # Larger ones are all whole numbers, and their column could get an offset.
    st.floats(-(2**53), 2**53),
)
LABELS = st.one_of(
    st.sampled_from(["007", "NA", "no", "1.50", "-", "=1+1"]),
    st.text("ab1 ,;|\t\n\"'", min_size=1, max_size=8).map(str.strip).filter(bool),
)


@st.composite
def saved_tables(draw):
    width = draw(st.integers(1, 4))
    row = st.tuples(st.lists(NUMBERS, min_size=width, max_size=width), LABELS)
    rows = draw(st.lists(row, min_size=1, max_size=12))
    delimiter, mark = draw(st.sampled_from(",;\t|")), draw(st.sampled_from(".,"))
    missing = draw(st.sampled_from(["", "NA", "?"]))
    label_at = draw(st.integers(0, width))

    def record(cells, label):
        return [*cells[:label_at], label, *cells[label_at:]]

    records = [record([f"f{at}" for at in range(width)], "kind")]
    for numbers, label in rows:
        cells = [missing if n is None else repr(n).replace(".", mark) for n in numbers]
        records.append(record(cells, label))
    if draw(st.booleans()):
        records = [[str(at - 1) if at else "", *cells] for at, cells in enumerate(records)]
    padding = [""] * (len(records[0]) - 1)
    for blank in draw(st.lists(st.sampled_from([[], ["", *padding]]), max_size=2)):
        records.insert(draw(st.integers(0, len(records))), blank)
    records[:0] = draw(st.sampled_from([[], [["A title"]], [["A title", *padding]]]))

    text = io.StringIO(newline="")
    csv.writer(
        text,
        delimiter=delimiter,
        lineterminator=draw(st.sampled_from(["\n", "\r\n"])),
        quoting=draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    ).writerows(records)
    return rows, text.getvalue().encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])))


@seed(8)
@settings(
    max_examples=200,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@example(([([0], "1.50"), ([1.001], "b")], b'"kind","f0"\n"1.50","0"\n"b","1,001"\n'), 8)
@given(saved_tables(), st.sampled_from([20, 1 << 20]))
def test_any_dialect_reads_back_equal_or_asks_for_the_decimal_mark(
    tmp_path, monkeypatch, table, block_characters
):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", block_characters)
    rows, content = table
    try:
        found = read(saved(tmp_path, content), ReadOptions(na_values=()), label="kind")
    except InputError as error:
        assert "data.csv" in str(error)
        has_empty_column = any(set(c) == {None} for c in zip(*(r[0] for r in rows), strict=True))
        assert ("has no value" if has_empty_column else "--decimal") in str(error)
    else:
        assert list(zip(found.numbers, found.labels, strict=True)) == rows
