"""Decision regions of a sample of the rows, on a plane, for the tuning report."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lknn.core.metrics import make_metric
from lknn.core.moments import Scatter, principal_axes
from lknn.core.votes import neighbor_weights, vote, weighted_mean
from lknn.formats import Schema
from lknn.index.memory import Index, sample
from lknn.index.shard import Search
from lknn.runtime.job import Job
from lknn.store.dataset import load_vocabulary
from lknn.store.groups import read_ranges
from lknn.store.layout import Layout, load_model

_POINTS = 2000
_GRID = 96


def draw_regions(
    job: Job, layout: Layout, schema: Schema, ks: Sequence[int], weights: str
) -> dict[str, Any] | None:
    """None where the rows have fewer than two dimensions."""
    if load_model(layout.model).sketch.width < 2:
        return None
    samples = job.run(_sample, [(layout, at) for at in range(len(layout.partitions))])
    values, targets = map(np.concatenate, zip(*samples, strict=True))
    return job.run(_regions, [(layout, schema, values, targets, tuple(ks), weights)])[0]


def _sample(folder: str, layout: Layout, partition: int) -> tuple[np.ndarray, np.ndarray]:
    whole, model = layout.ranges[partition], load_model(layout.model)
    arrays = read_ranges([whole], ("values", "targets"))
    some = sample(np.random.default_rng(0), whole.stop, max(_POINTS * whole.stop // layout.rows, 1))
    values = arrays["values"][some]
    return values if _has_two_features(layout) else model.sketch.points(
        model.metric, values
    ), arrays["targets"][some]


def _has_two_features(layout: Layout) -> bool:
    model = load_model(layout.model)
    untouched = model.transform.matrix is None and not model.transform.category_counts
    return untouched and model.sketch.row_width == 2 and not model.metric.is_packed


def _regions(
    folder: str,
    layout: Layout,
    schema: Schema,
    points: np.ndarray,
    targets: np.ndarray,
    ks: Sequence[int],
    weights: str,
) -> dict[str, Any]:
    model, shift, stretch = load_model(layout.model), np.zeros(2), np.ones(2)
    if _has_two_features(layout):
        metric, transform = model.metric, model.transform
        axes = [column.name for column in schema.columns] or ["column 0", "column 1"]
        if transform.shift is not None and transform.divisor is not None:
            shift, stretch = (
                transform.shift,
                np.where(np.isinf(transform.divisor), 1, transform.divisor),
            )
    else:
        scatter, metric = Scatter.of(points), make_metric("euclidean")
        points = (points - scatter.mean) @ principal_axes(scatter.covariance)[1][:, :2]
        axes = ["first principal component", "second principal component"]
    low, high = points.min(axis=0), points.max(axis=0)
    margin = np.where(high > low, 0.05 * (high - low), 1)
    low, high = low - margin, high + margin
    steps = (np.arange(_GRID) + 0.5) / _GRID
    grid = low + np.dstack(np.meshgrid(steps, steps)).reshape(-1, 2) * (high - low)

    ks = sorted({min(k, len(points)) for k in ks})
    index = Index.build(points.astype(np.float64), metric, ks[-1])
    found = index.search(grid, Search("scan", ks[-1]))
    maps = []
    for k in ks:
        near = targets[found.numbers.reshape(len(grid), -1)[:, :k]]
        shares = neighbor_weights(found.distances.reshape(len(grid), -1)[:, :k], weights)
        if schema.label is None:
            values = weighted_mean(near, shares)
        else:
            winners, _, tied = vote(near, shares)
            values = np.where(tied, -1, winners)
        maps.append({"k": k, "values": values.reshape(_GRID, _GRID).tolist()})
    x, y = (points * stretch + shift).T.tolist()
    return {
        "axes": axes,
        "extent": (np.array([low, high]) * stretch + shift).T.ravel().tolist(),
        "classes": schema.label and load_vocabulary(layout.vocabulary).classes.tolist(),
        "points": {"x": x, "y": y, "value": targets.tolist()},
        "maps": maps,
    }
