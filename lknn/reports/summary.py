"""These functions turn tallies into the figures of report.json, which docs/reports.md lists."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lknn.reports.tally import FileTally, Tally

# One row in a hundred is far by definition; a file is flagged well clear of that.
_FAR_SHARE, _FAR_ROWS = 0.2, 3


@dataclass(frozen=True)
class FileRecall:
    """This is a recall measured on `sample` queries, with its 95% interval.

    The defaults describe an exact search.
    """

    target: float | None
    measured: float = 1.0
    low: float = 1.0
    high: float = 1.0
    sample: int = 0


@dataclass(frozen=True)
class Recall(FileRecall):
    """This is a whole job's recall, with the audit's other findings."""

    nearest_found: float = 1.0
    prediction_differs: float | None = None
    widened: bool = False


def file_figures(
    source: str, result: str | None, error: str | None, tally: FileTally, task: str
) -> dict[str, Any]:
    """Return one input file's entry in the report."""
    return {
        "input": source,
        "output": None if error else result,
        "error": error,
        **row_figures(tally, task),
        "recall": None,
        "far_share": _share(tally.far, tally.rows),
        "far": tally.far >= _FAR_ROWS and tally.far >= _FAR_SHARE * tally.rows,
    }


def row_figures(tally: FileTally, task: str) -> dict[str, Any]:
    """Return the counts of rows, with the accuracy or the RMSE if any row was labelled."""
    figures: dict[str, Any] = {
        name: getattr(tally, name) for name in ("rows", "unanswered", "imputed", "labelled")
    }
    if tally.labelled and task == "classification":
        figures["accuracy"] = (tally.labelled - tally.loss) / tally.labelled
    elif tally.labelled:
        figures["rmse"] = math.sqrt(tally.loss / tally.labelled)
    return figures


def class_figures(tally: Tally, trained: Sequence[str]) -> dict[str, Any]:
    """Return a classifier's scores for each class, its confidences and its confusion matrix.

    Classes follow the order of `trained`, and labels that were never trained on come last.
    """
    predicted, judged, support, right = (collections.Counter[str]() for _ in range(4))
    for true, guess, count in tally.pairs:
        predicted[guess] += count
        if true is not None:
            judged[guess] += count
            support[true] += count
            right[true] += count * (true == guess)
    labels = [label for label in trained if predicted[label] or support[label]]
    labels += sorted(support.keys() - set(labels))
    classes = [
        {
            "label": label,
            "predicted": predicted[label],
            "support": support[label],
            "precision": _share(right[label], judged[label]),
            "recall": _share(right[label], support[label]),
            "f1": _share(2 * right[label], judged[label] + support[label]),
        }
        for label in labels
    ]
    figures: dict[str, Any] = {"classes": classes, "confidence": list(tally.confidence)}
    if support:
        at = {label: position for position, label in enumerate(labels)}
        figures["balanced_accuracy"] = sum(right[c] / support[c] for c in support) / len(support)
        figures["confusion"] = sorted([at[t], at[g], n] for t, g, n in tally.pairs if t is not None)
    return figures


def number_figures(tally: Tally, total: FileTally) -> dict[str, Any]:
    """Return a regressor's sample of predictions, with its MAE and R2 if there were targets."""
    figures: dict[str, Any] = {
        "sample": {
            "predicted": [predicted for _, predicted, _ in tally.sample],
            "true": [true for _, _, true in tally.sample],
        }
    }
    if (errors := tally.errors).count:
        figures["mae"] = errors.absolute / errors.count
        figures["r2"] = 1 - total.loss / errors.squares if errors.squares else None
    return figures


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
