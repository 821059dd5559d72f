"""Searching a shard on the card, whatever the sizes of the shard and of the queries.

A query's answer stands once its k-th distance is under the floor of all that its shortlist left
out. One that falls short is tried with a longer shortlist. What is still open then, such as a tie
among thousands of rows, is left to the CPU's scan.
"""

import gc
import math
import threading
from collections.abc import Iterator
from concurrent.futures import wait
from dataclasses import dataclass, replace

import numpy as np
import torch

from lknn.core.metrics import COSINE, EUCLIDEAN, Rows
from lknn.core.nearest import CELLS_TRIED, NO_ROW, ROWS_COMPARED, TRUE_DISTANCES, no_work
from lknn.core.sketch import Sketch
from lknn.errors import LknnError
from lknn.gpu import lanes
from lknn.gpu.routing import CardRouter
from lknn.gpu.section import (
    SLAB,
    TILE,
    Section,
    Vectors,
    Visits,
    make_vectors,
    padded_width,
    row_bytes,
)
from lknn.gpu.shortlist import shortlist, within_slabs
from lknn.learned.router import Router

_RESIDENT_SHARE = 0.6  # of the card's free memory; a larger shard streams through half as much
_BLOCK_BYTES = 4 << 30
_MOST_QUERIES = 1 << 17
_USUAL_VISITS = 64
_SPARE_CANDIDATES = (8, 128, 2048)  # beyond k, at each try


@dataclass(frozen=True)
class Order:
    """What to search for. With neither a router nor probes, every row is scanned."""

    queries: np.ndarray
    k: int
    router: Router | None = None
    logits: np.ndarray | None = None  # each query's threshold, for the router
    probes: np.ndarray | None = None

    def only(self, which: np.ndarray | slice) -> "Order":
        probes = None if self.probes is None else self.probes[which]
        logits = None if self.logits is None else self.logits[which]
        return replace(self, queries=self.queries[which], logits=logits, probes=probes)


@dataclass(frozen=True)
class Answers:
    """(queries, k), nearest first, padded with NO_ROW; and each query's floor."""

    distances: np.ndarray
    numbers: np.ndarray
    places: np.ndarray
    floors: np.ndarray  # minus infinity where the route is too short for k rows

    @staticmethod
    def blank(count: int, k: int) -> "Answers":
        distances, numbers = np.empty((count, k)), np.empty((count, k), np.int64)
        return Answers(distances, numbers, np.empty_like(numbers), np.empty(count))

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.distances, self.numbers, self.places, self.floors

    def only(self, some: slice) -> "Answers":
        return Answers(*(array[some] for array in self.arrays))


class Scanner:
    def __init__(self, rows: Rows, sketch: Sketch | None, cells: range) -> None:
        """`cells` numbers the shard's cells among those of the whole index."""
        self._rows, self._sketch, self._cells = rows, sketch, cells
        self._cell_starts = lanes.upload(rows.cell_starts)
        lanes.finish()
        fitting = int(_RESIDENT_SHARE * lanes.free_bytes()) // row_bytes(rows)
        self.section_rows = len(rows.values) if fitting >= len(rows.values) else fitting // 2
        self.block_bytes = _BLOCK_BYTES
        self._resident: Section | None = None
        self._router: CardRouter | None = None
        self._lock = threading.Lock()

    def search(self, order: Order) -> tuple[Answers, np.ndarray, np.ndarray]:
        """The answers, the queries that are left to the CPU, and the work."""
        answers, work = self._try(order, _SPARE_CANDIDATES[0])
        for spare in _SPARE_CANDIDATES[1:]:
            which = np.flatnonzero(self._is_open(answers) & (answers.floors >= 0))
            if not len(which):
                break
            again = self._try(order.only(which), spare)[0]
            for array, better in zip(answers.arrays, again.arrays, strict=True):
                array[which] = better
        return answers, np.flatnonzero(self._is_open(answers)), work

    def _is_open(self, answers: Answers) -> np.ndarray:
        """As in `core.metrics.reach`, the small terms cover rounding in the true distance."""
        cutoffs = answers.distances[:, -1]
        reach = np.sqrt(2 * cutoffs + 1e-10) if self._rows.code == COSINE else cutoffs + 1e-158
        return (answers.floors <= reach * (1 + 1e-6)) & (answers.floors < np.inf)

    def _try(self, order: Order, spare: int) -> tuple[Answers, np.ndarray]:
        answers, keep = Answers.blank(len(order.queries), order.k), order.k * 9 // 8 + spare
        while True:
            try:
                works = [self._pass(part, order, keep, answers) for part in self._sections()]
                return answers, np.sum(works, axis=0)
            except torch.OutOfMemoryError:
                if self.section_rows <= SLAB:
                    raise LknnError(
                        "The GPU has too little free memory. Free some, or use --device cpu."
                    ) from None
            self.section_rows, self._resident = self.section_rows // 2, None
            # The failed try's tensors hang on to its futures, in cycles; one may still be loading.
            lanes.loading.submit(gc.collect).result()

    def _sections(self) -> Iterator[Section]:
        """The next is loaded while the caller searches this one."""
        count, step = len(self._rows.values), max(self.section_rows, SLAB)
        if step >= count:
            with self._lock:
                section = self._resident
                section = (
                    section or lanes.loading.submit(Section, self._rows, range(count)).result()
                )
                self._resident = section
            yield section
            return
        coming = lanes.loading.submit(Section, self._rows, range(step))
        for start in range(step, count, step):
            section = coming.result()
            coming = lanes.loading.submit(
                Section, self._rows, range(start, min(start + step, count))
            )
            yield section
            del section
        yield coming.result()

    def _pass(self, section: Section, order: Order, keep: int, answers: Answers) -> np.ndarray:
        count = len(order.queries)
        room = min(self.block_bytes, lanes.free_bytes() // (2 * lanes.SEARCHING_LANES))
        size = max(min(room // self._query_bytes(section, order, keep), _MOST_QUERIES), 1)
        size = max(-(-count // max(-(-count // size), 1)), 1)
        blocks = [slice(start, start + size) for start in range(0, count, size)]
        running = [
            lanes.searching.submit(self._halving, section, order.only(b), keep, answers.only(b))
            for b in blocks
        ]
        wait(running)  # so that none still writes after another has failed
        return np.sum([no_work(), *(block.result() for block in running)], axis=0)

    def _query_bytes(self, section: Section, order: Order, keep: int) -> int:
        width = order.queries.shape[1]
        visit = 2 * padded_width(width) + 4 * SLAB // TILE + 96
        visits, routing = -(-len(section.span) // SLAB), 0
        if order.router:
            visits, routing = _USUAL_VISITS, 10 * int(np.diff(order.router.group_starts).max())
        elif order.probes is not None:
            visits = order.probes.shape[1]
        return 24 * width + routing + visits * visit + keep * (visit + 8 * TILE)

    def _halving(self, section: Section, order: Order, keep: int, out: Answers) -> np.ndarray:
        count = len(order.queries)
        try:
            return self._block(section, order, keep, out)
        except torch.OutOfMemoryError:
            if count == 1:
                raise
        fitting = count // 2 * self._query_bytes(section, order, keep)
        self.block_bytes = min(self.block_bytes, fitting)
        halves = slice(count // 2), slice(count // 2, count)
        return np.add(*(self._halving(section, order.only(h), keep, out.only(h)) for h in halves))

    def _block(self, section: Section, order: Order, keep: int, out: Answers) -> np.ndarray:
        queries, work = make_vectors(lanes.upload(order.queries), self._rows.code), no_work()
        visits, floors = self._visits(queries, order)
        visits = within_slabs(visits, section)
        if section.span.start:
            *lists, earlier_floors = map(lanes.upload, out.arrays)
            floors = floors.minimum(earlier_floors)
        else:
            nobody = torch.full(out.numbers.shape, NO_ROW, device=lanes.DEVICE)
            lists = [floors.new_full(nobody.shape, math.inf), nobody, nobody]
        if len(visits.owners):
            found = shortlist(section, queries, visits, keep)
            lists = [torch.cat(pair, dim=1) for pair in zip(lists, found[:3], strict=True)]
            floors = floors.minimum(found.floors)
            work[CELLS_TRIED], work[TRUE_DISTANCES] = len(visits.owners), found.places.numel()
            work[ROWS_COMPARED] = int((visits.stops - visits.starts).sum())
        by_number = lists[1].argsort(dim=1)
        nearest = lists[0].gather(1, by_number).argsort(dim=1, stable=True)[:, : order.k]
        results = [*(part.gather(1, by_number.gather(1, nearest)) for part in lists), floors]
        for array, result in zip(out.arrays, results, strict=True):
            torch.from_numpy(array).copy_(result)
        return work

    def _visits(self, queries: Vectors, order: Order) -> tuple[Visits, torch.Tensor]:
        """To the shard's rows; and the floors that the route leaves."""
        everyone = torch.arange(len(queries.values), device=lanes.DEVICE)
        floors = torch.full_like(queries.factors, math.inf)
        if order.router and order.logits is not None:
            route, logits = (
                self._card_router(order.router).route,
                lanes.upload(order.logits).float(),
            )
            owners, cells, short = route(queries, logits, order.k, self._cells)
            floors.masked_fill_(short, -math.inf)
        elif order.probes is not None:
            owners = everyone.repeat_interleave(order.probes.shape[1])
            cells = lanes.upload(order.probes).flatten().long()
        else:
            edges = (torch.full_like(everyone, edge) for edge in (0, len(self._rows.values)))
            return Visits(everyone, *edges), floors
        # A cell of another shard becomes a visit to no rows.
        cells = cells - self._cells.start
        edges = (self._cell_starts[(cells + n).clamp(0, len(self._cells))] for n in (0, 1))
        return Visits(owners, *edges), floors

    def _card_router(self, router: Router) -> CardRouter:
        assert self._sketch is not None
        with self._lock:
            if self._router is None or self._router.source is not router:
                self._router = CardRouter(router, self._sketch)
            return self._router


def rehearse() -> None:
    """Raises if the kernels cannot be compiled here, or if rows do not find themselves."""
    if lanes.DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        # Triton leaves their tensor cores out, and wide rows would outgrow their shared memory.
        raise LknnError("the card is older than Ampere (compute capability 8.0)")
    values = np.random.default_rng(0).standard_normal((2 * TILE + 1, 16), np.float32)
    rows = Rows(values, np.arange(len(values)), np.array([0, len(values)]), EUCLIDEAN, 0, 2.0)
    answers = Scanner(rows, None, range(1)).search(Order(values[::TILE], 1))[0]
    np.testing.assert_array_equal(answers.numbers[:, 0], rows.numbers[::TILE])
