"""This module expands the files, folders and globs that a user names into a job's inputs."""

import glob
import posixpath
import re
from collections.abc import Iterator, Sequence

from lknn import paths
from lknn.errors import InputError
from lknn.io import suffixes
from lknn.io.errors import reading
from lknn.io.records import InputFile
from lknn.io.stamps import TABLE_LOG, Entry, identity, is_folder, stamped

# These prefixes mark hidden files, markers such as _SUCCESS, Office's lock files and a file
# system's recovery folder.
SKIPPED_PREFIXES = (".", "_", "~$", "lost+found")
_DOCUMENT = re.compile(r"readme|licen[cs]e|notes?\b|changelog|report\.json", re.IGNORECASE)
# A folder with an everyday name counts as a table's log only if it holds a file like this.
_LOG_ENTRIES = {"metadata": r".*\.metadata\.json(\.gz)?", "snapshot": r"snapshot-\d+"}


def find_files(
    patterns: Sequence[str], exclude: Sequence[str] = (), input_format: str | None = None
) -> list[InputFile]:
    """Return the inputs that the patterns name, without descending into the `exclude` folders."""
    return FileFinder(exclude, input_format).find(patterns)


def fixed_part(pattern: str) -> str:
    """Return the path that a pattern names, or the folder above a glob's first wildcard."""
    parts = (location := paths.absolute(pattern)).split("/")
    if not glob.has_magic(location) or paths.exists(location):
        return location
    return "/".join(parts[: _first_wildcard(parts)]) or "/"


class FileFinder:
    """A finder lists input files, and notes in `passed_over` skipped ones that may hold data."""

    def __init__(self, exclude: Sequence[str] = (), input_format: str | None = None) -> None:
        self._excluded = {identity(paths.absolute(folder)) for folder in exclude}
        self._input_format = input_format
        self.passed_over: list[str] = []

    def find(self, patterns: Sequence[str]) -> list[InputFile]:
        """Return each input once, in the order given; a folder or glob is in natural order."""
        if not patterns:
            raise InputError("No input files were given.")
        found: dict[str, InputFile] = {}
        for location in map(paths.absolute, patterns):
            with reading(location):
                files = list(self._expand(location))
            if not files:
                raise InputError(
                    f"{location}: no data files were found there. lknn reads {suffixes.SUPPORTED}. "
                    "For files with other suffixes, give --input-format."
                )
            for file in files:
                found.setdefault(identity(file.location), file)
        self.passed_over = [name for name in self.passed_over if identity(name) not in found]
        return list(found.values())

    def files_in(self, folder: str) -> list[InputFile]:
        """Return a folder's inputs, of which there may be none.

        S3 has no empty folders, so a missing folder in an existing bucket counts as empty.
        """
        fs, bucket = paths.filesystem(folder), paths.is_remote(folder) and folder.split("/")[2]
        with reading(folder):
            if fs.isdir(folder):
                found = list(self._named_folder(folder))
                # A Zarr store is a folder too, but it is itself one input.
                if all(file.location != folder for file in found):
                    return found
            elif bucket and not fs.exists(folder) and fs.exists(bucket):
                return []
        raise InputError(f"{folder} is not a folder of files. Create it, or check the path.")

    def _expand(self, location: str) -> Iterator[InputFile]:
        fs = paths.filesystem(location)
        if fs.isdir(location):
            yield from self._named_folder(location)
        elif fs.exists(location):
            suffixes.format_of(location, self._input_format)
            yield stamped(location)
        elif glob.has_magic(location):
            yield from self._glob(location)
        else:
            raise InputError(f"{location}: no such file or folder. Check the path.")

    def _named_folder(self, folder: str) -> Iterator[InputFile]:
        """Return the inputs in a folder that the user named, or the log of a table above it.

        One partition of a table such as Delta Lake's, or its `data` folder, holds deleted rows just
        as the whole table does.
        """
        inner = folder
        while (name := posixpath.basename(inner)) == "data" or "=" in name:
            inner = posixpath.dirname(inner)
            if log := _table_log(inner):
                return iter([log])
        return self._walk(folder, frozenset())

    def _glob(self, pattern: str) -> Iterator[InputFile]:
        """Yield the inputs that match a glob, and those in each folder that matches it."""
        entries = paths.filesystem(pattern).glob(pattern, detail=True)
        matches = {_located(name, pattern): entry for name, entry in entries.items()}
        parts = pattern.split("/")
        fixed, asked_suffix = _first_wildcard(parts), suffixes.split_name(pattern)[1]
        # A pattern such as _part*.csv asks for names that are otherwise skipped.
        asked = any(part.startswith(SKIPPED_PREFIXES) for part in parts[fixed:])
        walked: set[str] = set()
        for location in sorted(matches, key=_natural_key):
            names = location.split("/")
            lineage = ["/".join(names[: end + 1]) for end in range(fixed, len(names))]
            if not asked and any(name.startswith(SKIPPED_PREFIXES) for name in names[fixed:]):
                continue
            if any(step in walked or identity(step) in self._excluded for step in lineage):
                continue
            suffix = suffixes.split_name(location)[1]
            requested = suffix == asked_suffix and suffix in suffixes.FORMATS_BY_REQUEST
            if is_folder(location, matches[location]):
                walked.add(location)
                yield from self._named_folder(location)
            elif requested or self._takes(location):
                yield stamped(location, matches[location])

    def _walk(self, folder: str, ancestors: frozenset[str]) -> Iterator[InputFile]:
        """Yield the inputs below a folder. A Zarr store or a table with a log counts as one."""
        # A link that leads back up the tree would make the walk endless.
        if identity(folder) in ancestors:
            return
        entries = sorted(_entries(folder), key=lambda pair: _natural_key(pair[0]))
        held = [posixpath.basename(location) for location, _ in entries]
        if not set(held).isdisjoint(suffixes.ZARR_MARKERS):
            yield stamped(folder, {"type": "directory"})
            return
        if not set(held).isdisjoint(suffixes.TABLE_LOGS) and (log := _table_log(folder)):
            yield log
            return
        for name, (location, entry) in zip(held, entries, strict=True):
            if name.startswith(SKIPPED_PREFIXES):
                continue
            if is_folder(location, entry):
                if identity(location) not in self._excluded:
                    yield from self._walk(location, ancestors | {identity(folder)})
            elif self._takes(location):
                yield stamped(location, entry)

    def _takes(self, location: str) -> bool:
        """Return whether a file met in a folder or glob is an input, noting it if in doubt."""
        if (suffix := suffixes.split_name(location)[1]) in suffixes.FORMATS:
            return True
        if suffix in suffixes.COMPANIONS or _DOCUMENT.match(posixpath.basename(location)):
            return False
        if self._input_format is None:
            self.passed_over.append(location)
        return self._input_format is not None


def _table_log(folder: str) -> InputFile | None:
    """Return the log of the Delta Lake, Iceberg or similar table in a folder, if there is one.

    The log stands for the whole table as one unreadable input, so the table holds up no other
    files.
    """
    for name in suffixes.TABLE_LOGS:
        try:
            if not paths.filesystem(log := f"{folder}/{name}").isdir(log):
                continue
            pattern = _LOG_ENTRIES.get(name)
            if not pattern or any(re.fullmatch(pattern, entry) for entry in paths.children(log)):
                return InputFile(log, 0, TABLE_LOG)
        # The user may be allowed only into the folder that they named.
        except PermissionError:
            continue
    return None


def _first_wildcard(parts: Sequence[str]) -> int:
    return next(at for at, part in enumerate(parts) if glob.has_magic(part))


def _natural_key(location: str) -> list[tuple[list[str | int], str]]:
    """Return a sort key that ignores letter case and puts part2 before part10."""

    def runs(name: str) -> list[str | int]:
        parts = re.split(r"([0-9]+)", name.casefold())
        return [int(part) if at % 2 else part for at, part in enumerate(parts)]

    return [(runs(name), name) for name in location.split("/")]


def _located(name: str, beside: str) -> str:
    """Turn a name from an fsspec listing into a location on the same file system as `beside`."""
    return ("s3://" if paths.is_remote(beside) else "") + name.rstrip("/")


def _entries(folder: str) -> Iterator[tuple[str, Entry]]:
    """Yield the location and the fsspec entry of each child of a folder.

    On S3 a file and a folder can share a name, and a doubled slash makes a folder with an empty
    name.
    """
    for entry in paths.filesystem(folder).ls(folder, detail=True):
        if (location := _located(entry["name"], folder)) != folder:
            yield location, entry
        elif entry["type"] == "directory":
            yield from _after_doubled_slash(folder).items()


def _after_doubled_slash(folder: str) -> dict[str, Entry]:
    """Return the children of `folder//` on S3 that are or hold data files.

    s3fs cannot list such a folder, so they are derived from all the keys below it.
    """
    found: dict[str, Entry] = {}
    for key, entry in paths.filesystem(folder).find(folder, prefix="/", detail=True).items():
        location, name = f"s3://{key}", key.rpartition("/")[2]
        is_data = name in suffixes.ZARR_MARKERS or suffixes.split_name(name)[1] in suffixes.FORMATS
        if is_data and (first := re.match(rf"{re.escape(folder)}/+[^/]+", location)):
            child = paths.absolute(first[0])
            found[child] = entry if child == location else {"type": "directory"}
    return found
