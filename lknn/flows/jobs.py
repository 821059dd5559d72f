"""A flow for each command. Parameters are stored in clear, so they never hold credentials."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from prefect import flow, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

from lknn import pipeline
from lknn.api import FilesFailedError, Report, failure_message
from lknn.config import (
    BuildOptions,
    ExperimentOptions,
    NeighborsOptions,
    PredictOptions,
    TuneOptions,
    check_options,
)
from lknn.experiment import run_experiment
from lknn.reports.artifact import summary_markdown
from lknn.runtime.job import Hooks
from lknn.runtime.progress import Progress

_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def watched_by(progress: Progress) -> Iterator[None]:
    """Have the flows that run in this block report to `progress`."""
    token = _progress.set(progress)
    try:
        yield
    finally:
        _progress.reset(token)


@flow(name="lknn-build", persist_result=False)
def build(files: list[str], index: str, options: BuildOptions = BuildOptions()) -> dict[str, Any]:
    """Build an index. It is left alone if neither the files nor the options have changed."""
    manifest, changed = pipeline.build(files, index, options, _hooks(options))
    return pipeline.describe(index, manifest) | {"changed": changed}


@flow(name="lknn-predict", persist_result=False)
def predict(
    index: str, files: list[str], out: str, options: PredictOptions = PredictOptions()
) -> dict[str, Any]:
    """Classify or regress each file, and report the accuracy and the measured recall."""
    return _published(pipeline.answer(index, files, out, options, _hooks(options)))


@flow(name="lknn-neighbors", persist_result=False)
def neighbors(
    index: str, files: list[str], out: str, options: NeighborsOptions = NeighborsOptions()
) -> dict[str, Any]:
    """Find the neighbours of each file's rows; with no files, of the index's own."""
    return _published(pipeline.answer(index, files or None, out, options, _hooks(options)))


@flow(name="lknn-tune", persist_result=False)
def tune(files: list[str], out: str, options: TuneOptions = TuneOptions()) -> dict[str, Any]:
    """Choose k, the weights and the metric by cross-validation."""
    return _published(pipeline.tune(files, out, options, _hooks(options)))


@flow(name="lknn-experiment", persist_result=False)
def experiment(out: str, options: ExperimentOptions = ExperimentOptions()) -> dict[str, Any]:
    """Reproduce the learned kd-tree paper. Run again after an interruption, it resumes."""
    table = run_experiment(out, options, _hooks(options))
    create_markdown_artifact(table, key="lknn-experiment")
    return {"table": table}


def _hooks(options: Any) -> Hooks:
    check_options(options)
    return Hooks(_progress.get() or Progress(), _run_as_task)


def _run_as_task(name: str, stage: Callable[[], Any]) -> Any:
    # lknn resumes from its own records; Prefect's cache would only hash large arguments.
    return task(name=name, cache_policy=NO_CACHE, persist_result=False)(stage)()


def _published(report: dict[str, Any]) -> dict[str, Any]:
    create_markdown_artifact(summary_markdown(report), key=f"lknn-{report['job']}")
    if failure_message(report):
        raise FilesFailedError(Report(report))
    return report
