"""Users' files, in and out."""

from lknn.formats.discovery import Search, find_files
from lknn.formats.problems import EmptyPartError
from lknn.formats.records import TEXT, Batch, Coded, Column, InputFile, Schema
from lknn.formats.result_names import result_locations, top_folder
from lknn.formats.results import as_spelled, read_result, with_typed_predictions, write_result
from lknn.formats.sources import open_source
from lknn.formats.spilling import spill
from lknn.formats.stamps import content_digest, has_settled, identity, is_unchanged, stamped

__all__ = [
    "TEXT",
    "Batch",
    "Coded",
    "Column",
    "EmptyPartError",
    "InputFile",
    "Schema",
    "Search",
    "as_spelled",
    "content_digest",
    "find_files",
    "has_settled",
    "identity",
    "is_unchanged",
    "open_source",
    "read_result",
    "result_locations",
    "spill",
    "stamped",
    "top_folder",
    "with_typed_predictions",
    "write_result",
]
