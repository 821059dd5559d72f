"""Local paths and s3:// URLs, handled alike. A location is always a string."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import fsspec

from lknn.errors import InputError


def is_remote(location: str) -> bool:
    return location.startswith("s3://")


def absolute(location: str | os.PathLike[str]) -> str:
    """The location as a worker with another working directory must be given it."""
    text = os.fspath(location)
    if is_remote(text):
        return text.rstrip("/")
    if "://" in text:
        raise InputError(f"{text}: only local paths and s3:// URLs are supported.")
    return os.path.abspath(os.path.expanduser(text))


def filesystem(location: str) -> fsspec.AbstractFileSystem:
    if not is_remote(location):
        return fsspec.filesystem("file", auto_mkdir=True)
    try:
        # Other processes write to the bucket, so a cached listing would go stale.
        return fsspec.filesystem("s3", use_listings_cache=False)
    except ImportError as error:
        raise InputError(f"{location}: S3 needs lknn's `s3` extra (the s3fs package).") from error


def exists(location: str) -> bool:
    return bool(filesystem(location).exists(location))


def children(folder: str) -> list[str]:
    """The names directly inside a folder; none if it does not exist."""
    try:
        entries = filesystem(folder).ls(folder, detail=False)
    except FileNotFoundError:
        return []
    return sorted(entry.rstrip("/").rsplit("/", 1)[-1] for entry in entries)


def remove(location: str) -> None:
    if exists(location):
        filesystem(location).rm(location, recursive=True)


@contextmanager
def write_whole(location: str) -> Iterator[IO[bytes]]:
    """Open a file that appears complete when the block ends, or not at all."""
    folder, name = location.rsplit("/", 1)
    draft = f"{folder}/.{name}.{uuid.uuid4().hex[:8]}.draft"
    fs = filesystem(location)
    try:
        with fs.open(draft, "wb") as stream:
            yield stream
        fs.mv(draft, location)
    finally:
        remove(draft)


def write_json(location: str, value: Any, indent: int | None = None) -> None:
    with write_whole(location) as stream:
        stream.write(json.dumps(value, indent=indent, allow_nan=False).encode())


def read_json(location: str) -> Any:
    return json.loads(filesystem(location).cat_file(location))
