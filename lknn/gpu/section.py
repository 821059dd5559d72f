"""This module holds a run of a shard's rows on the GPU, and bounds the distances to them.

Beside the rows lies a half-precision copy, in slabs of SLAB rows. Each slab has a centre and a
scale of its own, so an offset or a distant cluster costs it no precision. A tile is the TILE rows
that one matrix product covers.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton

from lknn.gpu import kernels
from lknn.gpu.rows import RowSource
from lknn.gpu.streams import DEVICE, finish, launch, shared_bytes, upload
from lknn.kernels.blocks import padded
from lknn.kernels.distances import COSINE, Rows
from lknn.threads import chunks

SLAB = 8192
TILE = 128
_SPARE = 256  # vectors past the end, for the widest load
_CENTRE_SAMPLE = 63
_MOST_DOUBLINGS = 30  # by which a slab's scale may exceed that of the widest slab
_CHUNK_VALUES = 1 << 22


class Vectors(NamedTuple):
    """These are rows or queries as given, with a factor for each: 1, or 1 / length for cosine."""

    values: torch.Tensor
    factors: torch.Tensor

    def points(self, which: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        return self.values[which].double() * self.factors[which][..., None]


class Visits(NamedTuple):
    """In visit i, query `query_ids[i]` scans rows `starts[i]:stops[i]`. Query ids are sorted."""

    query_ids: torch.Tensor
    starts: torch.Tensor
    stops: torch.Tensor


def padded_width(width: int) -> int:
    return max(triton.next_power_of_2(width), 16) if width <= 128 else padded(width, 64)


def row_bytes(rows: Rows) -> int:
    """Estimate the GPU memory that one row of a section takes."""
    width = rows.values.shape[1]
    return width * rows.values.itemsize + 2 * padded_width(width) + 32


def make_vectors(values: torch.Tensor, code: int) -> Vectors:
    factors = values.new_ones(len(values), dtype=torch.float64)
    if code == COSINE:
        for some in _chunks(values):
            lengths = torch.linalg.vector_norm(values[some].double(), dim=1)
            factors[some] = torch.where(lengths > 0, 1 / lengths, 0)
    return Vectors(values, factors)


class Section:
    """A section is the rows `span` of a shard, uploaded along with their half-precision copy.

    Its bounds are on squared distances between vectors that are multiplied by `scale`.
    """

    def __init__(self, source: RowSource, span: range) -> None:
        self.span, self.code = span, source.outline.code
        values, self.row_ids = _upload_rows(source, span)
        self.rows = make_vectors(values, self.code)
        self._width = self.rows.values.shape[1]
        self._padded = padded_width(self._width)
        self._columns = self._padded if self._padded <= 128 else 64  # that a kernel loads at once
        positions = torch.arange(len(span), dtype=torch.int32, device=DEVICE)
        self._frame_slabs(slabs := positions // SLAB)
        self._halves, self._sizes = self._round(self.rows, positions, slabs)
        finish()

    def _frame_slabs(self, slabs: torch.Tensor) -> None:
        """Choose each slab's centre and scale. `slabs` gives each row's slab."""
        starts = torch.arange(0, len(slabs), SLAB, device=DEVICE)[:, None]
        lengths = (len(slabs) - starts).clamp_max(SLAB)
        sample = starts + torch.arange(_CENTRE_SAMPLE, device=DEVICE) * lengths // _CENTRE_SAMPLE
        self._centres = self.rows.points(sample).median(dim=1).values
        extents = self._centres.new_zeros(padded(len(slabs), SLAB))
        for some in _chunks(self.rows.values):
            extents[some] = (self.rows.points(some) - self._centres[slabs[some]]).abs().amax(dim=1)
        reaches = extents.view(-1, SLAB).amax(dim=1).tolist()
        exponents = [min(kernels.ROW_EXPONENT - math.frexp(e or 1e-300)[1], 900) for e in reaches]
        # Bounds are squared distances, all under the scale of the widest slab.
        base = min(exponents) if any(reaches) else 0
        extra = [min(exponent - base, _MOST_DOUBLINGS) for exponent in exponents]
        self.scale = math.ldexp(1, base)
        self._scales = extents.new_tensor([math.ldexp(1, base + more) for more in extra])
        rescales = [2 * (1 - kernels.SHARE) / 4.0**more for more in extra]
        self._rescales = torch.tensor([*rescales, 1.0], dtype=torch.float32, device=DEVICE)

    def _round(
        self, vectors: Vectors, which: torch.Tensor, slabs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the float16 copies and the sizes of some vectors; see `round_to_halves`."""
        count, columns = len(which), self._columns
        halves = torch.empty((count + _SPARE, self._padded), dtype=torch.float16, device=DEVICE)
        halves[count:] = 0
        sizes = torch.empty(count, dtype=torch.float32, device=DEVICE)
        together = 2048 // columns
        arguments = *vectors, which, slabs, self._centres, self._scales, halves, sizes, count
        shape = self._width, self._padded, together, columns
        launch(kernels.round_to_halves, -(-count // together), *arguments, *shape)
        return halves, sizes

    def bound_tiles(
        self, queries: Vectors, visits: Visits, tiles: int
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return each visit's lowest bound, each visit's slot, and the bounds by (tile, slot).

        Bounds past a visit's end are unset. No visit may leave its slab, or cover more than `tiles`
        tiles.
        """
        count = len(visits.query_ids)
        lowest = torch.empty(count, dtype=torch.float32, device=DEVICE)
        details = lowest.new_empty((tiles, count))
        visit_of = self._bound(queries, visits, lowest, details, each_row=False)
        slots = torch.empty_like(visit_of)
        slots[visit_of] = torch.arange(count, device=DEVICE)
        return lowest, slots, details

    def bound_rows(self, queries: Vectors, visits: Visits) -> torch.Tensor:
        """Return the bounds by (visit, row), which are infinite past a visit's end.

        No visit may cover more than one tile.
        """
        details = torch.empty((len(visits.query_ids), TILE), dtype=torch.float32, device=DEVICE)
        self._bound(queries, visits, details, details, each_row=True)
        return details

    def _bound(
        self,
        queries: Vectors,
        visits: Visits,
        lowest: torch.Tensor,
        details: torch.Tensor,
        each_row: bool,
    ) -> torch.Tensor:
        """Fill in `lowest` and `details`, and return each slot's visit.

        Visits that start at the same row get neighbouring slots, so that they share its loads.
        """
        count, (starts, visit_of) = len(visits.query_ids), visits.starts.sort()
        slabs = starts.clamp_max(len(self.span) - 1) // SLAB
        rounded = self._round(queries, visits.query_ids[visit_of], slabs)
        sharing = torch.unique_consecutive(starts, return_counts=True)[1]
        slots, warps, stages = self._tiling(count / len(sharing), each_row)
        programs = (sharing + slots - 1) // slots
        groups, turns = spread(programs)
        firsts = (sharing.cumsum(0) - sharing)[groups] + turns * slots
        firsts = torch.nn.functional.pad(firsts, (0, 1), value=count)
        launch(
            kernels.bound_distances,
            len(groups),
            *(*rounded, self._halves, self._sizes, self._rescales, firsts, visit_of),
            *(visits.starts, visits.stops, lowest, details, count),
            *(self._padded, SLAB, slots, TILE, self._columns, each_row),
            num_warps=warps,
            num_stages=stages,
        )
        return visit_of

    def _tiling(self, visitors: float, each_row: bool) -> tuple[int, int, int]:
        """Choose a program's slots, warps and stages, from the mean visitors to a run of rows.

        The shapes for many visitors were the quickest on Hopper, but for the one that fits other
        cards' shared memory.
        """
        if each_row:
            return 32, 4, 2
        if visitors < 1024:
            return 64, 4, 2
        if self._padded <= 64:
            return 128, 4, 3
        return (256, 8, 3) if shared_bytes() >= 200_000 else (128, 8, 2)

    def distances(self, queries: Vectors, positions: torch.Tensor) -> torch.Tensor:
        """Compute the true distance from query i to each row of `positions[i]`."""
        distances = torch.empty_like(positions, dtype=torch.float64)
        count, together = positions.numel(), 32
        launch(
            kernels.true_distances,
            -(-count // together),
            *(self.rows.values, queries.values, positions, distances, count, positions.shape[1]),
            *(self._width, self.code == COSINE, together),
            enable_fp_fusion=False,
        )
        return distances


def _upload_rows(source: RowSource, span: range) -> tuple[torch.Tensor, torch.Tensor]:
    """Copy the values and the row ids at a span of positions to the GPU."""
    none, at = upload(source.outline.values), 0
    values = none.new_empty((len(span), none.shape[1]))
    row_ids = torch.empty(len(span), dtype=torch.int64, device=DEVICE)
    for own_values, own_ids in source.read(span):
        row_ids[at : at + len(own_ids)] = upload(own_ids)
        for some in _chunks(own_values):
            values[at + some.start : at + some.stop] = upload(own_values[some])
        at += len(own_ids)
    return values, row_ids


def spread(counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Repeat each index i `counts[i]` times, and return those with each repeat's rank from 0."""
    indices = torch.repeat_interleave(counts)
    starts = counts.cumsum(0) - counts
    return indices, torch.arange(len(indices), device=DEVICE) - starts[indices]


def _chunks(values: torch.Tensor | np.ndarray) -> list[slice]:
    """Split rows into slices whose copies take little memory, even in float64."""
    return chunks(len(values), _CHUNK_VALUES // values.shape[1])
