"""`--abstain` answers only the rows that are as sure as held-out rows needed to be."""

from dataclasses import dataclass

import numpy as np

# A vote of few rows has few levels of confidence, so sureness is judged on at least this many.
SURENESS_DEPTH = 16


@dataclass(frozen=True)
class Abstention:
    """A row is answered if it has the `sureness`, and is no farther than `far_distance`.

    On the held-out `rows`, that rule answered the share `answered` with the wanted `accuracy`.
    """

    accuracy: float
    sureness: float | None = None  # None if no rule reaches the accuracy
    far_distance: float | None = None
    rows: int = 0
    answered: float = 0.0

    @classmethod
    def fit(
        cls,
        accuracy: float,
        sureness: np.ndarray,
        is_right: np.ndarray,
        nearest: np.ndarray,
        far_distance: float | None,
    ) -> "Abstention":
        """Find the lowest sureness at which the answered held-out rows reach `accuracy`."""
        is_near = nearest <= (np.inf if far_distance is None else far_distance)
        levels, places = np.unique(-sureness[is_near], return_inverse=True)
        rows, right = (np.cumsum(np.bincount(places, own)) for own in (None, is_right[is_near]))
        # A few rows can all be right by luck, so one wrong row is counted beyond those seen.
        if not len(enough := np.flatnonzero(right >= accuracy * (rows + 1))):
            return cls(accuracy, None, far_distance, len(nearest))
        share = float(rows[enough[-1]] / len(nearest))
        # If every held-out row could be answered, then so can rows that are less sure than any.
        least = 0.0 if enough[-1] == len(levels) - 1 else float(-levels[enough[-1]])
        return cls(accuracy, least, far_distance, len(nearest), share)

    def is_far(self, nearest: np.ndarray) -> np.ndarray:
        return nearest > (np.inf if self.far_distance is None else self.far_distance)

    def withholds(self, sureness: np.ndarray, nearest: np.ndarray) -> np.ndarray:
        return self.is_far(nearest) | (
            sureness < (np.inf if self.sureness is None else self.sureness)
        )
