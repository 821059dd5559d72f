"""What the report of a `predict` or `neighbors` job says of its settings and its answers."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from lknn.formats.problems import shown
from lknn.learned.router import to_threshold
from lknn.pipeline.describing import metric_figures
from lknn.reports import summary
from lknn.reports.tally import FileTally, Tally
from lknn.runtime.job import Job
from lknn.stages.check import Request
from lknn.stages.query import Answered, Output, tallies_by_file, total_tally
from lknn.stages.tables import id_column
from lknn.stages.thresholds import Plan
from lknn.store.classes import spelled_type
from lknn.store.dataset import load_vocabulary
from lknn.store.ledger import Origin
from lknn.store.manifest import Manifest

_COMPARED_CLASSES = 10_000  # in looking for a label's likeness


def prediction_type(manifest: Manifest) -> str:
    """Labels that were read from text are numbers or flags if they are all spelled as such."""
    if manifest.task != "classification":
        return "float64"
    if not manifest.schema.untyped_labels:
        return manifest.schema.label_type
    return spelled_type(load_vocabulary(manifest.layout.vocabulary).classes.tolist())


def text_columns(manifest: Manifest, query_id_type: str | None) -> list[str]:
    schema = manifest.schema
    names = ["prediction"] if schema.label and prediction_type(manifest) == "string" else []
    if schema.id and schema.id_type == "string":
        names.append("neighbor_id")
    return [*names, id_column(schema.id)] if schema.id and query_id_type == "string" else names


def settings(manifest: Manifest, plan: Plan, request: Request, output: Output) -> dict[str, Any]:
    engine = plan.search.engine
    return {
        "engine": engine,
        "k": request.k,
        "radius": request.radius,
        "weights": output.weights,
        **metric_figures(manifest),
        "threshold": to_threshold(plan.search.logit) if engine == "learned" else None,
    }


def answer_figures(
    job: Job,
    answers: Sequence[Answered],
    results: Mapping[str, str],
    failures: Mapping[str, str],
    task: str,
    output: Output,
) -> dict[str, Any]:
    by_file = tallies_by_file(answers)
    total, tally = sum(by_file.values(), FileTally()), total_tally(answers)
    if tally.left_to_cpu:
        job.note(
            f"{tally.left_to_cpu:,} searches were finished on CPUs: too many rows were nearly "
            "tied for the GPU to tell apart, or the route held under k."
        )
    figures = summary.row_figures(total, task) | {
        "scanned_per_query": tally.scanned / max(total.rows, 1),
        "files": [
            summary.file_figures(source, result, failures.get(source), by_file[source], task)
            | ({"far_share": None} if output.far_distance is None else {})
            for source, result in results.items()
        ],
    }
    if task == "regression":
        return figures | summary.number_figures(tally, total)
    if task == "search":
        return figures | {
            "neighbors": tally.neighbors,
            "without_neighbors": tally.without_neighbors,
        }
    trained = load_vocabulary(output.vocabulary).classes.tolist()
    _note_unknown_labels(job, tally, trained)
    return figures | summary.class_figures(tally, trained)


def earlier_results(origins: Mapping[str, Origin | None]) -> list[dict[str, str | None]]:
    return [
        {"output": result, "input": origin.input if origin else None}
        for result, origin in origins.items()
    ]


def _note_unknown_labels(job: Job, tally: Tally, trained: Sequence[str]) -> None:
    known = {None, *trained}
    if unknown := [(count, true or "") for true, _, count in tally.pairs if true not in known]:
        example, some = max(unknown)[1], trained[:_COMPARED_CLASSES]
        by_fold = {label.casefold(): label for label in some}
        likeness = by_fold[difflib.get_close_matches(example.casefold(), by_fold, 1, cutoff=0)[0]]
        job.note(
            f"{sum(count for count, _ in unknown):,} rows have a label that no training row has, "
            f"and count as wrong. One is {shown(example)}; the training label most like it is "
            f"{shown(likeness)}."
        )
