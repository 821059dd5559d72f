"""These Triton kernels round vectors to half precision, bound distances, and compute true ones.

Say rounding moves a query and a row by e and f, and leaves them D apart. For any share s, their
true squared distance is at least (1 - s) D^2 - 2 (e^2 + f^2) / s. So each vector takes its own
rounding off its squared length, and a tensor core's product is then all that a bound needs.
"""

import triton
import triton.language as tl

SHARE = 2.0**-9
ROW_EXPONENT = 13  # a slab is scaled until its rows nearly reach 2 ** 13
_ROUNDING_WEIGHT = tl.constexpr(1.01 * 2 / SHARE / (1 - SHARE))
_HALF_LIMIT = tl.constexpr(2.0**15)
_SINGLE_LIMIT = tl.constexpr(2.0**50)  # float32 squares stay finite
_INFINITY = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["count"])
def round_to_halves(
    values: tl.tensor,
    factors: tl.tensor,
    which: tl.tensor,
    slabs: tl.tensor,
    centres: tl.tensor,
    scales: tl.tensor,
    halves: tl.tensor,
    sizes: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write vector `which[i]`, centred and scaled for slab `slabs[i]`, to `halves[i]` as float16.

    `sizes[i]` gets half of its squared length, lowered to allow for the rounding.
    """
    at = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)
    real = at < count
    vector = tl.load(which + at, real, 0).to(tl.int64)
    slab = tl.load(slabs + at, real, 0).to(tl.int64)
    factor, scale = tl.load(factors + vector)[:, None], tl.load(scales + slab)[:, None]
    # Tensor cores truncate their float32 sums, by up to a part in 2 ** 23 for each term.
    trusted = 1 - 1e-5 - PADDED * 2.0**-22
    size = tl.zeros((VECTORS, COLUMNS), tl.float32)
    for first in range(0, PADDED, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        value = tl.load(values + vector[:, None] * WIDTH + column, column < WIDTH, 0)
        centre = tl.load(centres + slab[:, None] * WIDTH + column, column < WIDTH, 0)
        point = ((value.to(tl.float64) * factor - centre) * scale).to(tl.float32)
        point = tl.minimum(tl.maximum(point, -_SINGLE_LIMIT), _SINGLE_LIMIT)
        # The box holds every row, so what lies beyond it adds to each squared distance.
        boxed = tl.minimum(tl.maximum(point, -_HALF_LIMIT), _HALF_LIMIT)
        half = boxed.to(tl.float16)
        kept, beyond = half.to(tl.float32), point - boxed
        moved = boxed - kept
        size += (kept * kept + beyond * beyond) * trusted - moved * moved * _ROUNDING_WEIGHT
        tl.store(halves + at[:, None] * PADDED + column, half, real[:, None])
    tl.store(sizes + at, tl.sum(size, 1) * 0.5, real)


@triton.jit(do_not_specialize=["count"])
def bound_distances(
    slots: tl.tensor,
    slot_sizes: tl.tensor,
    rows: tl.tensor,
    row_sizes: tl.tensor,
    rescales: tl.tensor,
    firsts: tl.tensor,
    visit_of: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    lowest: tl.tensor,
    details: tl.tensor,
    count: int,
    PADDED: tl.constexpr,
    SLAB: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    EACH_ROW: tl.constexpr,
) -> None:
    """Bound from below the squared distances between rounded queries and the rows they visit.

    A slot holds the query of one visit. Program i takes slots `firsts[i]:firsts[i + 1]`, which all
    visit the same rows. It writes each visit's `lowest` bound, and each tile's as `details[tile,
    slot]`. With `EACH_ROW` a visit is to one tile, and it writes `details[visit, row]` instead.
    `slots` and `rows` end in spare vectors, so no load of them needs a mask.
    """
    first, last = tl.load(firsts + tl.program_id(0)), tl.load(firsts + tl.program_id(0) + 1)
    leader = tl.load(visit_of + first)
    start = tl.load(starts + leader)
    length = tl.load(stops + leader) - start
    slot, lane, column = tl.arange(0, SLOTS), tl.arange(0, TILE), tl.arange(0, COLUMNS)
    taken = slot < last - first
    visit = tl.load(visit_of + first + slot, taken, 0)
    own_size = tl.load(slot_sizes + first + slot, taken, 0)
    rescale = tl.load(rescales + start // SLAB)
    slots += first * PADDED + (slot[:, None] * PADDED + column[None, :])
    rows += start.to(tl.int64) * PADDED
    row_sizes += start
    offsets = lane[:, None] * PADDED + column[None, :]
    held = tl.load(slots)
    if EACH_ROW:
        products = _products(held, slots, rows + offsets, PADDED, COLUMNS)
        scores = tl.load(row_sizes + lane, lane < length, _INFINITY)[None, :] - products
        bounds = (scores + own_size[:, None]) * rescale
        tl.store(details + visit[:, None] * TILE + lane[None, :], bounds, taken[:, None])
    else:
        least = tl.full((SLOTS,), _INFINITY, tl.float32)
        details += first
        whole = length // TILE * TILE
        for row in range(0, whole, TILE):
            # Unmasked, and before the product, these loads cost next to nothing.
            sizes = tl.load(row_sizes + row + lane)
            products = _products(held, slots, rows + (row * PADDED + offsets), PADDED, COLUMNS)
            bound = (tl.min(sizes[None, :] - products, 1) + own_size) * rescale
            least = tl.minimum(least, bound)
            tl.store(details + slot, bound, taken)
            details += count
        if whole < length:
            sizes = tl.load(row_sizes + whole + lane, whole + lane < length, _INFINITY)
            products = _products(held, slots, rows + (whole * PADDED + offsets), PADDED, COLUMNS)
            bound = (tl.min(sizes[None, :] - products, 1) + own_size) * rescale
            least = tl.minimum(least, bound)
            tl.store(details + slot, bound, taken)
        tl.store(lowest + visit, least, taken)


@triton.jit
def _products(
    held: tl.tensor, slots: tl.tensor, rows: tl.tensor, PADDED: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Compute the (slots, rows) dot products.

    `held` has the slots' first COLUMNS columns already loaded. For narrow rows, those are all.
    """
    if PADDED == COLUMNS:
        products = tl.dot(held, tl.trans(tl.load(rows)))
    else:
        products = tl.zeros((slots.shape[0], rows.shape[0]), tl.float32)
        for first in range(0, PADDED, COLUMNS):
            products = tl.dot(tl.load(slots + first), tl.trans(tl.load(rows + first)), products)
    return products


@triton.jit(do_not_specialize=["count", "per_query"])
def true_distances(
    rows: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    distances: tl.tensor,
    count: int,
    per_query: int,
    WIDTH: tl.constexpr,
    COSINE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Compute `lknn.kernels.distances.distance`, bit for bit, for `per_query` rows a query.

    It must be launched with fusing turned off.
    """
    pair = tl.minimum(tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS), count - 1)
    x, y = rows + tl.load(positions + pair) * WIDTH, queries + pair // per_query * WIDTH
    if COSINE:
        xy = _ordered_sum(x, y, WIDTH, PAIRS, False)
        xx = _ordered_sum(x, x, WIDTH, PAIRS, False)
        yy = _ordered_sum(y, y, WIDTH, PAIRS, False)
        distance = tl.minimum(tl.maximum(1 - xy / xx * (tl.sqrt(xx) / tl.sqrt(yy)), 0), 2)
        distance = tl.where((xx == 0) | (yy == 0), 1, distance)
    else:
        distance = tl.sqrt(_ordered_sum(x, y, WIDTH, PAIRS, True))
    tl.store(distances + pair, distance)


@triton.jit
def _ordered_sum(
    x: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, PAIRS: tl.constexpr, GAPS: tl.constexpr
) -> tl.tensor:
    """Sum the products of x and y, or with `GAPS` their squared differences.

    The order is that of `lknn.kernels.pairwise`: sixteen lanes, folded by halves, and then the last
    columns.
    """
    whole: tl.constexpr = WIDTH // 8 * 8
    lanes = tl.zeros((PAIRS, 16), tl.float64)
    for first in range(0, whole, 16):
        column = first + tl.arange(0, 16)[None, :]
        left = tl.load(x[:, None] + column, column < whole, 0)
        lanes += _term(left, tl.load(y[:, None] + column, column < whole, 0), GAPS)
    eight = tl.sum(tl.reshape(lanes, (PAIRS, 2, 8)), 1)
    four = tl.sum(tl.reshape(eight, (PAIRS, 2, 4)), 1)
    total = tl.sum(tl.sum(tl.reshape(four, (PAIRS, 2, 2)), 1), 1)
    for last in tl.static_range(whole, WIDTH):
        total += _term(tl.load(x + last), tl.load(y + last), GAPS)
    return total


@triton.jit
def _term(x: tl.tensor, y: tl.tensor, GAPS: tl.constexpr) -> tl.tensor:
    x, y = x.to(tl.float64), y.to(tl.float64)
    if GAPS:
        x = x - y
        y = x
    return x * y
