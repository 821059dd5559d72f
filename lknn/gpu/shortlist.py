"""This module narrows each query's visits to a few candidate rows, with no distance matrix.

The rows of lowest bound lie in the tiles of lowest bound, and those in the visits of lowest bound.
So a fixed number is kept at each of the three levels, along with a floor under all the rest.
"""

import math
from typing import NamedTuple

import torch

from lknn.gpu.section import SLAB, TILE, Section, Vectors, Visits, spread
from lknn.gpu.streams import DEVICE
from lknn.kernels.neighbors import NO_ROW

_RUN = 8


class Shortlist(NamedTuple):
    """These are (queries, candidates), unsorted. A missing candidate has an infinite distance."""

    distances: torch.Tensor
    row_ids: torch.Tensor
    positions: torch.Tensor
    floors: torch.Tensor  # no other visited row's vector is this near to the query's


def within_slabs(visits: Visits, section: Section) -> Visits:
    """Clip visits to the section, count their rows from its start, and split them at slab edges."""
    starts, stops = ((edge - section.span.start).clamp(0, len(section.span)) for edge in visits[1:])
    first_slabs = starts // SLAB
    whole, turns = spread(((stops - 1) // SLAB - first_slabs + 1) * (stops > starts))
    edges = (first_slabs[whole] + turns) * SLAB
    starts, stops = starts[whole].maximum(edges), stops[whole].minimum(edges + SLAB)
    return Visits(visits.query_ids[whole].int(), starts.int(), stops.int())


def shortlist(section: Section, queries: Vectors, visits: Visits, keep: int) -> Shortlist:
    """Find each query's `keep` rows of lowest bound, and compute their true distances.

    `visits` must come from `within_slabs`, and there must be at least one.
    """
    count, rows = len(queries.values), len(section.span)
    edges = torch.searchsorted(visits.query_ids, _counting(count + 1).int())
    most, longest = torch.stack([edges.diff().max(), (visits.stops - visits.starts).max()]).tolist()
    tiles = -(-longest // TILE)
    lowest, slots, by_tile = section.bound_tiles(queries, visits, tiles)

    own = edges[:-1, None] + _counting(most)
    bounds = lowest[own.clamp_max(len(lowest) - 1)].masked_fill_(own >= edges[1:, None], math.inf)
    bounds, picks, visit_floors = _keep_lowest(bounds, keep)
    picked = (edges[:-1, None] + picks).clamp_max(len(lowest) - 1)
    starts, stops = visits.starts[picked], visits.stops[picked]
    lengths = (stops - starts).masked_fill_(bounds.isinf(), 0)

    bounds = by_tile.T[slots[picked]]
    bounds.masked_fill_(_counting(tiles) * TILE >= lengths[..., None], math.inf)
    bounds, picks, tile_floors = _keep_lowest(bounds.flatten(1), keep)
    starts = (starts.gather(1, picks // tiles) + picks % tiles * TILE).int()
    stops = stops.gather(1, picks // tiles).minimum(starts + TILE)
    starts, stops = (edge.masked_fill_(bounds.isinf(), rows) for edge in (starts, stops))

    query_ids = _counting(count).int().repeat_interleave(picks.shape[1])
    bounds = section.bound_rows(queries, Visits(query_ids, starts.flatten(), stops.flatten()))
    bounds, picks, row_floors = _keep_lowest(bounds.view(count, -1), keep)
    positions = (starts.gather(1, picks // TILE) + picks % TILE).clamp_max(rows - 1).contiguous()

    floors = visit_floors.minimum(tile_floors).minimum(row_floors)
    return Shortlist(
        section.distances(queries, positions).masked_fill_(bounds.isinf(), math.inf),
        section.row_ids[positions].masked_fill_(bounds.isinf(), NO_ROW),
        positions + section.span.start,
        floors.double().clamp_min(0).sqrt() / section.scale,
    )


def _counting(count: int) -> torch.Tensor:
    return torch.arange(count, device=DEVICE)


def _keep_lowest(
    bounds: torch.Tensor, keep: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return each query's `keep` lowest bounds, their columns, and a floor under the rest."""
    count, width = bounds.shape
    if width <= keep:
        return bounds, _counting(width).expand(count, -1), bounds.new_full((count,), math.inf)
    if width % _RUN == 0 and width > 4 * _RUN * keep:
        # The lowest lie in the runs of lowest minimum, and two short selections beat a long one.
        # No other run has a bound under the highest of those that are kept in the end.
        runs = bounds.view(count, -1, _RUN).amin(dim=2).topk(keep, largest=False, sorted=False)[1]
        among = (runs[..., None] * _RUN + _counting(_RUN)).flatten(1)
        kept, picks, floors = _keep_lowest(bounds.gather(1, among), keep)
        return kept, among.gather(1, picks), floors
    kept, columns = bounds.topk(keep, largest=False, sorted=False)
    return kept, columns, kept.amax(dim=1)
