"""Each command has a flow. Parameters are stored in clear, so they never hold credentials."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from prefect import get_run_logger, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

from lknn import pipeline
from lknn.api import FilesFailedError, Report, failure_message
from lknn.config import (
    SETTLE_SECONDS,
    BuildOptions,
    ExperimentOptions,
    InspectOptions,
    NeighborsOptions,
    PredictOptions,
    RunOptions,
    TuneOptions,
)
from lknn.experiment import run_experiment
from lknn.flows.parameters import AbridgedFlow
from lknn.io import find_files, has_settled
from lknn.options import check_options
from lknn.reports.artifact import summary_markdown
from lknn.reports.formatting import change_in_words
from lknn.runtime.job import Hooks
from lknn.runtime.progress import Progress

_SETTLE_TRIES = 4
_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def watched_by(progress: Progress) -> Iterator[None]:
    """Have the flows that run in this block report to `progress`."""
    token = _progress.set(progress)
    try:
        yield
    finally:
        _progress.reset(token)


def _flow(name: str) -> Callable[[Callable[..., dict[str, Any]]], AbridgedFlow]:
    return functools.partial(AbridgedFlow, name=name, persist_result=False)


@_flow("lknn-build")
def build(
    files: list[str],
    index: str,
    options: BuildOptions = BuildOptions(),
    settle_seconds: float = 0,
    repair: bool = False,
) -> dict[str, Any]:
    """Build an index, or apply the changes in its files. With none, it is left alone.

    Args:
        files: Training files, folders or globs, local or s3://.
        index: The index's folder.
        options: As for `lknn build`. With `validate` and `floor`, a poor index is not made current.
        settle_seconds: Wait until no file has been written this recently, or else leave it all
            for the next run.
        repair: Read the index through, and build it again if it is damaged.
    """
    hooks = _hooks(options)
    patterns = [*files, *options.train_queries, *options.validate]
    waiting = _unsettled(patterns, index, options.input_format, settle_seconds)
    if waiting := waiting or _unsettled(list(options.exclude), index, None, settle_seconds):
        get_run_logger().info("Left for the next run: %s is still being written.", waiting[0])
        return {"changed": False, "waiting": waiting}
    built = pipeline.build(files, index, options, hooks, repair)
    state = "now current" if built["changed"] else "up to date"
    get_run_logger().info("Version %s of %s is %s.", built["version"], built["path"], state)
    if built["changed"]:
        get_run_logger().info("Change: %s.", change_in_words(built["change"]))
    return built


@_flow("lknn-compact")
def compact(index: str, options: RunOptions = RunOptions()) -> dict[str, Any]:
    """Rewrite an index without its deleted rows, and remove its older versions."""
    compacted = pipeline.compact(index, options, _hooks(options))
    for note in compacted["notes"]:
        get_run_logger().info("%s", note)
    return compacted


@_flow("lknn-classify-new-files")
def classify_new_files(
    index: str,
    folder: str,
    out: str,
    options: PredictOptions = PredictOptions(),
    settle_seconds: float = SETTLE_SECONDS,
) -> dict[str, Any]:
    """Classify or regress the files that are new or changed since the last run, each once.

    Args:
        index: The index's folder.
        folder: The folder or s3:// prefix to watch.
        out: The folder for the results and the running report.
        options: As for `lknn predict`.
        settle_seconds: A file written this recently is left for the next run.
    """
    run = pipeline.classify_new_files(index, folder, out, options, settle_seconds, _hooks(options))
    get_run_logger().info(
        "%d new or changed file(s); %d left for later.", len(run.files), len(run.waiting)
    )
    if run.report:
        create_markdown_artifact(summary_markdown(run.report), key="lknn-classify-new-files")
    types = run.report or {"text_columns": [], "label_columns": [], "prediction_type": None}
    outcome = {"files": run.files, "waiting": run.waiting}
    outcome |= {key: types[key] for key in ("text_columns", "label_columns", "prediction_type")}
    if failure_message(outcome):
        raise FilesFailedError(Report(outcome))
    return outcome


@_flow("lknn-predict")
def predict(
    index: str, files: list[str], out: str, options: PredictOptions = PredictOptions()
) -> dict[str, Any]:
    """Classify or regress each file, and report the accuracy and the measured recall."""
    return _published(pipeline.answer(index, files, out, options, _hooks(options)))


@_flow("lknn-neighbors")
def neighbors(
    index: str, files: list[str], out: str, options: NeighborsOptions = NeighborsOptions()
) -> dict[str, Any]:
    """Find the neighbours of each file's rows; with no files, of the index's own."""
    return _published(pipeline.answer(index, files or None, out, options, _hooks(options)))


@_flow("lknn-inspect")
def inspect(index: str, out: str, options: InspectOptions = InspectOptions()) -> dict[str, Any]:
    """Judge each training row by the others, to find wrong labels, outliers and duplicates."""
    return _published(pipeline.answer(index, None, out, options, _hooks(options)))


@_flow("lknn-tune")
def tune(files: list[str], out: str, options: TuneOptions = TuneOptions()) -> dict[str, Any]:
    """Choose k, the weights and the metric by cross-validation."""
    return _published(pipeline.tune(files, out, options, _hooks(options)))


@_flow("lknn-experiment")
def experiment(out: str, options: ExperimentOptions = ExperimentOptions()) -> dict[str, Any]:
    """Reproduce the learned kd-tree paper. Run again after an interruption, it resumes."""
    table = run_experiment(out, options, _hooks(options))
    create_markdown_artifact(table, key="lknn-experiment")
    return {"table": table}


def _unsettled(
    patterns: list[str], index: str, input_format: str | None, seconds: float
) -> list[str]:
    """Wait a few times for the files to settle, and return those still being written."""
    waiting: list[str] = []
    for _ in range(_SETTLE_TRIES if seconds and patterns else 0):
        time.sleep(seconds if waiting else 0)
        files = find_files(patterns, [index], input_format)
        if not (waiting := [file.location for file in files if not has_settled(file, seconds)]):
            break
    return waiting


def _hooks(options: Any) -> Hooks:
    """Check a flow's options, and return hooks that run each stage as a Prefect task."""
    check_options(options)
    return Hooks(_progress.get() or Progress(), _run_as_task)


def _run_as_task(name: str, stage: Callable[[], Any]) -> Any:
    # lknn resumes from its own records; Prefect's cache would only hash large arguments.
    return task(name=name, cache_policy=NO_CACHE, persist_result=False)(stage)()


def _published(report: dict[str, Any]) -> dict[str, Any]:
    """Publish a report as an artifact and return it, or then raise if any file failed."""
    create_markdown_artifact(summary_markdown(report), key=f"lknn-{report['job']}")
    if failure_message(report):
        raise FilesFailedError(Report(report))
    return report
