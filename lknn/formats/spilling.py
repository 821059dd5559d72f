"""Writing NumPy, pandas and Dask objects as files, so that jobs have one kind of input."""

import contextlib
import math
from collections.abc import Mapping
from itertools import accumulate
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lknn import paths
from lknn.errors import InputError
from lknn.formats.arrays import FEATURES, zarr_store
from lknn.formats.problems import shown
from lknn.formats.records import TEXT
from lknn.formats.zarr_results import create_array

CHUNK_BYTES = 8 << 20
MAX_CHUNK_ROWS = 1 << 16
# Dask's tasks for the shuffles that give rows in the order in which they happen to arrive.
_UNORDERED_TASKS = ("zpartd", "shuffle-transfer", "hash-join-transfer")


def spill(data: Any, folder: str, extra: Mapping[str, Any] = MappingProxyType({})) -> list[str]:
    """Write `data` and the `extra` columns under `folder`; return the files in row order.

    Extra columns are matched to rows by position, never by a pandas index.
    """
    folder = paths.absolute(folder)
    is_frame = hasattr(data, "columns") and hasattr(data, "iloc")
    taken = set(map(str, data.columns)) if is_frame else {FEATURES}
    if clash := taken.intersection(extra):
        raise InputError(f"The data already has a column named {shown(min(clash))}.")
    if not is_frame:
        return [_spill_array(data, f"{folder}/data.zarr", extra)]
    if _is_lazy(data):
        return _spill_partitions(data, folder, extra)
    _check_rows(len(data))
    columns = {
        name: np.asarray(_column(name, values, data, len(data))) for name, values in extra.items()
    }
    return [_write_frame(data, columns, f"{folder}/data.parquet")]


def _is_lazy(data: Any) -> bool:
    return hasattr(data, "__dask_graph__")


def _check_rows(rows: int) -> None:
    if rows == 0:
        raise InputError("The data has no rows.")


def _as_array(data: Any) -> Any:
    """A NumPy array, or a Dask array whose chunk sizes are known."""
    if not _is_lazy(data):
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
            for part, length in zip(data.to_delayed(), _lengths(data), strict=True)
        ]
    )


def _unmasked(data: Any) -> np.ndarray:
    """A masked value is a missing one."""
    if not np.ma.isMaskedArray(data):
        return np.asarray(data)
    if data.ndim == 1 and data.dtype.kind != "f":  # labels and ids, which must not be rounded
        return np.where(np.ma.getmaskarray(data), np.array(None), data.data.astype(object))
    return np.ma.filled(data.astype(np.promote_types(data.dtype, np.float32)), np.nan)


def _unordered_steps(data: Any) -> int:
    keys = data.__dask_graph__() if _is_lazy(data) else ()
    names = {str(key[0] if isinstance(key, tuple) else key) for key in keys}
    return sum(name.startswith(_UNORDERED_TASKS) for name in names)


def _column(name: str, values: Any, data: Any, rows: int) -> Any:
    if _unordered_steps(data) or _unordered_steps(values):
        raise InputError(
            f"{shown(name)} cannot be matched to rows by position: a Dask merge or shuffle orders "
            "them afresh each time. Pass one frame that has the column, or persist() them together."
        )
    array = _as_array(values)
    if array.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"{shown(name)} has shape {array.shape}. It must hold one value for each of the "
            f"{rows:,} rows."
        )
    return array.reshape(rows)


def _arrow(values: Any) -> pa.Array:
    """Mixed Python objects, intervals and the like are read as a CSV of them would be."""
    if values.dtype == TEXT:
        values = values.astype(object)
    with contextlib.suppress(pa.ArrowException, OverflowError):
        array = pa.array(values, from_pandas=True)
        kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
        if not isinstance(kind, pa.ExtensionType | pa.StructType):
            return array
    import pandas

    return pa.array(pandas.array(np.asarray(values, object), "string"))


def _write_frame(frame: Any, extra: dict[str, np.ndarray], location: str) -> str:
    names = [*map(str, frame.columns), *extra]
    columns = [frame.iloc[:, at] for at in range(frame.shape[1])] + list(extra.values())
    try:
        table = pa.Table.from_arrays(list(map(_arrow, columns)), names)
        group_rows = _chunk_rows(table.nbytes // max(len(table), 1))
        with paths.write_whole(location) as stream:
            pq.write_table(table, stream, row_group_size=group_rows)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"The data frame has a column that lknn cannot use: {error}") from error
    return location


def _chunk_rows(row_bytes: int) -> int:
    return min(MAX_CHUNK_ROWS, max(1, CHUNK_BYTES // max(row_bytes, 1)))


def _spill_partitions(frame: Any, folder: str, extra: Mapping[str, Any]) -> list[str]:
    import dask

    lengths, columns = _lengths(frame), {}
    _check_rows(sum(lengths))
    for name, values in extra.items():
        if (joined := _joined(frame, values, name, lengths)) is not None:
            frame = joined
        else:
            columns[name] = _column(name, values, frame, sum(lengths))
    writes: list[Any] = []
    for part, length, stop in zip(frame.to_delayed(), lengths, accumulate(lengths), strict=True):
        # One that was empty is written too: `set_index` may cut elsewhere the second time.
        slices = {name: column[stop - length : stop] for name, column in columns.items()}
        location = f"{folder}/data{f'-{len(writes)}' if writes else ''}.parquet"
        writes.append(dask.delayed(_write_frame)(part, slices, location))
    return list(dask.compute(*writes))


def _lengths(partitioned: Any) -> list[int]:
    return list(partitioned.map_partitions(len).compute())


def _joined(frame: Any, series: Any, name: str, lengths: list[int]) -> Any:
    """The frame with a series of its own, or None for any other values.

    Computed apart, each would run their merge or shuffle for itself, in another row order.
    """
    import dask.dataframe

    if not isinstance(series, dask.dataframe.Series) or _lengths(series) != lengths:
        return None
    meta = _beside(frame._meta, series._meta, name)
    joined = frame.map_partitions(
        _beside, series, name, meta=meta, align_dataframes=False, enforce_metadata=False
    )
    shared = _unordered_steps(frame) == _unordered_steps(series) == _unordered_steps(joined)
    return joined if shared else None


def _beside(frame: Any, series: Any, name: str) -> Any:
    return frame.assign(**{name: series.array})


def _as_stored_text(values: np.ndarray) -> np.ndarray:
    text = _arrow(values).cast(pa.string()).fill_null("")
    return text.to_numpy(zero_copy_only=False).astype(TEXT)


def _storable(column: Any) -> Any:
    """Zarr holds no Python objects: they become numbers if they all are, else text."""
    if column.dtype.kind in "biuf":
        return column
    if _is_lazy(column):
        return column.map_blocks(_as_stored_text, meta=np.empty(0, object))
    array = _arrow(column)
    typed = array.to_numpy(zero_copy_only=False)
    rounded = pa.types.is_integer(array.type) and array.null_count  # into floats, for the NaN
    return typed if typed.dtype.kind in "biuf" and not rounded else _as_stored_text(column)


def _spill_array(data: Any, location: str, extra: Mapping[str, Any]) -> str:
    import zarr

    try:
        vectors = _as_array(data)
        if vectors.dtype.kind == "O" and vectors.ndim:
            vectors = vectors.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The data is not a rectangular array of numbers: {error}") from error
    if vectors.dtype.kind not in "biuf" or vectors.ndim == 0:
        raise InputError(
            "The data must be a dense array of real numbers or a data frame, "
            f"not a {type(data).__name__} of {vectors.dtype}."
        )
    rows = vectors.shape[0]
    _check_rows(vectors.size)
    arrays = {name: _storable(_column(name, values, data, rows)) for name, values in extra.items()}
    arrays[FEATURES] = vectors
    chunk_rows = min(rows, _chunk_rows(vectors.nbytes // rows))
    group = zarr.create_group(zarr_store(location, read_only=False), overwrite=True)
    lazy, targets = [], []
    for name, array in arrays.items():
        chunks = (chunk_rows, *array.shape[1:])
        dtype = array.dtype if array.dtype.kind in "biuf" else TEXT
        target = create_array(group, name, array.shape, chunks, dtype)
        if _is_lazy(array):
            lazy.append(array.rechunk(chunks))  # two tasks must never write to one chunk
            targets.append(target)
        else:
            target[:] = array
    if lazy:
        import dask.array

        dask.array.store(lazy, targets, lock=False)
    return location
