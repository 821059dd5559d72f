"""A block's neighbours as rows of a result table. docs/reference.md lists the columns."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lknn.core.votes import class_shares, neighbor_weights, vote, weighted_mean
from lknn.formats import Schema
from lknn.stages.errands import Matches
from lknn.store.dataset import Dataset

UNANSWERED = "missing value"
RESERVED = (
    "row",
    "prediction",
    "confidence",
    "rank",
    "neighbor",
    "neighbor_id",
    "distance",
    "status",
)


@dataclass(frozen=True)
class Predicted:
    """For the answered rows. `values` are codes of classes, or numbers."""

    values: np.ndarray
    confidence: np.ndarray | None = None
    shares: np.ndarray | None = None


def predict_block(matches: Matches, k: int, weights: str, classes: int, proba: bool) -> Predicted:
    """With no `classes` it is a regression."""
    targets = matches.columns["targets"].reshape(-1, k)
    shares = neighbor_weights(matches.neighbors.distances.reshape(-1, k), weights)
    if not classes:
        return Predicted(weighted_mean(targets, shares))
    winners, confidence, _ = vote(targets, shares)
    return Predicted(winners, confidence, class_shares(targets, shares, classes) if proba else None)


def prediction_columns(
    predicted: Predicted, classes: np.ndarray, label_type: str
) -> dict[str, pa.Array]:
    if predicted.confidence is None:
        return {"prediction": pa.array(predicted.values, pa.float64())}
    columns = {
        "prediction": typed(classes, label_type).take(predicted.values),
        "confidence": pa.array(predicted.confidence),
    }
    if predicted.shares is not None:
        columns |= {
            f"proba_{name}": pa.array(shares)
            for name, shares in zip(classes, predicted.shares.T, strict=True)
        }
    return columns


def neighbor_columns(matches: Matches, id_type: str | None) -> dict[str, pa.Array]:
    found = matches.neighbors
    columns = {"rank": pa.array(found.ranks), "neighbor": pa.array(found.numbers)}
    if id_type is not None:
        columns["neighbor_id"] = typed(matches.columns["ids"], id_type)
    return columns | {"distance": pa.array(found.distances)}


def spread(
    columns: dict[str, pa.Array], kept: np.ndarray, lines: np.ndarray, with_status: bool
) -> tuple[pa.Table, np.ndarray]:
    """Give each row that could not be answered one empty line, in its place.

    `lines` counts the lines of each answered row. Also returns the row of every line.
    """
    counts = np.ones(len(kept), np.int64)
    counts[kept] = lines
    owners, table = np.repeat(np.arange(len(kept)), counts), pa.table(columns)
    answered = kept[owners]
    if not answered.all():
        table = table.take(pa.array(np.cumsum(answered) - 1, mask=~answered))
    if with_status:
        table = table.append_column(
            "status", pa.array([UNANSWERED, "ok"]).take(answered.view(np.int8))
        )
    return table, owners


def with_row_and_id(
    table: pa.Table, rows: np.ndarray, id_name: str | None, ids: pa.Array | None
) -> pa.Table:
    table = table.add_column(0, "row", pa.array(rows))
    if ids is None or id_name is None:
        return table
    return table.add_column(1, id_column(id_name), ids)


def id_column(name: str) -> str:
    return f"input_{name}" if name in RESERVED else name


def typed(text: np.ndarray, value_type: str) -> pa.Array:
    """Labels and ids are stored as text, and leave in the type that they came in."""
    values = pa.array(text.astype(object), pa.string(), mask=text == "")
    return values.cast(pa.type_for_alias(value_type))


def with_shared_id_type(schema: Schema, dataset: Dataset) -> Schema:
    """Where the training files' ids differ in type, only text holds them all."""
    id_type: Any = dataset.as_one_input("").sources[0].id_type
    return replace(schema, id_type=id_type or "string")
