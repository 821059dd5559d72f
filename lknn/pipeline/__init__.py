"""The pipeline puts the stages in order. The command line, Python and Prefect all run it."""

from lknn.pipeline.answering import answer
from lknn.pipeline.building import build
from lknn.pipeline.compacting import compact
from lknn.pipeline.info import describe, verify
from lknn.pipeline.inputs import InMemory, Inputs
from lknn.pipeline.tuning import tune
from lknn.pipeline.watching import classify_new_files

__all__ = [
    "InMemory",
    "Inputs",
    "answer",
    "build",
    "classify_new_files",
    "compact",
    "describe",
    "tune",
    "verify",
]
