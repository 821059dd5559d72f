"""`lknn tune` and `lknn build -k auto` score every way of voting, on rows that are held out."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import numpy as np

from lknn.config import ClassWeight, Preparation, TuneOptions, Weights
from lknn.errors import InputError
from lknn.index.queries import Queries
from lknn.index.ranges import Range
from lknn.index.thresholds import Plan
from lknn.io import Schema
from lknn.metrics import METRICS
from lknn.options import narrow
from lknn.outputs.predictions import Prediction, make_prediction
from lknn.pipeline.steps import lay_out
from lknn.preprocessing.folds import Folds
from lknn.reports.scores import SCORINGS
from lknn.runtime.job import Job
from lknn.search.cluster import JobSearcher
from lknn.search.queries import FileQueries
from lknn.stages.class_weights import balance_classes
from lknn.stages.folds import deal_folds
from lknn.stages.held_out import apart_from_group, draw_held_out
from lknn.stages.ingest.rows import Ingested
from lknn.stages.select import select
from lknn.stages.validate import Poll, collect_ballots, score_polls
from lknn.store.dataset import Fold, load_vocabulary
from lknn.store.layout import Layout

_FOLDS = 5
_MANY_ROWS = 200_000  # past this, the default is one holdout of `_HELD_OUT_ROWS`
_HELD_OUT_ROWS = 40_000
_DEPTHS = (30, 120, 480)  # the largest k of each round, while the score is still rising
_EVERY_K = 100  # up to which a `--max-k` tries each one
_STEP = 1.12  # from one k to the next, beyond that
_LAST = 0.7  # of the largest k, past which the scores show whether to go on
_NEARBY = 1.5  # On the few rows that a learned distance leaves, the best single k is mostly luck.
_RARE_VOTES = 2
_UNEVEN = 1.5  # Classes that differ by less have little to gain from weights.


@dataclass(frozen=True)
class Candidate:
    """A candidate is one setting, with its score on each fold and their mean and deviation."""

    k: int
    weights: Weights
    class_weight: ClassWeight
    metric: str
    score: float
    spread: float
    scores: list[float]


class Trial(NamedTuple):
    """These are an index, and some queries with known answers that it has not learned from."""

    searcher: JobSearcher
    queries: Queries
    rows: int  # about how many can be answered


@dataclass(frozen=True)
class Tuned:
    """These are the candidates tried, and the best one with its polls and its last index."""

    candidates: list[Candidate]
    best: Candidate
    polls: list[Poll]
    layout: Layout


def scoring_of(options: TuneOptions, schema: Schema) -> str:
    of_classes = "balanced_accuracy" if options.class_weight == "balanced" else "accuracy"
    return options.scoring or (of_classes if schema.label else "rmse")


def choose_folds(options: TuneOptions, rows: int) -> Folds:
    if options.holdout is not None:
        return Folds(1, options.holdout, options.seed)
    if options.folds is None and rows > _MANY_ROWS:
        return Folds(1, _HELD_OUT_ROWS / rows, options.seed)
    count = options.folds or _FOLDS
    if count > rows:
        raise InputError(f"{count} folds need at least {count} rows, and there are {rows}.")
    return Folds(count, None, options.seed)


def cross_validate(
    job: Job, ingested: Ingested, schema: Schema, options: TuneOptions
) -> tuple[Tuned, tuple[Range, ...]]:
    """Score every candidate on every fold. Also return the ranges that give each row's fold.

    Each fold gets an index of its own, so scaling, PCA and a learned distance never see its rows.
    """
    dataset, usable = ingested.dataset, ingested.usable
    folds, preparation = choose_folds(options, usable), narrow(options, Preparation)
    training_rows = max(int(usable * (1 - (folds.holdout or 1 / folds.count))), 1)
    dealt = job.stage("folds", deal_folds, job, dataset, folds, schema)

    def trial(metric: str, number: int) -> Trial:
        training, held_out = (replace(dataset, fold=Fold(dealt, number, i)) for i in (False, True))
        layout = lay_out(job, training, training_rows, schema, metric, "auto", preparation)
        return Trial(JobSearcher(job, layout), FileQueries(held_out), usable - layout.rows)

    trials = (
        [trial(m, number) for number in range(folds.count)] for m in dict.fromkeys(options.metric)
    )
    return _best_of([_try(job, own, schema, options) for own in trials], options, schema), dealt


def leave_one_out(
    job: Job, layouts: Sequence[Layout], schema: Schema, options: TuneOptions
) -> Tuned:
    """Score every candidate on a sample of each finished index's own rows.

    That spares a learned distance from being trained once more for each fold.
    """
    wanted, tuned = apart_from_group(schema, None), []
    for layout in layouts:
        queries = job.stage("validate", draw_held_out, job, layout, wanted, _HELD_OUT_ROWS // 4)
        searcher = (
            job.stage("validate", select, job, layout, wanted)
            if wanted
            else JobSearcher(job, layout)
        )
        own = _try(job, [Trial(searcher, queries, len(queries))], schema, options, _NEARBY)
        tuned.append(replace(own, layout=layout))
    return _best_of(tuned, options, schema)


def _best_of(tuned: Sequence[Tuned], options: TuneOptions, schema: Schema) -> Tuned:
    """Join the metrics' candidates. The earlier metric wins a tie."""
    sign = SCORINGS[scoring_of(options, schema)].sign
    best = max(tuned, key=lambda own: sign * own.best.score)
    return replace(best, candidates=[candidate for own in tuned for candidate in own.candidates])


def _try(
    job: Job, trials: Sequence[Trial], schema: Schema, options: TuneOptions, nearby: float = 1
) -> Tuned:
    """Score one metric's candidates, with larger k for as long as the largest do best.

    A candidate is judged together with those whose k is within the factor `nearby` of its own.
    """
    layouts, scoring = [trial.searcher.layout for trial in trials], scoring_of(options, schema)
    metric, vocabulary = trials[0].searcher.encoder.metric_name, layouts[0].vocabulary
    # A distance that can be negative has no inverse to weigh by.
    usable = [w for w in get_args(Weights) if w != "distance" or not METRICS[metric].is_signed]
    class_weights, unevenness = _class_weights(job, layouts, schema, options)
    # A score that heeds a rare class dips and rises again as k comes to span each next row of it.
    least = 0 if scoring == "accuracy" else _RARE_VOTES * unevenness
    voters = {
        (weights, name): [make_prediction(schema, vocabulary, 1, weights, own) for own in stored]
        for name, stored in class_weights.items()
        for weights in ([options.weights] if options.weights else usable)
    }
    first, candidates = next(iter(voters.values()))[0], list[Candidate]()
    most, done = min(layout.rows for layout in layouts), 0
    for depth in (min(depth, most) for depth in ([options.max_k] if options.max_k else _DEPTHS)):
        ballots = [
            job.stage("validate", _collect, trial, replace(first, k=depth)) for trial in trials
        ]
        if not all(ballots):
            raise InputError(
                "A fold has no rows to score. Use fewer --folds, or a larger --holdout."
            )
        ks = _ks(done, depth)
        polls = [poll for own in voters.values() for poll in zip(own, ballots, strict=True)]
        scores = job.stage("score", score_polls, job, polls, ks, scoring)
        by_k = scores.reshape(len(voters), len(trials), len(ks)).transpose(2, 0, 1)
        candidates += [
            Candidate(k, *way, metric, float(each.mean()), float(each.std()), each.tolist())
            for k, by_way in zip(ks, by_k, strict=True)
            for way, each in zip(voters, by_way, strict=True)
        ]
        goes_on = depth < least or _is_rising(candidates, SCORINGS[scoring].sign)
        if not goes_on or (done := depth) == most:
            break
    # The first of equals wins: the smaller k, no class weights, uniform weights.
    best = candidates[
        np.argmax(SCORINGS[scoring].sign * _steadied(candidates, len(voters), nearby))
    ]
    chosen = (replace(voter, k=best.k) for voter in voters[best.weights, best.class_weight])
    return Tuned(candidates, best, list(zip(chosen, ballots, strict=True)), layouts[-1])


def _steadied(candidates: Sequence[Candidate], ways: int, nearby: float) -> np.ndarray:
    """Average each candidate's score with those of the same way to vote at nearby k."""
    ks = np.array([candidate.k for candidate in candidates[::ways]])
    scores = np.reshape([candidate.score for candidate in candidates], (len(ks), ways))
    return np.ravel([scores[(ks * nearby >= k) & (ks <= k * nearby)].mean(axis=0) for k in ks])


def _is_rising(candidates: Sequence[Candidate], sign: int) -> bool:
    """Say whether the largest k do better than the next largest, at best or on average."""
    by_k = itertools.groupby(candidates, lambda candidate: candidate.k)
    ks, scores = np.array([(k, max(sign * c.score for c in own)) for k, own in by_k]).T
    is_last = ks > _LAST * ks[-1]
    earlier = scores[(ks > _LAST**2 * ks[-1]) & ~is_last]
    return bool(
        is_last[scores.argmax()] or (len(earlier) and scores[is_last].mean() > earlier.mean())
    )


def _collect(trial: Trial, prediction: Prediction) -> list[Range]:
    plan = Plan(trial.searcher.exact(prediction.k, trial.rows))
    return collect_ballots(trial.searcher, trial.queries, plan, prediction)


def _class_weights(
    job: Job, layouts: Sequence[Layout], schema: Schema, options: TuneOptions
) -> tuple[dict[ClassWeight, Sequence[str | None]], float]:
    """Give each setting of `--class-weight` that is worth trying, with its weights in each fold.

    Also say how uneven the classes are, if they may be balanced.
    """
    tried: dict[ClassWeight, Sequence[str | None]] = {"none": [None] * len(layouts)}
    if not schema.label or options.class_weight == "none":
        return tried, 1
    balances = [job.stage("weights", balance_classes, job, layout) for layout in layouts]
    if options.class_weight or balances[0].unevenness >= _UNEVEN:
        tried["balanced"] = [balance.weights for balance in balances]
    # Weights cannot change how two classes rank, and only balanced votes would find the rarer.
    is_moot = (
        options.scoring == "roc_auc" and len(load_vocabulary(layouts[0].vocabulary).classes) == 2
    )
    if options.class_weight or (is_moot and "balanced" in tried):
        del tried["none"]
    return tried, balances[0].unevenness


def _ks(done: int, depth: int) -> list[int]:
    """List the values of k to try, above `done` and up to `depth`."""
    ks = list(range(1, min(depth, _EVERY_K) + 1)) if not done else [done]
    while ks[-1] < depth:
        ks.append(min(int(ks[-1] * _STEP) + 1, depth))
    return [k for k in ks if k > done]
