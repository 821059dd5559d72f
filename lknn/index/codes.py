"""A code is a compact copy of a shard's rows that a kernel reads. `CODES` lists the kinds."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from lknn.kernels.blocks import BLOCK_LAYOUT, QuantizedBlocks, count_copies, quantize_rows
from lknn.kernels.distances import COSINE, EUCLIDEAN, INNER_PRODUCT, TANIMOTO, Rows
from lknn.kernels.parts import Codes
from lknn.kernels.routing import centroid_head, roundable_columns
from lknn.kernels.screen import LEADING_LAYOUT, LeadingCodes, encode_points, make_leading
from lknn.kernels.sign_codes import SIGN_LAYOUT, SignCodes, encode_rows
from lknn.kernels.spilling import second_cells
from lknn.learned.linear import CellShapes
from lknn.metrics import Metric
from lknn.preprocessing.projection import Projection
from lknn.threads import chunks, map_in_threads

if TYPE_CHECKING:
    from lknn.index.shard import Shard

_ROWS_AT_ONCE = 4096
_SIGN_COLUMNS = 160  # The signs of fewer columns say too little of a row.


@dataclass(frozen=True)
class Code(Generic[Codes]):
    """This says which rows get a code, how it is made, and which of its arrays are large."""

    name: str
    layout: str  # Codes that were stored under another layout cannot be read on this CPU.
    kind: Callable[..., Codes]
    suits: Callable[[Metric, Projection], bool]
    make: Callable[["Shard"], Codes]
    row_bytes: Callable[[Metric, Projection], float]
    by_row: tuple[str, ...] = ()  # the arrays with an entry for each row
    by_block: tuple[str, ...] = ()  # and those with one for each block, which `starts` locates
    # This makes afresh the fields that depend on the rows' ids and tags, should those change.
    recount: Callable[[Codes, Rows], dict[str, np.ndarray]] = lambda codes, rows: {}


def _make_blocks(shard: "Shard") -> QuantizedBlocks:
    return quantize_rows(shard.rows, shard.metric, shard.projection.origin, shard.projection.scale)


def _recount_copies(blocks: QuantizedBlocks, rows: Rows) -> dict[str, np.ndarray]:
    return {"copies": count_copies(rows, blocks.starts)} if blocks.copies.any() else {}


def _make_signs(shard: "Shard") -> SignCodes:
    spans = itertools.pairwise((shard.partition_cells - shard.span.start).tolist())
    seconds = np.concatenate([_second_cells(shard, slice(*span)) for span in spans])
    projection = shard.projection
    return encode_rows(shard.rows, shard.metric, projection.origin, projection.scale, seconds)


def _second_cells(shard: "Shard", cells: slice) -> np.ndarray:
    """Give each row of one partition a second cell there, or its own if there is no other."""
    shapes = CellShapes(*(array[cells] for array in shard.shapes))
    homes = np.repeat(np.arange(len(shapes.sizes)), shapes.sizes)
    if len(shapes.sizes) == 1:
        return cells.start + homes
    values = shard.cells.values[shard.cell_starts[cells.start] : shard.cell_starts[cells.stop]]
    head = centroid_head(shapes.centroids, roundable_columns(*shapes))

    def choose(some: slice) -> np.ndarray:
        points = shard.projection.points(shard.metric, values[some])
        return second_cells(points, homes[some], shapes.centroids, head)

    return cells.start + np.concatenate(map_in_threads(choose, chunks(len(homes), _ROWS_AT_ONCE)))


def _make_leading(shard: "Shard") -> LeadingCodes:
    projection, starts = shard.projection.for_screen(), shard.cell_starts
    codes = make_leading(starts[-1], len(shard.span), projection.width)
    rows = shard.cells.values  # This may take the shard's lock, which other threads cannot get now.

    def encode(cells: slice) -> None:
        values = rows[starts[cells.start] : starts[cells.stop]]
        encode_points(projection.points(shard.metric, values), starts, cells, codes)

    map_in_threads(encode, chunks(len(shard.span), _ROWS_AT_ONCE * len(shard.span) // starts[-1]))
    return codes


def _signs_suit(metric: Metric, projection: Projection) -> bool:
    is_wide = projection.row_width >= _SIGN_COLUMNS and not metric.is_sparse
    return is_wide and metric.code in (EUCLIDEAN, COSINE, INNER_PRODUCT)


def _leading_suits(metric: Metric, projection: Projection) -> bool:
    return projection.screen_axes is not None and metric.code in (EUCLIDEAN, COSINE, TANIMOTO)


BLOCKS = Code(
    "codes",
    BLOCK_LAYOUT,
    QuantizedBlocks,
    lambda metric, projection: not metric.is_sparse,
    _make_blocks,
    lambda metric, projection: 12 + projection.row_width * (4.4 if metric.is_discrete else 1.2),
    by_block=("words", "terms"),
    recount=_recount_copies,
)
SIGNS = Code(
    "signs",
    SIGN_LAYOUT,
    SignCodes,
    _signs_suit,
    _make_signs,
    lambda metric, projection: 80 + projection.row_width * 1.3,
    by_row=("words", "terms"),
    by_block=("signs", "sign_terms", "entries"),
)
LEADING = Code(
    "leading",
    LEADING_LAYOUT,
    LeadingCodes,
    _leading_suits,
    _make_leading,
    lambda metric, projection: 1.2 * projection.for_screen().width,
    by_row=("words", "sizes"),
)
CODES: tuple[Code[Any], ...] = BLOCKS, SIGNS, LEADING


def codes_for(metric: Metric, projection: Projection) -> list[Code[Any]]:
    return [code for code in CODES if code.suits(metric, projection)]
