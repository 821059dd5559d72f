"""This module runs a parsed command, either directly or as a Prefect flow."""

import os
import sys
from typing import Any, cast

from lknn import paths
from lknn.cli.bars import watching
from lknn.cli.parsing import command_line
from lknn.cli.summaries import show_index, show_report
from lknn.config import JOB_OPTIONS
from lknn.config_file import load_options
from lknn.errors import ColumnsError, InputError
from lknn.options import LIST, declared
from lknn.runtime.progress import Progress


def run_command(command: str, given: dict[str, Any]) -> None:
    """Run a command and print its summary. A `ColumnsError` gains the corrected command."""
    try:
        _run_command(command, dict(given))
    except ColumnsError as error:
        error.corrected = command_line(command, given | error.fixes)
        raise


def _run_command(command: str, given: dict[str, Any]) -> None:
    locations: dict[str, Any] = {
        n: paths.absolute(given.pop(n)) for n in ("index", "out") if n in given
    }
    if "files" in given:
        locations["files"] = [paths.absolute(file) for file in given.pop("files") or []]
    for name, own in declared(JOB_OPTIONS[command]).items():
        if given.get(name) and own.is_location:
            given[name] = [paths.absolute(file) for file in given[name]]
        elif given.get(name) and own.metavar == LIST:  # A repeated option adds to its list.
            given[name] = ",".join(given[name])
    as_flow, config = given.pop("prefect"), given.pop("config")
    options: Any = load_options(JOB_OPTIONS[command], given, config)
    with watching() as progress:
        result = (run_flow if as_flow else _run_directly)(command, locations, options, progress)
    if command in ("build", "compact"):
        show_index(result)
    elif command == "experiment":
        print(f"{result['table']}\nThe table and the plots are in {locations['out']}")
    else:
        from lknn.api import failure_message

        show_report(result, locations["out"])
        if message := failure_message(result):
            raise InputError(message)


def _run_directly(
    command: str, locations: dict[str, Any], options: Any, progress: Progress
) -> dict[str, Any]:
    _keep_pandas_out_of_arrow()
    from lknn import pipeline
    from lknn.runtime.job import Hooks

    files, hooks = locations.get("files", []), Hooks(progress)
    if command == "compact":
        return pipeline.compact(locations["index"], options, hooks)
    if command == "build":
        return pipeline.build(files, locations["index"], options, hooks)
    if command == "tune":
        return pipeline.tune(files, locations["out"], options, hooks)
    return pipeline.answer(locations["index"], files or None, locations["out"], options, hooks)


def _keep_pandas_out_of_arrow() -> None:
    """Stop Arrow from importing pandas to see whether its inputs are pandas objects.

    A command has none, and that import is a fifth of a small job's time. Arrow looks only once.
    """
    import pyarrow

    class NoPandas:
        def find_spec(self, name: str, *_: Any) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, finder := cast(Any, NoPandas()))
    try:
        pyarrow.array([0])
    finally:
        sys.meta_path.remove(finder)


def run_flow(
    command: str, locations: dict[str, Any], options: Any, progress: Progress
) -> dict[str, Any]:
    """Run a command as a Prefect flow, and return its result even if some query files failed."""
    # lknn shows progress and errors itself. Prefect's own log still goes to its server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from lknn import flows
    from lknn.api import FilesFailedError
    from lknn.flows.passwords import explaining_a_refused_password

    try:
        with flows.watched_by(progress), explaining_a_refused_password():
            repair = {"repair": True} if command == "build" else {}
            return dict(getattr(flows, command)(**locations, **repair, options=options))
    except FilesFailedError as error:
        return dict(error.report)
