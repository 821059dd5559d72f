"""Each option's spelling and help. Values are checked in `config`, as for every other caller."""

from typing import Annotated, Any

import typer


def _option(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(
        *names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False
    )


Files = Annotated[
    list[str], typer.Argument(metavar="FILES...", help="Files, folders or globs, local or s3://.")
]
OptionalFiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILES...]", help="Query files. With none, the index is joined with itself."
    ),
]
IndexArgument = Annotated[str, typer.Argument(metavar="INDEX", help="An index's folder.")]
Index = Annotated[str, typer.Option("--index", metavar="DIR", help="The folder for the index.")]
Out = Annotated[
    str, typer.Option("--out", metavar="DIR", help="The folder for results and reports.")
]

_COLUMNS, _METHOD, _SEARCH = "Columns", "Method", "Search"
_INDEX, _READING, _RUNNING = "Index", "Reading files", "Running"

Label = Annotated[str | None, _option(_COLUMNS, "COL", "The class column: makes a classifier.")]
Target = Annotated[str | None, _option(_COLUMNS, "COL", "The number column: makes a regressor.")]
Id = Annotated[str | None, _option(_COLUMNS, "COL", "Names each row; carried to results.", "--id")]
Features = Annotated[list[str] | None, _option(_COLUMNS, "A,B", "Use only these columns.")]
Ignore = Annotated[list[str] | None, _option(_COLUMNS, "A,B", "Leave these columns out.")]
Categories = Annotated[
    list[str] | None, _option(_COLUMNS, "A,B", "Treat these columns as categories.")
]
Numbers = Annotated[
    list[str] | None, _option(_COLUMNS, "A,B", "These are measurements, though they look like ids.")
]
Missing = Annotated[
    str | None,
    _option(_COLUMNS, "error|drop|impute", "For a missing value. Default: error, or as built."),
]

BuildK = Annotated[
    str | None, _option(_METHOD, "N|auto", "Neighbours; auto cross-validates. Default: 5.", "-k")
]
K = Annotated[int | None, _option(_METHOD, "N", "Neighbours. Default: as built.", "-k")]
Radius = Annotated[
    float | None, _option(_METHOD, "R", "All rows within this distance, in place of -k.")
]
Weights = Annotated[
    str | None, _option(_METHOD, "uniform|distance", "Of the votes. Default: uniform, or as built.")
]
Metric = Annotated[
    list[str] | None,
    _option(
        _METHOD,
        "NAME",
        "euclidean (default), manhattan, minkowski, chebyshev, cosine, mahalanobis, hamming, "
        "jaccard or tanimoto. To choose among several: A,B.",
    ),
]
P = Annotated[float | None, _option(_METHOD, "P", "Minkowski's power.", "-p")]
Scale = Annotated[
    str | None,
    _option(
        _METHOD, "auto|none|minmax|zscore", "auto z-scores a table's numbers, but not for cosine."
    ),
]
Pca = Annotated[
    float | None, _option(_METHOD, "COMPONENTS|SHARE", "Keep a count, or a share of variance.")
]
Proba = Annotated[bool | None, _option(_METHOD, None, "Add each class's probability.", "--proba")]
MaxK = Annotated[int | None, _option(_METHOD, "N", "Try every k up to this. Default: 30.")]
Folds = Annotated[int | None, _option(_METHOD, "N", "Default: 5, or a holdout past 200,000 rows.")]
Holdout = Annotated[float | None, _option(_METHOD, "SHARE", "Score on one held-out share instead.")]

Engine = Annotated[
    str | None, _option(_SEARCH, "auto|kdtree|scan|learned", "Default: auto, or as built.")
]
Recall = Annotated[
    float | None,
    _option(
        _SEARCH, "R", "Share of true neighbours to find; 1 is exact. Default: 0.99, or as built."
    ),
]
Threshold = Annotated[
    float | None, _option(_SEARCH, "T", "The router's threshold, in place of --recall.")
]
Format = Annotated[
    str | None,
    _option(_SEARCH, "csv|parquet|zarr", "Default: CSV for text input, else Parquet.", "--format"),
]

PartitionRows = Annotated[int | None, _option(_INDEX, "N", "Default: from --memory.")]
CellRows = Annotated[
    int | None, _option(_INDEX, "N", "Rows for each router output. Default: from the data.")
]
TrainQueries = Annotated[
    list[str] | None,
    _option(_INDEX, "FILES", "Queries like those to come, for the router. Repeatable."),
]
Validate = Annotated[
    list[str] | None, _option(_INDEX, "FILES", "Labelled files to score it on. Repeatable.")
]
Floor = Annotated[
    float | None, _option(_INDEX, "SCORE", "Under this accuracy, or R2, the old index is kept.")
]
RouterLayers = Annotated[int | None, _option(_INDEX, "N", "The router's hidden layers.")]
RouterWidth = Annotated[int | None, _option(_INDEX, "N", "Units in each.")]
TrainSteps = Annotated[int | None, _option(_INDEX, "N", "Batches to train on.")]
Seed = Annotated[int | None, _option(_INDEX, "N", "For samples, folds and training. Default: 0.")]

InputFormat = Annotated[
    str | None, _option(_READING, "NAME", "Such as csv or parquet, for a suffix that does not say.")
]
NaValues = Annotated[
    list[str] | None,
    _option(_READING, "A,B", "What stands for a missing value. Default: NA, ? and the like."),
]
AllowAbsentChunks = Annotated[
    bool | None,
    _option(
        _READING,
        None,
        "Read unwritten Zarr or HDF5 rows as the fill value.",
        "--allow-absent-chunks",
    ),
]
Encoding = Annotated[str | None, _option(_READING, "NAME", "Such as utf-8 or cp1252.")]
Delimiter = Annotated[str | None, _option(_READING, "CHAR", "Between columns.")]
Decimal = Annotated[str | None, _option(_READING, "CHAR", "The decimal mark.")]
Header = Annotated[
    bool | None,
    _option(_READING, None, "Whether a line names the columns.", "--header/--no-header"),
]

Scheduler = Annotated[
    str | None, _option(_RUNNING, "ADDRESS", "A Dask scheduler. Default: an embedded cluster.")
]
Workers = Annotated[
    int | None, _option(_RUNNING, "N", "Worker processes. Default: threads of this one.")
]
Memory = Annotated[str | None, _option(_RUNNING, "SIZE", "A worker's, such as 4GB.")]
Device = Annotated[
    str | None, _option(_RUNNING, "auto|cpu|cuda", "auto trains on a GPU; cuda searches there too.")
]
Prefect = Annotated[bool, _option(_RUNNING, None, "Run as a Prefect flow.", "--prefect")]
Config = Annotated[
    str | None, _option(_RUNNING, "FILE.toml", "Options from a file; those here override it.")
]

Repeats = Annotated[
    int | None, _option(_METHOD, "N", "Runs to average. Default: 10, or 1 if quick.")
]
Quick = Annotated[bool | None, _option(_METHOD, None, "A small grid, in a few minutes.", "--quick")]
