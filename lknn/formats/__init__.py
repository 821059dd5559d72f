"""Users' files, in and out."""

from lknn.formats.discovery import files_in, find_files, identity, is_unchanged, last_written
from lknn.formats.inference import infer_schema
from lknn.formats.records import Batch, Coded, Column, InputFile, Schema
from lknn.formats.result_names import result_locations
from lknn.formats.results import as_spelled, read_result, write_result
from lknn.formats.sources import open_source
from lknn.formats.spilling import spill

__all__ = [
    "Batch",
    "Coded",
    "Column",
    "InputFile",
    "Schema",
    "as_spelled",
    "files_in",
    "find_files",
    "identity",
    "infer_schema",
    "is_unchanged",
    "last_written",
    "open_source",
    "read_result",
    "result_locations",
    "spill",
    "write_result",
]
