"""Running a parsed command, directly or as a Prefect flow."""

import os
from typing import Any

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
    try:
        _run_command(command, dict(given))
    except ColumnsError as error:
        error.corrected = command_line(command, given | error.fixes)
        raise


def _run_command(command: str, given: dict[str, Any]) -> None:
    places: dict[str, Any] = {
        n: paths.absolute(given.pop(n)) for n in ("index", "out") if n in given
    }
    if "files" in given:
        places["files"] = [paths.absolute(file) for file in given.pop("files") or []]
    for name, own in declared(JOB_OPTIONS[command]).items():
        if given.get(name) and own.is_location:
            given[name] = [paths.absolute(file) for file in given[name]]
        elif given.get(name) and own.metavar == LIST:  # A repeated option adds to its list.
            given[name] = ",".join(given[name])
    as_flow, config = given.pop("prefect"), given.pop("config")
    options: Any = load_options(JOB_OPTIONS[command], given, config)
    with watching() as progress:
        result = (run_flow if as_flow else _run_directly)(command, places, options, progress)
    if command == "build":
        show_index(result)
    elif command == "experiment":
        print(f"{result['table']}\nThe table and the plots are in {places['out']}")
    else:
        from lknn.api import failure_message

        show_report(result, places["out"])
        if message := failure_message(result):
            raise InputError(message)


def _run_directly(
    command: str, places: dict[str, Any], options: Any, progress: Progress
) -> dict[str, Any]:
    from lknn import pipeline
    from lknn.runtime.job import Hooks

    files, hooks = places["files"], Hooks(progress)
    if command == "build":
        return pipeline.build(files, places["index"], options, hooks)
    if command == "tune":
        return pipeline.tune(files, places["out"], options, hooks)
    return pipeline.answer(places["index"], files or None, places["out"], options, hooks)


def run_flow(
    command: str, places: dict[str, Any], options: Any, progress: Progress
) -> dict[str, Any]:
    # lknn shows progress and errors itself. Prefect's own log still goes to its server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from lknn import flows
    from lknn.api import FilesFailedError
    from lknn.flows.passwords import explaining_a_refused_password

    try:
        with flows.watched_by(progress), explaining_a_refused_password():
            repair = {"repair": True} if command == "build" else {}
            return dict(getattr(flows, command)(**places, **repair, options=options))
    except FilesFailedError as error:
        return dict(error.report)
