"""These models define format 2 of an index. Whatever is written or read must match them.

They are a promise to users, so they import nothing from the code that uses them. Renaming a field
of a dataclass then fails at the first write, and cannot change the format by accident. An index
with a field or a value that is not listed here is refused, since ignoring it could give wrong
answers. A field whose only value is None is reserved for a future feature.
"""

import functools
from typing import Annotated, Any, Literal, NotRequired, get_args

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from lknn.config import InputFormat
from lknn.errors import InputError
from lknn.metrics import METRICS

FORMAT = 2

_Array = dict[Literal["$array"], str]  # It names an array of the same Zarr group.
_Layer = dict[Literal["weights", "biases"], _Array]
_ValueType = Literal["string", "int64", "uint64", "float64", "bool"]
# Adding a distance or a file format needs no change here, and an older lknn refuses its name.
_Metric: Any = Literal[tuple(METRICS)]


class _Column(TypedDict):
    name: str
    kind: Literal["number", "flag", "category"]


class _Schema(TypedDict):
    width: int
    columns: list[_Column]
    vectors: str | None
    label: str | None
    target: str | None
    id: str | None
    label_type: _ValueType
    id_type: _ValueType
    layout: list[str]
    delimiter: str | None
    decimal: str | None
    untyped_labels: bool
    numbered_labels: bool
    offsets: list[tuple[int, int]]
    literal_words: list[tuple[str, str]]
    left_out: list[str]
    carried: list[str]
    row_weight: str | None
    group: str | None
    is_sparse: bool
    is_libsvm: bool


class _Reading(TypedDict):
    encoding: str | None
    delimiter: str | None
    header: bool | None
    decimal: str | None
    input_format: InputFormat | None
    na_values: list[str] | None
    allow_absent_chunks: bool | None


class _Defaults(TypedDict):
    k: int
    weights: Literal["uniform", "distance", "smooth"]
    class_weight: Literal["none", "balanced"]
    engine: Literal["auto", "kdtree", "scan", "learned"]
    recall: float
    missing: Literal["error", "drop", "impute"]
    reading: _Reading


class _Source(TypedDict):
    location: str
    first: int
    rows: int
    id_type: _ValueType | None
    stamp: str | None
    dropped: int
    imputed: int


_Numbering = dict[Literal["runs"], list[dict[Literal["start", "stop", "first"], int]]]


class _Partition(TypedDict):
    location: str
    rows: int
    cells: int
    bytes: int
    segment: int
    numbering: _Numbering
    deleted: str | None
    deleted_rows: int
    vocabulary: str | None


class _Layout(TypedDict):
    vocabulary: str
    encoder: str
    router: str | None
    payload: list[
        Annotated[str, Field(pattern=r"^(targets|ids|categories|trained|(carried|weights)\.\d+)$")]
    ]
    partitions: list[_Partition]


class _IdTable(TypedDict):
    location: str
    rows: int
    numbering: _Numbering


class _Ids(TypedDict):
    tables: list[_IdTable]
    left_out: str | None
    repeated: int
    superseded: int
    excluded: int


class _Fit(TypedDict):
    version: str
    rows: int
    updates: int
    changed_rows: int
    drift: float


class _Change(TypedDict):
    kind: Literal["full", "update", "merge", "rewrite", "settings"]
    reason: str | None
    files_read: int
    added: int
    deleted: int


_Shaping = Literal[
    "seed", "partition_rows", "cell_rows", "router_layers", "router_width", "train_steps"
]
SHAPING = get_args(_Shaping)


class _Costs(TypedDict):
    scan: float
    kdtree: float | None
    screen_axes: int
    estimates: float | None
    true_distances: float | None
    is_inverted: bool


class _Survey(TypedDict):
    costs: _Costs
    far_distance: float | None
    router_pays: bool
    label_probes: int | None
    label_recall: float


class _Learned(TypedDict):
    calibration: str
    device: str
    training_queries: int
    saved: float | None
    had_train_queries: bool


class _Validation(TypedDict):
    scoring: Literal["accuracy", "r2"]
    score: float
    rows: int


class _Manifest(TypedDict):
    version: str
    created: str
    lknn: str
    keys: Annotated[dict[Literal["rows", "router", "whole", "files"], str], Field(min_length=4)]
    schema: _Schema
    sources: list[_Source]
    scale: Literal["none", "minmax", "zscore"]
    defaults: _Defaults
    layout: _Layout
    survey: _Survey
    learned: _Learned | None
    validation: _Validation | None
    stages: dict[str, float]
    devices: dict[str, str]
    fit: _Fit
    change: _Change
    ids: _Ids | None
    shaping: dict[_Shaping, int]


class _DistanceMap(TypedDict):
    inputs: dict[Literal["centre", "spread", "knots", "scores"], _Array]
    linear: _Array
    frequencies: _Array
    peaks: list[_Array]
    layers: list[_Layer]


class _MapTraining(TypedDict):
    rows: int
    held_out: int
    losses: dict[Literal["none", "linear", "network"], float]
    influence: list[float] | None


class _Transform(TypedDict):
    fill: _Array | None
    shift: _Array | None
    divisor: _Array | None
    category_counts: list[int]
    one_hot: bool
    centre: _Array | None
    matrix: _Array | None
    variance_shares: _Array | None
    distance_map: NotRequired[_DistanceMap | None]  # A version may share it with one in format 1.


class _Encoder(TypedDict):
    transform: _Transform
    metric_name: _Metric
    p: float
    narrow: Literal["bits", "bytes", "halves", "floats", "sparse"]
    training: NotRequired[_MapTraining | None]
    projection: dict[
        Literal["row_width", "origin", "scale", "axes", "screen_axes"], _Array | float | None
    ]


class _Router(TypedDict):
    hidden: list[_Layer]
    code: _Layer | None
    gates: _Layer | None
    cell_weights: _Array
    cell_biases: _Array
    cell_sizes: _Array
    group_starts: _Array
    rounded_columns: NotRequired[int]  # A version may share its router with one in format 1.


_Calibration = dict[
    Literal["needed", "logits", "rows", "cells", "needed_second", "estimates"], _Array | None
]


class _Distance(TypedDict):
    name: _Metric
    p: float
    offsets: list[tuple[int, int]]
    transform: _Transform
    centres_rows: bool
    unit: float
    is_squared: bool
    is_sparse: bool


class _Routed(TypedDict):
    encoder: _Encoder
    row_ids: _Array
    shapes: dict[Literal["centroids", "sizes", "spreads"], _Array]
    partition_cells: _Array
    survey: _Survey
    router: _Router
    calibration: _Calibration


class _Recipe(TypedDict):
    k: int
    engine: Literal["auto", "kdtree", "scan", "learned"]
    seed: int
    routed: _Routed | None


_MODELS: dict[str, Any] = {
    "Distance": _Distance,  # This and the next are in a pickled estimator.
    "Recipe": _Recipe,
    "Manifest": _Manifest,
    "Encoder": _Encoder,
    "Router": _Router,
    "Calibration": _Calibration,
    "RowSet": dict[Literal["bits"], _Array],
    "Vocabulary": dict[Literal["classes", "categories"], _Array | list[_Array]],
}


def checked_part(kind: type, stored: Any, location: str) -> Any:
    """Check the JSON form of a value against the model for its type, and return it.

    An encoder in format 1 is returned with the field names of format 2. A type with no model here
    is scratch data, which no later release reads, so it is not checked.
    """
    if kind.__name__ == "Encoder" and "sketch" in stored:
        # A version in format 2 may share its parts with an earlier one in format 1.
        projection = {"scale" if n == "zoom" else n: v for n, v in stored["sketch"].items()}
        stored = {n: v for n, v in stored.items() if n != "sketch"} | {"projection": projection}
    try:
        _adapter(kind.__name__).validate_python([stored])
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"][1:]))
        raise InputError(
            f"{location} has something that this lknn does not understand, at {where!r}: "
            f"{error.errors()[0]['msg']}. Upgrade lknn."
        ) from None
    return stored


@functools.cache
def _adapter(name: str) -> TypeAdapter[Any]:
    model: Any = _MODELS.get(name, Any)
    return TypeAdapter(list[model], config=ConfigDict(extra="forbid"))
