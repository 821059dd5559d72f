"""Users' files, in and out."""

from lknn.formats.discovery import files_in, find_files, has_settled, identity, is_unchanged
from lknn.formats.inference import infer_schema
from lknn.formats.problems import EmptyPartError
from lknn.formats.records import TEXT, Batch, Coded, Column, InputFile, Schema
from lknn.formats.result_names import result_locations
from lknn.formats.results import as_spelled, read_result, write_result
from lknn.formats.sources import open_source
from lknn.formats.spilling import spill

__all__ = [
    "TEXT",
    "Batch",
    "Coded",
    "Column",
    "EmptyPartError",
    "InputFile",
    "Schema",
    "as_spelled",
    "files_in",
    "find_files",
    "has_settled",
    "identity",
    "infer_schema",
    "is_unchanged",
    "open_source",
    "read_result",
    "result_locations",
    "spill",
    "write_result",
]
