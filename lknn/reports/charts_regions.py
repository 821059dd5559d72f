"""Decision regions show what each k would predict over a plane, under the training rows."""

import math
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Normalize, to_hex, to_rgba_array
from matplotlib.ticker import MaxNLocator

from lknn.reports.charts import data_uri, new_axes

# Greys are left out, since their tints would pass for the white of a tied vote.
CLASS_COLORS = [
    to_hex(colormaps[name](position))
    for name, positions in (
        ("tab10", (0, 1, 2, 3, 4, 5, 6, 8, 9)),
        ("tab20b", (0, 4, 8, 12, 16, 2, 6, 10, 14, 18)),
        ("Dark2", (0, 3, 5, 1)),
        ("Set1", (1, 2, 3)),
    )
    for position in positions
]
TARGET_COLORS = [to_hex(color) for color in colormaps["viridis"](np.linspace(0, 1, 9))]
REGION_OPACITY = 0.42


def target_range(regions: dict[str, Any]) -> tuple[float, float]:
    """Return one range of colour values for the rows and all the maps, so that they compare."""
    grids = [np.ravel(region_map["values"]) for region_map in regions["maps"]]
    values = np.concatenate([regions["points"]["value"], *grids]).astype(float)
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    # The means of a constant differ by their rounding, which must not become a pattern.
    return low, low if math.isclose(low, high, rel_tol=1e-12) else high


def whole_ticks(low: float, high: float) -> tuple[list[float], list[str]]:
    """Return ticks from `low` to `high`, and labels that need no offset or multiplier."""
    positions = np.array(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(low, high))
    decimals = 2 - math.floor(math.log10(positions[1] - positions[0]))
    ticks = [round(tick, decimals) + 0.0 for tick in positions.tolist() if low <= tick <= high]
    plain = [np.format_float_positional(tick, trim="-") for tick in ticks]
    powers = [np.format_float_scientific(tick, trim="-", exp_digits=1) for tick in ticks]
    return ticks, min(plain, powers, key=lambda labels: max(7, *map(len, labels), 0))


def decision_regions(regions: dict[str, Any], region_map: dict[str, Any]) -> str:
    """Draw one k's predictions as a background, with the training rows as dots."""
    points = regions["points"]
    if regions["classes"] is None:
        scale = Normalize(*target_range(regions))
        image = colormaps["viridis"](scale(np.array(region_map["values"], float)))
        point_colors = colormaps["viridis"](scale(np.array(points["value"], float)))
        image[..., 3] *= 0.8
    else:
        palette = to_rgba_array(CLASS_COLORS)
        votes = np.array(region_map["values"], int)
        image = palette[votes % len(palette)]
        image[..., 3] = np.where(votes < 0, 0, REGION_OPACITY)
        point_colors = palette[np.array(points["value"], int) % len(palette)]

    axes = new_axes(height=4.0, grid=False)
    axes.tick_params(labelsize=12)  # Three maps share a row, so each is shown reduced.
    extent = regions["extent"]
    axes.set_xticks(*whole_ticks(*extent[:2]))
    axes.set_yticks(*whole_ticks(*extent[2:]))
    axes.imshow(image, extent=extent, origin="lower", aspect="auto", interpolation="none")
    axes.scatter(
        points["x"],
        points["y"],
        s=22 if len(points["x"]) <= 500 else 9,
        c=point_colors,
        edgecolors="#1d2733",
        linewidths=0.3,
        rasterized=True,
    )
    axes.set(xlim=extent[:2], ylim=extent[2:])
    return data_uri(axes)
