"""These functions draw the report's line and scatter charts, and return each as a data URI.

No chart holds users' text. Labels, column names and legends are HTML beside the image, where the
browser has fonts for every script and nothing reads `$x$` as mathematics.
"""

import base64
import io
import math
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

INK, MUTED, RULE, BLUE, ORANGE = "#1d2733", "#5b6776", "#e3e7ec", "#2563a8", "#c2570c"
_MOST_RUNS = 2000
_WIDTH = 4.6  # inches
_BINS = 31
LINE_COLORS = (BLUE, "#2f8f5b", "#8a55b0", "#b8961a", "#1a9cb0", "#c04c7c", "#7b5a45", MUTED)

Curve = dict[str, list[float]]


def new_axes(xlabel: str = "", ylabel: str = "", height: float = 3.0, grid: bool = True) -> Axes:
    """Make a figure in the report's style, and return its axes.

    The margins are fixed, since a layout engine would draw each figure twice.
    """
    bottom = 0.5 if xlabel else 0.28
    inner_height = height - bottom - 0.2
    axes = Figure(figsize=(_WIDTH, height)).add_axes((0, bottom / height, 1, inner_height / height))
    axes.spines[:].set_color("#c5ccd5")
    axes.spines[["top", "right"]].set_visible(not grid)
    axes.tick_params(length=0, pad=5, labelsize=9, labelcolor=MUTED)
    axes.set_axisbelow(True)
    if grid:
        axes.grid(color=RULE, linewidth=0.7)
    for axis, label in ((axes.xaxis, xlabel), (axes.yaxis, ylabel)):
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axis.set_label_text(label, fontsize=9.5, color=INK)
    # Fixing these positions spares matplotlib from measuring every tick label.
    axes.xaxis.set_label_coords(0.5, -0.3 / inner_height)
    axes.set_title("", y=1)
    return axes


def _fit_left_margin(axes: Axes) -> None:
    """Size the left margin from the length of the longest tick label."""
    axis, box = axes.yaxis, axes.get_position()
    labels = axis.get_major_formatter().format_ticks(list(axis.get_majorticklocs()))
    digit_inches = 0.0092 * axis.get_tick_params()["labelsize"]
    ticks = max(max(map(len, labels), default=0) * digit_inches + 0.16, 0.6)
    left = ticks + (0.18 if axis.get_label_text() else 0)
    inner_width = _WIDTH - left - 0.28
    axes.set_position((left / _WIDTH, box.y0, inner_width / _WIDTH, box.height))
    axis.set_label_coords(-ticks / inner_width, 0.5)


def data_uri(axes: Axes) -> str:
    """Return the figure as SVG for an <img>, which keeps its ids and styles to itself."""
    _fit_left_margin(axes)
    svg = io.BytesIO()
    axes.figure.canvas.print_figure(
        svg, format="svg", dpi=150, facecolor="white", metadata={"Date": None}
    )
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def recall_curve(curve: Curve, threshold: float | None, measured: float | None) -> str:
    axes = _against_threshold(curve["threshold"], curve["recall"], threshold, measured, "Recall")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return data_uri(axes)


def work_curve(curve: Curve, threshold: float | None, rows: float | None) -> str:
    axes = _against_threshold(curve["threshold"], curve["scanned"], threshold, rows, "Rows scanned")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(FuncFormatter(_short_count))
    return data_uri(axes)


def _against_threshold(
    thresholds: Sequence[float],
    values: Sequence[float],
    chosen: float | None,
    measured: float | None,
    ylabel: str,
) -> Axes:
    """Plot values against the router's threshold, marking the chosen one and what it measured.

    The exponents go on a linear axis, since a log axis builds hundreds of ticks and loads mathtext.
    """
    # Zero has no logarithm, so it stands a decade or more below the smallest threshold.
    smallest = min((value for value in (*thresholds, chosen) if value), default=1.0)
    zero = math.floor(math.log10(smallest)) - 1
    exponents = [math.log10(value) if value else zero for value in thresholds]
    axes = new_axes("Threshold", ylabel)
    axes.plot(exponents, values, color=BLUE, linewidth=1.8)
    if chosen is not None:
        exponent = math.log10(chosen) if chosen else zero
        axes.axvline(exponent, color=ORANGE, linewidth=0.9, linestyle="--")
        if measured is not None:
            axes.plot(exponent, measured, "o", color=ORANGE)
    first = zero if 0 in (*thresholds, chosen) else zero + 1
    powers = range(first, 1, -first // 6 + 1)
    axes.set_xticks(powers, ["0" if power == zero else f"{10.0**power:g}" for power in powers])
    return axes


def _short_count(count: float, _position: int) -> str:
    for unit, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= unit:
            return f"{count / unit:g}{suffix}"
    return f"{count:g}"


def over_time(runs: Sequence[dict[str, Any]], key: str, ylabel: str) -> str:
    """Plot the figure `key` for the latest runs that have it, marking each new index version."""
    runs = [run for run in runs if run.get(key) is not None][-_MOST_RUNS:]
    times = date2num([datetime.fromisoformat(run["created"]) for run in runs])
    values = [run[key]["measured"] if key == "recall" else run[key] for run in runs]
    axes = new_axes("Time (UTC)", ylabel)
    axes.plot(times, values, ".-", color=BLUE, linewidth=1.2)
    versions = np.array([run["index_version"] for run in runs])
    for time in times[1:][versions[1:] != versions[:-1]][-50:]:
        axes.axvline(time, color=ORANGE, linewidth=0.9, linestyle="--")
    margin = max(np.ptp(times) / 20, 1 / 1440)
    axes.set_xlim(times[0] - margin, times[-1] + margin)
    axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, show_offset=False))
    if key != "rmse":
        axes.set_ylim(
            max(min(values) - 0.01 - np.ptp(values) / 10, -0.002), min(max(values) + 0.01, 1.002)
        )
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return data_uri(axes)


def predicted_against_true(pairs: Sequence[tuple[float, float]]) -> str:
    predicted, true = np.array(pairs).T
    axes = new_axes("True", "Predicted", height=3.6)
    axes.plot(true, predicted, "o", color=BLUE, alpha=0.4, ms=3.2, mew=0, rasterized=True)
    ends = np.min(pairs), np.max(pairs)
    axes.plot(ends, ends, color=ORANGE, linewidth=1)
    return data_uri(axes)


def error_histogram(pairs: Sequence[tuple[float, float]]) -> str:
    return histogram([predicted - true for predicted, true in pairs], "Predicted minus true", 3.6)


def histogram(values: Sequence[float], xlabel: str, height: float = 3.0) -> str:
    counts, edges = np.histogram(values, bin_edges(values))
    axes = new_axes(xlabel, "Sampled rows", height)
    axes.stairs(counts, edges, fill=True, color=BLUE, alpha=0.85)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return data_uri(axes)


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
    axes = new_axes("Confidence", "Rows")
    axes.stairs(counts, np.linspace(0, 1, len(counts) + 1), fill=True, color=BLUE, alpha=0.85)
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(_short_count))
    return data_uri(axes)


def pca_variance(shares: Sequence[float]) -> str:
    axes = new_axes("Components", "Variance kept")
    axes.plot(np.cumsum([0, *shares]), color=BLUE, marker="o" if len(shares) <= 30 else "", ms=3.5)
    axes.set_ylim(0, 1.03)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return data_uri(axes)


def score_lines(ranked: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Group ranked candidates into a line for each metric and weighting, while colours last."""
    lines: dict[str, list[dict[str, Any]]] = {}
    for candidate in ranked:
        lines.setdefault(f"{candidate['metric']}, {candidate['weights']}", []).append(candidate)
    return [
        {"name": name, "color": color, "candidates": sorted(members, key=lambda one: one["k"])}
        for (name, members), color in zip(lines.items(), LINE_COLORS, strict=False)
    ]


def score_against_k(lines: Sequence[dict[str, Any]], best: dict[str, Any], scoring: str) -> str:
    """Plot each line's scores against k, with a band of spread around the best line."""
    axes = new_axes("k", "Accuracy" if scoring == "accuracy" else "RMSE", height=3.3)
    tried = sorted({candidate["k"] for line in lines for candidate in line["candidates"]})
    place: Callable[[Any], Any] = np.log if tried[-1] > 20 * tried[0] else np.asarray
    for line in reversed(lines):
        k, score, spread = np.array(
            [(one["k"], one["score"], one["spread"] or 0) for one in line["candidates"]], float
        ).T
        axes.plot(place(k), score, color=line["color"], marker="o", ms=3, linewidth=1.4)
        if line is lines[0]:
            axes.fill_between(place(k), score - spread, score + spread, fc=BLUE, alpha=0.12)
    axes.plot(place(best["k"]), best["score"], "o", ms=11, mfc="none", mec=ORANGE, mew=1.8)

    ticks = [best["k"]]
    gap = (place(tried[-1]) - place(tried[0])) / 10
    for candidate_k in tried:
        if all(abs(place(candidate_k) - place(tick)) > gap for tick in ticks):
            ticks.append(candidate_k)
    axes.set_xticks(place(ticks), [str(tick) for tick in ticks])
    if scoring == "accuracy":
        low, high = axes.get_ylim()
        axes.set_ylim(low, min(high, 1 + (high - low) / 20))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return data_uri(axes)
