"""This module writes a job's result as CSV, Parquet or Zarr, and reads one back."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from lknn import paths
from lknn.config import RESULT_FORMATS
from lknn.errors import InputError
from lknn.io.readers import cells
from lknn.io.readers.kept import as_plain_text
from lknn.io.writers.zarr_results import read_zarr, write_zarr
from lknn.threads import chunks, map_in_threads

# Text that already has apostrophes before a formula gets one more, so that it can be told apart.
FORMULA = r"^'*(\s*[=+\-@]|[\t\r])"
HARMLESS = r"^'*([+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?%?|[+\-/]+|[=@])$"
_DISTANCE = re.compile(r"(neighbor_\d+_)?distance")
_VARIED = re.compile(rf"row|neighbor(_\d+)?(_id)?|{_DISTANCE.pattern}")
_CSV_ROWS = 1 << 14  # that one thread writes out at a time
GATHERED_ROWS = 1 << 16  # small tables would make small row groups and rewrite Zarr chunks
GATHERED_BYTES = 32 << 20


def write_result(location: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> int:
    """Write the tables as one result, which appears whole or not at all.

    Returns the number of cells that got an apostrophe to keep a spreadsheet from running them.
    """
    suffix = _suffix(location)
    gathered = _gathered(schema, tables)
    if suffix != "parquet":
        schema, gathered = _flat(schema.empty_table()).schema, map(_flat, gathered)
    if suffix == "zarr":
        write_zarr(location, schema, gathered)
        return 0
    with paths.write_whole(location) as stream:
        if suffix == "csv":
            return _write_csv(stream, schema, gathered)
        # Row numbers and distances hardly repeat, and trying a dictionary on them doubles the time.
        repeating = [name for name in schema.names if not _VARIED.fullmatch(name)]
        # Nor can distances be compressed.
        packed = {n: "none" if _DISTANCE.fullmatch(n) else "snappy" for n in schema.names}
        with pq.ParquetWriter(
            stream, schema, use_dictionary=repeating, compression=packed, write_page_checksum=True
        ) as writer:
            for table in gathered:
                writer.write_table(table)
    return 0


def read_result(location: str, schema: pa.Schema | None = None) -> pa.Table:
    """Read a whole result. A CSV column that `schema` does not name has its type guessed."""
    suffix = _suffix(location)
    if suffix == "zarr":
        return read_zarr(location)
    content = pa.BufferReader(paths.filesystem(location).cat_file(location))
    if suffix == "parquet":
        return pq.ParquetFile(content).read()
    return pyarrow.csv.read_csv(
        content,
        parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types=schema and _as_written(schema),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )


def with_typed_labels(table: pa.Table, kinds: Mapping[str, str]) -> pa.Table:
    """Cast the named columns of text to their kinds: the value type of the training labels."""
    for name, kind in kinds.items():
        at = table.schema.get_field_index(name)
        if kind != "string" and at >= 0 and table.field(at).type == pa.string():
            labels = pc.utf8_ltrim(table.column(at), "+").cast(pa.type_for_alias(kind))
            table = table.set_column(at, name, labels)
    return table


def _suffix(location: str) -> str:
    suffix = location.rpartition(".")[2].lower()
    if suffix not in RESULT_FORMATS:
        raise InputError(f"{location}: a result's name must end in .csv, .parquet or .zarr.")
    return suffix


def _gathered(schema: pa.Schema, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Cast the tables to `schema`, and join small ones into larger ones."""
    held, rows, size = [], 0, 0
    for table in tables:
        held.append(table if table.schema == schema else table.cast(schema))
        rows += table.num_rows
        size += table.get_total_buffer_size()
        if rows >= GATHERED_ROWS or size >= GATHERED_BYTES:
            yield pa.concat_tables(held)
            held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held)


def _flat(table: pa.Table) -> pa.Table:
    """Turn into text each column that is no number or flag, since CSV and Zarr have little else."""
    for at, (name, kind) in enumerate(zip(table.column_names, table.schema.types, strict=True)):
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()):
            table = table.set_column(at, name, as_plain_text(table.column(at)))
    return table


def _as_written(schema: pa.Schema) -> pa.Schema:
    """Return the schema as a CSV result has it, with inert names and one type for all text."""

    def plain(kind: pa.DataType) -> pa.DataType:
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return pa.string() if cells.is_text(kind) else kind

    names = _inert(pa.array(schema.names, pa.string())).to_pylist()
    return pa.schema(zip(names, map(plain, schema.types), strict=True))


def _inert(text: pa.Array) -> pa.Array:
    """Put an apostrophe before each value that a spreadsheet would run as a formula."""
    # Labels repeat, and finding the distinct ones is several times as quick as the pattern.
    if not pc.any(pc.match_substring_regex(text.unique(), FORMULA)).as_py():
        return text
    formula = pc.match_substring_regex(text, FORMULA)
    formula = pc.and_not(formula, pc.match_substring_regex(text, HARMLESS))
    return pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)


def as_spelled(table: pa.Table) -> pa.Table:
    """Remove the apostrophes that were added to a CSV result to keep formulas from running."""

    def restored(text: pa.ChunkedArray) -> pa.ChunkedArray:
        rest = pc.utf8_slice_codeunits(text, 1)
        guarded = pc.and_(pc.starts_with(text, "'"), pc.equal(_inert(rest), text))
        return pc.if_else(guarded, rest, text)

    columns = [restored(c) if c.type == pa.string() else c for c in table.columns]
    return pa.table(columns, restored(pa.chunked_array([table.column_names])).to_pylist())


def _write_csv(stream: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table]) -> int:
    """Write the tables as CSV, and return the number of cells that got an apostrophe."""
    written, guarded = _as_written(schema), 0
    pyarrow.csv.write_csv(written.empty_table(), stream)

    def as_lines(table: pa.Table) -> tuple[pa.Buffer, int]:
        columns, lines = list(map(cells.decoded, table.columns)), pa.BufferOutputStream()
        inert = [_inert(c) if c.type == pa.string() else c for c in columns]
        options = pyarrow.csv.WriteOptions(include_header=False)
        pyarrow.csv.write_csv(pa.Table.from_arrays(inert, schema=written), lines, options)
        changed = (pc.not_equal(a, b) for a, b in zip(columns, inert, strict=True) if a is not b)
        return lines.getvalue(), sum(mask.true_count for mask in changed)

    for table in tables:
        for lines, count in map_in_threads(
            as_lines, (table[r] for r in chunks(len(table), _CSV_ROWS))
        ):
            stream.write(lines)
            guarded += count
    return guarded
