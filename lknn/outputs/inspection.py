"""These outputs of `lknn inspect` judge each training row by its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lknn.index.ranges import ROW_IDS, TRAINED
from lknn.index.searcher import SearchedBlock
from lknn.kernels.votes import share_of, weighted_mean
from lknn.outputs import examples
from lknn.outputs.ballots import own_column
from lknn.outputs.base import Computed, Output
from lknn.outputs.predictions import Classification, Prediction
from lknn.outputs.stored import StoredColumn, unused_name
from lknn.outputs.tables import id_column
from lknn.reports.tally import FileTally, Tally

_LABEL_DEPTH = 24  # neighbours that judge a label, however few vote on a prediction
_COLUMNS = "label_score", "trained", "outlier_score", "duplicate_of"
_ROUNDING = 1e-9  # A smaller share of a mean is no gap from it.
_SUSPECT = 0.1  # A lower `label_score` is counted as a likely wrong label.


def _own(block: SearchedBlock, name: str) -> np.ndarray:
    column = own_column(block, name)
    assert column is not None
    return column


@dataclass(frozen=True)
class OwnAnswer(Output):
    """This output repeats each row's label or target."""

    answers: StoredColumn

    @property
    def name(self) -> str:
        return unused_name(id_column(self.answers.name), _COLUMNS)

    @property
    def kinds(self) -> dict[str, str]:
        return {self.name: self.answers.kind}

    def compute(self, block: SearchedBlock) -> Computed:
        return Computed({self.name: self.answers.values(_own(block, "targets"))})


@dataclass(frozen=True)
class LabelScores(Output):
    """This output says, from 0 to 1, how well each row's label or target suits its neighbours'."""

    of: Prediction

    @property
    def depth(self) -> int:
        return _LABEL_DEPTH

    def compute(self, block: SearchedBlock) -> Computed:
        ballots, truth, answers = self.of.ballots(block), _own(block, "targets"), self.of.answers
        wider = replace(self.of, k=max(self.of.k, _LABEL_DEPTH), weights="smooth")
        targets, weights = wider.weighed(ballots)
        if isinstance(self.of, Classification):
            scores = share_of(truth, targets, weights)
        else:
            # The neighbours' own spread says how large an error is usual there.
            mean = weighted_mean(targets, weights)
            spread = weighted_mean((targets - mean[:, None]) ** 2, weights)
            spread += (_ROUNDING * mean) ** 2
            total = spread + (truth - mean) ** 2
            scores = np.divide(spread, total, out=np.ones(len(total)), where=total > 0)
        # Of rows that no neighbour agrees with, one among close neighbours is the surest mistake.
        which = examples.worst(ranks := (scores, ballots.distances[:, 0]), scores < _SUSPECT)
        predicted = self.of.predict(*self.of.weighed(ballots))[which]
        facts = {"true": answers.listed(truth[which]), "predicted": answers.listed(predicted)}
        facts["score"] = scores[which].tolist()
        listed = {"suspects": examples.describe(block, which, ranks, facts, answers)}
        columns = {"label_score": pa.array(scores)}
        if (trained := own_column(block, TRAINED)) is not None:
            columns["trained"] = pa.array(trained)
        return Computed(columns, Tally(examples=listed, suspects=int((scores < _SUSPECT).sum())))

    def figures(self, tally: Tally, rows: FileTally, note: Callable[[str], None]) -> dict[str, Any]:
        worst = [example.facts for example in tally.examples.get("suspects", [])]
        return {"suspects": {"rows": tally.suspects, "below": _SUSPECT, "worst": worst}}


@dataclass(frozen=True)
class OutlierScores(Output):
    """This output gives each row's mean distance to its k nearest others.

    A ratio to the neighbours' own distances would call a row odd for lying beside some copies.
    """

    k: int
    answers: StoredColumn | None

    def compute(self, block: SearchedBlock) -> Computed:
        distances = block.table("distances")[:, : self.k]
        scores = distances.mean(axis=1, where=np.isfinite(distances))
        which = examples.worst(ranks := (-scores,), np.ones(len(scores), bool))
        facts: dict[str, list[Any]] = {"score": scores[which].tolist()}
        if self.answers:
            facts["true"] = self.answers.listed(_own(block, "targets")[which])
        listed = {"outliers": examples.describe(block, which, ranks, facts, self.answers)}
        tally = Tally(examples=listed, outlier_sum=float(scores.sum()))
        return Computed({"outlier_score": pa.array(scores)}, tally)

    def figures(self, tally: Tally, rows: FileTally, note: Callable[[str], None]) -> dict[str, Any]:
        worst = [example.facts for example in tally.examples.get("outliers", [])]
        return {"outliers": {"mean": tally.outlier_sum / max(rows.rows, 1), "worst": worst}}


@dataclass(frozen=True)
class Duplicates(Output):
    """This output stores the links between rows that lie within `radius` of each other.

    A group may span blocks, so its column is empty until the duplicates stage has joined them.
    """

    radius: float
    has_answers: bool

    @property
    def depth(self) -> int:
        return _LABEL_DEPTH

    def compute(self, block: SearchedBlock) -> Computed:
        found, fetched, _ = block.result
        column = {"duplicate_of": pa.nulls(len(found.counts), pa.int64())}
        if not (is_near := found.distances <= self.radius).any():
            return Computed(column)
        queries = found.query_ids[is_near]
        ends = np.r_[_own(block, ROW_IDS)[queries], found.row_ids[is_near]]
        rows, places, firsts = first_of_groups(ends)
        links = {ROW_IDS: rows, "firsts": firsts}
        if self.has_answers:
            links["targets"] = np.r_[_own(block, "targets")[queries], fetched["targets"][is_near]][
                places
            ]
        return Computed(column, Tally(links=[block.index.write(links)]))


def first_of_groups(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Join rows into groups, where each row in the first half of `ends` links to one in the second.

    Return the distinct rows in order, a place of each in `ends`, and the lowest row of its group.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows, places, nodes = np.unique(ends, return_index=True, return_inverse=True)
    links = np.ones(len(ends) // 2, bool), tuple(nodes.reshape(2, -1))
    groups = connected_components(coo_array(links, (len(rows), len(rows))), directed=False)[1]
    return rows, places, rows[np.unique(groups, return_index=True)[1]][groups]
