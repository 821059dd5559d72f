"""A job's inputs are users' files, or objects in memory that are first written as files."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lknn.errors import InputError
from lknn.io import FileFinder, InputFile, find_files, materialize
from lknn.io.folder_keys import MATERIALIZED_FOLDER
from lknn.io.materializing import name_the_data


@dataclass(frozen=True)
class InMemory:
    """This is an array or a table, with further columns such as its labels."""

    data: Any
    columns: Mapping[str, Any] = field(default_factory=dict)


Inputs = Sequence[str] | InMemory


@dataclass(frozen=True)
class Located:
    """These are a job's files. Those written for an object `in_memory` count as one input."""

    files: Sequence[InputFile] = ()
    in_memory: bool = False
    notes: Sequence[str] = ()
    is_one_input: bool = False  # The whole job then fails if any of the files does.


@contextlib.contextmanager
def locating(
    inputs: Inputs | None, workspace: str, exclude: Sequence[str], input_format: str | None
) -> Iterator[Located]:
    """Find the files of the inputs, leaving out any below the folders in `exclude`.

    An object is written into the workspace, which every worker can see. An error that is raised in
    the `with` block then speaks of the object, and not of those files.
    """
    if inputs is None:
        yield Located()
    elif isinstance(inputs, InMemory):
        folder = f"{workspace}/{MATERIALIZED_FOLDER}/{uuid.uuid4().hex}"
        try:
            written = materialize(inputs.data, folder, inputs.columns)
            yield Located(find_files(written), in_memory=True, is_one_input=True)
        except InputError as error:
            error.args = (name_the_data(error.args[0], folder),)
            raise
    else:
        search = FileFinder(exclude, input_format)
        files = search.find(inputs)
        notes = passed_over_notes(search.passed_over)
        yield Located(files, notes=notes, is_one_input=len(files) == 1)


def passed_over_notes(locations: Sequence[str]) -> list[str]:
    """Return a note that names the files that were skipped for their suffixes, if any were."""
    if not locations:
        return []
    return [
        f"{len(locations):,} file(s) were not read, since their suffixes name no format: "
        f"{', '.join(locations[:3])}{', ...' if len(locations) > 3 else ''}. "
        "If they hold data, name them or give --input-format."
    ]


def some_locations(files: Sequence[InputFile]) -> list[str]:
    """Pick a file from each of a few folders, to ask the workers whether they see them."""
    return list({file.location.rsplit("/", 1)[0]: file.location for file in files}.values())[:20]
