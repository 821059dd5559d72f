"""The commands' signatures."""

import json
from typing import Annotated

import typer

from lknn.cli import options as o
from lknn.cli.parsing import StrictCommand
from lknn.version import VERSION

app = typer.Typer(
    help="k-nearest-neighbour classification, regression and search for files of any size.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"lknn {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None: ...


@app.command(cls=StrictCommand)
def build(
    files: o.Files,
    index: o.Index,
    label: o.Label = None,
    target: o.Target = None,
    id: o.Id = None,
    features: o.Features = None,
    ignore: o.Ignore = None,
    categories: o.Categories = None,
    numbers: o.Numbers = None,
    missing: o.Missing = None,
    k: o.BuildK = None,
    weights: o.Weights = None,
    metric: o.Metric = None,
    p: o.P = None,
    scale: o.Scale = None,
    pca: o.Pca = None,
    engine: o.Engine = None,
    recall: o.Recall = None,
    partition_rows: o.PartitionRows = None,
    cell_rows: o.CellRows = None,
    train_queries: o.TrainQueries = None,
    validate: o.Validate = None,
    floor: o.Floor = None,
    router_layers: o.RouterLayers = None,
    router_width: o.RouterWidth = None,
    train_steps: o.TrainSteps = None,
    seed: o.Seed = None,
    input_format: o.InputFormat = None,
    na_values: o.NaValues = None,
    allow_absent_chunks: o.AllowAbsentChunks = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    decimal: o.Decimal = None,
    header: o.Header = None,
    scheduler: o.Scheduler = None,
    workers: o.Workers = None,
    memory: o.Memory = None,
    device: o.Device = None,
    prefect: o.Prefect = False,
    config: o.Config = None,
) -> None:
    """Turn training files into an index."""
    _run("build", locals())


@app.command(cls=StrictCommand)
def predict(
    index: o.IndexArgument,
    files: o.Files,
    out: o.Out,
    k: o.K = None,
    weights: o.Weights = None,
    proba: o.Proba = None,
    missing: o.Missing = None,
    engine: o.Engine = None,
    recall: o.Recall = None,
    threshold: o.Threshold = None,
    format: o.Format = None,
    input_format: o.InputFormat = None,
    na_values: o.NaValues = None,
    allow_absent_chunks: o.AllowAbsentChunks = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    decimal: o.Decimal = None,
    header: o.Header = None,
    scheduler: o.Scheduler = None,
    workers: o.Workers = None,
    memory: o.Memory = None,
    device: o.Device = None,
    prefect: o.Prefect = False,
    config: o.Config = None,
) -> None:
    """Classify or regress each file's rows, and report how accurate that was."""
    _run("predict", locals())


@app.command(cls=StrictCommand)
def neighbors(
    index: o.IndexArgument,
    out: o.Out,
    files: o.OptionalFiles = None,
    k: o.K = None,
    radius: o.Radius = None,
    missing: o.Missing = None,
    engine: o.Engine = None,
    recall: o.Recall = None,
    threshold: o.Threshold = None,
    format: o.Format = None,
    input_format: o.InputFormat = None,
    na_values: o.NaValues = None,
    allow_absent_chunks: o.AllowAbsentChunks = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    decimal: o.Decimal = None,
    header: o.Header = None,
    scheduler: o.Scheduler = None,
    workers: o.Workers = None,
    memory: o.Memory = None,
    device: o.Device = None,
    prefect: o.Prefect = False,
    config: o.Config = None,
) -> None:
    """List each query's nearest rows, with their distances."""
    _run("neighbors", locals())


@app.command(cls=StrictCommand)
def tune(
    files: o.Files,
    out: o.Out,
    label: o.Label = None,
    target: o.Target = None,
    id: o.Id = None,
    features: o.Features = None,
    ignore: o.Ignore = None,
    categories: o.Categories = None,
    numbers: o.Numbers = None,
    missing: o.Missing = None,
    max_k: o.MaxK = None,
    folds: o.Folds = None,
    holdout: o.Holdout = None,
    weights: o.Weights = None,
    metric: o.Metric = None,
    p: o.P = None,
    scale: o.Scale = None,
    pca: o.Pca = None,
    partition_rows: o.PartitionRows = None,
    seed: o.Seed = None,
    input_format: o.InputFormat = None,
    na_values: o.NaValues = None,
    allow_absent_chunks: o.AllowAbsentChunks = None,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    decimal: o.Decimal = None,
    header: o.Header = None,
    scheduler: o.Scheduler = None,
    workers: o.Workers = None,
    memory: o.Memory = None,
    device: o.Device = None,
    prefect: o.Prefect = False,
    config: o.Config = None,
) -> None:
    """Choose k, the weights and the metric by cross-validation."""
    _run("tune", locals())


@app.command(cls=StrictCommand)
def info(
    index: o.IndexArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")] = False,
) -> None:
    """Describe an index."""
    from lknn import pipeline
    from lknn.cli.summaries import show_index

    description = pipeline.describe(index)
    if as_json:
        print(json.dumps(description, indent=1))
    else:
        show_index(description)


@app.command(cls=StrictCommand)
def verify(index: o.IndexArgument) -> None:
    """Read a whole index, and name anything missing or damaged."""
    from lknn import pipeline

    print(f"{index} is whole: all {pipeline.verify(index)} parts match their checksums.")


@app.command(cls=StrictCommand)
def serve(
    config: Annotated[str, typer.Argument(metavar="CONFIG.toml", help="With a serve table.")],
) -> None:
    """Rebuild an index and classify new files on schedules, as Prefect deployments."""
    from lknn.config_file import load_served

    served = load_served(config)
    from lknn.flows.serving import serve

    serve(served)


@app.command(cls=StrictCommand)
def demo(out: o.Out = "lknn-demo") -> None:
    """Classify handwritten digits with the learned engine, through Prefect and Dask."""
    from lknn.cli.demo import run_demo

    run_demo(out)


@app.command(cls=StrictCommand)
def experiment(
    out: o.Out,
    repeats: o.Repeats = None,
    quick: o.Quick = None,
    scheduler: o.Scheduler = None,
    workers: o.Workers = None,
    memory: o.Memory = None,
    config: o.Config = None,
) -> None:
    """Reproduce the learned kd-tree paper, as a Prefect flow."""
    _run("experiment", locals() | {"prefect": True})


def _run(command: str, arguments: dict[str, object]) -> None:
    from lknn.cli.running import run_command

    run_command(command, arguments)
