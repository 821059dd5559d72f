"""This kernel hashes ids, so that equal ones can be found among more than memory holds.

The hashes are stored with an index, so the function must never change.
"""

import numpy as np

from lknn.kernels.jit import inlined, kernel

_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def hash_texts(content: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Give each text `content[starts[i]:starts[i + 1]]` two 64-bit words, zeros if it is empty."""
    hashes = np.empty((len(starts) - 1, 2), np.uint64)
    _hash(content, starts, hashes)
    return hashes


@inlined
def _stirred(word: np.uint64) -> np.uint64:
    """Mix a word as SplitMix64 does. No two words give one result, and zero gives zero."""
    word = (word ^ (word >> np.uint64(30))) * _FIRST
    word = (word ^ (word >> np.uint64(27))) * _SECOND
    return word ^ (word >> np.uint64(31))


@kernel
def _hash(content: np.ndarray, starts: np.ndarray, hashes: np.ndarray) -> None:
    for text in range(len(hashes)):
        start, stop = starts[text], starts[text + 1]
        left = right = _stirred(np.uint64(stop - start))
        for first in range(start, stop, 8):
            word = np.uint64(0)
            for at in range(first, min(first + 8, stop)):
                word = word << np.uint64(8) | np.uint64(content[at])
            right = _stirred(right + word) ^ left
            left = _stirred(left + right)
        hashes[text, 0], hashes[text, 1] = left, right
