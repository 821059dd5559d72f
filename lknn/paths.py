"""Local paths and s3:// URLs, handled alike. A location is always a string."""

import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import fsspec

from lknn.errors import InputError

_DRAFT_NAME = 50  # characters: a draft must fit a file system's 255 bytes if its file does
_S3_URL = re.compile(r"s3://(arn:[\w:-]+|[\w.-]+)(/[^/].*|/*)", re.DOTALL)


def is_remote(location: str) -> bool:
    return location.startswith("s3://")


def absolute(location: str | os.PathLike[str]) -> str:
    """The location as a worker with another working directory must be given it."""
    text = os.fspath(location)
    if is_remote(text):
        if not _S3_URL.fullmatch(text):
            shown = "A URL with credentials in it" if "@" in text else text
            raise InputError(
                f"{shown} is not of the form s3://bucket/key. Name the bucket, and put one "
                "slash after it. Credentials come from the environment."
            )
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


@contextmanager
def reaching(location: str) -> Iterator[None]:
    """For a job's first requests to a place. S3's own errors do not say where they were met."""
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(
            f"Cannot use {location}: {error}\nCheck its name, and your credentials and permissions."
        ) from error


def is_readable(location: str) -> bool:
    if not is_remote(location):
        return os.access(location, os.R_OK)
    try:
        filesystem(location).cat_file(location, 0, 1)
    except OSError as error:  # an empty object and a Zarr folder have no first byte
        return not isinstance(error, PermissionError)
    return True


def exists(location: str) -> bool:
    return bool(filesystem(location).exists(location))


def children(folder: str) -> list[str]:
    """The names directly inside a folder; none if it does not exist."""
    try:
        entries = filesystem(folder).ls(folder, detail=False)
    except FileNotFoundError:
        return []
    # The AWS console marks a folder with an object of its name and a slash.
    return sorted(filter(None, (entry.rsplit("/", 1)[-1] for entry in entries)))


def remove(location: str) -> None:
    fs = filesystem(location)
    if is_remote(location):
        for key in fs.find(location):  # `rm` would take the brackets in a name for a pattern
            fs.rm_file(key)
    elif fs.exists(location):
        fs.rm(location, recursive=True)


def flush(location: str) -> None:
    """Get a local file, or all those in a folder, onto the disk, to outlast a power cut."""
    for file in () if is_remote(location) else filesystem(location).find(location):
        with open(file, "rb") as stream:
            os.fsync(stream.fileno())


def draft_beside(location: str) -> str:
    folder, name = location.rsplit("/", 1)
    return f"{folder}/.{name[:_DRAFT_NAME]}.{uuid.uuid4().hex[:8]}.draft"


@contextmanager
def write_whole(location: str) -> Iterator[IO[bytes]]:
    """Open a file that appears complete when the block ends, or not at all."""
    draft, fs = draft_beside(location), filesystem(location)
    try:
        with fs.open(draft, "wb") as stream:
            yield stream
        flush(draft)
        (fs.cp_file if is_remote(location) else os.replace)(draft, location)
    finally:
        remove(draft)


def write_json(location: str, value: Any, indent: int | None = None) -> None:
    content = json.dumps(value, indent=indent, allow_nan=False).encode()
    if is_remote(location):
        filesystem(location).pipe_file(location, content)  # one PUT is already all or nothing
        return
    with write_whole(location) as stream:
        stream.write(content)


def remove_drafts(locations: Iterable[str]) -> None:
    """Delete what killed writers of these files left beside them."""
    names: dict[str, set[str]] = {}
    for folder, name in (location.rsplit("/", 1) for location in locations):
        names.setdefault(folder, set()).add(name[:_DRAFT_NAME])
    for folder in names:
        for child in children(folder):
            if child.endswith(".draft") and child[1:].rsplit(".", 2)[0] in names[folder]:
                remove(f"{folder}/{child}")


def read_json(location: str) -> Any:
    return json.loads(filesystem(location).cat_file(location))
