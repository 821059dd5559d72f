"""From the files, folders and globs that a user names to the list of a job's inputs."""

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

# Hidden files, markers such as _SUCCESS, Office's locks, and a mounted disk's own folder.
SKIPPED_PREFIXES = (".", "_", "~$", "lost+found")
_DOCUMENT = re.compile(r"readme|licen[cs]e|notes?\b|changelog|report\.json", re.IGNORECASE)
# Logs with everyday names count only if they hold such a file.
_LOG_ENTRIES = {"metadata": r".*\.metadata\.json(\.gz)?", "snapshot": r"snapshot-\d+"}


def find_files(
    patterns: Sequence[str], exclude: Sequence[str] = (), input_format: str | None = None
) -> list[InputFile]:
    return FileFinder(exclude, input_format).find(patterns)


def fixed_part(pattern: str) -> str:
    """The file or folder that a pattern names, or the part of a glob before its first wildcard."""
    parts = (location := paths.absolute(pattern)).split("/")
    if not glob.has_magic(location) or paths.exists(location):
        return location
    return "/".join(parts[: _first_wildcard(parts)]) or "/"


class FileFinder:
    """Finds inputs. `passed_over` gathers the files that it left, though they may hold data."""

    def __init__(self, exclude: Sequence[str] = (), input_format: str | None = None) -> None:
        self._excluded = {identity(paths.absolute(folder)) for folder in exclude}
        self._input_format = input_format
        self.passed_over: list[str] = []

    def find(self, patterns: Sequence[str]) -> list[InputFile]:
        """The inputs in the order given, and in natural order within a folder or a glob."""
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
        """A folder's inputs, of which there may be none. On S3 an empty one does not exist."""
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
        """One partition of a table, or its `data` folder, holds dead rows as the whole does."""
        inner = folder
        while (name := posixpath.basename(inner)) == "data" or "=" in name:
            inner = posixpath.dirname(inner)
            if log := _table_log(inner):
                return iter([log])
        return self._walk(folder, frozenset())

    def _glob(self, pattern: str) -> Iterator[InputFile]:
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
        if identity(folder) in ancestors:  # a link back up the tree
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
        """Whether a file that was met in a folder or a glob is an input."""
        if (suffix := suffixes.split_name(location)[1]) in suffixes.FORMATS:
            return True
        if suffix in suffixes.COMPANIONS or _DOCUMENT.match(posixpath.basename(location)):
            return False
        if self._input_format is None:
            self.passed_over.append(location)
        return self._input_format is not None


def _table_log(folder: str) -> InputFile | None:
    """The log of a Delta, Iceberg or similar table. It stands as one bad file for the table, so
    that it holds up no other files."""
    for name in suffixes.TABLE_LOGS:
        try:
            if not paths.filesystem(log := f"{folder}/{name}").isdir(log):
                continue
            pattern = _LOG_ENTRIES.get(name)
            if not pattern or any(re.fullmatch(pattern, entry) for entry in paths.children(log)):
                return InputFile(log, 0, TABLE_LOG)
        except PermissionError:  # the user may be allowed only into the folder that they named
            continue
    return None


def _first_wildcard(parts: Sequence[str]) -> int:
    return next(at for at, part in enumerate(parts) if glob.has_magic(part))


def _natural_key(location: str) -> list[tuple[list[str | int], str]]:
    def runs(name: str) -> list[str | int]:
        parts = re.split(r"([0-9]+)", name.casefold())
        return [int(part) if at % 2 else part for at, part in enumerate(parts)]

    return [(runs(name), name) for name in location.split("/")]


def _located(name: str, beside: str) -> str:
    return ("s3://" if paths.is_remote(beside) else "") + name.rstrip("/")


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
