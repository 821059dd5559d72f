"""A Zarr result is a group with one array for each column.

Zarr has no nulls. A column that has some gets a boolean array of the same name under `_missing`.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from lknn import paths
from lknn.io.readers import cells
from lknn.io.readers.zarr_arrays import zarr_store
from lknn.io.records import TEXT

CHUNK_ROWS = 1 << 16
MISSING = "_missing"
ROOT_FILE = "zarr.json"


def _array_name(column: str) -> str:
    """Percent-escape what a path cannot hold, since class names end up in column names."""
    unsafe = r"[%/\\\x00-\x1f]|^[._]|^z(?=arr\.json$)"
    return re.sub(unsafe, lambda match: f"%{ord(match[0]):02X}", column)


def create_array(
    group: Any, name: str, shape: tuple[int, ...], chunks: tuple[int, ...], dtype: Any
) -> Any:
    """Create an uncompressed, checksummed Zarr array that stores even chunks of all fill values."""
    from zarr.codecs import Crc32cCodec

    return group.create_array(
        name,
        shape=shape,
        chunks=chunks,
        dtype=dtype,
        compressors=Crc32cCodec(),
        config={"write_empty_chunks": True},
    )


def _values(column: pa.Array) -> np.ndarray:
    """Convert a column to NumPy, with an empty string, NaN or zero in place of each null."""
    if column.type == pa.string():
        return column.fill_null("").to_numpy(zero_copy_only=False).astype(TEXT)
    if not pa.types.is_floating(column.type):
        column = column.fill_null(pa.scalar(0).cast(column.type))
    return column.to_numpy(zero_copy_only=False)


def write_zarr(location: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write the tables to a draft group, then publish it so that it appears whole or not at all."""
    draft = paths.draft_beside(location)
    paths.make_folder(os.path.dirname(location))
    try:
        _write_group(draft, schema, tables)
        _publish(draft, location)
    finally:
        paths.remove(draft)


def _write_group(location: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    import zarr

    store = zarr_store(location, read_only=False)
    notes = {key.decode(): value.decode() for key, value in (schema.metadata or {}).items()}
    group = zarr.create_group(store, attributes=notes | {"columns": schema.names})
    names = [_array_name(name) for name in schema.names]
    dtypes = [_values(cells.decoded(pa.array([], kind))).dtype for kind in schema.types]
    arrays = [
        create_array(group, name, (0,), (CHUNK_ROWS,), dtype)
        for name, dtype in zip(names, dtypes, strict=True)
    ]
    masks: dict[str, Any] = {}
    for table in tables:
        for name, array, column in zip(names, arrays, table.columns, strict=True):
            column = cells.decoded(column)
            if column.null_count and name not in masks:
                where = f"{MISSING}/{name}"
                masks[name] = create_array(group, where, array.shape, (CHUNK_ROWS,), bool)
            if name in masks:
                masks[name].append(column.is_null().to_numpy(zero_copy_only=False))
            array.append(_values(column))


def _publish(draft: str, location: str) -> None:
    """Put the finished draft in place of any earlier result."""
    if not paths.is_remote(location):
        earlier = f"{draft}.earlier"
        paths.flush([draft], os.path.dirname(draft))
        if os.path.lexists(location):
            os.rename(location, earlier)
        os.rename(draft, location)
        paths.sync(os.path.dirname(location))
        paths.remove(earlier)
        return
    # S3 cannot rename a folder. A group exists only while its root file does, so that file is
    # removed first and copied last.
    fs = paths.filesystem(location)
    paths.remove(f"{location}/{ROOT_FILE}")
    paths.remove(location)
    prefix = draft.removeprefix("s3://") + "/"
    keys = [key.removeprefix(prefix) for key in fs.find(draft)]
    for key in sorted(keys, key=lambda key: key == ROOT_FILE):
        fs.cp_file(f"{draft}/{key}", f"{location}/{key}")


def read_zarr(location: str) -> pa.Table:
    """Read a Zarr result as a table, with its nulls restored."""
    import zarr

    group: Any = zarr.open_group(zarr_store(location, read_only=True), mode="r")
    columns = {}
    for column in group.attrs["columns"]:
        name = _array_name(column)
        values = group[name][:]
        mask = group[f"{MISSING}/{name}"][:] if f"{MISSING}/{name}" in group else None
        if values.dtype.kind == "T":
            columns[column] = pa.array(values.astype(object), pa.string(), mask=mask)
        else:
            columns[column] = pa.array(values, mask=mask)
    return pa.table(columns)
