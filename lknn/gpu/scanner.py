"""This module searches a shard on the GPU, whatever the sizes of the shard and the queries.

Each query gets a shortlist of candidates, and a floor: a lower bound on the distance of every
visited row that the shortlist left out. Its answer stands once its k-th distance is under that
floor. Otherwise it is open, and is tried with a longer shortlist. What is still open then, such as
a tie among thousands of rows, is left to the CPU's scan.
"""

import gc
import math
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

import numpy as np
import torch

from lknn.errors import GpuFullError, LknnError
from lknn.gpu import streams
from lknn.gpu.routing import GpuRouter
from lknn.gpu.rows import RowSource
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
from lknn.kernels.distances import COSINE, EUCLIDEAN, Rows
from lknn.kernels.neighbors import NO_ROW
from lknn.kernels.topk import CELLS_TRIED, ROWS_COMPARED, TRUE_DISTANCES, no_work
from lknn.learned.router import Router
from lknn.preprocessing.projection import Projection

_RESIDENT_SHARE = 0.6  # of the GPU's free memory; a larger shard streams through half as much
_BLOCK_BYTES = 4 << 30
_MOST_QUERIES = 1 << 17
_USUAL_VISITS = 64
_SPARE_CANDIDATES = (8, 128, 2048)  # beyond k, at each try
_FULL = "The GPU has too little free memory. Free some, or use --device cpu."


@dataclass(frozen=True)
class GpuSearch:
    """This says what to search for. With neither a router nor probes, every row is scanned."""

    queries: np.ndarray
    k: int
    router: Router | None = None
    logits: np.ndarray | None = None  # each query's threshold, for the router
    probes: np.ndarray | None = None

    def only(self, which: np.ndarray | slice) -> "GpuSearch":
        """Return the same search for some of the queries."""
        probes = None if self.probes is None else self.probes[which]
        logits = None if self.logits is None else self.logits[which]
        return replace(self, queries=self.queries[which], logits=logits, probes=probes)


@dataclass(frozen=True)
class Answers:
    """These are (queries, k) lists, nearest first and padded with NO_ROW, and their floors."""

    distances: np.ndarray
    row_ids: np.ndarray
    positions: np.ndarray
    floors: np.ndarray  # minus infinity where the route is too short for k rows

    @staticmethod
    def blank(count: int, k: int) -> "Answers":
        distances, row_ids = np.empty((count, k)), np.empty((count, k), np.int64)
        return Answers(distances, row_ids, np.empty_like(row_ids), np.empty(count))

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.distances, self.row_ids, self.positions, self.floors

    def only(self, some: slice) -> "Answers":
        """Return a view of some queries' answers, through which they can be written."""
        return Answers(*(array[some] for array in self.arrays))


class Scanner:
    """A scanner searches one shard, which stays on the GPU if it fits.

    A larger shard is streamed through in sections. Running out of memory halves the block of
    queries, and then the section.
    """

    def __init__(self, source: RowSource, projection: Projection | None, cells: range) -> None:
        """Prepare to search some rows, whose cells are the range `cells` of the whole index."""
        self._source, self._projection, self._cells = source, projection, cells
        self.outline, count = source.outline, len(source.positions)
        try:
            self._cell_starts = streams.upload(self.outline.cell_starts)
        except torch.OutOfMemoryError:
            raise GpuFullError(_FULL) from None
        streams.finish()
        fitting = int(_RESIDENT_SHARE * streams.free_bytes()) // row_bytes(self.outline)
        self.section_rows = count if fitting >= count else fitting // 2
        self.block_bytes = _BLOCK_BYTES
        self._resident: Section | None = None
        self._router: GpuRouter | None = None
        self._lock = threading.Lock()

    def search(self, search: GpuSearch) -> tuple[Answers, np.ndarray, np.ndarray]:
        """Return the answers, the queries that are left to the CPU, and the work counters."""
        answers, work = self._try(search, _SPARE_CANDIDATES[0])
        for spare in _SPARE_CANDIDATES[1:]:
            which = np.flatnonzero(self._is_open(answers) & (answers.floors >= 0))
            if not len(which):
                break
            again = self._try(search.only(which), spare)[0]
            for array, better in zip(answers.arrays, again.arrays, strict=True):
                array[which] = better
        return answers, np.flatnonzero(self._is_open(answers)), work

    def _is_open(self, answers: Answers) -> np.ndarray:
        """Mark the queries for which a row outside the shortlist could be among the k nearest.

        As in `lknn.kernels.distances.reach`, the small terms cover rounding in the true distance.
        """
        cutoffs = answers.distances[:, -1]
        reach = np.sqrt(2 * cutoffs + 1e-10) if self.outline.code == COSINE else cutoffs + 1e-158
        return (answers.floors <= reach * (1 + 1e-6)) & (answers.floors < np.inf)

    def _try(self, search: GpuSearch, spare: int) -> tuple[Answers, np.ndarray]:
        """Search every section with `spare` extra candidates, halving the sections if need be."""
        answers, keep = Answers.blank(len(search.queries), search.k), search.k * 9 // 8 + spare
        while True:
            try:
                works = [self._pass(part, search, keep, answers) for part in self._sections()]
                return answers, np.sum(works, axis=0)
            except torch.OutOfMemoryError:
                if self.section_rows <= SLAB:
                    raise GpuFullError(_FULL) from None
            self.section_rows, self._resident = self.section_rows // 2, None
            # The failed try's tensors hang on to its futures, in cycles; one may still be loading.
            streams.loading.submit(gc.collect).result()

    def _sections(self) -> Iterator[Section]:
        """Yield the shard's sections. The next one loads while the caller searches this one."""
        positions, step = self._source.positions, max(self.section_rows, SLAB)

        def load(span: range) -> Future[Section]:
            return streams.loading.submit(Section, self._source, span)

        if step >= len(positions):
            with self._lock:
                section = self._resident = self._resident or load(positions).result()
            yield section
            return
        coming = load(positions[:step])
        for start in positions[step::step]:
            section = coming.result()
            coming = load(positions[start : start + step])
            yield section
            del section
        yield coming.result()

    def _pass(self, section: Section, search: GpuSearch, keep: int, answers: Answers) -> np.ndarray:
        """Search one section for all the queries, in even blocks that the streams share."""
        count = len(search.queries)
        room = min(self.block_bytes, streams.free_bytes() // (2 * streams.SEARCHING_STREAMS))
        size = max(min(room // self._query_bytes(section, search, keep), _MOST_QUERIES), 1)
        size = max(-(-count // max(-(-count // size), 1)), 1)
        blocks = [slice(start, start + size) for start in range(0, count, size)]
        running = [
            streams.searching.submit(self._halving, section, search.only(b), keep, answers.only(b))
            for b in blocks
        ]
        wait(running)  # so that none still writes after another has failed
        return np.sum([no_work(), *(block.result() for block in running)], axis=0)

    def _query_bytes(self, section: Section, search: GpuSearch, keep: int) -> int:
        """Estimate the working memory that one query takes on the GPU."""
        width = search.queries.shape[1]
        visit = 2 * padded_width(width) + 4 * SLAB // TILE + 96
        visits, routing = -(-len(section.span) // SLAB), 0
        if search.router:
            visits, routing = _USUAL_VISITS, 10 * int(np.diff(search.router.group_starts).max())
        elif search.probes is not None:
            visits = search.probes.shape[1]
        return 24 * width + routing + visits * visit + keep * (visit + 8 * TILE)

    def _halving(self, section: Section, search: GpuSearch, keep: int, out: Answers) -> np.ndarray:
        """Search a block of queries, and halve it for as long as it runs out of memory."""
        count = len(search.queries)
        try:
            return self._block(section, search, keep, out)
        except torch.OutOfMemoryError:
            if count == 1:
                raise
        fitting = count // 2 * self._query_bytes(section, search, keep)
        self.block_bytes = min(self.block_bytes, fitting)
        halves = slice(count // 2), slice(count // 2, count)
        return np.add(*(self._halving(section, search.only(h), keep, out.only(h)) for h in halves))

    def _block(self, section: Section, search: GpuSearch, keep: int, out: Answers) -> np.ndarray:
        """Search one section for a block of queries, and return the work counters.

        The rows found are merged with those from earlier sections, which `out` holds.
        """
        queries, work = make_vectors(streams.upload(search.queries), self.outline.code), no_work()
        visits, floors = self._visits(queries, search)
        visits = within_slabs(visits, section)
        if section.span.start:
            *lists, earlier_floors = map(streams.upload, out.arrays)
            floors = floors.minimum(earlier_floors)
        else:
            nobody = torch.full(out.row_ids.shape, NO_ROW, device=streams.DEVICE)
            lists = [floors.new_full(nobody.shape, math.inf), nobody, nobody]
        if len(visits.query_ids):
            found = shortlist(section, queries, visits, keep)
            lists = [torch.cat(pair, dim=1) for pair in zip(lists, found[:3], strict=True)]
            floors = floors.minimum(found.floors)
            work[CELLS_TRIED], work[TRUE_DISTANCES] = len(visits.query_ids), found.positions.numel()
            work[ROWS_COMPARED] = int((visits.stops - visits.starts).sum())
        by_id = lists[1].argsort(dim=1)
        nearest = lists[0].gather(1, by_id).argsort(dim=1, stable=True)[:, : search.k]
        results = [*(part.gather(1, by_id.gather(1, nearest)) for part in lists), floors]
        for array, result in zip(out.arrays, results, strict=True):
            torch.from_numpy(array).copy_(result)
        return work

    def _visits(self, queries: Vectors, search: GpuSearch) -> tuple[Visits, torch.Tensor]:
        """Return the queries' visits to the shard's rows, and their starting floors.

        A floor is minus infinity if the router's cells hold fewer than k rows, and else infinity.
        """
        everyone = torch.arange(len(queries.values), device=streams.DEVICE)
        floors = torch.full_like(queries.factors, math.inf)
        if search.router and search.logits is not None:
            router = self._gpu_router(search.router)
            logits = streams.upload(search.logits).float()
            query_ids, cells, short = router.route(queries, logits, search.k, self._cells)
            floors.masked_fill_(short, -math.inf)
        elif search.probes is not None:
            query_ids = everyone.repeat_interleave(search.probes.shape[1])
            cells = streams.upload(search.probes).flatten().long()
        else:
            edges = (torch.full_like(everyone, edge) for edge in (0, len(self._source.positions)))
            return Visits(everyone, *edges), floors
        # A cell of another shard becomes a visit to no rows.
        cells = cells - self._cells.start
        edges = (self._cell_starts[(cells + n).clamp(0, len(self._cells))] for n in (0, 1))
        return Visits(query_ids, *edges), floors

    def _gpu_router(self, router: Router) -> GpuRouter:
        assert self._projection is not None
        with self._lock:
            if self._router is None or self._router.source is not router:
                self._router = GpuRouter(router, self._projection)
            return self._router


def rehearse() -> None:
    """Run a tiny search, which raises if the kernels do not compile or rows miss themselves."""
    if streams.DEVICE.type == "cuda" and torch.cuda.get_device_capability(0) < (8, 0):
        # On older GPUs Triton uses no tensor cores, and wide rows would outgrow shared memory.
        raise LknnError("the GPU is older than Ampere (compute capability 8.0)")
    values = np.random.default_rng(0).standard_normal((2 * TILE + 1, 16), np.float32)
    rows = Rows(values, np.arange(len(values)), np.array([0, len(values)]), 0, EUCLIDEAN, 0, 2.0)
    answers = Scanner(RowSource.of(rows), None, range(1)).search(GpuSearch(values[::TILE], 1))[0]
    np.testing.assert_array_equal(answers.row_ids[:, 0], rows.row_ids[::TILE])
