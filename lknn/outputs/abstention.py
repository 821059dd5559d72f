"""`--abstain` answers only the rows that are as sure as held-out rows needed to be.

A query that is a copy of a training row may be far easier than one that is not. Training rows that
were repeated would then set too lax a rule, so each of the two kinds has a rule of its own.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

# A vote of few rows has few levels of confidence, so sureness is judged on at least this many.
SURENESS_DEPTH = 16
_TELLING_MISTAKES = 2  # Copies get their own rule if they are enough to be allowed so many.


class Outcomes(NamedTuple):
    """These say how some held-out rows fared."""

    sureness: np.ndarray
    is_right: np.ndarray
    nearest: np.ndarray


@dataclass(frozen=True)
class Abstention:
    """A row is answered if it has the `sureness`, and is no farther than `far_distance`.

    On the held-out `rows`, that rule answered the share `answered` with the wanted `accuracy`.
    """

    accuracy: float
    sureness: float | None = None  # None if no rule reaches the accuracy
    sureness_of_copies: float | None = None
    far_distance: float | None = None
    rows: int = 0
    answered: float = 0.0

    def fitted(self, new: Outcomes, copies: Outcomes) -> "Abstention":
        """Fit the rules on rows whose copies were left out, and on rows that found a copy."""
        (least, share), (of_copies, share_of_copies) = self._least(new), self._least(copies)
        if len(copies.nearest) * (1 - self.accuracy) < _TELLING_MISTAKES:
            of_copies = least
        rows, answered = (
            (new, share) if least is not None or of_copies is None else (copies, share_of_copies)
        )
        return replace(
            self,
            sureness=least,
            sureness_of_copies=of_copies,
            rows=len(rows.nearest),
            answered=answered,
        )

    def _least(self, rows: Outcomes) -> tuple[float | None, float]:
        """Find the lowest sureness that gives the accuracy, and the share of rows that have it."""
        is_near = ~self.is_far(rows.nearest)
        levels, places = np.unique(-rows.sureness[is_near], return_inverse=True)
        count, right = (
            np.cumsum(np.bincount(places, own)) for own in (None, rows.is_right[is_near])
        )
        # A few rows can all be right by luck, so one wrong row is counted beyond those seen.
        if not len(enough := np.flatnonzero(right >= self.accuracy * (count + 1))):
            return None, 0.0
        # If every held-out row could be answered, then so can rows that are less sure than any.
        least = 0.0 if enough[-1] == len(levels) - 1 else float(-levels[enough[-1]])
        return least, float(count[enough[-1]] / len(is_near))

    def is_far(self, nearest: np.ndarray) -> np.ndarray:
        return nearest > (np.inf if self.far_distance is None else self.far_distance)

    def withholds(self, sureness: np.ndarray, nearest: np.ndarray) -> np.ndarray:
        rules = [np.inf if own is None else own for own in (self.sureness_of_copies, self.sureness)]
        return self.is_far(nearest) | (sureness < np.where(nearest == 0, *rules))
