"""These functions give a `predict` or `neighbors` report its settings and its figures."""

from collections.abc import Mapping, Sequence
from typing import Any

from lknn.index.selection import Selection
from lknn.index.thresholds import Plan
from lknn.learned.router import to_threshold
from lknn.outputs.tables import id_column
from lknn.pipeline.info import metric_figures
from lknn.pipeline.resolving import ResolvedQuery
from lknn.reports import summary
from lknn.reports.tally import FileTally
from lknn.runtime.job import Job
from lknn.stages.query import Answered, tallies_by_file, total_tally
from lknn.store.classes import spelled_type
from lknn.store.dataset import load_vocabulary
from lknn.store.ledger import Origin
from lknn.store.manifest import Manifest


def prediction_type(manifest: Manifest) -> str:
    """Return the type of the `prediction` column.

    Labels that were read from text are numbers or flags if they are all spelled as such.
    """
    if manifest.task != "classification":
        return "float64"
    if not manifest.schema.untyped_labels:
        return manifest.schema.label_type
    return spelled_type(load_vocabulary(manifest.layout.vocabulary).classes.tolist())


def text_columns(manifest: Manifest, query_id_type: str | None) -> list[str]:
    """Name the result's columns that must be read back as text, even if they look like numbers."""
    schema = manifest.schema
    names = ["prediction"] if schema.label and prediction_type(manifest) == "string" else []
    if schema.id and schema.id_type == "string":
        names.append("neighbor_id")
    return [*names, id_column(schema.id)] if schema.id and query_id_type == "string" else names


def settings(asked: ResolvedQuery, plan: Plan, selection: Selection | None) -> dict[str, Any]:
    engine, request, wanted = plan.params.engine, asked.request, asked.filter
    return {
        "engine": engine,
        "k": request.k,
        "radius": request.radius,
        "weights": asked.prediction and asked.prediction.weights,
        **metric_figures(asked.manifest),
        "threshold": to_threshold(plan.params.logit) if engine == "learned" else None,
        "short_codes": plan.params.short is not None,
        "second_cells": bool(plan.params.short and plan.params.short.guests),
        "filter": wanted
        and selection
        and {
            "same": list(wanted.same),
            "different": list(wanted.different),
            "where": list(map(str, wanted.where)),
            "rows": selection.rows,
        },
    }


def answer_figures(
    job: Job,
    answers: Sequence[Answered],
    results: Mapping[str, str],
    failures: Mapping[str, str],
    asked: ResolvedQuery,
) -> dict[str, Any]:
    """Turn the blocks' counts into the figures of the whole job and of each file."""
    by_file, task = tallies_by_file(answers), asked.task
    total, tally = sum(by_file.values(), FileTally()), total_tally(answers)
    if tally.left_to_cpu:
        job.note(
            f"{tally.left_to_cpu:,} searches were finished on CPUs: too many rows were nearly "
            "tied for the GPU to tell apart, or k was too large for its router."
        )
    figures = summary.row_figures(total, task) | {
        "scanned_per_query": tally.scanned
        / max(total.rows + tally.without_neighbors * asked.result.marks_alone, 1),
        "without_neighbors": tally.without_neighbors,
        "files": [
            summary.file_figures(source, result, failures.get(source), by_file[source], task)
            | ({"far_share": None} if asked.result.far_distance is None else {})
            for source, result in results.items()
        ],
    }
    for output in asked.result.outputs:
        figures |= output.figures(tally, total, job.note)
    return figures


def earlier_results(origins: Mapping[str, Origin | None]) -> list[dict[str, str | None]]:
    """List the result files that earlier jobs left in the folder, each with its input."""
    return [
        {"output": result, "input": origin.input if origin else None}
        for result, origin in origins.items()
    ]
