"""A job's inputs: users' files, or objects in memory that are first written as files."""

import contextlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lknn.config import BuildOptions, Preparation, ReadOptions, Roles, TuneOptions, narrow
from lknn.formats import EmptyPartError, InputFile, Schema, find_files, infer_schema, spill
from lknn.stages.preprocess import choose_scale


@dataclass(frozen=True)
class InMemory:
    """A NumPy, pandas or Dask object, with further columns such as its labels."""

    data: Any
    columns: Mapping[str, Any] = field(default_factory=dict)


Inputs = Sequence[str] | InMemory


def locate(inputs: Inputs, workspace: str, exclude: Sequence[str]) -> list[InputFile]:
    """Objects go into the workspace, which every worker can see."""
    if isinstance(inputs, InMemory):
        return find_files(
            spill(inputs.data, f"{workspace}/given/{uuid.uuid4().hex}", inputs.columns)
        )
    return find_files(inputs, exclude)


def training_schema(files: Sequence[InputFile], options: BuildOptions | TuneOptions) -> Schema:
    """Also refuses, before any work, a scaling that one of the metrics cannot take."""
    schema = _first_schema(files, narrow(options, Roles), narrow(options, ReadOptions))
    for metric in options.metric:
        choose_scale(schema, metric, narrow(options, Preparation))
    return schema


def _first_schema(files: Sequence[InputFile], roles: Roles, reading: ReadOptions) -> Schema:
    for file in files[:-1]:
        with contextlib.suppress(EmptyPartError):
            return infer_schema(file.location, roles, reading)
    return infer_schema(files[-1].location, roles, reading)


def some_locations(files: Sequence[InputFile]) -> list[str]:
    """A file from each of a few folders, to ask the workers whether they see them."""
    return list({file.location.rsplit("/", 1)[0]: file.location for file in files}.values())[:20]
