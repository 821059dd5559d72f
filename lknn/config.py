"""A job's options, which the command line, the Python functions, config files and flows share.

To add one, add a field here, use it, and run `make docs`. `lknn.options` derives the rest.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

from lknn.limits import MAX_EXPLAINED, MAX_K
from lknn.options import LIST, option

Engine = Literal["auto", "kdtree", "scan", "learned"]
Weights = Literal["uniform", "distance", "smooth"]
ClassWeight = Literal["none", "balanced"]
Scoring = Literal["accuracy", "balanced_accuracy", "f1_macro", "roc_auc", "log_loss", "rmse", "mae"]
Scale = Literal["auto", "none", "minmax", "zscore"]
Missing = Literal["error", "drop", "impute"]
Device = Literal["auto", "cpu", "cuda"]
Format = Literal["csv", "parquet", "zarr"]
RESULT_FORMATS = get_args(Format)
InputFormat = Literal[
    "csv", "tsv", "jsonl", "arff", "libsvm", "xlsx", "parquet", "arrow", "feather",
    "npy", "npz", "hdf5", "fvecs", "bvecs", "ivecs",
]  # fmt: skip

SETTLE_SECONDS = 30.0  # a file written more recently may not be whole yet

_COUNT = (lambda n: n >= 1, "at least 1")
_K = (lambda k: k == "auto" or 1 <= k <= MAX_K, f"from 1 to {MAX_K:,}")
_RECALL = (lambda recall: 0 < recall <= 1, "above 0 and at most 1")
_NOT_NEGATIVE = (lambda value: 0 <= value < math.inf, "finite and not negative")
_AS_BUILT, _BY_DATA, _BY_FILE = "as built", "chosen from the data", "as the file shows"

_column, _method = partial(option, "Columns"), partial(option, "Method")
_search, _index = partial(option, "Search"), partial(option, "Index")
_reading, _running = partial(option, "Reading files"), partial(option, "Running", rebuilds=None)
_router = partial(_index, rebuilds="router")
_result = partial(option, "Results")
_filter = partial(option, "Filters", default=())
_serving = partial(option, "Serving", None)


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = _reading("NAME", "The text encoding, such as cp1252.", _BY_FILE)
    delimiter: str | None = _reading("CHAR", "What separates the columns.", _BY_FILE)
    header: bool | None = _reading(None, "Whether a line names the columns.", _BY_FILE)
    decimal: str | None = _reading("CHAR", "The decimal mark.", _BY_FILE)
    input_format: InputFormat | None = _reading("NAME", "The files' format.", "by the suffix")
    na_values: tuple[str, ...] | None = _reading(
        LIST, "What stands for a missing value.", "NA, ? and the like"
    )
    allow_absent_chunks: bool | None = _reading(
        None, "Read unwritten Zarr or HDF5 rows as the fill value."
    )


@dataclass(frozen=True)
class Roles:
    """These say what each column of the training files is for."""

    label: str | None = _column("COL", "The column of classes, for a classifier.")
    target: str | None = _column("COL", "The column to predict, for a regressor.", excludes="label")
    id: str | None = _column("COL", "Names each row in the results.", "a column named as an id")
    features: tuple[str, ...] = _column(LIST, "Compare only these columns.", default=())
    ignore: tuple[str, ...] = _column(LIST, "Leave these out.", default=(), excludes="features")
    categories: tuple[str, ...] = _column(LIST, "Treat these columns as categories.", default=())
    numbers: tuple[str, ...] = _column(
        LIST, "Compare these, though they look like ids.", default=()
    )
    carry: tuple[str, ...] = _column(
        LIST,
        "Store these with the rows, for results and filters. They are no features.",
        default=(),
    )
    row_weight: str | None = _column("COL", "Weighs each row's vote.")
    group: str | None = _column("COL", "Rows of one group share a fold, and are held out together.")

    @property
    def carried(self) -> dict[str, str]:
        """Give each column that is stored beside the features, with the option that names it."""
        named = {self.row_weight: "--row-weight", self.group: "--group"}
        return dict.fromkeys(self.carry, "--carry") | {n: o for n, o in named.items() if n}


@dataclass(frozen=True)
class RunOptions:
    """These say where a job runs. None of them changes an exact answer."""

    scheduler: str | None = _running("ADDRESS", "A Dask scheduler.", "this machine")
    workers: int | None = _running(
        "N", "Worker processes.", "threads of this one", _COUNT, excludes="scheduler"
    )
    memory: str | int | None = _running("SIZE", "Each worker's memory, such as 4GB.")
    device: Device = _running(
        None,
        "auto trains on a GPU, and searches there if that is quicker; cuda always does both.",
        default="auto",
    )


@dataclass(frozen=True)
class Preparation:
    """The stored rows, and their order, depend on these."""

    metric: tuple[str, ...] = _method(
        LIST,
        "The distance: {metrics}. auto is haversine for coordinates, and otherwise euclidean. "
        "Tuning can choose among several.",
        default=("auto",),
    )
    p: float = _method(
        "P",
        "The power of the Minkowski distance.",
        default=2.0,
        rule=(lambda p: 1 <= p < math.inf, "at least 1, and finite (else use chebyshev)"),
    )
    scale: Scale = _method(None, "auto z-scores a table, if the distance allows.", default="auto")
    pca: float | None = _method(
        "COMPONENTS|SHARE",
        "Keep this many principal components, or this share of the variance.",
        rule=(
            lambda n: 0 < n < 1 or (n >= 1 and float(n).is_integer()),
            "a whole number of components, or a share of variance below 1",
        ),
    )
    missing: Missing = _column(None, "What to do about a missing value.", default="error")
    partition_rows: int | None = _index(
        "N",
        "Rows in each partition.",
        "what --memory allows, up to a million or 1/256 of the rows",
        _COUNT,
    )
    cell_rows: int | None = _index("N", "Rows in each cell.", _BY_DATA, _COUNT)
    seed: int = _index(
        "N",
        "Seeds the samples, folds and training.",
        default=0,
        rule=(lambda seed: 0 <= seed < 1 << 63, "not negative"),
    )

    @property
    def rescales(self) -> bool:
        return bool(self.pca) or self.scale in ("minmax", "zscore")


@dataclass(frozen=True)
class Training:
    """Only the router depends on these."""

    train_queries: tuple[str, ...] = _router(
        "FILES", "Queries like those to come, to train the router on.", default=(), is_location=True
    )
    router_layers: int | None = _router("N", "The router's hidden layers.", _BY_DATA, _COUNT)
    router_width: int | None = _router("N", "The units in each layer.", _BY_DATA, _COUNT)
    train_steps: int | None = _router("N", "Batches of 256 queries to train on.", _BY_DATA, _COUNT)


_k = partial(_method, help="The number of neighbours.", rule=_K)
_weights = partial(_method, None, "How neighbours' votes are weighed.", rebuilds="manifest")
_class_weight = partial(
    _method, None, "balanced gives each class the same weight in all.", rebuilds="manifest"
)
_scoring = partial(
    _method, "NAME", if_absent="accuracy or rmse; balanced_accuracy with --class-weight balanced"
)
_SCORINGS = ", ".join(get_args(Scoring))
_engine = partial(_search, None, "How to search.", rebuilds="manifest")
_recall = partial(_search, "R", "The share of true neighbours to find; 1 is exact.", rule=_RECALL)


@dataclass(frozen=True)
class BuildOptions(RunOptions, ReadOptions, Training, Preparation, Roles):
    k: int | Literal["auto"] = _k("N|auto", default=5, rebuilds="router")
    weights: Weights | None = _weights("uniform; -k auto tries each")
    class_weight: ClassWeight | None = _class_weight("none; -k auto tries both")
    scoring: Scoring | None = _scoring(f"What -k auto goes by: {_SCORINGS}.")
    engine: Engine = _engine(default="auto")
    recall: float = _recall(default=0.99, rebuilds="manifest")
    validate: tuple[str, ...] = _index(
        "FILES",
        "Score the index on these files.",
        default=(),
        is_location=True,
        rebuilds="manifest",
    )
    floor: float | None = _index(
        "SCORE",
        "Keep the old index if the new one has a lower accuracy, or R2, on the --validate files.",
        rule=(lambda score: -math.inf < score <= 1, "at most 1: 0.9 stands for 90%"),
        rebuilds="manifest",
    )
    latest: bool = _index(
        None, "Of rows that share an id, keep only the last.", default=False, rebuilds="changes"
    )
    exclude: tuple[str, ...] = _index(
        "FILES",
        "Leave out the rows whose ids these tables list.",
        default=(),
        is_location=True,
        rebuilds="changes",
    )
    full: bool = _index(
        None, "Fit everything afresh, and do not just apply changes.", default=False, rebuilds=None
    )


@dataclass(frozen=True)
class TuneOptions(RunOptions, ReadOptions, Preparation, Roles):
    max_k: int | None = _method(
        "N", "The largest k to try.", "30, or more while the score is still rising", _K
    )
    weights: Weights | None = _weights("each is tried")
    class_weight: ClassWeight | None = _class_weight("both are tried, if the classes are uneven")
    scoring: Scoring | None = _scoring(f"What to choose by: {_SCORINGS}.")
    folds: int | None = _method(
        "N",
        "The folds of the cross-validation.",
        "5, or a holdout past 200,000 rows",
        (lambda n: 2 <= n <= 100, "from 2 to 100"),
    )
    holdout: float | None = _method(
        "SHARE",
        "Score on one held-out share of the rows.",
        rule=(lambda share: 0 < share < 1, "between 0 and 1"),
        excludes="folds",
    )


@dataclass(frozen=True)
class SearchOptions(RunOptions):
    k: int | None = _k("N", if_absent=_AS_BUILT)
    engine: Engine | None = _engine(_AS_BUILT)
    recall: float | None = _recall(_AS_BUILT)
    threshold: float | None = _search(
        "T",
        "The router's threshold. Recall is then measured, but not promised.",
        rule=(lambda threshold: 0 <= threshold <= 1, "from 0 to 1"),
        excludes="recall",
    )
    format: Format | None = _result(
        None, "The results' format.", "CSV for text input, else Parquet"
    )
    same: tuple[str, ...] = _filter(LIST, "Neighbours must share the query's value of these.")
    different: tuple[str, ...] = _filter(LIST, "Neighbours must differ from it in each of these.")
    where: tuple[str, ...] = _filter(
        "CONDITION",
        "Neighbours must meet this, as in year>=2020 or country=FR,DE. Repeat it for and.",
    )


@dataclass(frozen=True)
class QueryOptions(SearchOptions, ReadOptions):
    missing: Missing | None = _column(None, "What to do about a missing value.", _AS_BUILT)
    keep: tuple[str, ...] = _result(
        LIST, "Copy these input columns, or all, to the result.", default=()
    )


@dataclass(frozen=True)
class Voting:
    weights: Weights | None = _weights(_AS_BUILT)
    class_weight: ClassWeight | None = _class_weight(_AS_BUILT)


@dataclass(frozen=True)
class PredictOptions(Voting, QueryOptions):
    proba: bool = _result(None, "Add each class's probability.", default=False)
    explain: int | None = _result(
        "N",
        "Add the N nearest training rows, and whether they are far.",
        rule=(lambda n: 1 <= n <= MAX_EXPLAINED, f"from 1 to {MAX_EXPLAINED}"),
    )
    abstain: float | None = _result(
        "ACCURACY",
        "Answer only the rows on which held-out training rows show this accuracy.",
        rule=(lambda share: 0 < share < 1, "between 0 and 1: 0.99 stands for 99%"),
    )


@dataclass(frozen=True)
class InspectOptions(Voting, SearchOptions):
    radius: float = _method(
        "R", "Rows within this distance are duplicates.", default=0.0, rule=_NOT_NEGATIVE
    )


@dataclass(frozen=True)
class NeighborsOptions(QueryOptions):
    radius: float | None = _method(
        "R",
        "Find the rows within this distance: all, or at most -k.",
        rule=(math.isfinite, "finite"),
        replaces="k",
    )
    show: tuple[str, ...] = _result(
        LIST, "Add each neighbour's label, target or carried columns.", default=()
    )


@dataclass(frozen=True)
class ExperimentOptions(RunOptions):
    repeats: int | None = _method("N", "Runs to average.", "10, or 1 with --quick", _COUNT)
    quick: bool = _method(None, "Run a small grid, in a few minutes.", default=False)


@dataclass(frozen=True)
class ServeOptions:
    index: str = _serving("The index's folder.", default="", is_location=True)
    training: tuple[str, ...] = _serving("The training files.", default=(), is_location=True)
    build_cron: str = _serving("When to build.", default="0 * * * *")
    watch: str = _serving("The folder of files to classify.", default="", is_location=True)
    out: str = _serving("The folder for the results.", default="", is_location=True)
    classify_cron: str = _serving("When to classify.", default="* * * * *")
    timezone: str = _serving("That of the schedules.", default="UTC")
    settle_seconds: float = _serving(
        "A file's least age.", default=SETTLE_SECONDS, rule=_NOT_NEGATIVE
    )
    name: str = _serving("The deployments' name.", default="default")
    port: int = _serving(
        "The local Prefect server's; 0 takes any free one.",
        default=4200,
        rule=(lambda port: 0 <= port < 1 << 16, "from 0 to 65535"),
    )


JOB_OPTIONS: dict[str, Any] = {
    "build": BuildOptions,
    "predict": PredictOptions,
    "neighbors": NeighborsOptions,
    "tune": TuneOptions,
    "inspect": InspectOptions,
    "compact": RunOptions,
    "experiment": ExperimentOptions,
}
