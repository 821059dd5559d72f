"""This module writes objects in memory as files, so that jobs have only one kind of input."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa

from lknn import paths
from lknn.errors import InputError
from lknn.io import in_memory
from lknn.io.errors import shown
from lknn.io.in_memory import as_arrow, as_column, is_lazy, partition_lengths, unordered_steps
from lknn.io.readers import cells
from lknn.io.readers.arrays import FEATURES
from lknn.io.readers.columnar import COPIES
from lknn.io.readers.sparse_npz import CSR_PARTS
from lknn.io.readers.zarr_arrays import zarr_store
from lknn.io.records import TEXT
from lknn.io.writers.zarr_results import create_array
from lknn.kernels.sparse_rows import SparseRows
from lknn.threads import chunks

IN_MEMORY = "the data in memory"  # what reports and messages call it
CHUNK_BYTES = 8 << 20
MAX_CHUNK_ROWS = 1 << 16
_FILE_BYTES = 24 << 20


def materialize(
    data: Any, folder: str, extra: Mapping[str, Any] = MappingProxyType({})
) -> list[str]:
    """Write `data` and the `extra` columns under `folder`; return the files in row order.

    Extra columns are matched to rows by position, never by a pandas index.
    """
    folder = paths.absolute(folder)
    if in_memory.is_frame(data) and is_lazy(data):
        _refuse_clash(list(map(str, data.columns)), extra)
        return _write_partitions(data, folder, extra)
    if hasattr(data, "tocsr"):
        return _write_sparse(data, folder, extra)
    if (stream := in_memory.as_stream(data)) is None:
        _refuse_clash([FEATURES], extra)
        return [_write_array(data, f"{folder}/0-0.zarr", extra)]
    columns = {
        name: np.asarray(as_column(name, values, data, None)) for name, values in extra.items()
    }
    locations, rows = list[str](), 0
    for table in _tables(stream):
        slices = {name: column[rows : rows + len(table)] for name, column in columns.items()}
        if all(len(values) == len(table) for values in slices.values()):
            locations.append(
                _write_table(table, slices, f"{folder}/{len(locations)}-{rows}.arrows")
            )
        rows += len(table)
    _check_rows(rows)
    for name, column in columns.items():
        in_memory.require_one_each(name, column.shape, rows)
    return locations


def name_the_data(message: str, folder: str) -> str:
    """Rewrite a message about the files under `folder` as one about the object in memory.

    `materialize` ends each file's name with the number of its first row, so a row of a file can be
    turned into a row of the object.
    """

    def renamed(match: re.Match[str]) -> str:
        return IN_MEMORY + (f"{match[2]}{int(match[1]) + int(match[3])}" if match[2] else "")

    file = rf"{re.escape(folder)}/\d+-(\d+)\.\w+"
    return re.sub(rf"{file}(?:([,:] (?:data )?row )(\d+))?", renamed, message)


def _check_rows(rows: int) -> None:
    if rows == 0:
        raise InputError("The data has no rows.")


def _refuse_clash(names: list[str], extra: Mapping[str, Any]) -> None:
    if clash := set(names).intersection(extra):
        raise InputError(
            f"The data already has a column named {shown(min(clash))}. "
            "Give its name, in place of its values."
        )


def _tables(stream: pa.RecordBatchReader) -> Iterator[pa.Table]:
    """Regroup the stream's rows into tables of a size that suits one task."""
    # A slice of a string view would be written with all the text of the whole column.
    plain = [
        f.with_type(pa.large_string()) if f.type == pa.string_view() else f for f in stream.schema
    ]
    schema, held, size = pa.schema(plain, stream.schema.metadata), [], 0
    for batch in stream:
        batch = batch if batch.schema == schema else batch.cast(schema)
        step = max(_FILE_BYTES * len(batch) // max(batch.nbytes, 1), 1)
        for start in range(0, len(batch), step):
            held.append(batch.slice(start, step))
            if (size := size + held[-1].nbytes) >= _FILE_BYTES // 2:
                yield pa.Table.from_batches(held, schema)
                held, size = [], 0
    if held:
        yield pa.Table.from_batches(held, schema)


def _write_table(table: pa.Table, extra: Mapping[str, np.ndarray], location: str) -> str:
    """Write a table and its `extra` columns as an Arrow stream file, and return its location."""
    indexes = (table.schema.pandas_metadata or {}).get("index_columns", [])
    # Labels taken from a frame's index come with its name, and then stand in for it.
    table = table.drop_columns([n for n in extra if n in indexes and n in table.column_names])
    _refuse_clash(table.column_names, extra)
    columns = {name: pa.chunked_array([as_arrow(values)]) for name, values in extra.items()}
    # The column from which the labels were taken must not stay a feature.
    copies = [name for column in columns.values() for name in _copies(table, column)]
    table = table.replace_schema_metadata(
        (table.schema.metadata or {}) | {COPIES: json.dumps(copies)}
    )
    for name, column in columns.items():
        table = table.append_column(name, column)
    with (
        paths.write_whole(location, durable=False) as stream,
        pa.ipc.new_stream(stream, table.schema) as writer,
    ):
        writer.write_table(table.combine_chunks())
    return location


def _copies(table: pa.Table, values: pa.ChunkedArray) -> Iterator[str]:
    """Yield the names of the columns that equal `values`, comparing a few rows first for speed."""
    given = cells.decoded(values)
    for name, column in zip(table.column_names, table.columns, strict=True):
        with contextlib.suppress(pa.ArrowException):
            parts = (
                cells.decoded(column[:rows]).cast(given.type).equals(given[:rows])
                for rows in (8, None)
            )
            if all(parts):
                yield name


def _write_partition(frame: Any, extra: Mapping[str, np.ndarray], location: str) -> str:
    return _write_table(in_memory.from_pandas(frame), extra, location)


def _write_partitions(frame: Any, folder: str, extra: Mapping[str, Any]) -> list[str]:
    """Write each partition of a Dask frame as a file, and return the files in row order."""
    import dask

    lengths, columns = partition_lengths(frame), {}
    _check_rows(sum(lengths))
    for name, values in extra.items():
        if (joined := _joined(frame, values, name, lengths)) is not None:
            frame = joined
        else:
            columns[name] = as_column(name, values, frame, sum(lengths))
    writes: list[Any] = []
    for part, length, stop in zip(frame.to_delayed(), lengths, accumulate(lengths), strict=True):
        # A partition that was empty is written too, because `set_index` may cut elsewhere when the
        # frame is computed again.
        slices = {name: column[stop - length : stop] for name, column in columns.items()}
        location = f"{folder}/{len(writes)}-{stop - length}.arrows"
        writes.append(dask.delayed(_write_partition)(part, slices, location))
    return list(dask.compute(*writes))


def _joined(frame: Any, series: Any, name: str, lengths: list[int]) -> Any:
    """Add a Dask series that derives from the frame as a column; return None for other values.

    If the two were computed apart, each would run their shared merge or shuffle for itself and get
    a different row order.
    """
    import dask.dataframe

    if not isinstance(series, dask.dataframe.Series) or partition_lengths(series) != lengths:
        return None
    meta = _beside(frame._meta, series._meta, name)
    joined = frame.map_partitions(
        _beside, series, name, meta=meta, align_dataframes=False, enforce_metadata=False
    )
    shared = unordered_steps(frame) == unordered_steps(series) == unordered_steps(joined)
    return joined if shared else None


def _beside(frame: Any, series: Any, name: str) -> Any:
    return frame.assign(**{name: series.array})


def _as_stored_text(values: np.ndarray) -> np.ndarray:
    text = as_arrow(values).cast(pa.string()).fill_null("")
    return text.to_numpy(zero_copy_only=False).astype(TEXT)


def _storable(column: Any) -> Any:
    """Convert a column to a type that Zarr holds: numbers if all the values are, or else text.

    A lazy column of objects always becomes text, because its values have not been seen.
    """
    if column.dtype.kind in "biuf":
        return column
    if is_lazy(column):
        return column.map_blocks(_as_stored_text, meta=np.empty(0, object))
    array = as_arrow(column)
    typed = array.to_numpy(zero_copy_only=False)
    # Integers with nulls have become floats, which may have rounded them.
    rounded = pa.types.is_integer(array.type) and array.null_count
    return typed if typed.dtype.kind in "biuf" and not rounded else _as_stored_text(column)


def _write_sparse(matrix: Any, folder: str, extra: Mapping[str, Any]) -> list[str]:
    """Write a SciPy matrix and its `extra` columns as .npz files, and return them in row order."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"The data has the shape {matrix.shape} and holds {matrix.dtype}. A sparse matrix must "
            "have two dimensions and real numbers: for one row, use .reshape(1, -1)."
        )
    _refuse_clash([FEATURES, *CSR_PARTS], extra)
    _check_rows(len(rows := SparseRows.of(matrix)))
    columns = {
        n: _storable(np.asarray(as_column(n, v, matrix, len(rows)))) for n, v in extra.items()
    }
    locations: list[str] = []
    for some in chunks(len(rows), _FILE_BYTES * len(rows) // rows.nbytes):
        own = rows[some]
        arrays: dict[str, Any] = {
            "shape": own.shape,
            "indptr": own.starts,
            "indices": own.columns,
            "data": own.values,
        }
        for name, column in columns.items():  # An .npz file has no text of varying length.
            arrays[name] = column[some].tolist() if column.dtype == TEXT else column[some]
        locations.append(f"{folder}/{len(locations)}-{some.start}.npz")
        with paths.write_whole(locations[-1], durable=False) as stream:
            np.savez(stream, **arrays)
    return locations


def _write_array(data: Any, location: str, extra: Mapping[str, Any]) -> str:
    """Write an array and its `extra` columns as a Zarr group, and return its location."""
    import zarr

    try:
        vectors = in_memory.as_array(data)
        if vectors.dtype.kind == "O" and vectors.ndim:
            vectors = vectors.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The data is not a rectangular array of numbers: {error}") from error
    if vectors.dtype.kind not in "biuf" or vectors.ndim == 0:
        raise InputError(
            "The data must be an array of real numbers, a SciPy sparse one, or a table that has "
            f"the Arrow stream interface, not a {type(data).__name__} of {vectors.dtype}."
        )
    rows = vectors.shape[0]
    _check_rows(vectors.size)
    arrays = {
        name: _storable(as_column(name, values, data, rows)) for name, values in extra.items()
    }
    arrays[FEATURES] = vectors
    chunk_rows = min(rows, MAX_CHUNK_ROWS, max(1, CHUNK_BYTES // max(vectors.nbytes // rows, 1)))
    group = zarr.create_group(zarr_store(location, read_only=False), overwrite=True)
    lazy, targets = [], []
    for name, array in arrays.items():
        chunk = (chunk_rows, *array.shape[1:])
        dtype = array.dtype if array.dtype.kind in "biuf" else TEXT
        target = create_array(group, name, array.shape, chunk, dtype)
        if is_lazy(array):
            # Dask's chunks must match Zarr's, so that two tasks never write to one chunk.
            lazy.append(array.rechunk(chunk))
            targets.append(target)
        else:
            target[:] = array
    if lazy:
        import dask.array

        dask.array.store(lazy, targets, lock=False)
    return location
