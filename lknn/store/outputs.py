"""A job's output folder. It may hold the user's own files, which are never overwritten."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lknn import paths
from lknn.errors import InputError
from lknn.store.locks import locked


@dataclass(frozen=True)
class OutputFolder:
    root: str

    @property
    def private(self) -> str:
        return f"{self.root}/.lknn"

    @property
    def workspace(self) -> str:
        return f"{self.private}/parts"

    @property
    def reports(self) -> tuple[str, str]:
        return f"{self.root}/report.json", f"{self.root}/report.html"

    def check(self, locations: Sequence[str]) -> None:
        """Refuse to replace a file that no lknn job wrote here."""
        ours = self._written()
        for location in locations:
            if self._name(location) not in ours and paths.exists(location):
                raise InputError(
                    f"{location} exists and was not written by lknn. "
                    "Move it, or choose another --out."
                )

    def claim(self, locations: Sequence[str]) -> None:
        """Record files as lknn's just before they are written."""
        self.check(locations)
        names = sorted(self._written() | set(map(self._name, locations)))
        paths.write_json(f"{self.private}/written.json", names)

    def _name(self, location: str) -> str:
        return location.removeprefix(f"{self.root}/")

    def _written(self) -> set[str]:
        location = f"{self.private}/written.json"
        return set(paths.read_json(location)) if paths.exists(location) else set()


@contextlib.contextmanager
def writing_output(root: str) -> Iterator[OutputFolder]:
    """Lock the folder for a job.

    Scratch data stays after an interruption, to be resumed from, and goes after success or
    bad input.
    """
    folder, existed = OutputFolder(root), paths.exists(root)
    if existed and paths.filesystem(root).isfile(root):
        raise InputError(f"{root} is a file. Give --out a folder.")
    folder.check(folder.reports)
    with locked(folder.private):
        try:
            yield folder
        except InputError:
            written = paths.exists(f"{folder.private}/written.json")
            paths.remove(folder.workspace if written else folder.private)
            if not existed and not paths.children(root):
                paths.remove(root)
            raise
        paths.remove(folder.workspace)
