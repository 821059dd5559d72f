"""The regions stage predicts on a grid over a plane, for the tuning report's picture.

Where the index compares two number columns, the plane is its own space and it answers for the grid.
Otherwise a stand-in does: a sample of the rows, on their first two principal components.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lknn.index.memory import Index
from lknn.index.queries import QueryBatch, RangeQueries, SearchParams
from lknn.index.ranges import Range
from lknn.index.sampling import disjoint_samples
from lknn.index.searcher import IndexView, SearchedBlock, SearchTask
from lknn.io import Schema
from lknn.metrics import make_metric
from lknn.outputs.predictions import Prediction
from lknn.preprocessing.moments import Scatter, principal_axes
from lknn.search.cluster import JobSearcher
from lknn.store.dataset import load_vocabulary
from lknn.tasks import Task

_POINTS = 2000
_GRID = 96


def draw_regions(
    searcher: JobSearcher, schema: Schema, ks: Sequence[int], prediction: Prediction
) -> dict[str, Any] | None:
    """Return the report's `regions`, or None if the rows have fewer than two dimensions."""
    encoder, layout, shift, stretch = searcher.encoder, searcher.layout, np.zeros(2), np.ones(2)
    if encoder.projection.width < 2:
        return None
    samples = searcher.run([Task(_sample, whole, layout.rows) for whole in layout.ranges])
    points, targets = map(np.concatenate, zip(*samples, strict=True))
    if projected := not _has_two_features(searcher):
        scatter = Scatter.of(points)
        points = (points - scatter.mean) @ principal_axes(scatter.covariance)[1][:, :2]
        axes = ["first principal component", "second principal component"]
        ks = sorted({min(k, len(points)) for k in ks})
        blocks = searcher.run([Task(_ask_stand_in, points, targets, ks, prediction)])
    else:
        axes = [column.name for column in schema.columns] or ["column 0", "column 1"]
        for at, offset in schema.offsets:
            axes[at] += f" {-offset:+}"
        transform, ks = encoder.transform, sorted(set(ks))
        if transform.shift is not None and transform.divisor is not None:
            shift = transform.shift
            stretch = np.where(np.isinf(transform.divisor), 1, transform.divisor)
        grid = RangeQueries(tuple(searcher.run([Task(_store_grid, points)])))
        params = searcher.exact(ks[-1], len(grid))
        task = SearchTask(grid, params, Task(_maps, ks, prediction), prediction.payload)
        blocks = searcher.search(task)
    x, y = (points * stretch + shift).T.tolist()
    return {
        "axes": axes,
        "projected": projected,
        "extent": (_corners(points) * stretch + shift).T.ravel().tolist(),
        "classes": schema.label and load_vocabulary(layout.vocabulary).classes.tolist(),
        "points": {"x": x, "y": y, "value": targets.tolist()},
        "maps": [
            {"k": k, "values": values.reshape(_GRID, _GRID).tolist()}
            for k, values in zip(ks, np.hstack(blocks), strict=True)
        ],
    }


def _sample(index: IndexView, whole: Range, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the points and targets of one partition's share of the sample."""
    arrays = index.read([whole], ("values", "targets"))
    (some,) = disjoint_samples(whole.stop, [max(_POINTS * whole.stop // rows, 1)], 0)
    values = arrays["values"][some]
    points = values if _has_two_features(index) else index.encoder.project(values)
    return points.astype(np.float64), arrays["targets"][some]


def _has_two_features(index: IndexView) -> bool:
    encoder = index.encoder
    untouched = not encoder.transform.mixes_columns and not encoder.transform.category_counts
    return untouched and encoder.projection.row_width == 2 and not encoder.metric.is_packed


def _corners(points: np.ndarray) -> np.ndarray:
    low, high = points.min(axis=0), points.max(axis=0)
    margin = np.where(high > low, 0.05 * (high - low), 1)
    return np.array([low - margin, high + margin])


def _grid(points: np.ndarray) -> np.ndarray:
    (low, high), steps = _corners(points), (np.arange(_GRID) + 0.5) / _GRID
    return low + np.dstack(np.meshgrid(steps, steps)).reshape(-1, 2) * (high - low)


def _ask_stand_in(
    _: IndexView, points: np.ndarray, targets: np.ndarray, ks: list[int], prediction: Prediction
) -> np.ndarray:
    """Index the points in memory, and predict on the grid from them."""
    stand_in = Index.build(points, make_metric("euclidean"), payload={"targets": targets})
    searcher, prediction = stand_in.searcher(), replace(prediction, row_weights=None)
    grid, finish = searcher.keep(QueryBatch(_grid(points))), Task(_maps, ks, prediction)
    return searcher.search(SearchTask(grid, SearchParams("scan", ks[-1]), finish, ("targets",)))[0]


def _store_grid(index: IndexView, points: np.ndarray) -> Range:
    return index.write({"values": index.encoder.metric.encode_queries(_grid(points))})


def _maps(block: SearchedBlock, ks: list[int], prediction: Prediction) -> np.ndarray:
    """Return each k's predictions, from the neighbours at the largest. A tied vote gives -1."""
    ballots, each = prediction.ballots(block), (replace(prediction, k=k) for k in ks)
    return np.array([own.predict(*own.weighed(ballots), tie=-1) for own in each])
