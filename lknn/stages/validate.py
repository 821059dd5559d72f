"""The validate stage searches once for rows whose answers are known, and scores many votes."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lknn.index.queries import Queries
from lknn.index.ranges import Range
from lknn.index.searcher import SearchedBlock, Searcher, SearchTask
from lknn.index.thresholds import Plan
from lknn.outputs.abstention import Abstention, Outcomes
from lknn.outputs.ballots import Ballots, own_column
from lknn.outputs.predictions import Classification, Prediction
from lknn.reports.scores import ClassCounts, NumberCounts
from lknn.runtime.job import Job
from lknn.store.groups import read_ranges
from lknn.tasks import Task

_FAR_QUANTILE = 0.99
Poll = tuple[Prediction, Sequence[Range]]  # a way to vote, and the stored ballots of some rows


def collect_ballots(
    searcher: Searcher, queries: Queries, plan: Plan, prediction: Prediction
) -> list[Range]:
    """Store the ballots and the true answer of each query that has any neighbour."""
    finish = Task(_keep_ballots, prediction.row_weights)
    task = SearchTask(queries, plan.params, finish, prediction.payload, plan.thresholds)
    return [rows for rows in searcher.search(task) if rows.stop]


def _keep_ballots(block: SearchedBlock, row_weights: str | None) -> Range:
    block = block.with_neighbors()
    arrays = Ballots.of(block, row_weights)._asdict() | {"truth": own_column(block, "targets")}
    return block.index.write({name: own for name, own in arrays.items() if own is not None})


def _read(ranges: Sequence[Range]) -> Iterator[tuple[Ballots, np.ndarray]]:
    for rows in ranges:
        arrays = read_ranges([rows], (*Ballots._fields, "truth"))
        truth = arrays.pop("truth")
        yield Ballots(**arrays), truth


def score_polls(job: Job, polls: Sequence[Poll], ks: Sequence[int], scoring: str) -> np.ndarray:
    """Return the score of each poll at each k."""
    return np.array(job.run([Task(_score, *poll, ks, scoring) for poll in polls]))


def _score(
    folder: str, prediction: Prediction, ranges: Sequence[Range], ks: Sequence[int], scoring: str
) -> list[float]:
    totals = None
    for ballots, truth in _read(ranges):
        counts = [replace(prediction, k=k).count(ballots, truth, scoring) for k in ks]
        totals = list(map(operator.add, totals, counts)) if totals else counts
    return [total.score(scoring) for total in totals or ()]


def count_polls(job: Job, polls: Sequence[Poll]) -> ClassCounts | NumberCounts:
    """Add up the counts of several polls, each at its own k."""
    return job.run([Task(_count, polls)])[0]


def _count(folder: str, polls: Sequence[Poll]) -> ClassCounts | NumberCounts:
    counts = (own.count(*block, "") for own, ranges in polls for block in _read(ranges))
    total: ClassCounts | NumberCounts = functools.reduce(operator.add, counts)
    return total


def fit_abstention(
    job: Job, voter: Classification, ranges: Sequence[Range], far: float | None, has_far: bool
) -> Abstention:
    """Find the rule that gives held-out rows the accuracy that `voter` asks for.

    If `far` is None, and the distance `has_far` rows at all, it is measured on these rows.
    """
    return job.run([Task(_fit_abstention, voter, ranges, far, has_far)])[0]


def _fit_abstention(
    folder: str, voter: Classification, ranges: Sequence[Range], far: float | None, has_far: bool
) -> Abstention:
    assert voter.abstention is not None
    new, copies = [], []
    for ballots, truth in _read(ranges):
        apart, has_them = ballots.without_copies(max(voter.k, voter.depth))
        new.append(_outcomes(voter, apart, truth[has_them]))
        copies.append(
            [own[ballots.distances[:, 0] == 0] for own in _outcomes(voter, ballots, truth)]
        )
    if not new:
        return replace(voter.abstention, far_distance=far)
    of_new, of_copies = (
        Outcomes(*map(np.concatenate, zip(*o, strict=True))) for o in (new, copies)
    )
    if far is None and has_far and len(of_new.nearest):
        far = float(np.quantile(of_new.nearest, _FAR_QUANTILE))
    return replace(voter.abstention, far_distance=far).fitted(of_new, of_copies)


def _outcomes(voter: Classification, ballots: Ballots, truth: np.ndarray) -> Outcomes:
    winners = voter.predict(*voter.weighed(ballots))
    return Outcomes(voter.sureness(ballots, winners), winners == truth, ballots.distances[:, 0])
