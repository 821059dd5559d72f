"""These functions convert objects in memory to NumPy arrays and Arrow data."""

import contextlib
import json
import math
from typing import Any

import numpy as np
import pyarrow as pa

from lknn.errors import InputError
from lknn.io.errors import shown
from lknn.io.readers.vectors import is_vector_type
from lknn.io.records import TEXT

# Dask's shuffle tasks with these names give rows in the order in which they happen to arrive.
_UNORDERED_TASKS = ("zpartd", "shuffle-transfer", "hash-join-transfer")


def is_lazy(data: Any) -> bool:
    """Return whether the data is a Dask collection."""
    return hasattr(data, "__dask_graph__")


def is_frame(data: Any) -> bool:
    """Return whether the data is a pandas or a Dask frame."""
    return hasattr(data, "columns") and hasattr(data, "iloc")


def as_stream(data: Any) -> pa.RecordBatchReader | None:
    """Return any library's table as an Arrow stream, or None if the data is not a table."""
    if is_frame(data):
        return from_pandas(data).to_reader()
    if hasattr(data, "__arrow_c_stream__") and getattr(data, "ndim", 2) != 1:
        # A lone column has the stream interface too, and fails here.
        with contextlib.suppress(pa.ArrowInvalid):
            return pa.RecordBatchReader.from_stream(data)
    return None


def as_array(data: Any) -> Any:
    """Return the data as a NumPy array, or as a Dask array whose chunk sizes are known."""
    if not is_lazy(data):
        return _unmasked(data)
    import dask
    import dask.array

    if isinstance(data, dask.array.Array):
        if np.ma.isMaskedArray(data._meta):
            data = data.map_blocks(_unmasked, meta=_unmasked(data._meta))
        return data.copy().compute_chunk_sizes() if math.isnan(data.size) else data
    dtype = np.asarray(data._meta).dtype
    return dask.array.concatenate(
        [
            dask.array.from_delayed(dask.delayed(np.asarray)(part), (length,), dtype)
            for part, length in zip(data.to_delayed(), partition_lengths(data), strict=True)
        ]
    )


def as_column(name: str, values: Any, data: Any, rows: int | None) -> Any:
    """Return `values` as a 1-D array that can be matched by position to the rows of `data`.

    `rows` is the number of those rows, or None if they have not been counted yet.
    """
    if unordered_steps(data) or unordered_steps(values):
        raise InputError(
            f"{shown(name)} cannot be matched to rows by position: a Dask merge or shuffle orders "
            "them afresh each time. Pass one frame that has the column, or persist() them together."
        )
    array = as_array(values)
    require_one_each(name, array.shape, array.size if rows is None else rows)
    return array.reshape(-1)


def require_one_each(name: str, shape: tuple[int, ...], rows: int) -> None:
    if shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"{shown(name)} has shape {shape}. It must hold one value for each of the "
            f"{rows:,} rows."
        )


def as_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    """Convert a column to Arrow. Mixed objects, intervals and the like become text, as in a CSV."""
    if values.dtype == TEXT:
        values = values.astype(object)
    with contextlib.suppress(pa.ArrowException, OverflowError):
        array = pa.array(values, from_pandas=True)
        kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
        if is_vector_type(kind) or not isinstance(kind, pa.ExtensionType | pa.StructType):
            return array
    import pandas

    return pa.array(pandas.array(np.asarray(values, object), "string"))


def partition_lengths(partitioned: Any) -> list[int]:
    return list(partitioned.map_partitions(len).compute())


def unordered_steps(data: Any) -> int:
    """Count the steps of a Dask graph that may order the rows differently on each run."""
    keys = data.__dask_graph__() if is_lazy(data) else ()
    names = {str(key[0] if isinstance(key, tuple) else key) for key in keys}
    return sum(name.startswith(_UNORDERED_TASKS) for name in names)


def _unmasked(data: Any) -> np.ndarray:
    """Return the data as a NumPy array, with NaN or None for each masked or null value."""
    if not np.ma.isMaskedArray(data):
        array = np.asarray(data)
        if array.ndim == 1 and array.dtype.kind == "f" and _is_column(data):
            column = pa.chunked_array(data)
            # Nulls made NumPy turn these integers into floats, which may round them.
            if pa.types.is_integer(column.type):
                return np.array(column.to_pylist(), object)
        return array
    # Labels and ids must not be rounded, so they become objects and not floats.
    if data.ndim == 1 and data.dtype.kind != "f":
        return np.where(np.ma.getmaskarray(data), np.array(None), data.data.astype(object))
    return np.ma.filled(data.astype(np.promote_types(data.dtype, np.float32)), np.nan)


def _is_column(data: Any) -> bool:
    return hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")


def from_pandas(frame: Any) -> pa.Table:
    """Convert a pandas frame to Arrow column by column, keeping its named index levels.

    pandas' own stream fails on a column of mixed objects, even one that a job would ignore.
    """
    own = list(map(str, frame.columns))
    indexes = {
        str(name): frame.index.get_level_values(level)
        for level, name in enumerate(frame.index.names)
        if name is not None and str(name) not in own
    }
    columns = [*(frame.iloc[:, at] for at in range(len(own))), *indexes.values()]
    notes = {"pandas": json.dumps({"index_columns": list(indexes)})}
    return pa.Table.from_arrays(list(map(as_arrow, columns)), [*own, *indexes], metadata=notes)
