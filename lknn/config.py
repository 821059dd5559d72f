"""A job's options. The command line, the Python functions, config files and flows share them."""

import csv
import dataclasses
import difflib
import io
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

from lknn.errors import InputError
from lknn.limits import MAX_K

Engine = Literal["auto", "kdtree", "scan", "learned"]
Weights = Literal["uniform", "distance"]
Scale = Literal["auto", "none", "minmax", "zscore"]
Missing = Literal["error", "drop", "impute"]
Device = Literal["auto", "cpu", "cuda"]
Format = Literal["csv", "parquet", "zarr"]
RESULT_FORMATS = get_args(Format)
InputFormat = Literal[
    "csv", "tsv", "jsonl", "arff", "xlsx", "parquet", "arrow", "feather",
    "npy", "npz", "hdf5", "fvecs", "bvecs", "ivecs",
]  # fmt: skip

T = TypeVar("T")

SETTLE_SECONDS = 30.0  # a file written more recently may not be whole yet

_COUNT = (lambda n: n >= 1, "at least 1")
_K = (lambda k: k == "auto" or 1 <= k <= MAX_K, f"from 1 to {MAX_K:,}")
_RANGES = {
    "k": _K,
    "max_k": _K,
    "p": (lambda p: 1 <= p < math.inf, "at least 1, and finite (else use chebyshev)"),
    "pca": (
        lambda n: 0 < n < 1 or (n >= 1 and float(n).is_integer()),
        "a whole number of components, or a share of variance below 1",
    ),
    "recall": (lambda r: 0 < r <= 1, "above 0 and at most 1"),
    "threshold": (lambda t: 0 <= t <= 1, "from 0 to 1"),
    "radius": (lambda r: 0 <= r < math.inf, "finite and not negative"),
    "holdout": (lambda share: 0 < share < 1, "between 0 and 1"),
    "floor": (lambda score: -math.inf < score <= 1, "at most 1: 0.9 stands for 90%"),
    "settle_seconds": (lambda seconds: 0 <= seconds < math.inf, "finite and not negative"),
    "port": (lambda port: 0 <= port < 1 << 16, "from 0 to 65535"),
    "folds": (lambda n: 2 <= n <= 100, "from 2 to 100"),
    "seed": (lambda seed: 0 <= seed < 1 << 63, "not negative"),
    **dict.fromkeys(("workers", "partition_rows", "cell_rows", "repeats"), _COUNT),
    **dict.fromkeys(("router_layers", "router_width", "train_steps"), _COUNT),
}
LOCATIONS = {"train_queries", "validate", "index", "training", "watch", "out"}
LISTS = {"features", "ignore", "categories", "numbers", "metric", "na_values"}
EXCLUSIVE = [
    ("label", "target"),
    ("features", "ignore"),
    ("k", "radius"),
    ("recall", "threshold"),
    ("folds", "holdout"),
    ("scheduler", "workers"),
]


@dataclass(frozen=True)
class ReadOptions:
    """How to read files. None means: tell from the file."""

    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    decimal: str | None = None
    input_format: InputFormat | None = None
    na_values: tuple[str, ...] | None = None
    allow_absent_chunks: bool | None = None


@dataclass(frozen=True)
class Roles:
    """What each column of the training files is for."""

    label: str | None = None
    target: str | None = None
    id: str | None = None
    features: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()


@dataclass(frozen=True)
class RunOptions:
    """Where a job runs. None of these changes an exact answer."""

    scheduler: str | None = None
    workers: int | None = None
    memory: str | int | None = None
    device: Device = "auto"


@dataclass(frozen=True)
class Preparation:
    """What the stored rows, and their order, depend on."""

    p: float = 2.0
    scale: Scale = "auto"
    pca: float | None = None
    missing: Missing = "error"
    partition_rows: int | None = None
    cell_rows: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class Training:
    """What only the router depends on."""

    train_queries: tuple[str, ...] = ()
    router_layers: int | None = None
    router_width: int | None = None
    train_steps: int | None = None


@dataclass(frozen=True)
class BuildOptions(RunOptions, ReadOptions, Training, Preparation, Roles):
    k: int | Literal["auto"] = 5
    weights: Weights | None = None  # uniform, or with k auto whichever scores better
    metric: tuple[str, ...] = ("euclidean",)  # several only with k auto
    engine: Engine = "auto"
    recall: float = 0.99
    validate: tuple[str, ...] = ()
    floor: float | None = None  # for the accuracy, or R2, on those files


@dataclass(frozen=True)
class TuneOptions(RunOptions, ReadOptions, Preparation, Roles):
    max_k: int = 30
    weights: Weights | None = None
    metric: tuple[str, ...] = ("euclidean",)
    folds: int | None = None
    holdout: float | None = None


@dataclass(frozen=True)
class QueryOptions(RunOptions, ReadOptions):
    """None means: what the index was built with."""

    k: int | None = None
    engine: Engine | None = None
    recall: float | None = None
    threshold: float | None = None
    missing: Missing | None = None
    format: Format | None = None


@dataclass(frozen=True)
class PredictOptions(QueryOptions):
    weights: Weights | None = None
    proba: bool = False


@dataclass(frozen=True)
class NeighborsOptions(QueryOptions):
    radius: float | None = None


@dataclass(frozen=True)
class ExperimentOptions(RunOptions):
    repeats: int | None = None  # 10 as in the paper, or 1 if quick
    quick: bool = False


@dataclass(frozen=True)
class ServeOptions:
    index: str = ""
    training: tuple[str, ...] = ()
    build_cron: str = "0 * * * *"
    watch: str = ""
    out: str = ""
    classify_cron: str = "* * * * *"
    timezone: str = "UTC"
    settle_seconds: float = SETTLE_SECONDS
    name: str = "default"
    port: int = 4200  # of the local Prefect server; 0 takes any free one


JOB_OPTIONS: dict[str, Any] = {
    "build": BuildOptions,
    "predict": PredictOptions,
    "neighbors": NeighborsOptions,
    "tune": TuneOptions,
    "experiment": ExperimentOptions,
}


def narrow(options: Any, kind: type[T]) -> T:
    """The part of some options that belongs to one of their base classes."""
    return kind(**{name: getattr(options, name) for name in option_names(kind)})


def parse_options(kind: type[T], given: Mapping[str, Any]) -> T:
    """Check options by name, type and range."""
    from pydantic import TypeAdapter, ValidationError

    values = dict(given)
    refuse_unknown(values, option_names(kind), "")
    for name, value in values.items():
        if name in LISTS and isinstance(value, str):
            values[name] = split_list(value)
        elif name == "na_values":  # a missing value's code is often a number
            values[name] = list(map(str, value if isinstance(value, Iterable) else [value]))
        elif isinstance(getattr(kind, name), tuple) and isinstance(value, str):
            values[name] = [value]
    try:
        options = TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        reasons = [problem["msg"] for problem in error.errors() if problem["loc"][0] == name]
        raise InputError(f"{flag(name)} {values[name]!r}: {'; or: '.join(reasons)}.") from None
    check_options(options)
    return options


def check_options(options: Any) -> None:
    for name, (allows, rule) in _RANGES.items():
        value = getattr(options, name, None)
        if value is not None and not allows(value):
            raise InputError(f"{flag(name)} is {value}, but must be {rule}.")
    if getattr(options, "p", 2) != 2 and "minkowski" not in options.metric:
        raise InputError("-p is the power of the Minkowski distance. Add --metric minkowski.")
    if getattr(options, "floor", None) is not None and not options.validate:
        raise InputError("--floor is a score on validation files. Name them with --validate.")
    for name in ("label", "target", "id"):
        if (column := getattr(options, name, None)) is not None and not column.strip():
            raise InputError(f"{flag(name)} is empty. A first column with no name is 'Unnamed: 0'.")
    if getattr(options, "metric", None) == ():
        raise InputError("--metric names no distance.")
    for pair in EXCLUSIVE:
        if all(getattr(options, name, None) not in (None, ()) for name in pair):
            raise InputError(f"Give {flag(pair[0])} or {flag(pair[1])}, not both.")


def flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"


def option_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def split_list(text: str) -> list[str]:
    """The items of `A,B`. One that holds a comma is put in double quotes, as in a CSV file."""
    parts = next(csv.reader([text], skipinitialspace=True), [])
    return [part.strip() for part in parts if part.strip()]


def join_list(items: Iterable[str]) -> str:
    csv.writer(line := io.StringIO()).writerow(items)
    return line.getvalue().rstrip("\r\n")


def refuse_unknown(values: Mapping[str, Any], known: list[str], where: str) -> None:
    for name in values.keys() - set(known):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"{where}{name!r} is not an option of this job.{hint}")
