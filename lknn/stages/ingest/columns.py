"""The first pass of ingest decides what each column is, from every row of every training file."""

from collections.abc import Sequence
from dataclasses import dataclass

from lknn import paths
from lknn.config import ReadOptions, Roles
from lknn.errors import InputError
from lknn.io import EmptyPartError, InputFile, Schema, identity
from lknn.io.errors import reading, shown
from lknn.io.readers.hdf5 import linked_files
from lknn.io.readers.opening import is_table
from lknn.io.schema.inference import infer_schema, outline
from lknn.io.schema.profiles import Profile
from lknn.io.schema.profiling import open_training_table, profile_file
from lknn.runtime.job import Job
from lknn.stages.ingest import file_parts
from lknn.stages.ingest.file_parts import FileSpan, PartRecord, in_sections, read_in_parts
from lknn.store.codec import from_json, to_json


@dataclass
class _Record(PartRecord):
    profile: str = ""  # a location, since the driver could not hold all a wide table's profiles


def find_schema(
    job: Job, files: Sequence[InputFile], roles: Roles, options: ReadOptions, missing: str
) -> tuple[Schema, Profile]:
    """Profile the files on the workers, and return the schema that follows and the profile."""
    refuse_rows_given_twice(files)
    location, outlined = _first_outline(files, roles, options)
    profile = profile_files(job, files, roles, options, outlined.layout)
    schema = infer_schema(location, outlined, profile, roles, options, missing != "error")
    if schema.id and not roles.id:
        job.note(f"Column {shown(schema.id)} names the rows, so it is the id and not a feature.")
    for name in schema.left_out:
        job.note(f"Column {shown(name)} is an id or a copy of the answers, so it is not a feature.")
    return schema, profile


def profile_files(
    job: Job, files: Sequence[InputFile], roles: Roles, options: ReadOptions, layout: Sequence[str]
) -> Profile:
    """Count what the files' columns hold. `layout` names those of a file with no header."""

    def cut(file: InputFile) -> list[FileSpan]:
        if not is_table(file.location, options):
            return [FileSpan(file)]
        with reading(file.location):
            table = open_training_table(file.location, roles, options, layout)
            if table.groups is None:
                return in_sections(file, table.sections(file_parts.PART_BYTES))
        rows = sum(table.groups) * file_parts.PART_BYTES // file.size
        return [FileSpan(file, *span) for span in table.split(rows)]

    profile = Profile()
    for record in read_in_parts(job, _profile_part, files, cut, roles, options, layout):
        profile.add(from_json(paths.read_json(record.profile), Profile))
    return profile


def _first_outline(
    files: Sequence[InputFile], roles: Roles, options: ReadOptions
) -> tuple[str, Schema]:
    """Return the location and outline of the first table with rows, or else the first array.

    A table comes first because it names the columns, for which any arrays then stand in.
    """
    tables = (file.location for file in files if is_table(file.location, options))
    empty = None
    for location in tables:
        try:
            return location, outline(location, roles, options)
        except EmptyPartError as error:
            empty = error
    arrays = (file.location for file in files if not is_table(file.location, options))
    if (first := next(arrays, None)) is None:
        assert empty is not None
        raise empty
    return first, outline(first, roles, options)


def refuse_rows_given_twice(files: Sequence[InputFile]) -> None:
    given = {identity(file.location) for file in files}
    for file in files if len(files) > 1 else ():
        if twice := given.intersection(linked_files(file.location, virtual_only=True)):
            raise InputError(
                f"{file.location} has a virtual dataset over {min(twice)}, which is a training "
                "file too, so its rows would count twice. Name only one of them."
            )


def _profile_part(
    folder: str,
    spans: Sequence[FileSpan],
    roles: Roles,
    options: ReadOptions,
    layout: Sequence[str],
) -> _Record:
    record, profile = _Record(profile=f"{folder}/profile.json"), Profile()
    for span in spans:
        location, rows = span.file.location, (span.start, span.stop)
        try:
            profile.add(profile_file(location, roles, options, layout, rows, span.section))
        except EmptyPartError:
            continue
        except InputError as error:
            if not span.section:
                raise
            record.failures[location] = str(error)
    paths.write_json(record.profile, to_json(profile))
    return record
