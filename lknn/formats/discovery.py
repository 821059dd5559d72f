"""From the files, folders and globs that a user names to the list of a job's inputs."""

import glob
import hashlib
import math
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from lknn import paths
from lknn.errors import InputError
from lknn.formats import suffixes
from lknn.formats.problems import reading
from lknn.formats.records import InputFile

Entry = dict[str, Any]  # what fsspec says of one path
# Hidden files, markers such as _SUCCESS, Office's locks, and a mounted disk's own folder.
SKIPPED_PREFIXES = (".", "_", "~$", "lost+found")
_TABLE_LOG = "the log of a table"
_DANGLING = "a link to nothing"


def find_files(patterns: Sequence[str], exclude: Sequence[str] = ()) -> list[InputFile]:
    """The inputs in the order given, and in natural order within a folder or a glob."""
    if not patterns:
        raise InputError("No input files were given.")
    excluded = {identity(paths.absolute(folder)) for folder in exclude}
    found: dict[str, InputFile] = {}
    for pattern in patterns:
        location = paths.absolute(pattern)
        with reading(location):
            files = list(_expand(location, excluded))
        if not files:
            raise InputError(
                f"{location}: no data files were found there. lknn reads {suffixes.SUPPORTED}."
            )
        for file in files:
            found.setdefault(identity(file.location), file)
    return list(found.values())


def files_in(folder: str, exclude: Sequence[str]) -> list[InputFile]:
    """A folder's inputs, of which there may be none. On S3 an empty one does not exist."""
    fs = paths.filesystem(folder)
    with reading(folder):
        if fs.isdir(folder):
            found = _walk(folder, set(map(identity, exclude)), frozenset())
            return [file for file in found if file.location != folder or _not_a_folder(folder)]
        if paths.is_remote(folder) and not fs.exists(folder) and fs.exists(folder.split("/")[2]):
            return []
    return _not_a_folder(folder)


def _not_a_folder(folder: str) -> NoReturn:
    raise InputError(f"{folder} is not a folder of files. Create it, or check the path.")


def is_unchanged(file: InputFile) -> bool:
    fs, location = paths.filesystem(file.location), file.location
    if file.stamp == _TABLE_LOG:
        return True
    if file.stamp == _DANGLING:
        return os.path.islink(location) and not os.path.exists(location)
    try:
        entry = fs.info(location)
    except FileNotFoundError:
        return False
    return file == (
        _zarr_folder(location) if _is_folder(location, entry) else _file(location, entry)
    )


def has_settled(file: InputFile, seconds: float) -> bool:
    """Whether writers have left it alone for so long."""
    return time.time() - _last_written(file) >= seconds


def _last_written(file: InputFile) -> float:
    """When a writer last touched it; long ago for an S3 object, which appears only when whole."""
    fs = paths.filesystem(file.location)
    if paths.is_remote(file.location):
        chunks = [] if fs.isfile(file.location) else fs.find(file.location, detail=True).values()
        return float(max((chunk["LastModified"].timestamp() for chunk in chunks), default=0))
    try:
        # A copy can bring along a time of writing from the future, but not a time of change.
        stats = map(os.stat, fs.find(identity(file.location)))
        return max((min(stat.st_mtime, stat.st_ctime) for stat in stats), default=0.0)
    except FileNotFoundError:
        return math.inf


def identity(location: str) -> str:
    """The same string for every path that leads to one file."""
    return location if paths.is_remote(location) else os.path.realpath(location)


def _natural_key(location: str) -> list[tuple[list[str | int], str]]:
    def runs(name: str) -> list[str | int]:
        parts = re.split(r"([0-9]+)", name.casefold())
        return [int(part) if at % 2 else part for at, part in enumerate(parts)]

    return [(runs(name), name) for name in location.split("/")]


def _located(name: str, beside: str) -> str:
    return ("s3://" if paths.is_remote(beside) else "") + name.rstrip("/")


def _expand(location: str, excluded: set[str]) -> Iterator[InputFile]:
    fs = paths.filesystem(location)
    if fs.isdir(location):
        yield from _walk(location, excluded, frozenset())
    elif fs.exists(location):
        suffixes.format_of(location)
        yield _file(location, fs.info(location))
    elif glob.has_magic(location):
        yield from _glob(location, excluded)
    else:
        raise InputError(f"{location}: no such file or folder. Check the path.")


def _glob(pattern: str, excluded: set[str]) -> Iterator[InputFile]:
    entries = paths.filesystem(pattern).glob(pattern, detail=True)
    matches = {_located(name, pattern): entry for name, entry in entries.items()}
    parts = pattern.split("/")
    fixed = next(at for at, part in enumerate(parts) if glob.has_magic(part))
    asked_suffix = suffixes.split_name(pattern)[1]
    walked: set[str] = set()
    for location in sorted(matches, key=_natural_key):
        names = location.split("/")
        lineage = ["/".join(names[: end + 1]) for end in range(fixed, len(names))]
        # A pattern such as _part*.csv asks for names that are otherwise skipped.
        asked = any(part.startswith(SKIPPED_PREFIXES) for part in parts[fixed:])
        if not asked and any(name.startswith(SKIPPED_PREFIXES) for name in names[fixed:]):
            continue
        if any(step in walked or identity(step) in excluded for step in lineage):
            continue
        suffix = suffixes.split_name(location)[1]
        if _is_folder(location, matches[location]):
            walked.add(location)
            yield from _walk(location, excluded, frozenset())
        elif suffix in suffixes.FORMATS or (
            suffix == asked_suffix and suffix in suffixes.FORMATS_BY_REQUEST
        ):
            yield _file(location, matches[location])


def _is_folder(location: str, entry: Entry) -> bool:
    return os.path.isdir(location) if entry.get("islink") else entry["type"] == "directory"


def _walk(folder: str, excluded: set[str], ancestors: frozenset[str]) -> Iterator[InputFile]:
    if identity(folder) in ancestors:  # a link back up the tree
        return
    entries = sorted(_entries(folder), key=lambda pair: _natural_key(pair[0]))
    held = {location for location, _ in entries}
    if any(f"{folder}/{marker}" in held for marker in suffixes.ZARR_MARKERS):
        yield _zarr_folder(folder)
        return
    if logs := [log for name in suffixes.TABLE_LOGS if (log := f"{folder}/{name}") in held]:
        yield InputFile(logs[0], 0, _TABLE_LOG)  # a bad file, so that it holds up no others
        return
    for location, entry in entries:
        if location.rpartition("/")[2].startswith(SKIPPED_PREFIXES):
            continue
        if _is_folder(location, entry):
            if identity(location) not in excluded:
                yield from _walk(location, excluded, ancestors | {identity(folder)})
        elif suffixes.split_name(location)[1] in suffixes.FORMATS:
            yield _file(location, entry)


def _entries(folder: str) -> Iterator[tuple[str, Entry]]:
    """On S3 a file and a folder can share a name, and a doubled slash makes a folder of none."""
    for entry in paths.filesystem(folder).ls(folder, detail=True):
        if (location := _located(entry["name"], folder)) != folder:
            yield location, entry
        elif entry["type"] == "directory":
            yield from _after_doubled_slash(folder).items()


def _after_doubled_slash(folder: str) -> dict[str, Entry]:
    """s3fs cannot list these by themselves, only find every key below them."""
    found: dict[str, Entry] = {}
    for key, entry in paths.filesystem(folder).find(folder, prefix="/", detail=True).items():
        location, name = f"s3://{key}", key.rpartition("/")[2]
        is_data = name in suffixes.ZARR_MARKERS or suffixes.split_name(name)[1] in suffixes.FORMATS
        if is_data and (first := re.match(rf"{re.escape(folder)}/+[^/]+", location)):
            child = paths.absolute(first[0])
            found[child] = entry if child == location else {"type": "directory"}
    return found


def _stamp(entry: Entry) -> str:
    return f"{entry['size']}-{entry.get('ETag') or entry.get('mtime')}"


def _file(location: str, entry: Entry) -> InputFile:
    if entry.get("islink"):
        if not os.path.exists(location):
            return InputFile(location, 0, _DANGLING)  # a bad file, not a bad folder
        with reading(location):
            entry = paths.filesystem(location).info(identity(location))
    return InputFile(location, entry["size"], _stamp(entry))


def _zarr_folder(folder: str) -> InputFile:
    entries = paths.filesystem(folder).find(identity(folder), detail=True)
    stamps = "\n".join(f"{name} {_stamp(entry)}" for name, entry in sorted(entries.items()))
    size = sum(entry["size"] for entry in entries.values())
    return InputFile(folder, size, hashlib.sha256(os.fsencode(stamps)).hexdigest()[:32])
