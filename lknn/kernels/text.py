"""This kernel reads the plain numbers of a wide table straight into a matrix.

Arrow converts a table column by column, which for hundreds of columns is several times slower.
Only numbers that can be rounded exactly in one step are read here, and all else is left to Arrow.
"""

from typing import Any, NamedTuple

import numpy as np

from lknn.kernels.jit import inlined, kernel

_NEWLINE, _PLUS, _MINUS, _POINT, _ZERO, _LOWER_E, _UPPER_E = b"\n+-.0eE"
# Both 15 digits and a power of ten up to the 22nd are exact in float64, and so their product or
# quotient is correctly rounded.
_MOST_DIGITS, _LARGEST_POWER = 15, 22
_POWERS = np.array([float(10**power) for power in range(_LARGEST_POWER + 1)])


class Cells(NamedTuple):
    """These are the cells of some lines of text."""

    numbers: np.ndarray  # (rows, columns), with NaN for an empty cell
    is_plain: np.ndarray  # whether each column holds only plain numbers and empty cells
    starts: np.ndarray  # where each cell begins in the text, row by row, and then the text's end


def split_cells(text: bytes, delimiter: int, rows: int, width: int) -> Cells | None:
    """Split `rows` whole lines that hold no quotes. Return None if any has not `width` cells."""
    if rows * width > len(text):  # Blank lines must not claim the memory of full ones.
        return None
    starts = np.zeros(rows * width + 1, np.int32)
    cells = Cells(np.empty((rows, width)), np.ones(width, bool), starts)
    _split(np.frombuffer(text, np.uint8), delimiter, _POWERS, cells)
    return cells if starts[-1] == len(text) else None


@kernel
def _split(text: np.ndarray, delimiter: int, powers: np.ndarray, out: Cells) -> None:
    """Fill in `out`, or stop at a line of the wrong width. The text must end with a newline."""
    (rows, width), at, one = out.numbers.shape, np.uint64(0), np.uint64(1)
    for row in range(rows):
        for column in range(width):
            start, is_negative = at, text[at] == _MINUS
            first = at + np.uint64(is_negative)
            at, digits = _read_digits(text, first, 0)
            count, power = np.int64(at - first), np.int64(0)
            # A leading zero may mark a code, which the profile must see as text.
            is_plain = count == 1 or (count > 1 and text[first] != _ZERO)
            if text[at] == _POINT:
                first = at + one
                at, digits = _read_digits(text, first, digits)
                power = -np.int64(at - first)
                count, is_plain = count - power, is_plain and power < 0
            if text[at] == _LOWER_E or text[at] == _UPPER_E:
                sign = text[at + one]
                first = at + one + np.uint64((sign == _MINUS) | (sign == _PLUS))
                at, exponent = _read_digits(text, first, 0)
                is_plain = is_plain and first < at <= first + np.uint64(3)
                power += -exponent if sign == _MINUS else exponent
            value = np.nan
            if is_plain and count <= _MOST_DIGITS and -_LARGEST_POWER <= power <= _LARGEST_POWER:
                value = digits / powers[-power] if power < 0 else digits * powers[power]
            elif at != start:
                out.is_plain[column] = False
            while text[at] != delimiter and text[at] != _NEWLINE:
                at, out.is_plain[column] = at + one, False
            if (text[at] == _NEWLINE) != (column == width - 1):
                return
            at += one
            out.numbers[row, column] = -value if is_negative else value
            out.starts[np.uint64(row * width + column + 1)] = at


@inlined
def _read_digits(text: np.ndarray, at: np.uint64, number: Any) -> tuple[np.uint64, Any]:
    """Append to a number the digits that begin at `at`. Return where they end, and the number."""
    while 0 <= np.int64(text[at]) - _ZERO <= 9:
        at, number = at + np.uint64(1), 10 * number + np.int64(text[at]) - _ZERO
    return at, number
