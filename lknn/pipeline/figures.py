"""These functions give a `predict` or `neighbors` report its settings and its figures."""

from collections.abc import Mapping, Sequence
from typing import Any

from lknn.index.selection import Selection
from lknn.index.thresholds import Plan
from lknn.learned.router import to_threshold
from lknn.pipeline.info import metric_figures
from lknn.pipeline.resolving import ResolvedQuery
from lknn.reports import summary
from lknn.reports.tally import FileTally, Tally
from lknn.runtime.job import Job
from lknn.stages.query import Answered, tallies_by_file
from lknn.store.classes import spelled_type
from lknn.store.dataset import load_vocabulary
from lknn.store.ledger import Origin
from lknn.store.manifest import Manifest

_FOUND_ITSELF, _FEWEST_FOUND = 0.95, 5


def prediction_type(manifest: Manifest) -> str:
    """Return the type of the `prediction` column.

    Labels that were read from text are numbers or flags if they are all spelled as such.
    """
    if manifest.task != "classification":
        return "float64"
    if not manifest.schema.untyped_labels:
        return manifest.schema.label_type
    return spelled_type(load_vocabulary(manifest.layout.vocabulary).classes.tolist())


def column_types(asked: ResolvedQuery, input_texts: set[str]) -> dict[str, Any]:
    """Say what types the results' columns have, where a CSV file cannot show that.

    `text_columns` must be read back as text even if they look like numbers, and `label_columns`
    have the `prediction_type`. `input_texts` names the text that came from the queries' own files.
    """
    kind = prediction_type(asked.manifest)
    kinds = {name: own for output in asked.result.outputs for name, own in output.kinds.items()}
    labels = [name for name, own in kinds.items() if own == "label"]
    texts = [name for name, own in kinds.items() if own == "text"] + labels * (kind == "string")
    return {
        "prediction_type": kind if asked.prediction or labels else None,
        "label_columns": labels,
        "text_columns": texts + sorted(input_texts),
    }


def settings(asked: ResolvedQuery, plan: Plan, selection: Selection | None) -> dict[str, Any]:
    engine, wanted = plan.params.engine, asked.filter
    return {
        "engine": engine,
        "k": asked.k,
        "radius": getattr(asked.options, "radius", None),
        "weights": asked.prediction and asked.prediction.weights,
        "class_weight": asked.class_weight if asked.task == "classification" else None,
        "row_weight": asked.prediction and asked.manifest.schema.row_weight,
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
    tally: Tally,
    results: Mapping[str, str],
    failures: Mapping[str, str],
    asked: ResolvedQuery,
) -> dict[str, Any]:
    """Turn the blocks' counts into the figures of the whole job and of each file."""
    by_file, task = tallies_by_file(answers), asked.task
    total = sum(by_file.values(), FileTally())
    if tally.left_to_cpu:
        job.note(
            f"{tally.left_to_cpu:,} searches were finished on CPUs: too many rows were nearly "
            "tied for the GPU to tell apart, or k was too large for its router."
        )
    sizes = {asked.manifest.layout.rows}
    sizes |= {rows for s in asked.manifest.sources for rows in (s.rows, s.rows - s.dropped)}
    figures: dict[str, Any] = summary.row_figures(total, task) | {
        "scanned_per_query": tally.scanned
        / max(total.searched + tally.without_neighbors * asked.result.marks_alone, 1),
        "without_neighbors": tally.without_neighbors,
        "files": [
            summary.file_figures(source, result, failures.get(source), by_file[source], task)
            | ({"far_share": None} if asked.result.far_distance is None else {})
            | {"is_training": asked.job == "predict" and _found_itself(by_file[source], sizes)}
            for source, result in results.items()
        ],
    }
    if asked.manifest.schema.is_libsvm and any(file["far"] for file in figures["files"]):
        job.note(
            "A LIBSVM file looks far if it counts its indices from 0 and the training files count "
            "from 1, or the reverse. scikit-learn writes from 0, and LIBSVM's own files from 1."
        )
    for output in asked.result.outputs:
        figures |= output.figures(tally, total, job.note)
    return figures


def _found_itself(tally: FileTally, sizes: set[int]) -> bool:
    """Say whether an input is a training file, or a copy of one, given their numbers of rows.

    Then each row lies on a training row, but for any that a search missed or a build left out.
    """
    is_as_long = bool({tally.searched, tally.searched + tally.unanswered} & sizes)
    return is_as_long and tally.at_zero >= max(_FOUND_ITSELF * tally.searched, _FEWEST_FOUND)


def earlier_results(origins: Mapping[str, Origin | None]) -> list[dict[str, str | None]]:
    """List the result files that earlier jobs left in the folder, each with its input."""
    return [
        {"output": result, "input": origin.input if origin else None}
        for result, origin in origins.items()
    ]
