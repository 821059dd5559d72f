"""This module turns vectors by one fixed, pseudo-random rotation, in d log d steps.

Afterwards a vector's values look like draws from one normal distribution, whatever they were
before. So the errors of rounding them are known, for any data and any query.
"""

import functools
import hashlib
from typing import NamedTuple

import numpy as np

from lknn.kernels.blocks import POINT_LANES, padded, shift_row
from lknn.kernels.jit import aligned_zeros, inlined
from lknn.kernels.simd import F32, Array, Code, Value, vectorized

_ROUNDS = 2  # One would spread a lone value evenly, and only the second makes that look normal.
_MULTIPLE = 64  # of the padded width: the bytes in one vector register
_CLAMP = 2.0**45  # This keeps every square finite in float32.


class Rotation(NamedTuple):
    """This moves a vector to (vector - origin) * scale, pads it with zeros, and rotates it.

    It has room for the one vector that it works on, so each thread needs its own.
    """

    origin: np.ndarray
    scale: float
    flips: np.ndarray  # (rounds, padded width): a sign for each value, which also keeps the length
    stages: int
    vector: np.ndarray  # (2, padded width): the vector is the first line


def make_rotation(origin: np.ndarray, scale: float) -> Rotation:
    width = padded(len(origin), _MULTIPLE)
    stages = (width // POINT_LANES - 1).bit_length()
    flips = _signs(width) * np.float32((POINT_LANES * 2.0**stages) ** -0.5)
    return Rotation(origin, scale, flips, stages, aligned_zeros((2, width), np.float32))


@functools.cache
def _signs(width: int) -> np.ndarray:
    """Take the signs from a hash, since stored codes must outlast NumPy's random generators."""
    draws = np.frombuffer(hashlib.shake_128(b"lknn").digest(_ROUNDS * width), np.int8)
    return np.where(draws < 0, np.float32(-1), np.float32(1)).reshape(_ROUNDS, width)


@inlined
def load_vector(vectors: np.ndarray, factors: np.ndarray, row: int, rotation: Rotation) -> None:
    """Put one vector, shifted and scaled but not yet rotated, in `rotation.vector`."""
    shift_row(vectors, factors, row, rotation.origin, rotation.scale, _CLAMP, rotation.vector, 0)
    for column in range(len(rotation.origin), rotation.vector.shape[1]):
        rotation.vector[0, column] = 0


@inlined
def rotate(rotation: Rotation) -> None:
    """Rotate `rotation.vector` in place, by rounds of sign flips and Hadamard's transform."""
    line = 0  # Each stage moves the vector to the other line, and there is an even number in all.
    for turn in range(_ROUNDS):
        _mix_lanes(rotation.vector, line, rotation.flips, turn)
        for _ in range(rotation.stages):
            _mix_registers(rotation.vector, line)
            line = 1 - line


@vectorized()
def _mix_lanes(code: Code, vector: Array, line: Value, flips: Array, turn: Value) -> None:
    """Flip the signs, and apply Hadamard's transform to each run of POINT_LANES values."""
    with code.loop(0, vector.shape[1], POINT_LANES) as column:
        values = vector.load((line, column), POINT_LANES) * flips.load((turn, column), POINT_LANES)
        for bit in (1, 2, 4, 8):
            signs = code.vector([-1.0 if lane & bit else 1.0 for lane in range(POINT_LANES)], F32)
            partners = values.pick([lane ^ bit for lane in range(POINT_LANES)])
            values = values.times_plus(signs, partners)
        vector[line, column] = values


@vectorized()
def _mix_registers(code: Code, vector: Array, line: Value) -> None:
    """Write the sums and differences of one line's halves, run by run in turn, to the other line.

    This is a stage of Hadamard's transform in the form that needs no power of two for its width.
    """
    half, other = vector.shape[1] >> 1, line.like(1) - line
    with code.loop(0, half, POINT_LANES) as column:
        low, high = (vector.load((line, at), POINT_LANES) for at in (column, column + half))
        vector[other, column * 2] = low + high
        vector[other, column * 2 + POINT_LANES] = low - high
