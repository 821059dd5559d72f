"""These charts show how good a classifier's votes are, and how tuning's candidates compare."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lknn.reports.axes import Axis, percent_ticks
from lknn.reports.charts import Curve, share_axis
from lknn.reports.formatting import vote_in_words
from lknn.reports.plot import BLUE, MUTED, ORANGE, Plot
from lknn.reports.scores import SCORINGS

LINE_COLORS = (BLUE, "#2f8f5b", "#8a55b0", "#b8961a", "#1a9cb0", "#c04c7c", "#7b5a45", MUTED)


def _unit_square(x: str, y: str) -> Plot:
    return Plot(Axis(x, -0.02, 1.02, _percents), Axis(y, -0.02, 1.02, _percents), 238)


def _percents(low: float, high: float) -> tuple[list[float], list[str]]:
    return percent_ticks(0, 1)


def roc_curves(curves: Sequence[Curve]) -> str:
    plot = _unit_square("False positive rate", "Recall")
    plot.line([0, 1], [0, 1], ORANGE, 0.8)
    for curve, color in zip(curves, LINE_COLORS, strict=False):
        plot.line([0, *curve["false_positive_rate"]], [0, *curve["recall"]], color, 1.4)
    return plot.data_uri()


def precision_curves(curves: Sequence[Curve]) -> str:
    """Draw precision in steps, whose area is the average precision."""
    plot = _unit_square("Recall", "Precision")
    for curve, color in zip(curves, LINE_COLORS, strict=False):
        recalls = np.repeat([0, *curve["recall"]], 2)[1:-1]
        plot.line(recalls, np.repeat(curve["precision"], 2), color, 1.4)
    return plot.data_uri()


def calibration(bins: Curve) -> str:
    plot = _unit_square("Confidence", "Accuracy")
    plot.line([0, 1], [0, 1], ORANGE, 0.8)
    plot.line(bins["confidence"], bins["accuracy"], width=1.2)
    for confidence, accuracy, rows in zip(
        bins["confidence"], bins["accuracy"], bins["rows"], strict=True
    ):
        plot.dots([confidence], [accuracy], round(1.6 + 3 * (rows / max(bins["rows"])) ** 0.5, 1))
    return plot.data_uri()


def coverage(curve: Curve, answered: float | None, accuracy: float | None) -> str:
    """Plot accuracy against the share answered, and mark any point at which the job abstained."""
    shown = [*curve["accuracy"], 1, *([] if accuracy is None else [accuracy])]
    plot = Plot(Axis("Rows answered", 0, 1.02, _percents), share_axis("Accuracy", shown), 238)
    plot.line([0, *curve["answered"]], [curve["accuracy"][0], *curve["accuracy"]])
    if answered is not None and accuracy is not None:
        plot.dashed_upright(answered)
        plot.dots([answered], [accuracy], 3.3, ORANGE)
    return plot.data_uri()


def score_lines(ranked: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Group ranked candidates into a line for each metric and weighting, while colours last."""
    lines: dict[str, list[dict[str, Any]]] = {}
    for candidate in ranked:
        lines.setdefault(f"{candidate['metric']}, {vote_in_words(candidate)}", []).append(candidate)
    return [
        {"name": name, "color": color, "candidates": sorted(members, key=lambda one: one["k"])}
        for (name, members), color in zip(lines.items(), LINE_COLORS, strict=False)
    ]


def score_against_k(lines: Sequence[dict[str, Any]], best: dict[str, Any], scoring: str) -> str:
    """Plot each line's scores against k, with a band of spread around the best line."""
    tried = sorted({candidate["k"] for line in lines for candidate in line["candidates"]})
    place: Callable[[Any], Any] = np.log if tried[-1] > 20 * tried[0] else np.asarray
    ticks = [best["k"]]
    gap = (place(tried[-1]) - place(tried[0])) / 10
    for candidate_k in tried:
        if all(abs(place(candidate_k) - place(tick)) > gap for tick in ticks):
            ticks.append(candidate_k)
    x = Axis.around("k", place(tried), lambda *_: (place(ticks).tolist(), list(map(str, ticks))))

    curves = [
        np.array([(c["k"], c["score"], c["spread"] or 0) for c in line["candidates"]], float).T
        for line in lines
    ]
    k, score, spread = curves[0]
    band = np.r_[score - spread, (score + spread)[::-1]]
    shown = np.concatenate([band, *(curve[1] for curve in curves)]).tolist()
    title, _, is_share = SCORINGS[scoring]
    plot = Plot(x, (share_axis if is_share else Axis.around)(title, shown), 238)
    plot.area(place(np.r_[k, k[::-1]]), band, 0.12)
    for line, (k, score, _) in reversed(list(zip(lines, curves, strict=True))):
        plot.line(place(k), score, line["color"], 1.4)
        plot.dots(place(k), score, 2, line["color"])
    ring = f'stroke="{ORANGE}" stroke-width="1.8"'
    plot.dots(place([best["k"]]), [best["score"]], 5.5, "none", ring)
    return plot.data_uri()
