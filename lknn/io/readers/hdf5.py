"""This module reads HDF5 files, whose arrays may lie behind links or in other files."""

import glob
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from lknn import paths
from lknn.errors import InputError
from lknn.io.errors import import_extra, shown
from lknn.io.suffixes import FORMATS, FORMATS_BY_REQUEST, split_name

_SAME_FILE = "."  # as a virtual dataset names its own file


class _Unreachable:
    """This stands for an array that cannot be read. It raises only when a job uses it."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __getattr__(self, name: str) -> NoReturn:
        raise InputError(self._why)


def open_datasets(location: str, cleanup: ExitStack) -> dict[str, Any]:
    """Open every dataset in the file, and return them by path. `cleanup` closes the file."""
    h5py = import_extra("h5py", "hdf5", location)
    if paths.is_remote(location):
        stream = paths.filesystem(location).open(location, "rb", block_size=1 << 20)
        file = h5py.File(cleanup.enter_context(stream), "r")
    else:
        # h5py needs the path, and not a stream, to find linked files.
        file = h5py.File(location, "r")
    datasets = {}
    for name, member in _walk(cleanup.enter_context(file), "", paths.is_remote(location), ()):
        fault = member if isinstance(member, str) else _source_fault(location, member)
        why = f"{location}: array {shown(name)} {fault}"
        datasets[name] = _Unreachable(why) if fault else member
    return datasets


def linked_files(location: str, virtual_only: bool = False) -> list[str]:
    """List the other local files from which an HDF5 file takes values. Other formats have none.

    With `virtual_only`, only the sources of virtual datasets are listed.
    """
    # A file with an unknown suffix may be HDF5.
    kind = (FORMATS | FORMATS_BY_REQUEST).get(split_name(location)[1], "hdf5")
    if paths.is_remote(location) or kind != "hdf5":
        return []
    found: set[str] = set()
    # A file that cannot be opened gets its message from the job that reads it.
    with suppress(InputError, OSError), ExitStack() as cleanup:
        for dataset in open_datasets(location, cleanup).values():
            if not isinstance(dataset, _Unreachable):
                found.update(_files_of(dataset, virtual_only))
    return sorted(set(map(os.path.realpath, found)) - {os.path.realpath(location)})


def has_stored_row(dataset: Any, row: int) -> bool:
    """Return whether any part of a row was written. HDF5 reads other rows as the fill value."""
    if dataset.is_virtual:
        bounds = (source.vspace.get_select_bounds() for source in dataset.virtual_sources())
        return any(first[0] <= row <= last[0] for first, last in bounds)
    if dataset.chunks is None:
        return bool(dataset.external or dataset.id.get_storage_size())
    edges = [range(0, size, step) for size, step in zip(dataset.shape, dataset.chunks, strict=True)]
    corners = itertools.product([row - row % dataset.chunks[0]], *edges[1:])
    return any(dataset.id.get_chunk_info_by_coord(corner).size for corner in corners)


def _walk(group: Any, prefix: str, remote: bool, above: tuple[Any, ...]) -> Iterator[Any]:
    """Yield each dataset's path, with the dataset or with the reason why it cannot be reached.

    h5py's own `visititems` passes over soft and external links.
    """
    import h5py

    for name in group:
        link = group.get(name, getlink=True)
        external = isinstance(link, h5py.ExternalLink)
        if external and remote:
            yield prefix + name, "is a link to another file, which cannot be followed on S3."
        elif (member := _member(group, name)) is None:
            target = f"{link.path} in {link.filename}" if external else link.path
            yield prefix + name, f"is a link to {target}, which is missing. Put it back."
        elif isinstance(member, h5py.Dataset):
            yield prefix + name, member
        elif isinstance(member, h5py.Group) and member not in (*above, group):
            yield from _walk(member, f"{prefix}{name}/", remote, (*above, group))


def _member(group: Any, name: str) -> Any:
    """Return a group's member, or None if its link leads nowhere or round in a circle."""
    with suppress(RuntimeError):  # links that lead only to each other
        return group.get(name)
    return None


def _source_fault(location: str, dataset: Any) -> str | None:
    """Say why the files behind a dataset cannot be read, or return None if they can.

    HDF5 itself silently reads a virtual dataset's missing source as the fill value.
    """
    if paths.is_remote(location) and (dataset.is_virtual or dataset.external):
        return "takes its values from other files, which cannot be followed on S3."
    for name, source in _sources(dataset):
        if source is None:
            return f"is virtual, and its source {name} is missing. Put it back."
        if fault := _source_fault(location, source):
            return fault
    return None


def _files_of(dataset: Any, virtual_only: bool) -> Iterator[str]:
    if not virtual_only:
        yield dataset.file.filename
        yield from (name for name, _, _ in dataset.external or () if os.path.exists(name))
    for _, source in _sources(dataset):
        yield from _files_of(source, False)


def _sources(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Yield each source of a virtual dataset as its name and its dataset, or None if missing."""
    import h5py

    holder = dataset.file.filename
    mappings = dataset.virtual_sources() if dataset.is_virtual else ()
    for file, name in dict.fromkeys((m.file_name, m.dset_name) for m in mappings):
        found = [holder] if file == _SAME_FILE else _find_source(holder, file)
        if not found:
            yield file, None
        for path in found:
            with h5py.File(path, "r") as source:
                yield f"{name} in {file}", source.get(name.replace("%b", "0"))


def _find_source(holder: str, name: str) -> list[str]:
    """Return the files that the source `name` in the file `holder` refers to.

    It looks where HDF5 does, except in the working folder, which a cluster's workers do not share.
    """
    folders = os.path.dirname(holder), os.path.dirname(os.path.realpath(holder))
    relative = os.path.basename(name) if os.path.isabs(name) else name
    places = [os.path.join(folder, tail) for tail in (name, relative) for folder in folders]
    # In the name of a series of files, %b stands for each one's number.
    matches = (glob.glob(glob.escape(place).replace("%b", "*")) for place in places)
    return next(filter(None, matches), [])
