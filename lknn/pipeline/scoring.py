"""Scoring a new index on validation files, before it may become the current one."""

from collections.abc import Sequence

from lknn.config import PredictOptions
from lknn.errors import InputError
from lknn.formats import InputFile
from lknn.pipeline.answering import question
from lknn.pipeline.steps import ingest_whole
from lknn.reports import summary
from lknn.reports.tally import FileTally
from lknn.runtime.job import Job
from lknn.stages.check import check
from lknn.stages.queries import FileQueries
from lknn.stages.query import query, tallies_by_file, total_tally
from lknn.store.manifest import Manifest, Validation


def score(job: Job, index: str, manifest: Manifest, files: Sequence[InputFile]) -> Validation:
    """As `lknn predict` would on the index's defaults."""
    asked, ingested = (
        question(index, manifest, PredictOptions()),
        ingest_whole(job, manifest, files),
    )
    queries, usable = FileQueries(ingested.dataset), len(ingested.dataset) - ingested.dropped
    plan = job.stage("check", check, job, manifest, queries, usable, asked.request)
    answers = job.stage("query", query, job, manifest, queries, plan, asked.output)
    by_file = tallies_by_file(answers)
    for location, tally in by_file.items():
        if not tally.labelled:
            column = manifest.schema.label or manifest.schema.target
            raise InputError(f"--validate: no usable row of {location} has a value of {column!r}.")
    total = sum(by_file.values(), FileTally())
    if unscored := len(queries) - total.labelled:
        job.note(
            f"{unscored:,} of {len(queries):,} validation rows have gaps, and were not scored."
        )
    if manifest.task == "classification":
        accuracy = summary.row_figures(total, manifest.task)["accuracy"]
        return Validation("accuracy", accuracy, total.labelled)
    if (fit := summary.number_figures(total_tally(answers), total)["r2"]) is None:
        raise InputError("--validate: every row has the same target, so R2 is undefined.")
    return Validation("r2", fit, total.labelled)
