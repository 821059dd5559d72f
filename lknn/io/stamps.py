"""These functions tell whether a file has changed, and whether its writer has finished."""

import hashlib
import math
import os
import time
from collections.abc import Iterable
from typing import Any

from lknn import paths
from lknn.errors import InputError
from lknn.io.errors import reading
from lknn.io.readers.hdf5 import linked_files
from lknn.io.records import InputFile

Entry = dict[str, Any]  # what fsspec says of one path
TABLE_LOG = "the log of a table"
DANGLING = "a link to nothing"


def identity(location: str) -> str:
    """Return a string that is the same for every path that leads to one file."""
    return location if paths.is_remote(location) else os.path.realpath(location)


def is_folder(location: str, entry: Entry) -> bool:
    return os.path.isdir(location) if entry.get("islink") else entry["type"] == "directory"


def stamped(location: str, entry: Entry | None = None, may_link: bool = True) -> InputFile:
    """Record a file or a Zarr folder as it is now.

    Passing the `entry` from a folder listing saves a request. Unless the file `may_link` to others,
    as an HDF5 file can, it is not opened.
    """
    fs = paths.filesystem(location)
    entry = entry or fs.info(location)
    if is_folder(location, entry):
        entries = fs.find(identity(location), detail=True)
        stamps = (f"{name} {_stamp(chunk)}" for name, chunk in sorted(entries.items()))
        size = sum(chunk["size"] for chunk in entries.values())
        return InputFile(location, size, _hashed(stamps), _touched(location, sorted(entries)))
    if entry.get("islink"):
        if not os.path.exists(location):
            # A broken link must fail as one bad file, and not fail its whole folder.
            return InputFile(location, 0, DANGLING)
        with reading(location):
            entry = fs.info(identity(location))
    touched = _touched(location, [location, *(linked_files(location) if may_link else ())])
    return InputFile(location, entry["size"], _stamp(entry), touched)


def is_unchanged(file: InputFile) -> bool:
    """Return whether the file is still as it was when it was stamped."""
    if file.stamp == TABLE_LOG:
        return True
    if file.stamp == DANGLING:
        return os.path.islink(file.location) and not os.path.exists(file.location)
    try:
        return file == stamped(file.location)
    except FileNotFoundError:
        return False


def content_digest(location: str) -> str:
    """Hash all that a file or a folder holds. On S3 the ETags stand for the content."""
    if paths.is_remote(location):
        entries = paths.filesystem(location).find(location, detail=True)
        return _hashed(_stamp(entry) for _, entry in sorted(entries.items()))
    digests = []
    for name in _local_files(location):
        with open(name, "rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return _hashed(digests)


def has_settled(file: InputFile, seconds: float) -> bool:
    """Return whether nothing has written to the file for that many seconds."""
    return time.time() - _last_written(file) >= seconds


def last_touched(file: InputFile) -> float:
    """Return the latest ctime among a local input's files."""
    return max((os.stat(name).st_ctime for name in _local_files(file.location)), default=0.0)


def _last_written(file: InputFile) -> float:
    """Return when the input was last written to, or infinity if part of it has just vanished.

    A single S3 object gives 0, because it appears only once it is whole.
    """
    fs = paths.filesystem(file.location)
    if paths.is_remote(file.location):
        chunks = [] if fs.isfile(file.location) else fs.find(file.location, detail=True).values()
        return float(max((chunk["LastModified"].timestamp() for chunk in chunks), default=0))
    try:
        # A copied file can have an mtime in the future, but not such a ctime.
        stats = map(os.stat, _local_files(file.location))
        return max((min(stat.st_mtime, stat.st_ctime) for stat in stats), default=0.0)
    except FileNotFoundError:
        return math.inf


def _local_files(location: str) -> list[str]:
    """List the files that make up a local input, including those that an HDF5 file links to."""
    own = sorted(paths.filesystem(location).find(identity(location)))
    return [*own, *linked_files(location)]


def _stamp(entry: Entry) -> str:
    return f"{entry['size']}-{entry.get('ETag') or entry.get('mtime')}"


def _touched(location: str, names: Iterable[str]) -> str:
    """Hash local files' ctimes. `cp -p` preserves an mtime, but no program can set a ctime."""
    if paths.is_remote(location):
        return ""
    return _hashed(str(os.stat(name).st_ctime_ns) for name in names if os.path.exists(name))


def _hashed(lines: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()[:32]


def require_unchanged(file: InputFile) -> None:
    """Raise `InputError` if a file that has just been read is not as it was when it was stamped."""
    if not is_unchanged(file):
        raise InputError(f"{file.location} changed while it was being read. Run the job again.")
