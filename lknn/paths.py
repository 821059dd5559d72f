"""These functions handle local paths and s3:// URLs alike. A location is always a string."""

import errno
import json
import os
import re
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import fsspec

from lknn.errors import InputError
from lknn.limits import require_supported_system

_DRAFT_NAME = 50  # characters: a draft must fit a file system's 255 bytes if its file does
_S3_URL = re.compile(r"s3://(arn:[\w:-]+|[\w.-]+)(/[^/].*|/*)", re.DOTALL)


def is_remote(location: str) -> bool:
    return location.startswith("s3://")


def absolute(location: str | os.PathLike[str]) -> str:
    """Check a location and make it absolute, since a worker may have another working directory."""
    require_supported_system()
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
        from lknn.s3 import S3
    except ImportError as error:
        raise InputError(f"{location}: S3 needs lknn's `s3` extra (the s3fs package).") from error
    # Other processes write to the bucket, so a cached listing would go stale.
    return S3(use_listings_cache=False)


@contextmanager
def reaching(location: str) -> Iterator[None]:
    """Turn a missing or forbidden location into an `InputError` that names it.

    Wrap a job's first requests in this, because S3's own errors do not name the location.
    """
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
    except OSError as error:  # An empty object and a Zarr folder have no first byte.
        return not isinstance(error, PermissionError)
    return True


def exists(location: str) -> bool:
    return bool(filesystem(location).exists(location))


def children(folder: str) -> list[str]:
    """List the names directly inside a folder, sorted. A missing folder has none."""
    try:
        entries = filesystem(folder).ls(folder, detail=False)
    except FileNotFoundError:
        return []
    # The AWS console marks a folder with an object of its name and a slash.
    return sorted(filter(None, (entry.rsplit("/", 1)[-1] for entry in entries)))


def remove(location: str) -> None:
    """Delete a file or a whole folder, if it exists."""
    fs = filesystem(location)
    if is_remote(location):
        fs.delete_keys(fs.find(location))
    elif fs.exists(location):
        fs.rm(location, recursive=True)


def remove_all(locations: Collection[str]) -> None:
    """Delete many files or folders. On S3 their parents are listed once, not each of them."""
    for parent, names in _by_folder(locations).items():
        if len(names) == 1 or not is_remote(parent):
            for name in names:
                remove(f"{parent}/{name}")
            continue
        fs, start = filesystem(parent), len(parent.removeprefix("s3://")) + 1
        fs.delete_keys([key for key in fs.find(parent) if key[start:].partition("/")[0] in names])


def remove_if_empty(folder: str) -> None:
    if not is_remote(folder):  # A bucket has no empty folders.
        with suppress(OSError):
            os.rmdir(folder)


def _by_folder(locations: Iterable[str]) -> dict[str, set[str]]:
    """Group the locations' last components by their parent folder."""
    names: dict[str, set[str]] = {}
    for folder, name in (location.rsplit("/", 1) for location in locations):
        names.setdefault(folder, set()).add(name)
    return names


def sync(path: str) -> None:
    """Flush a local file's content, or the names in a local folder, to disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # A user may be allowed to add to a folder, but not to open it.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: str) -> None:
    """Create a local folder and any missing parents, so that they outlast a power cut."""
    if not is_remote(folder) and not os.path.isdir(folder):
        make_folder(parent := os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        sync(parent)


def flush(folders: Iterable[str], root: str) -> None:
    """Flush local folders to disk, with all that they hold and their parents up to `root`."""
    if is_remote(root):
        return
    parents = {root}
    for folder in folders:
        for inner, _, files in os.walk(folder):
            for path in (*(f"{inner}/{name}" for name in files), inner):
                sync(path)
        while (folder := os.path.dirname(folder)).startswith(f"{root}/"):
            parents.add(folder)
    for parent in parents:
        sync(parent)


def draft_beside(location: str) -> str:
    """Return a fresh hidden name in the same folder, under which to write a file at first."""
    folder, name = location.rsplit("/", 1)
    return f"{folder}/.{name[:_DRAFT_NAME]}.{uuid.uuid4().hex[:8]}.draft"


@contextmanager
def write_whole(location: str, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a file that appears complete when the block ends, or not at all.

    A `durable` one is on the disk by then, and so outlasts a power cut.
    """
    draft, fs, folder = draft_beside(location), filesystem(location), os.path.dirname(location)
    if durable := durable and not is_remote(location):
        make_folder(folder)
    try:
        with fs.open(draft, "wb") as stream:
            yield stream
        if durable:
            sync(draft)
        (fs.cp_file if is_remote(location) else os.replace)(draft, location)
        if durable:
            sync(folder)
    finally:
        remove(draft)


def write_json(location: str, value: Any, indent: int | None = None, durable: bool = True) -> None:
    """Write a JSON file that appears complete or not at all, as with `write_whole`."""
    content = json.dumps(value, indent=indent, allow_nan=False).encode()
    if is_remote(location):
        filesystem(location).pipe_file(location, content)  # One PUT is already all or nothing.
        return
    with write_whole(location, durable) as stream:
        stream.write(content)


def remove_drafts(locations: Iterable[str]) -> None:
    """Delete the drafts that killed writers left beside these files."""
    for folder, names in _by_folder(locations).items():
        drafted = {name[:_DRAFT_NAME] for name in names}
        for child in children(folder):
            if child.endswith(".draft") and child[1:].rsplit(".", 2)[0] in drafted:
                remove(f"{folder}/{child}")


def read_json(location: str) -> Any:
    return json.loads(filesystem(location).cat_file(location))
