"""A job's output folder. It may hold the user's own files, which are never overwritten."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lknn import paths
from lknn.errors import DamagedStoreError, InputError
from lknn.store.locks import locked
from lknn.store.workspace import clear_workspace, has_records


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
        """The files that lknn did not write, or that someone has since edited, and which."""
        ours, found = self._written(), {}
        for location in filter(paths.exists, locations):
            if (name := self._name(location)) not in ours:
                problem = "exists and was not written by lknn"
            elif ours[name] not in (None, _size(location)):
                problem = "has been changed since lknn wrote it"
            else:
                continue
            found[location] = f"{location} {problem}. Move or delete it, or choose another --out."
        return found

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
