"""A new index is scored on the validation files before it may become the current one."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from lknn.config import PredictOptions, ReadOptions
from lknn.errors import InputError
from lknn.io import EmptyPartError, InputFile, Schema, open_source
from lknn.pipeline.resolving import resolve
from lknn.pipeline.steps import check_and_query, ingest_whole
from lknn.pipeline.voting import prepare_vote
from lknn.reports import summary
from lknn.reports.tally import FileTally
from lknn.runtime.job import Job
from lknn.search.queries import FileQueries
from lknn.stages.query import tallies_by_file, total_tally
from lknn.store.manifest import Manifest, Validation


def require_truth(location: str, schema: Schema, reading: ReadOptions) -> None:
    """Refuse a validation file that lacks the label or target column."""
    with contextlib.suppress(EmptyPartError):
        open_source(location, replace(schema, id=None, carried=()), reading, training=True)


def score(job: Job, index: str, manifest: Manifest, files: Sequence[InputFile]) -> Validation:
    """Predict the files as `lknn predict` would by default, and return the accuracy or R2."""
    asked, ingested = resolve(index, manifest, PredictOptions()), ingest_whole(job, manifest, files)
    queries = FileQueries(ingested.dataset)
    answers = check_and_query(job, prepare_vote(job, asked), queries, ingested.usable)[2]
    by_file = tallies_by_file(answers)
    for location in (location for location, tally in by_file.items() if not tally.labelled):
        require_truth(location, manifest.schema, manifest.defaults.reading)
    total = sum(by_file.values(), FileTally())
    if not total.labelled:
        column = manifest.schema.label or manifest.schema.target
        raise InputError(f"--validate: no row of {files[0].location} has a value of {column!r}.")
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
