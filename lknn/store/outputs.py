"""A job's output folder. It may hold the user's own files, which are never overwritten."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lknn import paths
from lknn.errors import DamagedStoreError, InputError
from lknn.store.locks import locked
from lknn.store.workspace import clear_workspace, has_records

_LONGEST_NAME = 255  # bytes
_REMEDY = "Move or delete it, or choose another --out."


@dataclass(frozen=True)
class OutputFolder:
    """`.lknn/written.json` holds the size of each file that lknn wrote, or null while it may
    still be writing one."""

    root: str

    @property
    def private(self) -> str:
        return f"{self.root}/.lknn"

    @property
    def workspace(self) -> str:
        return f"{self.private}/parts"

    @property
    def ledger(self) -> str:
        return f"{self.private}/written.json"

    def obstacles(self, locations: Sequence[str]) -> dict[str, str]:
        """Why any of these cannot be written. Only files that lknn wrote, and that nobody has
        since edited, are replaced."""
        ours, is_taken = self._written(), functools.cache(self._cannot_be_a_folder)
        found = {}
        for location in locations:
            name = self._name(location)
            folders = (f"{self.root}/{name[:at]}" for at, mark in enumerate(name) if mark == "/")
            if taken := next(filter(is_taken, folders), None):
                found[location] = f"{location} needs a folder where {taken} is a file. {_REMEDY}"
            elif len(os.fsencode(name.rpartition("/")[2])) > _LONGEST_NAME:
                found[location] = f"{location} is too long a name. Shorten that of its input."
            elif not paths.exists(location):
                continue
            elif name not in ours:
                found[location] = f"{location} exists and was not written by lknn. {_REMEDY}"
            elif ours[name] not in (None, _size(location)):
                found[location] = f"{location} has been changed since lknn wrote it. {_REMEDY}"
        return found

    def _cannot_be_a_folder(self, location: str) -> bool:
        return location in report_files(self.root) or paths.filesystem(location).isfile(location)

    def check(self, locations: Sequence[str]) -> None:
        if obstacles := self.obstacles(locations):
            raise InputError(next(iter(obstacles.values())))

    def claim(self, locations: Sequence[str]) -> None:
        """Record files as lknn's just before they are written."""
        self.check(locations)
        paths.remove_drafts([*locations, self.ledger])
        paths.write_json(self.ledger, self._written() | dict.fromkeys(map(self._name, locations)))

    def settle(self) -> None:
        sizes = self._written()
        for name in [name for name, size in sizes.items() if size is None]:
            if paths.exists(location := f"{self.root}/{name}"):
                sizes[name] = _size(location)
            else:
                del sizes[name]
        paths.write_json(self.ledger, sizes)

    def _name(self, location: str) -> str:
        return location.removeprefix(f"{self.root}/")

    def _written(self) -> dict[str, int | None]:
        return dict(paths.read_json(self.ledger)) if paths.exists(self.ledger) else {}


def report_files(folder: str) -> tuple[str, str]:
    return f"{folder}/report.json", f"{folder}/report.html"


def _size(location: str) -> int:
    return int(paths.filesystem(location).du(location))


@contextlib.contextmanager
def writing_output(root: str) -> Iterator[OutputFolder]:
    """Lock the folder for a job. Scratch data stays after an interruption, to be resumed from,
    and goes after success. Bad input leaves the folder as it found it."""
    with paths.reaching(root):
        folder, existed = OutputFolder(root), paths.exists(root)
    if existed and paths.filesystem(root).isfile(root):
        raise InputError(f"{root} is a file. Give --out a folder.")
    folder.check(report_files(root))
    with locked(folder.private):
        resuming = has_records(folder.workspace)
        try:
            yield folder
        except InputError as error:
            if resuming and not isinstance(error, DamagedStoreError):
                raise
            clear_workspace(folder.workspace)
            if not paths.exists(folder.ledger):
                paths.remove(folder.private)
            if not existed and not paths.children(root):
                paths.remove(root)
            raise
        folder.settle()
        clear_workspace(folder.workspace)
