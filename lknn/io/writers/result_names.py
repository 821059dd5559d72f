"""This module decides where each input's result goes."""

import posixpath
from collections import Counter
from collections.abc import Sequence

from lknn import paths
from lknn.config import RESULT_FORMATS
from lknn.errors import InputError
from lknn.io.discovery import fixed_part
from lknn.io.errors import shown
from lknn.io.records import InputFile
from lknn.io.stamps import identity
from lknn.io.suffixes import TEXT_FORMATS, format_of, split_name


def top_folder(patterns: Sequence[str], inputs: Sequence[InputFile]) -> str:
    """Return the folder whose layout the results mirror: the lowest that holds all that was named.

    It follows what was named and not what was found, so a result's name is the same in every run.
    """
    named = [*map(fixed_part, patterns), *(posixpath.dirname(file.location) for file in inputs)]
    return posixpath.commonpath(map(_rooted, named))


def result_locations(
    inputs: Sequence[InputFile],
    top: str,
    out: str,
    format: str | None,
    input_format: str | None = None,
    taken: Sequence[str] = (),
) -> list[str]:
    """Return a result location for each input: its path below `top`, moved below `out`.

    The suffix is that of `format`, which defaults to CSV for text files and workbooks and to
    Parquet otherwise. No result gets one of the `taken` names, which are relative to `out`.
    """
    if format not in (None, *RESULT_FORMATS):
        raise InputError(f"--format must be csv, parquet or zarr, not {shown(format)}.")
    out = paths.absolute(out)
    below = [posixpath.relpath(_rooted(file.location), _rooted(top)) for file in inputs]
    endings = [f".{format or _usual_format(file.location, input_format)}" for file in inputs]
    results = [f"{out}/{name}" for name in _distinct_names(below, endings, taken)]
    _refuse_overwriting(inputs, results)
    return results


def _rooted(location: str) -> str:
    """Write an S3 location as a path below /s3, so that a job may mix buckets and local folders."""
    return location.replace("s3://", "/s3/", 1)


def _usual_format(location: str, input_format: str | None) -> str:
    try:
        return "csv" if format_of(location, input_format) in (*TEXT_FORMATS, "xlsx") else "parquet"
    except InputError:
        # The fault is reported when the file is read, which spares the other files.
        return "parquet"


def _folders(location: str) -> list[str]:
    """List the folders above a location, from the outermost inwards."""
    return [location[:at] for at, character in enumerate(location) if character == "/"]


def _distinct_names(inputs: list[str], endings: list[str], taken: Sequence[str]) -> list[str]:
    """Name each input's result so that no two names clash.

    Inputs that would share a result keep their own suffix too, as in a.csv.csv and a.tsv.csv. A
    name that still clashes gets a number.
    """
    plain = [split_name(name)[0] + ending for name, ending in zip(inputs, endings, strict=True)]
    folders = {folder.casefold() for name in [*inputs, *taken] for folder in _folders(name)}
    # Letter case is disregarded, as it is by some file systems.
    claims = Counter([*(name.casefold() for name in [*plain, *taken]), *folders])
    names = []
    for name, full, ending in zip(plain, inputs, endings, strict=True):
        if claims[name.casefold()] > 1:
            name, copy = full + ending, 1
            while claims[name.casefold()]:
                copy += 1
                name = f"{full}.{copy}{ending}"
            claims[name.casefold()] += 1
        names.append(name)
    return names


def _refuse_overwriting(inputs: Sequence[InputFile], results: list[str]) -> None:
    files = {identity(file.location): file.location for file in inputs}
    holders = {folder: name for real, name in files.items() for folder in _folders(real)}
    for result in results:
        real = identity(result)
        # A Zarr input or result is a folder, so either may lie inside the other.
        touched = [files.get(step) for step in (real, *_folders(real))] + [holders.get(real)]
        if victim := next(filter(None, touched), None):
            raise InputError(
                f"The result {result} would overwrite the input {victim}. "
                "Choose another folder for --out."
            )
