"""This module averages the experiment's runs, and shows them as a table and as plots."""

import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import astuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lknn.experiment.runs import THRESHOLDS, Measured, Run

Means = dict[tuple[int, int], Measured]  # by the number of rows and of dimensions


def average(results: Sequence[tuple[Run, Measured]]) -> Means:
    """Average the repeats of each combination of rows and dimensions."""
    means = {}
    for key in sorted({(run.rows, run.width) for run, _ in results}):
        repeats = [astuple(measured) for run, measured in results if (run.rows, run.width) == key]
        means[key] = Measured(
            *(np.mean(part, axis=0).tolist() for part in zip(*repeats, strict=True))
        )
    return means


def markdown_table(means: Means) -> str:
    lines = [
        "| n | d | Threshold | Accuracy | Candidates | Model, µs | cKDTree, µs | Full scan, µs "
        "| Cell-level index, µs (accuracy) |",
        "|---" * 9 + "|",
    ]
    for ((rows, width), m), at in itertools.product(means.items(), range(len(THRESHOLDS))):
        lines.append(
            f"| {rows:,} | {width} | {THRESHOLDS[at]} | {m.accuracy[at]:.2%} "
            f"| {m.candidates[at]:.1f} "
            f"| {m.times[at]:.1f} | {m.ckdtree:.1f} | {m.scan:.1f} "
            f"| {m.cells:.1f} ({m.cell_accuracy:.1%}) |"
        )
    return "\n".join(lines) + "\n"


def draw_plots(means: Means) -> Iterator[bytes]:
    """Yield PNGs of accuracy against d, time against the threshold, and time against d."""
    sizes = sorted({rows for rows, _ in means})
    for draw in (_accuracy, _time, _beside_the_tree):
        figure = Figure((4.6 * len(sizes), 3.4), layout="constrained")
        for axes, size in zip(figure.subplots(1, len(sizes), squeeze=False)[0], sizes, strict=True):
            draw(axes, {width: m for (rows, width), m in means.items() if rows == size})
            axes.set_title(f"n = {size:,}")
            axes.grid(alpha=0.3)
            axes.legend(frameon=False, fontsize="small")
        figure.savefig(image := io.BytesIO(), format="png", dpi=100)
        yield image.getvalue()


def _accuracy(axes: Axes, by_width: dict[int, Measured]) -> None:
    for at, threshold in enumerate(THRESHOLDS):
        shares = [100 * m.accuracy[at] for m in by_width.values()]
        axes.plot(list(by_width), shares, "o-", label=f"threshold {threshold}")
    axes.set(xlabel="d", ylabel="accuracy, %", xticks=list(by_width))


def _time(axes: Axes, by_width: dict[int, Measured]) -> None:
    for width, measured in by_width.items():
        axes.plot(THRESHOLDS, measured.times, "o-", label=f"d = {width}")
    axes.set(xlabel="threshold", ylabel="µs a query", xticks=THRESHOLDS, ylim=(0, None))


def _beside_the_tree(axes: Axes, by_width: dict[int, Measured]) -> None:
    widths, results = list(by_width), by_width.values()
    axes.plot(widths, [m.ckdtree for m in results], "o-", label="cKDTree")
    axes.plot(
        widths, [m.times[1] for m in results], "o-", label=f"paper's model at {THRESHOLDS[1]}"
    )
    axes.plot(widths, [m.scan for m in results], "o-", label="lknn's full scan")
    axes.plot(widths, [m.cells for m in results], "o-", label="lknn's cell-level index")
    axes.set(xlabel="d", ylabel="µs a query", xticks=widths, yscale="log")
