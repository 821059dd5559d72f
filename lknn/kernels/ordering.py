"""This module puts rows in kd-tree order, and refines the tree's cells by k-means."""

import numpy as np

from lknn.kernels.jit import inlined, kernel
from lknn.kernels.kdtree import MAX_DEPTH
from lknn.kernels.pairwise import squared_gap
from lknn.kernels.routing import nearest_centroid, roundable_columns
from lknn.kernels.simd import prefetch_row
from lknn.threads import chunks, map_in_threads

_AXIS_SAMPLE = 48
_LLOYD_SAMPLES = (24, 24, 32, 48, 64, 128)  # the rows for each cell that each step looks at
_LEAST_SAMPLE = 8192
_SUMMED_ROWS = _SPLIT_ROWS = 1 << 15


def split_into_cells(points: np.ndarray, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a kd-tree order of the points, and the starts of `cells` equal subtrees in it."""
    return _subtrees(points, np.arange(len(points)), cells)


def _subtrees(points: np.ndarray, order: np.ndarray, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Put the points that `order` lists in a kd-tree's order, in place, and add its starts."""
    starts = np.arange(cells + 1) * len(order) // cells
    _split(
        points, order, starts, np.array([[0, cells]]), 1, np.empty(len(order)), *_scratch(points)
    )
    return order, starts


def order_within_cells(
    points: np.ndarray, order: np.ndarray, cell_starts: np.ndarray, leaf: int
) -> None:
    """Continue the kd-tree inside each cell down to `leaf` rows, changing `order` in place."""
    places, keys = np.arange(len(points) + 1), np.empty(len(order))

    def halve(starts: np.ndarray, smallest: int) -> None:
        spans = np.column_stack([starts[:-1], starts[1:]])
        map_in_threads(
            lambda some: _split(
                points, order, places, spans[some], smallest, keys, *_scratch(points)
            ),
            chunks(len(spans), _SPLIT_ROWS * len(spans) // len(order)),
        )

    # One large cell is first halved a level at a time, until the threads have enough to share.
    is_whole = len(cell_starts) == 2
    while is_whole and (largest := int(np.diff(cell_starts).max())) > _SPLIT_ROWS:
        halve(cell_starts, (largest + 1) // 2)
        cell_starts = np.union1d(cell_starts, (cell_starts[:-1] + cell_starts[1:]) // 2)
    halve(cell_starts, leaf)


def cluster(
    points: np.ndarray, cells: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Find cells by k-means, starting from a kd-tree's. Return the points' order and cell starts.

    Lloyd's steps look at growing samples, since the early ones need only a rough direction. Cells
    that end up empty are dropped. A cell's points are in order of their distance from its centroid,
    so that a distant query needs to scan only its last ones.
    """
    shuffled = rng.permutation(len(points))
    for step, rows_per_cell in enumerate(_LLOYD_SAMPLES):
        size = max(cells * rows_per_cell, _LEAST_SAMPLE)
        sample, shuffled = np.sort(shuffled[:size]), np.roll(shuffled, -size)
        if step == 0:
            members, starts = _subtrees(points, sample.copy(), cells)
            centroids, spreads = cell_moments(points, members, starts)
        columns = roundable_columns(centroids, np.diff(starts), spreads)
        members, starts = _group(nearest_centroid(points, centroids, columns, sample), cells)
        means, spreads = cell_moments(points, sample[members], starts)
        centroids = np.where(np.diff(starts)[:, None] > 0, means, centroids)
    columns = roundable_columns(centroids, np.diff(starts), spreads)
    cell_of, squares = nearest_centroid(points, centroids, columns), np.empty(len(points))
    _measure_squares(points, centroids, cell_of, squares)
    # Positive floats sort as their bits do, and their leading 16 are precise enough here.
    outwards = np.argsort(
        np.minimum(squares, 6e4).astype(np.float16).view(np.uint16), kind="stable"
    )
    order, starts = _group(cell_of[outwards], cells)
    return outwards[order], np.unique(starts)


def cell_moments(
    points: np.ndarray, order: np.ndarray, cell_starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's mean, and its points' mean squared distance from that, as float32.

    An empty cell gets zeros.
    """
    sizes = np.maximum(np.diff(cell_starts), 1)
    sums, squares = np.zeros((2, len(sizes), points.shape[1]))
    map_in_threads(
        lambda some: _sum_cells(
            points, order, cell_starts[some.start :], sums[some], squares[some]
        ),
        chunks(len(sizes), _SUMMED_ROWS * len(sizes) // max(len(order), 1) + 1),
    )
    means = sums / sizes[:, None]
    spreads = np.maximum(squares.sum(axis=1) / sizes - (means**2).sum(axis=1), 0)
    return means.astype(np.float32), spreads.astype(np.float32)


def permute_rows(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return `values[order]`, in the memory of `values` if that is writable and C-ordered."""
    rows = (values := np.require(values, None, ["C", "W"])).view(np.uint8)
    _permute(rows, order.copy(), np.empty(rows.shape[1], np.uint8))
    return values


def _group(cell_of: np.ndarray, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the order that sorts rows by cell, and each cell's start in it."""
    # NumPy sorts 16-bit keys in linear time.
    order = np.argsort(cell_of.astype(np.min_scalar_type(cells)), kind="stable")
    return order, np.r_[0, np.cumsum(np.bincount(cell_of, minlength=cells))]


def _scratch(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Allocate the `moments` and the `stack` of `_split`."""
    return np.empty((2, points.shape[1])), np.empty((MAX_DEPTH, 2), np.int64)


@kernel
def _sum_cells(
    points: np.ndarray, order: np.ndarray, starts: np.ndarray, sums: np.ndarray, squares: np.ndarray
) -> None:
    for cell in range(len(sums)):
        for at in range(starts[cell], starts[cell + 1]):
            row = order[at]
            prefetch_row(points, order[min(at + 4, len(order) - 1)])
            for column in range(points.shape[1]):
                value = np.float64(points[row, column])
                sums[cell, column] += value
                squares[cell, column] += value * value


@kernel
def _measure_squares(
    points: np.ndarray, centroids: np.ndarray, cell_of: np.ndarray, squares: np.ndarray
) -> None:
    for row in range(len(points)):
        squares[row] = squared_gap(points, row, centroids, cell_of[row], row, 0)


@kernel
def _permute(rows: np.ndarray, order: np.ndarray, held: np.ndarray) -> None:
    """Follow each cycle of `order`, and mark a row as done by making it its own source."""
    for first in range(len(order)):
        _copy(rows[first], held)
        at, source = first, order[first]
        while source != first:
            prefetch_row(rows, order[order[source]])
            _copy(rows[source], rows[at])
            order[at] = at
            at, source = source, order[source]
        _copy(held, rows[at])
        order[at] = at


@inlined
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for at in range(len(source)):
        target[at] = source[at]


@kernel
def _split(
    points: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    spans: np.ndarray,
    smallest: int,
    keys: np.ndarray,
    moments: np.ndarray,
    stack: np.ndarray,
) -> None:
    """Halve each span along its widest axis until none has more than `smallest` parts.

    A span is a range of parts, and part i is `order[starts[i]:starts[i + 1]]`.
    """
    for span in range(len(spans)):
        stack[0, 0], stack[0, 1], depth = spans[span, 0], spans[span, 1], 1
        while depth:
            depth -= 1
            first, last = stack[depth, 0], stack[depth, 1]
            if last - first <= smallest:
                continue
            middle, start, stop = (first + last) // 2, starts[first], starts[last]
            axis = _widest_axis(points, order, start, stop, moments)
            for at in range(start, stop):
                keys[at] = points[order[at], axis]
            _select(keys, order, start, stop, starts[middle])
            stack[depth, 1], stack[depth + 1, 0], stack[depth + 1, 1] = middle, middle, last
            depth += 2


@inlined
def _widest_axis(
    points: np.ndarray, order: np.ndarray, start: int, stop: int, moments: np.ndarray
) -> int:
    """Find the axis of largest variance in a sample, or in all the rows if the sample is flat."""
    axis, stride = 0, max(1, (stop - start) // _AXIS_SAMPLE)
    while True:
        moments[:] = 0
        count, base = 0, order[start]
        for at in range(start, stop, stride):
            count += 1
            for column in range(points.shape[1]):
                gap = np.float64(points[order[at], column]) - points[base, column]
                moments[0, column] += gap
                moments[1, column] += gap * gap
        widest = 0.0
        for column in range(points.shape[1]):
            spread = moments[1, column] - moments[0, column] * (moments[0, column] / count)
            if spread > widest:
                axis, widest = column, spread
        if widest > 0 or stride == 1:
            return axis
        stride = 1


@inlined
def _select(keys: np.ndarray, order: np.ndarray, start: int, stop: int, wanted: int) -> None:
    """Partition `keys[start:stop]`, and `order` with it, round position `wanted`.

    This is quickselect. Equal keys go by their entries in `order`, so copies are halved too.
    """
    low, high, state = start, stop - 1, np.uint64(stop)
    while low < high:
        # The pivot is pseudo-random, so that sorted input cannot make this quadratic.
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        chosen = low + np.int64(state >> np.uint64(33)) % (high - low + 1)
        pivot, pivot_row, front = keys[chosen], order[chosen], np.uint64(low)
        keys[chosen], order[chosen] = keys[high], order[high]
        for at in range(low, high):
            # Every key is swapped, since a branch on whether it is lower would be mispredicted.
            key, row = keys[np.uint64(at)], order[np.uint64(at)]
            keys[np.uint64(at)], order[np.uint64(at)] = keys[front], order[front]
            keys[front], order[front] = key, row
            front += np.uint64((key < pivot) | ((key == pivot) & (row < pivot_row)))
        keys[high], order[high] = keys[front], order[front]
        keys[front], order[front] = pivot, pivot_row
        middle = int(np.int64(front))
        low = middle + 1 if middle <= wanted else low
        high = middle - 1 if middle >= wanted else high
