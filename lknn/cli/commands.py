"""These are the commands and their arguments. A job's options come from `lknn.config`."""

import json
from typing import Annotated, Any

import typer

from lknn.cli.options import with_options
from lknn.cli.parsing import StrictCommand
from lknn.config import (
    BuildOptions,
    ExperimentOptions,
    InspectOptions,
    NeighborsOptions,
    PredictOptions,
    RunOptions,
    TuneOptions,
)
from lknn.version import VERSION

Files = Annotated[
    list[str], typer.Argument(metavar="FILES...", help="Files, folders or globs, local or s3://.")
]
OptionalFiles = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FILES...]", help="Query files. With none, the index's own rows."),
]
IndexArgument = Annotated[str, typer.Argument(metavar="INDEX", help="An index's folder.")]
Index = Annotated[str, typer.Option("--index", metavar="DIR", help="The folder for the index.")]
Out = Annotated[str, typer.Option("--out", metavar="DIR", help="The folder for the results.")]
Prefect = Annotated[bool, typer.Option("--prefect", help="Run as a Prefect flow.")]
Config = Annotated[
    str | None,
    typer.Option(metavar="FILE.toml", help="Options from a file; those here override it."),
]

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
@with_options(BuildOptions)
def build(
    files: Files, index: Index, prefect: Prefect = False, config: Config = None, **given: Any
) -> None:
    """Turn training files into an index, or apply their changes to one."""
    _run("build", locals())


@app.command(cls=StrictCommand)
@with_options(PredictOptions)
def predict(
    index: IndexArgument,
    files: Files,
    out: Out,
    prefect: Prefect = False,
    config: Config = None,
    **given: Any,
) -> None:
    """Classify or regress each file's rows, and report how accurate that was."""
    _run("predict", locals())


@app.command(cls=StrictCommand)
@with_options(NeighborsOptions)
def neighbors(
    index: IndexArgument,
    out: Out,
    files: OptionalFiles = None,
    prefect: Prefect = False,
    config: Config = None,
    **given: Any,
) -> None:
    """List each query's nearest rows, with their distances."""
    _run("neighbors", locals())


@app.command(cls=StrictCommand)
@with_options(TuneOptions)
def tune(
    files: Files, out: Out, prefect: Prefect = False, config: Config = None, **given: Any
) -> None:
    """Choose k, the weights and the metric by cross-validation."""
    _run("tune", locals())


@app.command(cls=StrictCommand)
@with_options(InspectOptions)
def inspect(
    index: IndexArgument, out: Out, prefect: Prefect = False, config: Config = None, **given: Any
) -> None:
    """Find the wrong labels, outliers and duplicates among an index's rows."""
    _run("inspect", locals())


@app.command(cls=StrictCommand)
@with_options(RunOptions)
def compact(
    index: IndexArgument, prefect: Prefect = False, config: Config = None, **given: Any
) -> None:
    """Rewrite an index without its deleted rows, and remove its older versions."""
    _run("compact", locals())


@app.command(cls=StrictCommand)
def info(
    index: IndexArgument,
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
def verify(index: IndexArgument) -> None:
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
def demo(out: Out = "lknn-demo") -> None:
    """Classify handwritten digits with the learned engine, through Prefect and Dask."""
    from lknn.cli.demo import run_demo

    run_demo(out)


@app.command(cls=StrictCommand)
@with_options(ExperimentOptions)
def experiment(out: Out, config: Config = None, **given: Any) -> None:
    """Reproduce the learned kd-tree paper, as a Prefect flow."""
    _run("experiment", locals() | {"prefect": True})


def _run(command: str, arguments: dict[str, Any]) -> None:
    """Run a job's command, given the `locals()` of the function that Typer called."""
    from lknn.cli.running import run_command

    given = arguments.pop("given")
    run_command(command, arguments | given)
