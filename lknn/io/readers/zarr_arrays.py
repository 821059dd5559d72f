"""This module opens users' Zarr arrays and groups."""

import itertools
from typing import Any

import numpy as np

from lknn import paths


def zarr_store(location: str, read_only: bool) -> Any:
    """Return a Zarr store for a local or S3 location."""
    import zarr.storage
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

    if paths.is_remote(location):
        # Given the URL, Zarr would open an S3 session of its own and never close it.
        shared = AsyncFileSystemWrapper(paths.filesystem(location), asynchronous=True)
        return zarr.storage.FsspecStore(shared, read_only, location.removeprefix("s3://"))
    return zarr.storage.LocalStore(location, read_only=read_only)


def open_members(location: str, bare_name: str) -> dict[str, Any]:
    """Return a group's arrays by their paths, or a lone array under `bare_name`."""
    import zarr

    root = zarr.open(zarr_store(location, read_only=True), mode="r")
    if isinstance(root, zarr.Array):
        return {bare_name: root}
    # Zarr's own listing takes an S3 folder's marker for a member that holds itself, without end.
    arrays, groups = dict[str, Any](), [root]
    while groups:
        group = groups.pop()
        for name in paths.children(f"{location}/{group.path}"):
            if isinstance(member := group.get(name), zarr.Group):
                groups.append(member)
            elif member is not None:
                arrays[member.path] = member
    return dict(sorted(arrays.items()))


def has_stored_row(location: str, array: Any, row: int) -> bool:
    """Return whether any chunk of a row is stored. Zarr reads other rows as the fill value."""
    if array.shards:
        # A shard's writer leaves out exactly those inner chunks that hold only the fill value.
        first = row - row % array.chunks[0]
        band = array[first : first + array.chunks[0]]
        return not np.array_equal(band, np.full_like(band, array.fill_value), equal_nan=True)
    others = map(range, array.cdata_shape[1:])
    folder = f"{location}/{array.path}".rstrip("/")
    return any(
        paths.exists(f"{folder}/{array.metadata.encode_chunk_key(corner)}")
        for corner in itertools.product([row // array.chunks[0]], *others)
    )
