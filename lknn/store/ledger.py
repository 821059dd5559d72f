"""The ledger records each file that lknn wrote in an output folder, and where it came from."""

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
    """An origin names the command and the input that a result came from.

    `root` is where the output folder was at that time.
    """

    job: str
    input: str
    root: str

    def is_same(self, other: "Origin") -> bool:
        """Return whether both have the same command and input.

        An input that has been moved together with the output folder counts as the same.
        """
        return self.job == other.job and not self._names().isdisjoint(other._names())

    def _names(self) -> set[str]:
        """Return every name by which the input can be recognised."""
        if not self.input.startswith("/") or paths.is_remote(self.root):
            return {self.input}
        return {self.input, identity(self.input), posixpath.relpath(self.input, self.root)}


@dataclass(frozen=True)
class Written:
    """This is the ledger's entry for one file. It has no `size` until the writing is over."""

    origin: Origin | None = None
    size: int | None = None
    stamp: str | None = None
    digest: str | None = None

    def as_found_at(self, location: str) -> "Written":
        """Return this entry with the size, stamp and digest that the file has now."""
        file = stamped(location, may_link=False)
        return Written(self.origin, file.size, file.stamp + file.touched, content_digest(location))

    def was_edited(self, location: str) -> bool:
        """Return whether the file has changed since lknn wrote it.

        Copying a folder changes its stamps, so the content decides where the stamps differ.
        """
        if (
            self.size is None
            or (file := stamped(location, may_link=False)).stamp + file.touched == self.stamp
        ):
            return False
        return file.size != self.size or self.digest not in (None, content_digest(location))


def read_ledger(root: str) -> dict[str, Written]:
    """Read the entries, keyed by each file's path below the output folder."""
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
