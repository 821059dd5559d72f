"""Samples of queries are drawn here, and kept in the scratch space for later tasks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lknn.index.probing import nearest_cells
from lknn.index.queries import Queries, RangeQueries, are_own_rows, slices
from lknn.index.ranges import Range
from lknn.index.searcher import IndexView, Searcher
from lknn.tasks import Task

_SLICE_VALUES = 1 << 23


def disjoint_samples(population: int, sizes: Sequence[int], *seed: int) -> list[np.ndarray]:
    """Draw samples of sorted positions, of which no two share any.

    If the population is too small for them all, the earlier samples are filled first.
    """
    drawn = np.random.default_rng(seed).choice(population, min(sum(sizes), population), False)
    return [np.sort(sample) for sample in np.split(drawn, np.cumsum(sizes)[:-1])]


def slice_size(index: IndexView) -> int:
    """Say how many queries a task takes if it only reads them."""
    projection = index.encoder.projection
    return max(_SLICE_VALUES // max(len(projection.origin), projection.row_width), 1)


def draw(
    searcher: Searcher,
    queries: Queries,
    samples: Sequence[np.ndarray],
    probes: Sequence[int | None] = (),
) -> list[RangeQueries]:
    """Store the queries at each sample's sorted positions, in one pass over the queries.

    Any that cannot be answered are left out. A sample with a count in `probes` also gets that many
    nearest cells for each of its queries.
    """
    size, probes, tasks = slice_size(searcher), probes or [None] * len(samples), []
    for start, some in slices(queries, size):
        inside = [s[slice(*np.searchsorted(s, [start, start + size]))] - start for s in samples]
        if any(map(len, inside)):
            tasks.append(Task(_draw_from_slice, some, inside, probes))
    drawn, own = searcher.run(tasks), are_own_rows(queries)
    return [
        RangeQueries(tuple(part[at] for part in drawn if part[at].stop), own, bool(count))
        for at, count in enumerate(probes)
    ]


def _draw_from_slice(
    index: IndexView, queries: Queries, samples: Sequence[np.ndarray], probes: Sequence[int | None]
) -> list[Range]:
    wanted, kept, ranges = np.unique(np.concatenate(samples)), queries.kept(), []
    batch = queries.load(index, wanted := wanted[kept[wanted]])
    for positions, count in zip(samples, probes, strict=True):
        chosen = batch[np.searchsorted(wanted, positions[kept[positions]])]
        if count and len(chosen):
            centroids, points = index.cell_shapes().centroids, index.encoder.project(chosen.values)
            chosen = replace(chosen, probes=nearest_cells(centroids, points, count))
        ranges.append(index.write(chosen.arrays))
    return ranges
