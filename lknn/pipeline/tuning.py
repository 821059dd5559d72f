"""This module runs `lknn tune`, and the cross-validation of `lknn build -k auto`."""

import math
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lknn import paths
from lknn.config import Preparation, TuneOptions, Weights
from lknn.errors import InputError
from lknn.index.ranges import Range
from lknn.io import Schema
from lknn.metrics import METRICS
from lknn.options import narrow
from lknn.outputs.predictions import make_prediction
from lknn.pipeline.info import heading, timings
from lknn.pipeline.inputs import Inputs, locating, some_locations
from lknn.pipeline.steps import ingest_training, lay_out
from lknn.preprocessing.folds import Folds
from lknn.runtime.job import Hooks, Job, start_job
from lknn.search.cluster import JobSearcher
from lknn.stages.folds import deal_folds, write_folds
from lknn.stages.ingest.rows import Ingested
from lknn.stages.preprocess import require_meaningful
from lknn.stages.regions import draw_regions
from lknn.stages.report import write_report
from lknn.stages.validate import Losses, validate
from lknn.store.dataset import Fold, as_one_source, load_vocabulary
from lknn.store.layout import Layout
from lknn.store.outputs import writing_output

_FOLDS = 5
_MANY_ROWS = 200_000  # past this, the default is one holdout of `_HELD_OUT_ROWS`
_HELD_OUT_ROWS = 40_000


@dataclass(frozen=True)
class Candidate:
    """A candidate is one setting, with its score on each fold and their mean and deviation."""

    k: int
    weights: Weights
    metric: str
    score: float
    spread: float
    scores: list[float]


@dataclass(frozen=True)
class Tuned:
    """This is the outcome of a cross-validation."""

    folds: Folds
    dealt: tuple[Range, ...]
    candidates: list[Candidate]
    best: Candidate
    layouts: dict[str, Layout]  # the last fold's index, for each metric
    losses: dict[str, Losses]  # of all the folds, for each metric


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
            tuned, dataset = cross_validate(job, ingested, schema, options), ingested.dataset
            best, largest = tuned.best, max(candidate.k for candidate in tuned.candidates)
            layout, ks = tuned.layouts[best.metric], (1, best.k, largest)
            prediction = make_prediction(schema, layout.vocabulary, best.weights)
            searcher = JobSearcher(job, layout)
            regions = job.stage("regions", draw_regions, searcher, schema, ks, prediction)
            folder.claim([folds_file])
            job.stage("write", write_folds, job, dataset, tuned.dealt, folds_file)
            if (whole := as_one_source("", dataset.sources)).dropped or whole.imputed:
                job.note(f"{whole.dropped:,} rows were dropped and {whole.imputed:,} imputed.")
            report = heading("tune", "classification" if schema.label else "regression")
            report |= timings(job, started) | {
                "rows": ingested.usable,
                "files": [
                    {"input": source.location, "rows": source.rows} for source in dataset.sources
                ],
                "folds": None if tuned.folds.holdout else tuned.folds.count,
                "holdout": tuned.folds.holdout,
                "scoring": "accuracy" if schema.label else "rmse",
                "best": {name: value for name, value in asdict(best).items() if name != "scores"},
                "candidates": [asdict(candidate) for candidate in tuned.candidates],
                "regions": regions,
                **_best_in_detail(tuned, options, layout.vocabulary),
            }
            job.stage("report", write_report, folder, report, root)
        return report


def cross_validate(job: Job, ingested: Ingested, schema: Schema, options: TuneOptions) -> Tuned:
    """Score every metric, weighting and k on every fold.

    Each fold gets an index of its own, so scaling and PCA never see its held-out rows.
    """
    dataset, usable = ingested.dataset, ingested.usable
    folds, preparation = _choose_folds(options, usable), narrow(options, Preparation)
    training_rows = max(int(usable * (1 - (folds.holdout or 1 / folds.count))), 1)
    dealt = job.stage("folds", deal_folds, job, dataset, folds)
    candidates, layouts, totals = [], {}, dict[str, Losses]()
    for metric in dict.fromkeys(options.metric):
        scores, weightings = [], _weightings(options, metric)
        predictions = [make_prediction(schema, dataset.vocabulary, each) for each in weightings]
        for number in range(folds.count):
            training = replace(dataset, fold=Fold(dealt, number, inside=False))
            layout = lay_out(job, training, training_rows, schema, metric, "auto", preparation)
            held_out = replace(dataset, fold=Fold(dealt, number, inside=True))
            searcher, k = JobSearcher(job, layout), min(options.max_k, layout.rows)
            losses = job.stage("validate", validate, searcher, held_out, k, predictions)
            if not losses.rows:
                raise InputError(
                    "A fold has no rows to score. Use fewer --folds, or a larger --holdout."
                )
            mean = losses.sums / losses.rows
            scores.append(1 - mean if schema.label else np.sqrt(mean))
            layouts[metric] = layout
            totals[metric] = totals[metric] + losses if number else losses
        for k in range(1, min(fold.shape[1] for fold in scores) + 1):
            for at, weights in enumerate(weightings):
                each = [float(fold[at, k - 1]) for fold in scores]
                candidates.append(
                    Candidate(k, weights, metric, float(np.mean(each)), float(np.std(each)), each)
                )
    # The first of equals wins: the earlier metric, the smaller k, uniform weights.
    best = (max if schema.label else min)(candidates, key=lambda candidate: candidate.score)
    return Tuned(folds, dealt, candidates, best, layouts, totals)


def _weightings(options: TuneOptions, metric: str) -> list[Weights]:
    """List the weightings to try. A distance that can be negative cannot be used as a weight."""
    only = options.weights or ("uniform" if METRICS[metric].is_signed else None)
    return [only] if only else ["uniform", "distance"]


def _best_in_detail(tuned: Tuned, options: TuneOptions, vocabulary: str) -> dict[str, Any]:
    """Return a baseline score, and the best candidate's recall for each class.

    The baseline always guesses the commonest class, or the mean.
    """
    losses, best = tuned.losses[tuned.best.metric], tuned.best
    if options.target:
        return {"baseline": math.sqrt(losses.targets.squares / losses.rows), "classes": None}
    hits = losses.hits[_weightings(options, best.metric).index(best.weights), best.k - 1].tolist()
    labels = load_vocabulary(vocabulary).classes.tolist()
    counts = zip(labels, losses.support.tolist(), hits, strict=False)
    classes = [
        {"label": label, "support": n, "recall": right / n} for label, n, right in counts if n
    ]
    baseline = int(losses.support.max()) / losses.rows if classes else None
    return {"baseline": baseline, "classes": classes or None}


def _choose_folds(options: TuneOptions, rows: int) -> Folds:
    if options.holdout is not None:
        return Folds(1, options.holdout, options.seed)
    if options.folds is None and rows > _MANY_ROWS:
        return Folds(1, _HELD_OUT_ROWS / rows, options.seed)
    count = options.folds or _FOLDS
    if count > rows:
        raise InputError(f"{count} folds need at least {count} rows, and there are {rows}.")
    return Folds(count, None, options.seed)
