"""This module runs `lknn tune`."""

import math
import time
from dataclasses import asdict, replace
from typing import Any

from lknn import paths
from lknn.config import TuneOptions
from lknn.errors import InputError
from lknn.pipeline.candidates import Tuned, choose_folds, cross_validate, scoring_of
from lknn.pipeline.info import distance_figures, heading, timings
from lknn.pipeline.inputs import Inputs, locating, some_locations
from lknn.pipeline.steps import ingest_training
from lknn.reports.scores import ClassCounts
from lknn.runtime.job import Hooks, Job, start_job
from lknn.search.cluster import JobSearcher
from lknn.stages.folds import write_folds
from lknn.stages.preprocess import require_meaningful
from lknn.stages.regions import draw_regions
from lknn.stages.report import write_report
from lknn.stages.validate import count_polls
from lknn.store.dataset import as_one_source, load_vocabulary
from lknn.store.outputs import writing_output


def tune(inputs: Inputs, out: str, options: TuneOptions, hooks: Hooks) -> dict[str, Any]:
    """Cross-validate, write the folds and the report in `out`, and return the report."""
    root, started = paths.absolute(out), time.perf_counter()
    if options.label is None and options.target is None:
        raise InputError("Tuning needs --label or --target to score each k by.")
    require_meaningful(options)
    with (
        writing_output(root) as folder,
        locating(inputs, folder.workspace, [root], options.input_format) as given,
    ):
        folder.check([folds_file := f"{root}/folds.parquet"])
        with start_job(options, folder.workspace, some_locations(given.files), hooks) as job:
            schema, ingested, metrics = job.stage("ingest", ingest_training, job, given, options)
            options = replace(options, metric=metrics)
            (tuned, dealt), dataset = (
                cross_validate(job, ingested, schema, options),
                ingested.dataset,
            )
            best, largest = tuned.best, max(candidate.k for candidate in tuned.candidates)
            ks, prediction = (1, best.k, min(largest, tuned.layout.rows)), tuned.polls[-1][0]
            searcher, folds = JobSearcher(job, tuned.layout), choose_folds(options, ingested.usable)
            details = job.stage("score", _best_in_detail, job, tuned)
            regions = job.stage("regions", draw_regions, searcher, schema, ks, prediction)
            folder.claim([folds_file])
            job.stage("write", write_folds, job, dataset, dealt, folds_file)
            if (whole := as_one_source("", dataset.sources)).dropped or whole.imputed:
                job.note(f"{whole.dropped:,} rows were dropped and {whole.imputed:,} imputed.")
            report = heading("tune", "classification" if schema.label else "regression")
            report |= timings(job, started) | {
                "rows": ingested.usable,
                "files": [
                    {"input": source.location, "rows": source.rows} for source in dataset.sources
                ],
                "folds": None if folds.holdout else folds.count,
                "holdout": folds.holdout,
                "scoring": scoring_of(options, schema),
                "best": {name: value for name, value in asdict(best).items() if name != "scores"},
                "candidates": [asdict(candidate) for candidate in tuned.candidates],
                "regions": regions,
                "distance": distance_figures(tuned.layout, schema),
                **details,
            }
            job.stage("report", write_report, folder, report, root)
        return report


def _best_in_detail(job: Job, tuned: Tuned) -> dict[str, Any]:
    """Return the best candidate's recall for each class, or its RMSE, and that of a baseline.

    The baseline always guesses the commonest class, or the mean.
    """
    counts = count_polls(job, tuned.polls)
    if not isinstance(counts, ClassCounts):
        baseline = math.sqrt(counts.errors.squares / counts.errors.count)
        return {"baseline": baseline, "rmse": counts.score("rmse"), "classes": None}
    labels = load_vocabulary(tuned.layout.vocabulary).classes.tolist()
    each = zip(labels, counts.support.tolist(), counts.hits.tolist(), strict=True)
    return {
        "baseline": float(counts.support.max() / counts.support.sum()),
        "accuracy": counts.score("accuracy"),
        "classes": [{"label": c, "support": n, "recall": hits / n} for c, n, hits in each if n],
    }
