"""Decision regions show what each k would predict over a plane, under the training rows."""

import functools
import math
from typing import Any

import numpy as np

from lknn.reports.axes import Axis, number_ticks
from lknn.reports.plot import INK, Plot, gradient, rgb

# Greys are left out, since their tints would pass for the white of a tied vote.
CLASS_COLORS = [
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#bcbd22"),
    *("#17becf", "#393b79", "#637939", "#8c6d31", "#843c39", "#7b4173", "#6b6ecf", "#b5cf6b"),
    *("#e7ba52", "#d6616b", "#ce6dbd", "#1b9e77", "#e7298a", "#e6ab02", "#d95f02", "#377eb8"),
    *("#4daf4a", "#984ea3"),
]
TARGET_COLORS = [  # the viridis scale
    *("#440154", "#472d7b", "#3b528b", "#2c728e", "#21918c"),
    *("#28ae80", "#5ec962", "#addc30", "#fde725"),
]


def target_range(regions: dict[str, Any]) -> tuple[float, float]:
    """Return one range of colour values for the rows and all the maps, so that they compare."""
    grids = [np.ravel(region_map["values"]) for region_map in regions["maps"]]
    values = np.concatenate([regions["points"]["value"], *grids]).astype(float)
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    # The means of a constant differ by their rounding, which must not become a pattern.
    return low, low if math.isclose(low, high, rel_tol=1e-12) else high


def decision_regions(regions: dict[str, Any], region_map: dict[str, Any]) -> str:
    """Draw one k's predictions as a background, with the training rows as dots."""
    points = regions["points"]
    predicted, known = np.array(region_map["values"], float), np.array(points["value"], float)
    if regions["classes"] is None:
        low, high = target_range(regions)
        image, dots = (
            gradient(TARGET_COLORS, np.nan_to_num(values - low) / (high - low or math.inf))
            for values in (predicted, known)
        )
        opacity = np.where(np.isnan(predicted), 0, 0.8)
    else:
        image, dots = (
            rgb(CLASS_COLORS)[values.astype(int) % len(CLASS_COLORS)]
            for values in (predicted, known)
        )
        opacity = np.where(predicted < 0, 0, 0.42)

    ticks, extent = functools.partial(number_ticks, most=4), regions["extent"]
    x, y = (Axis.around("", ends, ticks, margin=0) for ends in (extent[:2], extent[2:]))
    # Three maps share a row, so each is shown reduced and needs larger labels.
    plot = Plot(x, y, 288, grid=False, font_size=12)
    plot.image((255 - (255 - image) * opacity[..., None])[::-1])
    colors = [f"#{color.tobytes().hex()}" for color in dots.round().astype(np.uint8)]
    outline = f'stroke="{INK}" stroke-width=".3"'
    plot.dots(points["x"], points["y"], 2.3 if len(colors) <= 500 else 1.5, colors, outline)
    return plot.data_uri()
