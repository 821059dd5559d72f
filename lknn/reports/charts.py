"""These functions draw the report's line and scatter charts, and return each as a data URI.

No chart holds users' text. Labels, column names and legends are HTML beside the image, where the
browser has fonts for every script and nothing reads `$x$` as mathematics.
"""

import math
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import numpy as np

from lknn.reports.axes import Axis, count_ticks, percent_ticks, time_ticks
from lknn.reports.plot import ORANGE, Plot

_MOST_RUNS = 2000
_BINS = 31
_TALL = 260

Curve = dict[str, list[float]]


def recall_curve(curve: Curve, threshold: float | None, measured: float | None) -> str:
    axis = share_axis("Recall", [*curve["recall"], *([] if measured is None else [measured])])
    return _against_threshold(curve["threshold"], curve["recall"], threshold, measured, axis)


def work_curve(curve: Curve, threshold: float | None, rows: float | None) -> str:
    axis = Axis.from_zero("Rows scanned", [*curve["scanned"], rows or 0])
    return _against_threshold(curve["threshold"], curve["scanned"], threshold, rows, axis)


def share_axis(label: str, shares: Sequence[float]) -> Axis:
    """Make an axis of percentages round some shares, with no tick under 0 or over 100."""

    def ticks(low: float, high: float) -> tuple[list[float], list[str]]:
        return percent_ticks(max(low, 0), min(high, 1))

    return Axis.around(label, shares, ticks)


def _against_threshold(
    thresholds: Sequence[float],
    values: Sequence[float],
    chosen: float | None,
    measured: float | None,
    y: Axis,
) -> str:
    """Plot values against the threshold's logarithm, marking the chosen one and its measurement."""
    # Zero has no logarithm, so it stands a decade or more below the smallest threshold.
    smallest = min((value for value in (*thresholds, chosen) if value), default=1.0)
    zero = math.floor(math.log10(smallest)) - 1
    first = zero if 0 in (*thresholds, chosen) else zero + 1
    powers = range(first, 1, -first // 6 + 1)
    labels = ["0" if power == zero else f"{10.0**power:g}" for power in powers]
    plot = Plot(Axis.around("Threshold", [first, 0], lambda *_: ([*map(float, powers)], labels)), y)
    plot.line([math.log10(value) if value else zero for value in thresholds], values)
    if chosen is not None:
        plot.dashed_upright(exponent := math.log10(chosen) if chosen else zero)
        if measured is not None:
            plot.dots([exponent], [measured], 3.3, ORANGE)
    return plot.data_uri()


def over_time(runs: Sequence[dict[str, Any]], key: str, ylabel: str) -> str:
    """Plot the figure `key` for the latest runs that have it, marking each new index version."""
    runs = [run for run in runs if run.get(key) is not None][-_MOST_RUNS:]
    times = np.array([datetime.fromisoformat(run["created"]).timestamp() for run in runs])
    values = [run[key]["measured"] if key == "recall" else run[key] for run in runs]
    x = Axis.around("Time (UTC)", [times.min() - 60, times.max() + 60], time_ticks)
    # A point's worth of room keeps a steady share from looking like a swinging one.
    roomy = max(min(values) - 0.01, 0), min(max(values) + 0.01, 1)
    plot = Plot(x, Axis.around(ylabel, values) if key == "rmse" else share_axis(ylabel, roomy))
    versions = np.array([run["index_version"] for run in runs])
    for time in times[1:][versions[1:] != versions[:-1]][-50:]:
        plot.dashed_upright(time)
    plot.line(times, values, width=1.2)
    plot.dots(times, values, 1.8)
    return plot.data_uri()


def predicted_against_true(pairs: Sequence[tuple[float, float]]) -> str:
    predicted, true = np.array(pairs).T
    ends = np.min(pairs), np.max(pairs)
    plot = Plot(Axis.around("True", ends), Axis.around("Predicted", ends), _TALL)
    plot.dots(true, predicted, 1.6, style='fill-opacity=".4"')
    plot.line(ends, ends, ORANGE, 1)
    return plot.data_uri()


def error_histogram(pairs: Sequence[tuple[float, float]]) -> str:
    return histogram([predicted - true for predicted, true in pairs], "Predicted minus true", _TALL)


def histogram(values: Sequence[float], xlabel: str, height: int = 216) -> str:
    counts, edges = np.histogram(values, bin_edges(values))
    plot = Plot(Axis.around(xlabel, edges), Axis.from_zero("Sampled rows", counts), height)
    plot.bars(edges, counts)
    return plot.data_uri()


def bin_edges(values: Sequence[float]) -> np.ndarray:
    """Return histogram edges that span a whole number of the smallest step between values.

    Values such as mean ratings come in steps, and other bins would show false gaps and peaks.
    """
    ordered = np.sort(values)
    low, high, gaps = ordered[0], ordered[-1], np.diff(ordered)
    # Smaller gaps than these are only rounding errors.
    gaps = gaps[gaps > max((high - low) * 1e-9, -low * 4e-15, high * 4e-15)]
    step = gaps.min() if len(gaps) else max(abs(low) * 0.2, 1)
    width = step * math.ceil((high - low + step) / step / _BINS)
    return low - step / 2 + width * np.arange((high - low + step / 2) // width + 2)


def confidence_histogram(counts: Sequence[int]) -> str:
    plot = Plot(Axis("Confidence", 0, 1, percent_ticks), Axis.from_zero("Rows", counts))
    plot.bars(np.linspace(0, 1, len(counts) + 1), counts)
    return plot.data_uri()


def pca_variance(shares: Sequence[float]) -> str:
    components, kept = np.arange(len(shares) + 1), np.cumsum([0, *shares])
    x = Axis.around("Components", components, count_ticks)
    plot = Plot(x, Axis("Variance kept", 0, 1.03, percent_ticks))
    plot.line(components, kept)
    if len(shares) <= 30:
        plot.dots(components, kept, 2.2)
    return plot.data_uri()
