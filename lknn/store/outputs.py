"""An output folder takes a job's results. The user's own files in it are never overwritten."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import MappingProxyType

from lknn import paths
from lknn.config import RESULT_FORMATS
from lknn.errors import DamagedStoreError, InputError
from lknn.store.ledger import Origin, Written, ledger_file, read_ledger, write_ledger
from lknn.store.locks import locked, remove_lock_file
from lknn.store.workspace import clear_workspace, has_records

Origins = Mapping[str, Origin]  # by the result's location
_NONE: Origins = MappingProxyType({})
_LONGEST_NAME = 255  # bytes
_REMEDY = "Move or delete it, or choose another --out."


@dataclass(frozen=True)
class OutputFolder:
    """An output folder keeps a ledger of the files that lknn wrote in it.

    A job calls `claim` before it writes a file, and `settle` once it has written them all.
    """

    root: str

    @property
    def private(self) -> str:
        return f"{self.root}/.lknn"

    @property
    def workspace(self) -> str:
        return f"{self.private}/parts"

    def obstacles(self, locations: Sequence[str], origins: Origins = _NONE) -> dict[str, str]:
        """Return, for each location that cannot be written, a message that says why.

        A file is replaced only if lknn wrote it and nobody has edited it since. A location in
        `origins` must also hold a result of the same origin.
        """
        ours, is_taken = read_ledger(self.root), functools.cache(self._cannot_be_a_folder)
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
            elif ours[name].was_edited(location):
                found[location] = f"{location} has been changed since lknn wrote it. {_REMEDY}"
            elif location in origins and (why := _conflict(ours[name].origin, origins[location])):
                found[location] = f"{location} {why}. {_REMEDY}"
        return found

    def _cannot_be_a_folder(self, location: str) -> bool:
        return location in report_files(self.root) or paths.filesystem(location).isfile(location)

    def check(self, locations: Sequence[str], origins: Origins = _NONE) -> None:
        """Raise `InputError` if any of the locations cannot be written."""
        if obstacles := self.obstacles(locations, origins):
            raise InputError(next(iter(obstacles.values())))

    def claim(self, locations: Sequence[str], origins: Origins = _NONE) -> None:
        """Record files as lknn's just before they are written."""
        self.check(locations)
        paths.remove_drafts([*locations, ledger_file(self.root)])
        claimed = {self._name(location): Written(origins.get(location)) for location in locations}
        write_ledger(self.root, read_ledger(self.root) | claimed)

    def settle(self) -> None:
        """Record what the claimed files now hold, and forget those that were never written."""
        entries = read_ledger(self.root)

        def settled(name: str) -> Written | None:
            location = f"{self.root}/{name}"
            return entries[name].as_found_at(location) if paths.exists(location) else None

        claimed = [name for name, entry in entries.items() if entry.size is None]
        # A worker that was killed as it wrote has left its draft, though the job went on.
        paths.remove_drafts(f"{self.root}/{name}" for name in claimed)
        with ThreadPoolExecutor() as pool:
            found = entries | dict(zip(claimed, pool.map(settled, claimed), strict=True))
        write_ledger(self.root, {name: entry for name, entry in found.items() if entry})

    def other_results(self, own: Collection[str]) -> dict[str, Origin | None]:
        """Return the origin of each result in the folder, except for the locations in `own`."""
        entries = {f"{self.root}/{name}": entry for name, entry in read_ledger(self.root).items()}
        return {
            location: entry.origin
            for location, entry in entries.items()
            if location.endswith(RESULT_FORMATS) and location not in own and paths.exists(location)
        }

    def _name(self, location: str) -> str:
        return location.removeprefix(f"{self.root}/")


def _conflict(earlier: Origin | None, origin: Origin) -> str | None:
    """Say why a result of `origin` may not replace the earlier one, or return None if it may."""
    if earlier is None:
        return f"is from an earlier job, and may not be the result of {origin.input}"
    if earlier.is_same(origin):
        return None
    return (
        f"holds the result of `lknn {earlier.job}` for {earlier.input}, which that of "
        f"`lknn {origin.job}` for {origin.input} would replace"
    )


def report_files(folder: str) -> tuple[str, str]:
    return f"{folder}/report.json", f"{folder}/report.html"


@contextlib.contextmanager
def writing_output(root: str) -> Iterator[OutputFolder]:
    """Lock an output folder for a job.

    Scratch data stays after an interruption, so that the job can resume, and is deleted after
    success. Bad input leaves the folder as it was found.
    """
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
            if not paths.exists(ledger_file(root)):
                remove_lock_file(folder.private)
                paths.remove_if_empty(folder.private)
            if not existed:
                paths.remove_if_empty(root)
            raise
        folder.settle()
        clear_workspace(folder.workspace)
