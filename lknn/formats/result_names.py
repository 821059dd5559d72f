"""Where each input's result goes."""

import posixpath
from collections import Counter
from collections.abc import Sequence

from lknn import paths
from lknn.config import RESULT_FORMATS
from lknn.errors import InputError
from lknn.formats.discovery import identity
from lknn.formats.problems import shown
from lknn.formats.records import InputFile
from lknn.formats.suffixes import TEXT_FORMATS, format_of, split_name


def result_locations(
    inputs: Sequence[InputFile],
    out: str,
    format: str | None,
    top: str | None = None,
    taken: Sequence[str] = (),
) -> list[str]:
    """OUT/<the input's path below `top`, or the inputs' common folder>, with the format's suffix.

    None takes one of the names below OUT that are `taken`.
    """
    if format not in (None, *RESULT_FORMATS):
        raise InputError(f"--format must be csv, parquet or zarr, not {shown(format)}.")
    out = paths.absolute(out)
    # Buckets stand beside local top-level folders, so that a job may mix the two.
    rooted = [file.location.replace("s3://", "/s3/", 1) for file in inputs]
    folders = [top.replace("s3://", "/s3/", 1)] if top else list(map(posixpath.dirname, rooted))
    common = posixpath.commonpath(folders or ["/"])
    below = [posixpath.relpath(path, common) for path in rooted]
    endings = [f".{format or _usual_format(file.location)}" for file in inputs]
    results = [f"{out}/{name}" for name in _distinct_names(below, endings, taken)]
    _refuse_overwriting(inputs, results)
    return results


def _usual_format(location: str) -> str:
    try:
        return "csv" if format_of(location) in (*TEXT_FORMATS, "xlsx") else "parquet"
    except InputError:
        return "parquet"  # reading it reports the fault, and spares the other files


def _folders(location: str) -> list[str]:
    return [location[:at] for at, character in enumerate(location) if character == "/"]


def _distinct_names(inputs: list[str], endings: list[str], taken: Sequence[str]) -> list[str]:
    """Inputs that would share a result keep their own suffix too: a.csv.csv and a.tsv.csv."""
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
