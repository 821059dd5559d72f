"""The record of each file that lknn wrote in an output folder, and of whose result it is."""

import posixpath
from dataclasses import dataclass

from lknn import paths
from lknn.io import content_digest, identity, stamped
from lknn.store.codec import from_json, to_json
from lknn.store.disk_format import FORMAT
from lknn.store.migrations import ledger_from_format_1
from lknn.store.versions import read_document


@dataclass(frozen=True)
class Origin:
    """The command and the input that a result came from. `root` was the output folder then."""

    job: str
    input: str
    root: str

    def is_same(self, other: "Origin") -> bool:
        """Also if the input and the output folder have been moved together."""
        return self.job == other.job and not self._names().isdisjoint(other._names())

    def _names(self) -> set[str]:
        if not self.input.startswith("/") or paths.is_remote(self.root):
            return {self.input}
        return {self.input, identity(self.input), posixpath.relpath(self.input, self.root)}


@dataclass(frozen=True)
class Written:
    """It has no `size` while lknn may still be writing it."""

    origin: Origin | None = None
    size: int | None = None
    stamp: str | None = None
    digest: str | None = None

    def as_found_at(self, location: str) -> "Written":
        file = stamped(location)
        return Written(self.origin, file.size, file.stamp + file.touched, content_digest(location))

    def was_edited(self, location: str) -> bool:
        """A copy of the folder has other stamps, so the content decides where those differ."""
        if self.size is None or (file := stamped(location)).stamp + file.touched == self.stamp:
            return False
        return file.size != self.size or self.digest not in (None, content_digest(location))


def read_ledger(root: str) -> dict[str, Written]:
    """By each file's path below the output folder."""
    if not paths.exists(location := ledger_file(root)):
        return {}
    entries = paths.read_json(location)
    if "format" in entries:
        entries = read_document(location, "files")["files"]
    else:
        entries = ledger_from_format_1(entries, root)
    return from_json(entries, dict[str, Written])


def write_ledger(root: str, entries: dict[str, Written]) -> None:
    paths.write_json(ledger_file(root), {"format": FORMAT, "files": to_json(entries)})


def ledger_file(root: str) -> str:
    return f"{root}/.lknn/written.json"
