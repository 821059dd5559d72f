"""This module finds a build's files, and how much of the current version they leave valid."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import NamedTuple

from lknn.config import BuildOptions
from lknn.errors import InputError
from lknn.io import InputFile, find_files, identity
from lknn.options import changed_values
from lknn.pipeline.inputs import Located
from lknn.store.codec import fingerprint
from lknn.store.dataset import stamp_of
from lknn.store.manifest import Keys, Manifest
from lknn.store.migrations import keys_in_format_1
from lknn.store.versions import find_damage

DAMAGED = "the index was damaged"


class BuildFiles(NamedTuple):
    """These are all the files that a build is given."""

    training: Sequence[InputFile]
    train_queries: Sequence[InputFile]
    validation: Sequence[InputFile]
    exclude: Sequence[InputFile]


def find_build_files(training: Located, root: str, options: BuildOptions) -> BuildFiles:
    """Find the files that the options name, and keep them apart from the training files."""
    others = options.train_queries, options.validate
    train_queries, validation = (
        find_files(f, [root], options.input_format) if f else [] for f in others
    )
    exclude = find_files(options.exclude, [root]) if options.exclude else []
    # A list of ids may well be kept in the folder of the training files.
    listing = {identity(file.location) for file in exclude}
    files = [
        file for file in training.files if not (listing and identity(file.location) in listing)
    ]
    if not files:
        raise InputError("Every training file is named in --exclude too, which takes lists of ids.")
    _require_held_out(given := BuildFiles(files, train_queries, validation, exclude))
    return given


def starting_point(
    current: Manifest | None, keys: Keys, given: BuildFiles, options: BuildOptions, repair: bool
) -> tuple[Manifest | None, str | None]:
    """Return the current version if the build can start from it, and otherwise the reason."""
    if current is None or options.full:
        return None, "--full was given" if current else None
    if current.format == 1:
        current = _with_present_keys(current, given, options)
    if current.keys.rows != keys.rows:
        files = "files or " * (current.format == 1)
        return None, f"the {files}options that shape the rows have changed"
    return (None, DAMAGED) if repair and find_damage(current) else (current, None)


def _with_present_keys(current: Manifest, given: BuildFiles, options: BuildOptions) -> Manifest:
    """Bring the keys of a version in format 1 up to date, if its own files are as they were.

    That format has one key for all the files, so it cannot tell which of them has changed.
    """
    locations = {source.location for source in current.sources}
    for files in (given.training, [file for file in given.training if file.location in locations]):
        then = given._replace(training=files, exclude=())
        released = keys_in_format_1(current, then[:3], options)
        if released and released.rows == current.keys.rows:
            present = make_keys(then, replace(options, latest=False, exclude=()))
            triples = zip(astuple(current.keys), astuple(released), astuple(present), strict=True)
            keys = Keys(*(new if own == old else own for own, old, new in triples))
            stamps = {file.location: stamp_of(file) for file in files}
            sources = tuple(replace(s, stamp=stamps.get(s.location)) for s in current.sources)
            return replace(current, keys=keys, sources=sources)
    return current


def _require_held_out(given: BuildFiles) -> None:
    trained = {identity(file.location) for file in given.training}
    for file in given.validation:
        if identity(file.location) in trained:
            raise InputError(
                f"{file.location} is a training file too, so each of its rows would find itself. "
                "Keep the --validate files apart."
            )


def make_keys(given: BuildFiles, options: BuildOptions) -> Keys:
    """Hash the files and options that decide each part of a version.

    Nothing of lknn's own goes in, so an upgrade rebuilds nothing.
    """
    # Of the engines, only these two order the rows in a way of their own.
    order = options.engine if options.engine in ("kdtree", "learned") else None
    tuned = (options.weights, options.class_weight) if options.k == "auto" else None
    files = [[(f.location, f.stamp, f.touched) for f in some] for some in given]
    rows = fingerprint(changed_values(options, "rows"), order, tuned)
    router = fingerprint(rows, files[1], changed_values(options, "router"))
    held = fingerprint(files[0], files[3], changed_values(options, "changes"))
    whole = fingerprint(router, held, files[2], changed_values(options, "manifest"))
    return Keys(rows, router, whole, held)
