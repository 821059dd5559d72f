"""This module holds the trained network as arrays, and routes with it. It needs no torch.

    hidden = ReLU layers over a query's projection
    gates  = linear([projection, hidden])     one sigmoid for each group of partitions
    code   = linear([projection, hidden])
    scores = linear(code)                     one for each cell

A cell's sigmoid takes its score, less the log-sum-exp of its group's scores, plus the log of its
group's gate. It estimates the share of the query's neighbours that lie in the cell. Only groups
whose gates reach the threshold are scored, so routing stays cheap as an index grows. A query's home
group is the one whose gate is highest.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lknn.kernels.dense import Layer
from lknn.kernels.parts import Route
from lknn.kernels.routing import POINT_LEVELS, Head, add_visits, choose, rounded
from lknn.kernels.simd import LANES
from lknn.threads import chunks

_CHUNK = 1024  # queries whose hidden layers stay in cache
_GIVE_UP = 1e3  # a threshold lowered by this much becomes no threshold
_CLOSED = -1e4  # added to the score of a cell that has no eligible row
Logits = float | np.ndarray


class Choice(NamedTuple):
    """This is one group's route, with the cell to scan first for each of its queries.

    `best` counts from the group's first cell. It is None where no cell is to come first.
    """

    route: Route
    best: np.ndarray | None


def network_inputs(points: np.ndarray) -> np.ndarray:
    """Shrink far points towards the origin, and append a column with each point's factor.

    Without this, a few outliers take most of the gradient. The column also lets a linear layer
    shrink a cell's bias along with the point, which keeps the cells' order.
    """
    lengths = np.einsum("ij,ij->i", points, points) / points.shape[1]
    inputs = np.empty((len(points), points.shape[1] + 1), np.float32)
    inputs[:, -1] = (np.float32(2) / (1 + lengths)) ** np.float32(0.5)
    np.multiply(points, inputs[:, -1:].copy(), out=inputs[:, :-1])
    return inputs


@dataclass(frozen=True)
class Router:
    """A router chooses the cells that each query probes, from the query's projected point."""

    hidden: tuple[Layer, ...]
    code: Layer | None  # None, with no hidden layers either, where the inputs are the code
    gates: Layer | None  # None for a single group
    cell_weights: np.ndarray  # (cells, code width)
    cell_biases: np.ndarray
    cell_sizes: np.ndarray
    group_starts: np.ndarray  # each group's first cell, then the number of cells
    rounded_columns: int = 0  # of the code and the cells' weights, which are multiplied as bytes

    def route(
        self, points: np.ndarray, threshold: Logits, at_least: int, cells: range | None = None
    ) -> Iterator[Choice]:
        """Yield a route for each visited group that holds any of `cells`.

        `threshold` is one logit, or one for each query. If `at_least` is positive, each query also
        visits the best cell of its home group, and its threshold is lowered until its cells hold
        that many rows.
        """
        codes, gates = self._encode(points)
        for group, which, wanted in self._open_groups(gates, threshold, at_least, cells):
            first = int(self.group_starts[group])
            limits = np.broadcast_to(threshold, len(points))[which] - gates[which, group]
            yield _route_group(codes, which, first, self._heads[group], limits, wanted)

    def visitors(
        self, points: np.ndarray, threshold: Logits, at_least: int, edges: np.ndarray
    ) -> np.ndarray:
        """Mark the queries that visit any cell between each two `edges`, as (ranges, queries)."""
        masks = np.zeros((len(edges) - 1, len(points)), bool)
        for (first, which, visits, _), _ in self.route(points, threshold, at_least):
            own = np.clip(edges - first, 0, len(visits))
            runs = np.flatnonzero(np.diff(own))
            bits = _as_bits(np.bitwise_or.reduceat(visits, own[runs]))
            masks[np.ix_(runs, which)] |= bits[:, : len(which)]
        return masks

    def _open_groups(
        self, gates: np.ndarray, threshold: Logits, at_least: int, cells: range | None
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each group, the queries that enter it, and how many rows each must visit there."""
        homes = gates.argmax(axis=1)
        group_rows = self.group_rows
        everywhere = group_rows[homes] < at_least
        for group, (first, last) in enumerate(self._groups()):
            if cells is None or (first < cells.stop and last > cells.start):
                at_home = (homes == group) | everywhere
                if len(which := np.flatnonzero(at_home | (gates[:, group] >= threshold))):
                    yield group, which, at_home[which] * min(at_least, group_rows[group])

    def needed(self, points: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return the highest threshold at which query i still visits `cells[i, j]`."""
        codes, gates = self._encode(points)
        homes, needed = gates.argmax(axis=1), np.empty(cells.shape, np.float32)
        as_scored = rounded(codes, self.rounded_columns, POINT_LEVELS)
        for group, (first, last) in enumerate(self._groups()):
            query_ids, ranks = np.nonzero((cells >= first) & (cells < last))
            which, turns = np.unique(query_ids, return_inverse=True)
            head, own = self._heads[group], cells[query_ids, ranks] - first
            _, best, _, normalisers = choose(codes, which, head, np.inf)
            logits = _products(as_scored, query_ids, self.cell_weights[first:last], own)
            logits += head.ranking_biases[own] - normalisers[turns]
            at_home = homes[query_ids] == group
            logits = np.where(at_home, logits, np.minimum(logits, 0)) + gates[query_ids, group]
            needed[query_ids, ranks] = np.where(at_home & (own == best[turns]), np.inf, logits)
        return needed

    def home_groups(self, points: np.ndarray) -> np.ndarray:
        """Return the group whose gate is highest for each query."""
        return self._encode(points)[1].argmax(axis=1) if self.gates else np.zeros(len(points), int)

    def best_cells(self, points: np.ndarray) -> np.ndarray:
        """Return the cell that each query visits at every threshold."""
        codes, gates = self._encode(points)
        homes, best = gates.argmax(axis=1), np.empty(len(points), np.int64)
        for group in np.unique(homes):
            which = np.flatnonzero(homes == group)
            best[which] = (
                self.group_starts[group] + choose(codes, which, self._heads[group], None).best
            )
        return best

    def favouring(self, eligible: np.ndarray) -> "Router":
        """Return a router for a filter that leaves each cell so many `eligible` rows.

        A cell's share of a query's neighbours is in proportion to the share of its rows that count.
        """
        shares = np.log(np.maximum(eligible, 1) / self.cell_sizes)
        biases = self.cell_biases + np.where(eligible > 0, shares, _CLOSED).astype(np.float32)
        return replace(self, cell_biases=biases)

    @property
    def cells(self) -> int:
        return len(self.cell_sizes)

    def count_work(
        self, points: np.ndarray, threshold: float, at_least: int
    ) -> tuple[float, float]:
        """Return the mean number of rows, and of cells, that a query visits."""
        rows = cells = 0
        for route, _ in self.route(points, threshold, at_least):
            visitors = np.bitwise_count(route.visits).sum(axis=1, dtype=np.int64)
            rows += visitors @ self.cell_sizes[route.first_cell :][: len(visitors)]
            cells += visitors.sum()
        return float(rows / len(points)), float(cells / len(points))

    @property
    def group_rows(self) -> np.ndarray:
        return np.add.reduceat(self.cell_sizes, self.group_starts[:-1])

    @functools.cached_property
    def handicaps(self) -> np.ndarray:
        """Give the log of each cell's relative size, which is taken off its logit.

        A large cell costs more to visit, so cells are ranked by their share over their size.
        """
        return np.log(self.cell_sizes / self.cell_sizes.mean()).astype(np.float32)

    @property
    def multiplications(self) -> int:
        """Count the multiplications that it takes to route a query that enters one group.

        One of bytes counts as a third of one of floats.
        """
        layers = filter(None, [*self.hidden, self.code, self.gates])
        cells, width = self.cell_weights.shape
        head = cells * (width - 2 * self.rounded_columns // 3) // (len(self.group_starts) - 1)
        return head + sum(layer.weights.size for layer in layers)

    def _encode(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's code, and the logarithms of its gates."""
        gates = np.zeros((len(points), len(self.group_starts) - 1), np.float32)
        if self.code is None:
            return network_inputs(points), gates
        codes = np.empty((len(points), len(self.code.biases)), np.float32)
        for start in range(0, len(points), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            hidden = inputs = network_inputs(points[chunk])
            for layer in self.hidden:
                hidden = np.maximum(layer(hidden), 0)
            features = np.hstack([inputs, hidden])
            codes[chunk] = self.code(features)
            if self.gates:
                gates[chunk] = -np.logaddexp(0, -self.gates(features))
        return codes, gates

    def _groups(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(self.group_starts.tolist()))

    @functools.cached_property
    def _heads(self) -> list[Head]:
        """Give each group's cells in the form that the kernel reads."""
        others = self.cell_biases, self.cell_biases - self.handicaps, self.cell_sizes
        return [
            Head.of(self.cell_weights[own], self.rounded_columns, *(a[own] for a in others))
            for own in itertools.starmap(slice, self._groups())
        ]


def _as_bits(visits: np.ndarray) -> np.ndarray:
    """Unpack a route's visits into a mask with a column for each query, and for any spare lane."""
    bits = np.unpackbits(visits.astype("<u4")[..., None].view(np.uint8), 2, LANES, "little")
    return bits.reshape(len(visits), visits.shape[1] * LANES).view(bool)


def _products(
    codes: np.ndarray, query_ids: np.ndarray, weights: np.ndarray, cells: np.ndarray
) -> np.ndarray:
    """Multiply each code `query_ids[i]` with the weights of `cells[i]`."""
    products = np.empty(len(cells), np.float32)
    for some in chunks(len(cells), _CHUNK):
        products[some] = np.einsum("ij,ij->i", codes[query_ids[some]], weights[cells[some]])
    return products


def _route_group(
    codes: np.ndarray,
    which: np.ndarray,
    first: int,
    head: Head,
    limits: np.ndarray,
    wanted: np.ndarray,
) -> Choice:
    """Choose one group's cells for the queries `which`. The group starts at cell `first`.

    Each query's limit is lowered, in place, until its cells hold the rows `wanted` for it.
    """
    visits, best, covered, _ = choose(codes, which, head, limits)
    short = np.flatnonzero(np.maximum(covered, head.sizes[best]) < wanted)
    lowered, step = short, 0.5
    while len(short):
        limits[short] = np.minimum(limits[short], 0) - step if step < _GIVE_UP else -np.inf
        covered = choose(codes, which[short], head, limits[short]).covered
        short, step = short[(covered < wanted[short]) & (step < _GIVE_UP)], step * 1.5
    for start in range(0, len(lowered), _CHUNK):
        some = lowered[start : start + _CHUNK]
        cells, turns = np.nonzero(_as_bits(choose(codes, which[some], head, limits[some]).visits))
        add_visits(visits, some[turns], cells)
    at_home = np.flatnonzero(wanted)
    add_visits(visits, at_home, best[at_home])
    return Choice(Route(first, which, visits), best)


def to_logit(threshold: float) -> float:
    """Turn a threshold from 0 to 1 into a logit. The ends give infinities."""
    if threshold in (0, 1):
        return math.inf if threshold else -math.inf
    return math.log(threshold / (1 - threshold))


def to_threshold(logit: float) -> float:
    return math.exp(-np.logaddexp(0, -logit))
