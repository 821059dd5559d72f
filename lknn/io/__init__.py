"""This package finds and reads users' files, and writes their results."""

from lknn.io.discovery import FileFinder, find_files
from lknn.io.errors import EmptyPartError
from lknn.io.materializing import materialize
from lknn.io.readers.sources import open_source
from lknn.io.records import TEXT, Batch, Coded, Column, InputFile, Schema
from lknn.io.stamps import content_digest, has_settled, identity, is_unchanged, stamped
from lknn.io.writers.result_names import result_locations, top_folder
from lknn.io.writers.results import as_spelled, read_result, with_typed_labels, write_result

__all__ = [
    "TEXT",
    "Batch",
    "Coded",
    "Column",
    "EmptyPartError",
    "FileFinder",
    "InputFile",
    "Schema",
    "as_spelled",
    "content_digest",
    "find_files",
    "has_settled",
    "identity",
    "is_unchanged",
    "materialize",
    "open_source",
    "read_result",
    "result_locations",
    "stamped",
    "top_folder",
    "with_typed_labels",
    "write_result",
]
