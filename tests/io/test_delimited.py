import gzip

import pyarrow as pa
import pytest

from lknn import limits
from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.io.readers import delimited
from lknn.io.readers.text import find_encoding
from tests.io.reading import Rows, collect, read, read_queries, saved, schema_of, source_of

CLEAN = "key,width,height,kind\n007,1.5,20,NA\n008,2.25,30,no\n009,-3,40,café\n"
EXPECTED = Rows(
    [[1.5, 20], [2.25, 30], [-3, 40]], [], ["NA", "no", "café"], [], ["007", "008", "009"]
)
HEADER, BODY = CLEAN.split("\n", 1)


def each_line(change):
    return "".join(change(at, line) + "\n" for at, line in enumerate(CLEAN.splitlines()))


def quoted(line, separator=","):
    return separator.join(f'"{cell}"' for cell in line.split(","))


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": each_line(lambda _, line: quoted(line).replace(".", ",")),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "title": "Survey of 2024\n\n" + CLEAN,
    "title with a comma": "Survey, spring\n" + CLEAN,
    "padded title": "Survey,,,\nRows,3,,\n,,,\n" + CLEAN,
    "Excel's separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n"),
    "rows of separators": CLEAN.replace("\n", "\n,,,\n"),
    "rows of spaces": CLEAN.replace("\n", "\n  \n"),
    "spaces round values": CLEAN.replace(",", " , "),
    "spaces before quotes": each_line(lambda _, line: quoted(line, ", ")),
    "upper-case header": HEADER.upper() + "\n" + BODY,
    "unnamed index": each_line(lambda at, line: f"{at - 1 if at else ''},{line}"),
    "index saved twice": each_line(lambda at, line: f"{at if at else 'Unnamed: 0'},{line}"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}").encode("utf-8-sig"),
}


@pytest.fixture
def schema(tmp_path):
    return schema_of(saved(tmp_path, CLEAN, "train.csv"), label="kind", id="key")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 16)


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_saved_reads_as_the_clean_one(tmp_path, schema, form):
    path = saved(tmp_path, FORMS[form])
    assert read(path, label="kind", id="key") == EXPECTED
    assert read_queries(path, schema) == EXPECTED


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.CSV", bytes),
        ("a.tsv.gz", gzip.compress),
        ("a.csv.ZST", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_suffixes_and_compression(tmp_path, name, pack):
    assert read(saved(tmp_path, pack(CLEAN.encode()), name), label="kind", id="key") == EXPECTED


def test_gbk(tmp_path):
    path = saved(tmp_path, "长度,宽度,种类\n1,2,山鸢尾\n3,4,变色鸢尾\n".encode("gbk"))
    assert read(path, label="种类").labels == ["山鸢尾", "变色鸢尾"]


@pytest.mark.parametrize("body", [BODY, BODY.replace("\n", ",\n")])
def test_no_header(tmp_path, schema, body):
    path = saved(tmp_path, body)
    assert read(path, label="column4", id="column1") == EXPECTED
    assert read_queries(path, schema) == EXPECTED


def test_queries_with_no_header_may_lack_the_label_and_the_id(tmp_path, schema):
    assert read_queries(saved(tmp_path, "a1,5,6\na2,7,8\n"), schema).ids == ["a1", "a2"]
    assert read_queries(saved(tmp_path, "5,6\n"), schema).numbers == [[5, 6]]
    with pytest.raises(InputError, match="no header, and has 5 columns"):
        read_queries(saved(tmp_path, "5,6,7,8,9\n"), schema)


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        ("5,6,café\n", [5, 6]),
        ("5.5,6,1\n", [5.5, 6]),
        ("100,5,6.5\n", [5, 6.5]),
        ("".join(f"{key},5,6\n" for key in range(20)), [5, 6]),
        ("".join(f"{year},5,a\n" for year in range(2000, 2020)), [2000, 5]),
        ("8,9,1\n9,8,1\n", None),
        ("".join(f"{area * 7},5,1\n" for area in range(20)), None),
        ("10,5,6\n20,5,n.d.\n30,5,6\n", None),
    ],
)
def test_queries_with_no_header_that_lack_one_of_the_two(tmp_path, schema, content, numbers):
    if numbers:
        assert read_queries(saved(tmp_path, content), schema).numbers[0] == numbers
    else:
        with pytest.raises(InputError, match="it may be 'key' or 'kind'"):
            read_queries(saved(tmp_path, content), schema)


def test_wavelengths_are_a_header_once_they_are_known(tmp_path):
    schema = schema_of(saved(tmp_path, "400,500,600,c\n1,2,3,a\n", "train.csv"), label="c")
    for content in ("400,500,600\n7,8,9\n", "Name,400,500,600,700\ns,7,8,9,0\n", "7,8,9\n"):
        assert read_queries(saved(tmp_path, content), schema).numbers == [[7, 8, 9]]
    assert read_queries(saved(tmp_path, "400,400,9\n"), schema).numbers == [[400, 400, 9]]
    with pytest.raises(InputError, match="--header or --no-header"):
        read_queries(saved(tmp_path, "600,500,400\n7,8,9\n"), schema)


def test_a_label_spelled_like_a_column_does_not_make_a_header(tmp_path):
    schema = schema_of(saved(tmp_path, "x,y,letter\n1,2,A\n", "train.csv"), label="letter")
    assert read_queries(saved(tmp_path, "3,4,X\n5,6,Y\n"), schema).labels == ["X", "Y"]


def test_counters_are_a_header_over_fractions_and_a_question_over_integers(tmp_path):
    assert read(saved(tmp_path, "0,1,2\n0.5,1.5,2\n")).numbers == [[0.5, 1.5, 2]]
    path = saved(tmp_path, "0,1,2\n3,4,5\n")
    with pytest.raises(InputError, match="--header or --no-header"):
        read(path)
    assert read(path, ReadOptions(header=True)).numbers == [[3, 4, 5]]
    assert read(path, ReadOptions(header=False)).numbers == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("missing", ["NA", "?", "", " n/a ", "NaN", "null"])
def test_missing_numbers(tmp_path, missing):
    path = saved(tmp_path, f"a,b\n1,2\n{missing},4\n")
    assert read(path).numbers == [[1, 2], [None, 4]]


def test_a_row_of_na_is_data(tmp_path):
    assert read(saved(tmp_path, "a,b\n1,2\nNA,NA\n,\n")).numbers == [[1, 2], [None, None]]
    assert read(saved(tmp_path, 'a\n1\n""\ninf\n')).numbers == [[1], [None], [float("inf")]]


@pytest.mark.parametrize("last", ["1.5", "1,5"])
def test_a_first_decimal_after_many_integers(tmp_path, monkeypatch, last):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 100_000)
    rows = read(saved(tmp_path, "a;b\n" + "1;2\n" * 100_000 + f"{last};2\n"))
    assert (len(rows.numbers), rows.numbers[-1]) == (100_001, [1.5, 2])


def test_thousands_are_read_once_the_mark_is_known(tmp_path):
    assert read(saved(tmp_path, "a;b\n1.234;0,5\n")).numbers == [[1234, 0.5]]
    path = saved(tmp_path, "a;b\n1.234;5\n")
    with pytest.raises(InputError, match=r"'1\.234' in column 'a'(?s:.*)--decimal"):
        read(path)
    assert read(path, ReadOptions(decimal=",")).numbers == [[1234, 5]]
    assert read(path, ReadOptions(decimal=".")).numbers == [[1.234, 5]]


def test_quoted_newlines_across_blocks(tmp_path, small_blocks):
    labels = [f'line one\n\nline "{row}", two' for row in range(20)]
    lines = [f'{row},"{label.replace(chr(34), chr(34) * 2)}"\n' for row, label in enumerate(labels)]
    assert read(saved(tmp_path, "a,kind\n" + "".join(lines)), label="kind").labels == labels


def test_batches_are_full_and_ranges_exact(tmp_path, small_blocks):
    path = saved(tmp_path, "a,b\n" + "".join(f"{row},0\n" for row in range(25)))
    source = source_of(path, schema_of(path))
    assert (source.rows, source.splittable) == (None, False)
    assert [len(batch.numbers) for batch in source.batches(10)] == [10, 10, 5]
    assert collect(source.batches(4, 7, 18)).numbers == [[row, 0] for row in range(7, 18)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "\n010,1\n", "line 6: this row has 2 cells"),
        (CLEAN + "010,1,2,x,y\n", "line 5: this row has 5 cells"),
        (CLEAN + '010,1,2,"x\n011,1,2,y\n', "line 5: a quote"),
        (CLEAN + '010,1,2,"x\n011,1,2,"y"\n', "line 5: a quote"),
        (CLEAN + '010,1,2,"x', "line 5: a quote"),
        (CLEAN + "\n010,1,tall,x\n", "line 6, column 'height': 'tall' is not a number"),
        (CLEAN + "Total,0.75,90,\n", "line 5: the last row begins with 'Total'"),
        (CLEAN + "\0\0\0\0", "line 5 holds a zero byte"),
        (CLEAN.replace("height", "width"), "columns 2 and 3 of the header are both named"),
        (CLEAN.replace("height", "hieght"), "no column named 'height'(?s:.*)in it: 'hieght'"),
        (HEADER, "no data rows"),
        ("\n\n", "no data rows"),
        ("", "no data rows"),
    ],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, schema, content, message):
    with pytest.raises(InputError, match=rf"data\.csv.*{message}"):
        read_queries(saved(tmp_path, content), schema)


@pytest.mark.parametrize(("suffix", "codec"), [("gz", "gzip"), ("zst", "zstd")])
def test_a_truncated_archive(tmp_path, suffix, codec):
    packed = pa.compress((HEADER + "\n" + BODY * 50).encode(), codec, asbytes=True)
    with pytest.raises(InputError, match="cut short"):
        read(saved(tmp_path, packed[:-6], f"a.csv.{suffix}"), label="kind", id="key")


def test_another_encoding_far_into_the_file_asks_for_the_option(tmp_path):
    path = saved(tmp_path, ("a,kind\n" + f"1,{'x' * 60}\n" * 20_000 + "2,café\n").encode("cp1252"))
    with pytest.raises(InputError, match=r"line 20002 .* --encoding"):
        read(path, label="kind")
    assert read(path, ReadOptions(encoding="cp1252"), label="kind").labels[-1] == "café"


def test_a_given_delimiter(tmp_path):
    assert read(saved(tmp_path, "a:b\n1:2\n"), ReadOptions(delimiter=":")).numbers == [[1, 2]]


@pytest.mark.parametrize("option", ["encoding", "delimiter", "decimal"])
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(InputError, match=f"--{option}"):
        read(saved(tmp_path, CLEAN), ReadOptions(**{option: "nonsense"}))


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_COLUMNS", 2)
    with pytest.raises(InputError, match="3 columns"):
        read(saved(tmp_path, "a,b,c\n1,2,3\n"))
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 1 << 20)
    with pytest.raises(InputError, match="line 2 is longer than 1 MiB"):
        read(saved(tmp_path, "a,b\n1," + "x" * (3 << 20)))


@pytest.mark.parametrize("label", ["\N{MINUS SIGN}3", "±", "№5 °C", "ÀÉÎÕÜ"])
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path, label):
    (path := tmp_path / "t.csv").write_text(f"x,y\n1,{label}\n2,{label}\n", encoding="utf-8")
    assert find_encoding(str(path), None) == "utf_8"


def test_a_first_row_of_evenly_rising_numbers_may_be_a_header(tmp_path):
    path = saved(tmp_path, "400,410,420,430,440\n" + "0.5,0.2,0.7,0.1,0.9\n" * 3)
    with pytest.raises(InputError, match="--header or --no-header"):
        read(path)
    assert len(read(path, ReadOptions(header=True)).numbers) == 3
