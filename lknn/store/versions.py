"""An index folder holds immutable versions, and a small pointer that names the current one."""

import contextlib
import datetime
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from lknn import paths
from lknn.errors import DamagedStoreError, InputError
from lknn.store.arrays import damaged
from lknn.store.disk_format import FORMAT
from lknn.store.groups import Group, digest
from lknn.store.locks import locked, remove_lock_file
from lknn.store.manifest import Manifest
from lknn.store.migrations import manifest_from_format_1
from lknn.store.pins import pinned, pinned_versions
from lknn.store.workspace import clear_workspace, has_records

POINTER = "lknn-index.json"
_REFUSAL = "refused.json"
_VERIFIED_AT_ONCE = 4


def open_index(root: str) -> Manifest:
    """Read the manifest of the current version, without pinning it.

    A version is kept while it is current, is the previous one, or is pinned by `reading_index`.
    """
    with paths.reaching(root):
        if not paths.exists(f"{root}/{POINTER}"):
            problem = "is not an lknn index" if paths.exists(root) else "does not exist"
            raise InputError(f"{root} {problem}. Make one with `lknn build`.")
    if (version := _pointer(root)["current"]) is None:
        problem = "was refused" if paths.exists(f"{root}/{_REFUSAL}") else "has not finished"
        raise InputError(f"{root}: its first build {problem}. Run `lknn build` again.")
    return _read_manifest(root, version)


def awaits_first_build(root: str) -> bool:
    """Return whether a first build has begun, and has neither finished nor been refused."""
    begun = paths.exists(f"{root}/{POINTER}") and not paths.exists(f"{root}/{_REFUSAL}")
    return begun and _pointer(root)["current"] is None


@contextlib.contextmanager
def reading_index(root: str) -> Iterator[Manifest]:
    """Yield the current version, and pin it so that it outlasts any builds that follow."""
    while True:
        manifest = open_index(root)
        with pinned(root, manifest.version):
            # `compact` may have removed the version before it saw the pin.
            if _pointer(root)["current"] == manifest.version:
                yield manifest
                return


def find_damage(manifest: Manifest) -> list[str]:
    """Read every chunk of a version, and return the first fault in each damaged part."""

    def fault(part: str) -> str | None:
        try:
            Group(part).verify()
        except DamagedStoreError as error:
            return str(error).splitlines()[0]
        return None

    with ThreadPoolExecutor(_VERIFIED_AT_ONCE) as pool:
        return list(filter(None, pool.map(fault, manifest.parts)))


def new_version() -> tuple[str, str]:
    """Return a name for a new version, and the current time in ISO format."""
    now = datetime.datetime.now(datetime.UTC)
    return f"{now:%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:6]}", now.isoformat(timespec="seconds")


@dataclass(frozen=True)
class IndexWriter:
    """An index writer makes a build's changes to an index folder, while that is locked."""

    root: str
    resuming: bool  # whether an interrupted build has left finished tasks

    @property
    def workspace(self) -> str:
        return f"{self.root}/parts"

    def current(self) -> Manifest | None:
        """Return the current version, or None if there is no readable one."""
        try:
            return open_index(self.root)
        except InputError:
            return None

    def refuse(self, key: str, reason: str) -> None:
        """Remember a build that was not made current, so that it is not repeated."""
        paths.write_json(f"{self.root}/{_REFUSAL}", {"format": FORMAT, "key": key, "why": reason})

    def refusal(self, key: str) -> str | None:
        """Return why the build with this key was refused, or None if it was not."""
        with contextlib.suppress(DamagedStoreError):
            refused = read_document(f"{self.root}/{_REFUSAL}", "key", "why")
            return str(refused["why"]) if refused["key"] == key else None
        return None

    def publish(self, manifest: Manifest) -> None:
        """Write a version's manifest, flush its parts to disk, and then make it current."""
        # Scratch data is not flushed, so a power cut may have taken parts whose records are left.
        if self.resuming and (faults := find_damage(manifest)):
            raise DamagedStoreError(f"{faults[0]}\nIt was left by an interrupted build. Run again.")
        location = f"{self.root}/versions/{manifest.version}.json"
        stored = manifest.relocated(lambda p: p.removeprefix(f"{self.root}/")).to_stored(location)
        document = {"format": FORMAT, "manifest": stored, "sha256": digest(stored)}
        paths.write_json(location, document, indent=1)
        paths.flush(manifest.parts, self.root)
        _write_pointer(self.root, manifest.version, _pointer(self.root)["current"])
        paths.remove(f"{self.root}/{_REFUSAL}")

    def forget_previous(self) -> None:
        """Let `tidy` delete the version before the current one."""
        _write_pointer(self.root, _pointer(self.root)["current"], None)

    def earlier_versions(self) -> list[str]:
        """List the versions that are stored beside the current one."""
        names = {name.removesuffix(".json") for name in paths.children(f"{self.root}/versions")}
        return sorted(names - {_pointer(self.root)["current"]})

    def tidy(self) -> None:
        """Delete scratch data, and every version that is not current, previous or pinned."""
        kept, used = {*_pointer(self.root).values(), *pinned_versions(self.root)}, set()
        for name in paths.children(f"{self.root}/versions"):
            if (version := name.removesuffix(".json")) in kept:
                with contextlib.suppress(DamagedStoreError):
                    used |= set(_read_manifest(self.root, version).parts)
            else:
                paths.remove(f"{self.root}/versions/{name}")
        clear_workspace(self.workspace, used)
        paths.remove_drafts([f"{self.root}/{POINTER}"])


@contextlib.contextmanager
def writing_index(root: str) -> Iterator[IndexWriter]:
    """Lock an index for a build.

    Scratch data stays after an interruption, so that the build can resume, and is deleted after
    success. Bad input leaves the folder as it was found.
    """
    with paths.reaching(root):
        existed = paths.exists(root)
    if not paths.exists(f"{root}/{POINTER}"):
        strangers = [
            name for name in paths.children(root) if name != "lock" and POINTER not in name
        ]
        if strangers:
            raise InputError(
                f"{root} holds files, such as {strangers[0]!r}, and is not an lknn index. "
                "Give --index a new or empty folder."
            )
    with locked(root):
        try:
            _pointer(root)
        except DamagedStoreError:  # a new index, or one whose pointer is corrupt
            names = [name for name in paths.children(f"{root}/versions") if name.endswith(".json")]
            _write_pointer(root, names[-1].removesuffix(".json") if names else None, None)
        pointer, writer = _pointer(root), IndexWriter(root, has_records(f"{root}/parts"))
        try:
            yield writer
        except InputError as error:
            if writer.resuming and not isinstance(error, DamagedStoreError):
                raise
            if pointer["current"] is not None:
                with contextlib.suppress(DamagedStoreError):
                    # If the manifest is damaged, tidying would take its parts for scratch data.
                    _read_manifest(root, pointer["current"])
                    writer.tidy()
            else:
                clear_workspace(writer.workspace)
                for name in ("versions", _REFUSAL, POINTER):
                    paths.remove(f"{root}/{name}")
                remove_lock_file(root)
                if not existed:
                    paths.remove_if_empty(root)
            raise
        writer.tidy()


def _write_pointer(root: str, current: str | None, previous: str | None) -> None:
    paths.write_json(
        f"{root}/{POINTER}", {"format": FORMAT, "current": current, "previous": previous}
    )


def read_document(location: str, *keys: str) -> dict[str, Any]:
    """Read some keys of a stored JSON document, refusing one that is damaged or too new."""
    try:
        document = paths.read_json(location)
        if document["format"] <= FORMAT:
            return {key: document[key] for key in keys}
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise damaged(location, error) from None
    raise InputError(
        f"{location} is in format {document['format']}, and this lknn reads up to "
        f"{FORMAT}. Upgrade lknn."
    )


def _pointer(root: str) -> dict[str, Any]:
    return read_document(f"{root}/{POINTER}", "current", "previous")


def _read_manifest(root: str, version: str) -> Manifest:
    location = f"{root}/versions/{version}.json"
    document = read_document(location, "format", "manifest", "sha256")
    if digest(stored := document["manifest"]) != document["sha256"]:
        raise damaged(location, ValueError("its checksum is wrong"))
    is_old = document["format"] == 1
    manifest = manifest_from_format_1(stored) if is_old else Manifest.from_stored(stored, location)
    return manifest.relocated(lambda part: f"{root}/{part}")
