"""These are the outputs of `lknn predict`. Tuning and the audit also score searches with them."""

import difflib
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lknn.index.searcher import SearchedBlock
from lknn.io import TEXT, Schema
from lknn.io.errors import shown
from lknn.kernels.votes import class_shares, neighbor_weights, running_winners, vote, weighted_mean
from lknn.outputs.base import Computed, Output
from lknn.outputs.tables import typed
from lknn.reports import summary
from lknn.reports.tally import FileTally, Tally, count_classes, count_numbers
from lknn.search.queries import dataset_of
from lknn.store.classes import as_trained
from lknn.store.dataset import load_vocabulary, recode

_COMPARED_CLASSES = 10_000  # in looking for the known label that is most like an unknown one


@dataclass(frozen=True)
class Prediction(Output):
    """A prediction is made from the neighbours' targets and weights, each shaped (queries, k)."""

    weights: str
    payload = "targets"

    def weighed(self, block: SearchedBlock) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets of a block's neighbours, and their weights."""
        weights = neighbor_weights(block.table("distances"), self.weights)
        weights[:, 0] = 1  # That is so already, unless an audited query has no neighbour at all.
        return block.table("targets"), weights

    @abstractmethod
    def predict(self, targets: np.ndarray, weights: np.ndarray, tie: int | None = None) -> Any:
        """Return each query's prediction. A tied vote gives `tie` instead, if that is set."""

    @abstractmethod
    def losses_by_k(self, targets: np.ndarray, weights: np.ndarray, truth: np.ndarray) -> Any:
        """Return (queries, k) losses, where column j predicts from the nearest j + 1 neighbours."""


class Regression(Prediction):
    """This predicts the weighted mean of the neighbours' targets."""

    def predict(self, targets: np.ndarray, weights: np.ndarray, tie: int | None = None) -> Any:
        return weighted_mean(targets, weights)

    def losses_by_k(self, targets: np.ndarray, weights: np.ndarray, truth: np.ndarray) -> Any:
        means = np.cumsum(targets * weights, axis=1) / np.cumsum(weights, axis=1)
        return (means - truth[:, None]) ** 2

    def compute(self, block: SearchedBlock) -> Computed:
        dataset, predicted = dataset_of(block), self.predict(*self.weighed(block))
        truth = dataset.payload("targets")[block.among]
        tally = count_numbers(predicted, truth, dataset.start)
        columns = {"prediction": pa.array(predicted, pa.float64())}
        return Computed(columns, tally, losses=(predicted - truth) ** 2)

    def figures(self, tally: Tally, rows: FileTally, note: Callable[[str], None]) -> dict[str, Any]:
        return summary.number_figures(tally, rows)


@dataclass(frozen=True)
class Classification(Prediction):
    """This predicts the class that wins the vote. Targets are codes of the vocabulary's classes."""

    vocabulary: str
    label_type: str

    @property
    def classes(self) -> np.ndarray:
        return load_vocabulary(self.vocabulary).classes

    def predict(self, targets: np.ndarray, weights: np.ndarray, tie: int | None = None) -> Any:
        winners, _, tied = vote(targets, weights)
        return winners if tie is None else np.where(tied, tie, winners)

    def losses_by_k(self, targets: np.ndarray, weights: np.ndarray, truth: np.ndarray) -> Any:
        return running_winners(targets, weights) != truth[:, None]

    def compute(self, block: SearchedBlock) -> Computed:
        dataset, classes = dataset_of(block), self.classes
        winners, confidence, _ = vote(*self.weighed(block))
        codes, spelled = dataset.labels()
        names = as_trained(spelled.tolist(), classes)
        unknown = np.array(sorted(set(names) - set(classes.tolist())), TEXT)
        every = np.concatenate([classes, unknown])
        truth = recode(names, every)[codes[dataset.kept()][block.among]]
        labels = typed(classes, self.label_type).take(winners)
        return Computed(
            {"prediction": labels, "confidence": pa.array(confidence)},
            count_classes(winners, confidence, truth, every),
            losses=np.where(truth < 0, np.nan, truth != winners),
        )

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
        return summary.class_figures(tally, trained)


@dataclass(frozen=True)
class Probabilities(Output):
    """This output adds a column for each class, with its share of the vote."""

    of: Classification
    payload = "targets"

    @property
    def values_per_query(self) -> float:
        return len(self.of.classes) / 6

    def compute(self, block: SearchedBlock) -> Computed:
        shares = class_shares(*self.of.weighed(block), len(classes := self.of.classes))
        return Computed({f"proba_{c}": pa.array(s) for c, s in zip(classes, shares.T, strict=True)})


def make_prediction(schema: Schema, vocabulary: str, weights: str) -> Prediction:
    """Make a classification if the schema has a label, and otherwise a regression."""
    if schema.label is None:
        return Regression(weights)
    return Classification(weights, vocabulary, schema.label_type)
