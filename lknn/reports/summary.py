"""These functions turn tallies into the figures of report.json, which docs/reports.md lists."""

import collections
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lknn.reports.shares import ShareCounts
from lknn.reports.tally import FileTally, Reliability, Tally

# One row in a hundred is far by definition; a file is flagged well clear of that.
_FAR_SHARE, _FAR_ROWS = 0.2, 3
_CURVES, _CURVE_POINTS = 6, 200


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
        "far_share": _share(tally.far, tally.searched),
        "far": tally.far >= _FAR_ROWS and tally.far >= _FAR_SHARE * tally.searched,
    }


def row_figures(tally: FileTally, task: str) -> dict[str, Any]:
    """Return the counts of rows, with the accuracy or the RMSE if any row was labelled."""
    figures: dict[str, Any] = {
        name: getattr(tally, name) for name in ("rows", "unanswered", "imputed", "labelled")
    }
    if tally.searched > tally.rows:
        figures |= {"unsure": tally.unsure, "too_far": tally.too_far}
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
    classes: list[dict[str, Any]] = [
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
    figures["coverage"] = _coverage(tally.coverage)
    if support:
        at = {label: position for position, label in enumerate(labels)}
        figures["balanced_accuracy"] = sum(right[c] / support[c] for c in support) / len(support)
        figures["confusion"] = sorted([at[t], at[g], n] for t, g, n in tally.pairs if t is not None)
        figures["f1_macro"] = statistics.fmean(c["f1"] for c in classes if c["f1"] is not None)
        figures["log_loss"] = tally.shares.log_loss
        figures["calibration"] = _calibration(tally.calibration)
        figures["mistakes"] = [example.facts for example in tally.examples.get("mistakes", [])]
        figures |= _ranking_figures(tally.shares, trained, {c["label"]: c for c in classes})
    return figures


def _ranking_figures(
    shares: ShareCounts, trained: Sequence[str], entries: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    """Add ROC AUC and average precision to each class's entry, and return their means and curves.

    Of two classes, the rarer stands for both: it is the one that is being looked for.
    """
    ranked = shares.rankings()
    for code, area, precision in zip(ranked.classes.tolist(), *ranked[2:4], strict=True):
        entries[trained[code]] |= {"roc_auc": float(area), "average_precision": float(precision)}
    shown = np.argsort(ranked.support, kind="stable")[: 1 if len(trained) == 2 else None]
    if not len(shown):
        return {"roc_auc": None, "average_precision": None, "curves": []}
    curves = []
    for at in shown[np.argsort(ranked.average_precision[shown], kind="stable")[:_CURVES]]:
        found, mistaken = (counts[ranked.owners == at][::-1] for counts in ranked[-2:])
        # Points are spread evenly along the ROC curve, which keeps its corners.
        length = found / found[-1] + mistaken / mistaken[-1]
        some = np.unique(length.searchsorted(np.linspace(0, 2, _CURVE_POINTS)))
        some = some[(found + mistaken)[some] > 0]
        curves.append(
            {
                "label": trained[ranked.classes[at]],
                "recall": (found[some] / found[-1]).tolist(),
                "false_positive_rate": (mistaken[some] / mistaken[-1]).tolist(),
                "precision": (found[some] / (found + mistaken)[some]).tolist(),
            }
        )
    area, precision = (float(scores[shown].mean()) for scores in ranked[2:4])
    return {"roc_auc": area, "average_precision": precision, "curves": curves}


def _calibration(counts: Reliability) -> dict[str, list[float]]:
    """Give the rows, the mean confidence and the accuracy of each tenth that has any rows."""
    tenths = counts.bins.reshape(3, 10, -1).sum(axis=2)
    rows, right, confidence = tenths[:, tenths[0] > 0]
    return {
        "rows": rows.astype(int).tolist(),
        "confidence": (confidence / rows).tolist(),
        "accuracy": (right / rows).tolist(),
    }


def _coverage(counts: Reliability) -> dict[str, list[float]] | None:
    """Give the accuracy of the surest rows, for each share of the labelled rows."""
    rows, right, _ = np.cumsum(counts.bins[:, counts.bins[0] > 0][:, ::-1], axis=1)
    if not len(rows):
        return None
    return {"answered": (rows / rows[-1]).tolist(), "accuracy": (right / rows).tolist()}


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
