"""This module multiplies matrices reproducibly.

It avoids BLAS, which sums in an order that changes with the matrix's shape. That would let a
query's answer depend on the other queries in its batch.
"""

from typing import NamedTuple

import numpy as np

from lknn.kernels.blocks import padded, shift_row
from lknn.kernels.jit import aligned_zeros, inlined, kernel, plain
from lknn.kernels.simd import DEPTH, F32, LANES, Array, Code, Value, Variable, vectorized


class Panels(NamedTuple):
    """This is the right side of a product, cut into panels that are each one vector wide."""

    values: np.ndarray  # (panels, rows, lanes)

    @classmethod
    def of(cls, matrix: np.ndarray) -> "Panels":
        (inner, width), lanes = matrix.shape, LANES * 4 // matrix.itemsize
        values = aligned_zeros((padded(width, lanes) // lanes, inner, lanes), matrix.dtype)
        for panel, start in enumerate(range(0, width, lanes)):
            values[panel, :, : width - start] = matrix[:, start : start + lanes]
        return cls(values)

    def scratch(self) -> np.ndarray:
        """Allocate room for the DEPTH rows of a product that are computed together."""
        panels, _, lanes = self.values.shape
        return aligned_zeros((DEPTH, panels * lanes), self.values.dtype)


def tile_rows(first: Value, array: Array) -> list[Value]:
    """Give DEPTH rows of an array. Past its last row that is repeated, so none needs padding."""
    return [(first + offset).minimum(array.shape[0] - 1) for offset in range(DEPTH)]


@vectorized()
def _product_tile(code: Code, left: Array, first: Value, right: Array, out: Array) -> None:
    """Compute DEPTH rows of left @ right from row `first`, as the rows of `out`."""
    single = out.element == F32
    lanes, rows = LANES if single else LANES // 2, tile_rows(first, left)
    with code.loop(0, right.shape[0]) as panel:
        sums = [Variable(code.constant(0, out.element, lanes)) for _ in rows]
        with code.loop(0, left.shape[1]) as inner:
            vector = right.load((panel, inner, 0), lanes)
            for row, total in zip(rows, sums, strict=True):
                factor = left[row, inner]
                # Products in float64 feed exact distances, so they must not depend on fusing.
                fused = vector.times_plus(factor, total.value)
                total.value = fused if single else vector * factor + total.value
        for slot, total in enumerate(sums):
            out[slot, panel * lanes] = total.value


@inlined
def _copy_tile(tile: np.ndarray, out: np.ndarray, first: int) -> None:
    for slot in range(min(DEPTH, len(out) - first)):
        for column in range(out.shape[1]):
            out[np.uint64(first + slot), column] = tile[slot, column]


@kernel
def _multiply(left: np.ndarray, right: Panels, tile: np.ndarray, out: np.ndarray) -> None:
    for first in range(0, len(left), DEPTH):
        _product_tile(left, first, right.values, tile)
        _copy_tile(tile, out, first)


def multiply(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return left @ right in the dtype of `right`. No row's result depends on the others."""
    panels, out = Panels.of(right), np.empty((len(left), right.shape[1]), right.dtype)
    _multiply(plain(left, right.dtype), panels, panels.scratch(), out)
    return out


@kernel
def shift_and_multiply(
    vectors: np.ndarray,
    factors: np.ndarray,
    origin: np.ndarray,
    scale: float,
    clamp: float,
    axes: Panels,
    shifted: np.ndarray,
    tile: np.ndarray,
    out: np.ndarray,
) -> None:
    """Multiply by `axes` what `shift_and_scale` gives. `shifted` has room for DEPTH rows."""
    for first in range(0, len(vectors), DEPTH):
        for slot in range(min(DEPTH, len(vectors) - first)):
            shift_row(vectors, factors, first + slot, origin, scale, clamp, shifted, slot)
        _product_tile(shifted, 0, axes.values, tile)
        _copy_tile(tile, out, first)


class Layer(NamedTuple):
    """This is a linear layer, whose output for a row does not depend on the rest of the batch."""

    weights: np.ndarray  # (inputs, outputs)
    biases: np.ndarray

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        outputs = multiply(inputs, self.weights)
        outputs += self.biases
        return outputs
