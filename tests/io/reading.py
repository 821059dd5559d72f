"""Reads a file through the public functions into plain lists."""

from dataclasses import dataclass

import numpy as np

from lknn.config import ReadOptions, Roles
from lknn.io import Schema, open_source
from lknn.io.schema.inference import infer_schema, outline
from lknn.io.schema.profiling import profile_file


@dataclass
class Rows:
    numbers: list
    categories: list
    labels: list
    targets: list
    ids: list


def spelled(coded):
    return [coded.names[code] if code >= 0 else None for code in coded.codes]


def without_nan(values):
    return np.where(np.isnan(values), None, values.astype(float)).tolist()


def collect(batches):
    rows = Rows([], [], [], [], [])
    for batch in batches:
        assert batch.numbers.flags.c_contiguous
        rows.numbers += without_nan(batch.numbers)
        rows.categories += zip(*map(spelled, batch.categories), strict=True)
        rows.labels += spelled(batch.labels) if batch.labels else []
        rows.targets += [] if batch.targets is None else without_nan(batch.targets)
        rows.ids += [] if batch.ids is None else batch.ids.to_pylist()
    return rows


def schema_of(path, options=None, **roles) -> Schema:
    location, rules = str(path), (Roles(**roles), options or ReadOptions())
    outlined = outline(location, *rules)
    return infer_schema(location, outlined, profile_file(location, *rules), *rules, allow_gaps=True)


def source_of(path, schema, options=None, training=False):
    return open_source(str(path), schema, options or ReadOptions(), training=training)


def read_queries(path, schema, options=None):
    return collect(source_of(path, schema, options).batches(1000))


def read(path, options=None, **roles):
    schema = schema_of(path, options, **roles)
    return collect(source_of(path, schema, options, training=True).batches(1000))


def saved(folder, content, name="data.csv"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
