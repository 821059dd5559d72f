"""These are the outputs of `lknn predict`. Tuning and the audit also score searches with them."""

import difflib
import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lknn.index.queries import RangeQueries
from lknn.index.ranges import TRAINED
from lknn.index.searcher import SearchedBlock
from lknn.io import TEXT, Schema
from lknn.io.errors import shown
from lknn.kernels.votes import (
    class_shares,
    neighbor_weights,
    share_of,
    shares_by_rank,
    vote,
    weighted_mean,
)
from lknn.outputs import examples
from lknn.outputs.abstention import SURENESS_DEPTH, Abstention
from lknn.outputs.ballots import Ballots, own_column
from lknn.outputs.base import Computed, Output
from lknn.outputs.stored import StoredColumn
from lknn.reports import summary
from lknn.reports.scores import SHARE_SCORES, ClassCounts, NumberCounts
from lknn.reports.shares import ShareCounts
from lknn.reports.tally import FileTally, Reliability, Tally, count_classes, count_numbers
from lknn.search.queries import dataset_of
from lknn.store.classes import as_trained
from lknn.store.dataset import load_vocabulary, recode
from lknn.store.groups import Group

_COMPARED_CLASSES = 10_000  # in looking for the known label that is most like an unknown one


@dataclass(frozen=True)
class Prediction(Output):
    """A prediction is made from the `answers` of the nearest k neighbours, and their weights."""

    answers: StoredColumn
    k: int
    weights: str
    row_weights: str | None = None  # the payload column that has them
    class_weights: str | None = None  # a group with the `weights` of the classes

    @property
    def payload(self) -> tuple[str, ...]:
        return ("targets", self.row_weights) if self.row_weights else ("targets",)

    def ballots(self, block: SearchedBlock) -> Ballots:
        return Ballots.of(block, self.row_weights)

    def weighed(self, ballots: Ballots) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets of the neighbours that vote, and their weights."""
        distances, targets, row_weights = ballots.nearest(self.k)
        weights = neighbor_weights(distances, self.weights)
        weights[:, 0] = 1  # That is so already, unless an audited query has no neighbour at all.
        if self.class_weights:
            weights *= _class_weights(self.class_weights)[targets]
        if row_weights is not None:
            # Where every neighbour has a weight of zero, they all count after all.
            weighed = weights * row_weights
            weights = np.where(weighed.any(axis=1, keepdims=True), weighed, weights)
        return targets, weights

    @abstractmethod
    def predict(self, targets: np.ndarray, weights: np.ndarray, tie: int | None = None) -> Any:
        """Return each query's prediction. A tied vote gives `tie` instead, if that is set."""

    @abstractmethod
    def count(self, ballots: Ballots, truth: np.ndarray, scoring: str) -> Any:
        """Return counts that can be added to others, and then give the score named `scoring`."""

    def _truth(self, block: SearchedBlock, unknown: float) -> np.ndarray:
        """Return the queries' targets, with `unknown` for those that may not be scored.

        A learned distance knows the answers of the rows that it was trained on.
        """
        truth = own_column(block, "targets")
        assert truth is not None
        if not isinstance(block.task.queries, RangeQueries):
            return truth
        trained = own_column(block, TRAINED)
        return truth if trained is None else np.where(trained, unknown, truth)


@functools.lru_cache(maxsize=8)
def _class_weights(location: str) -> np.ndarray:
    return Group(location).read("weights")


class Regression(Prediction):
    """This predicts the weighted mean of the neighbours' targets."""

    def predict(self, targets: np.ndarray, weights: np.ndarray, tie: int | None = None) -> Any:
        return weighted_mean(targets, weights)

    def count(self, ballots: Ballots, truth: np.ndarray, scoring: str) -> NumberCounts:
        return NumberCounts.of(truth, self.predict(*self.weighed(ballots)))

    def compute(self, block: SearchedBlock) -> Computed:
        predicted, truth = (
            self.predict(*self.weighed(self.ballots(block))),
            self._truth(block, np.nan),
        )
        tally = count_numbers(predicted, truth, block.task.first)
        columns = {"prediction": pa.array(predicted, pa.float64())}
        return Computed(columns, tally, losses=(predicted - truth) ** 2)

    def figures(self, tally: Tally, rows: FileTally, note: Callable[[str], None]) -> dict[str, Any]:
        return summary.number_figures(tally, rows)


@dataclass(frozen=True)
class Classification(Prediction):
    """This predicts the class that wins the vote. Targets are codes of the vocabulary's classes."""

    abstention: Abstention | None = None

    @property
    def classes(self) -> np.ndarray:
        return load_vocabulary(self.answers.vocabulary).classes

    @property
    def depth(self) -> int:
        return SURENESS_DEPTH if self.abstention else 0

    @property
    def kinds(self) -> dict[str, str]:
        return {"prediction": "label"}

    def predict(self, targets: np.ndarray, weights: np.ndarray, tie: int | None = None) -> Any:
        winners, _, tied = vote(targets, weights)
        return winners if tie is None else np.where(tied, tie, winners)

    def sureness(self, ballots: Ballots, winners: np.ndarray) -> np.ndarray:
        """Return the winners' shares of a wider vote, with smooth weights."""
        wider = replace(self, k=max(self.k, SURENESS_DEPTH), weights="smooth")
        return share_of(winners, *wider.weighed(ballots))

    def count(self, ballots: Ballots, truth: np.ndarray, scoring: str) -> ClassCounts:
        (targets, weights), shares = self.weighed(ballots), None
        if scoring in SHARE_SCORES:
            shares = ShareCounts.of(targets, shares_by_rank(targets, weights), truth)
        return ClassCounts.of(truth, self.predict(targets, weights), len(self.classes), shares)

    def compute(self, block: SearchedBlock) -> Computed:
        targets, weights = self.weighed(ballots := self.ballots(block))
        (winners, confidence, _), (truth, names) = vote(targets, weights), self._labels(block)
        nearest, sureness, withheld = (
            ballots.distances[:, 0],
            confidence,
            np.zeros(len(truth), bool),
        )
        if self.abstention:
            sureness = self.sureness(ballots, winners) * ~self.abstention.is_far(nearest)
            withheld = self.abstention.withholds(sureness, nearest)
        tally = count_classes(winners[~withheld], confidence[~withheld], truth[~withheld], names)
        is_judged, is_wrong = (truth >= 0) & ~withheld, truth != winners
        if (truth >= 0).any():
            known = np.where(truth < len(self.classes), truth, -1)[is_judged]
            shares = shares_by_rank(targets[is_judged], weights[is_judged])
            which = examples.worst(ranks := (-sureness, nearest), is_judged & is_wrong)
            facts = {"true": names[truth[which]], "predicted": names[winners[which]]}
            listed = {n: v.tolist() for n, v in (facts | {"confidence": confidence[which]}).items()}
            tally = replace(
                tally,
                shares=ShareCounts.of(targets[is_judged], shares, known),
                coverage=Reliability.of(sureness[truth >= 0], ~is_wrong[truth >= 0]),
                examples={"mistakes": examples.describe(block, which, ranks, listed, self.answers)},
            )
        columns = {
            "prediction": self.answers.values(np.ma.array(winners, mask=withheld)),
            "confidence": pa.array(confidence, mask=withheld),
        }
        return Computed(columns, tally, 1, np.where(is_judged, is_wrong, np.nan), withheld)

    def _labels(self, block: SearchedBlock) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's true class or -1, and the names of the known and unknown classes."""
        if isinstance(block.task.queries, RangeQueries):
            return self._truth(block, -1), self.classes
        dataset, classes = dataset_of(block), self.classes
        codes, spelled = dataset.labels()
        names = as_trained(spelled.tolist(), classes)
        unknown = np.array(sorted(set(names) - set(classes.tolist())), TEXT)
        every = np.concatenate([classes, unknown])
        return recode(names, every)[codes[dataset.kept()][block.among]], every

    def figures(self, tally: Tally, rows: FileTally, note: Callable[[str], None]) -> dict[str, Any]:
        known = {None, *(trained := self.classes.tolist())}
        if unknown := [(count, true or "") for true, _, count in tally.pairs if true not in known]:
            example = max(unknown)[1]
            by_fold = {c.casefold(): c for c in trained[:_COMPARED_CLASSES]}
            likeness = by_fold[difflib.get_close_matches(example.casefold(), by_fold, 1, 0)[0]]
            note(
                f"{sum(count for count, _ in unknown):,} rows have a label that no training row "
                f"has, and count as wrong. One is {shown(example)}; the training label most like "
                f"it is {shown(likeness)}."
            )
        figures = summary.class_figures(tally, trained)
        return figures | {"abstain": self.abstention and asdict(self.abstention)}


@dataclass(frozen=True)
class Probabilities(Output):
    """This output adds a column for each class, with its share of the vote."""

    of: Classification

    @property
    def values_per_query(self) -> float:
        return len(self.of.classes) / 6

    def compute(self, block: SearchedBlock) -> Computed:
        classes = self.of.classes
        shares = class_shares(*self.of.weighed(self.of.ballots(block)), len(classes))
        return Computed({f"proba_{c}": pa.array(s) for c, s in zip(classes, shares.T, strict=True)})


def make_prediction(
    schema: Schema, vocabulary: str, k: int, weights: str, class_weights: str | None = None
) -> Prediction:
    """Make a classification if the schema has a label, and otherwise a regression."""
    kind = Classification if schema.label else Regression
    answers = StoredColumn.all_of(schema, vocabulary)[0]
    return kind(answers, k, weights, schema.weights_array, class_weights)
