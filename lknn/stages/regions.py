"""Decision regions on a plane, for the tuning report.

Where the index compares two number columns, the plane is its own space, and it answers for it.
Otherwise a stand-in does: a sample of the rows, on their first two principal components.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lknn.core.metrics import make_metric
from lknn.core.moments import Scatter, principal_axes
from lknn.core.votes import neighbor_weights, vote, weighted_mean
from lknn.formats import Schema
from lknn.index.memory import Index, sample
from lknn.index.shard import Search
from lknn.runtime.job import Job
from lknn.stages.errands import Errand, Matches
from lknn.stages.queries import Queries, StoredQueries
from lknn.stages.searching import exact_search, in_blocks, run_errands
from lknn.store.dataset import load_vocabulary
from lknn.store.groups import Range, read_ranges, write_group
from lknn.store.layout import Layout, load_model

_POINTS = 2000
_GRID = 96


@dataclass(frozen=True)
class _Voting:
    ks: list[int]  # ascending
    weights: str

    def maps(self, targets: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Each k's predictions, from the neighbours at the largest. A tied vote gives -1."""
        targets, distances = (found.reshape(-1, self.ks[-1]) for found in (targets, distances))
        maps = []
        for k in self.ks:
            shares = neighbor_weights(distances[:, :k], self.weights)
            if targets.dtype.kind == "f":
                maps.append(weighted_mean(targets[:, :k], shares))
            else:
                winners, _, tied = vote(targets[:, :k], shares)
                maps.append(np.where(tied, -1, winners))
        return np.array(maps)


def draw_regions(
    job: Job, layout: Layout, schema: Schema, ks: Sequence[int], weights: str
) -> dict[str, Any] | None:
    """None where the rows have fewer than two dimensions."""
    model, shift, stretch = load_model(layout.model), np.zeros(2), np.ones(2)
    if model.sketch.width < 2:
        return None
    samples = job.run(_sample, [(layout, at) for at in range(len(layout.partitions))])
    points, targets = map(np.concatenate, zip(*samples, strict=True))
    if projected := not _has_two_features(layout):
        scatter = Scatter.of(points)
        points = (points - scatter.mean) @ principal_axes(scatter.covariance)[1][:, :2]
        axes = ["first principal component", "second principal component"]
        voting = _Voting(sorted({min(k, len(points)) for k in ks}), weights)
        (maps,) = job.run(_ask_stand_in, [(points, targets, voting)])
    else:
        axes = [column.name for column in schema.columns] or ["column 0", "column 1"]
        for at, offset in schema.offsets:
            axes[at] += f" {-offset:+}"
        transform, voting = model.transform, _Voting(sorted(set(ks)), weights)
        if transform.shift is not None and transform.divisor is not None:
            shift = transform.shift
            stretch = np.where(np.isinf(transform.divisor), 1, transform.divisor)
        maps = _ask_index(job, layout, points, voting)
    x, y = (points * stretch + shift).T.tolist()
    return {
        "axes": axes,
        "projected": projected,
        "extent": (_corners(points) * stretch + shift).T.ravel().tolist(),
        "classes": schema.label and load_vocabulary(layout.vocabulary).classes.tolist(),
        "points": {"x": x, "y": y, "value": targets.tolist()},
        "maps": [
            {"k": k, "values": values.reshape(_GRID, _GRID).tolist()}
            for k, values in zip(voting.ks, maps, strict=True)
        ],
    }


def _sample(folder: str, layout: Layout, partition: int) -> tuple[np.ndarray, np.ndarray]:
    whole, model = layout.ranges[partition], load_model(layout.model)
    arrays = read_ranges([whole], ("values", "targets"))
    some = sample(np.random.default_rng(0), whole.stop, max(_POINTS * whole.stop // layout.rows, 1))
    values = arrays["values"][some]
    points = values if _has_two_features(layout) else model.sketch.points(model.metric, values)
    return points.astype(np.float64), arrays["targets"][some]


def _has_two_features(layout: Layout) -> bool:
    model = load_model(layout.model)
    untouched = model.transform.matrix is None and not model.transform.category_counts
    return untouched and model.sketch.row_width == 2 and not model.metric.is_packed


def _corners(points: np.ndarray) -> np.ndarray:
    low, high = points.min(axis=0), points.max(axis=0)
    margin = np.where(high > low, 0.05 * (high - low), 1)
    return np.array([low - margin, high + margin])


def _grid(points: np.ndarray) -> np.ndarray:
    (low, high), steps = _corners(points), (np.arange(_GRID) + 0.5) / _GRID
    return low + np.dstack(np.meshgrid(steps, steps)).reshape(-1, 2) * (high - low)


def _ask_stand_in(
    folder: str, points: np.ndarray, targets: np.ndarray, voting: _Voting
) -> np.ndarray:
    index = Index.build(points, make_metric("euclidean"), voting.ks[-1])
    found = index.search(_grid(points), Search("scan", voting.ks[-1]))
    return voting.maps(targets[found.numbers], found.distances)


def _ask_index(job: Job, layout: Layout, points: np.ndarray, voting: _Voting) -> np.ndarray:
    grid = StoredQueries(tuple(job.run(_store_grid, [(layout, points)])))
    errand = Errand(grid, exact_search(job, layout, voting.ks[-1]), ("targets",), _map, (voting,))
    blocks = run_errands(job, layout, in_blocks(job, layout, errand))
    return np.hstack(blocks)


def _store_grid(folder: str, layout: Layout, points: np.ndarray) -> Range:
    write_group(folder, {"values": load_model(layout.model).metric.encode_queries(_grid(points))})
    return Range(folder, 0, _GRID**2)


def _map(folder: str, queries: Queries, matches: Matches, voting: _Voting) -> np.ndarray:
    return voting.maps(matches.columns["targets"], matches.neighbors.distances)
