"""These views of a sparse confusion matrix stay readable however many classes it has."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lknn.reports.axes import Axis, count_ticks
from lknn.reports.plot import BLUE, ORANGE, Plot, gradient

WHOLE_TABLE_CLASSES = 30
EXCERPT_CLASSES = 20
PAIRS = 12
OVERVIEW_SIDE = 250

Entries = Sequence[Sequence[int]]  # [true class, predicted class, count]


@dataclass(frozen=True)
class ConfusionTable:
    """This is the part of a confusion matrix that the page shows.

    A class is given by its position in the report's list of classes.
    """

    classes: list[int]
    counts: dict[tuple[int, int], int]  # among `classes` only
    support: Counter[int]
    guessed: Counter[int]
    pairs: Entries  # the most frequent mistakes, most frequent first


def confusion_table(entries: Entries, class_count: int) -> ConfusionTable:
    """Return the whole matrix if it fits a page, or else that of the most confused classes."""
    support, guessed = Counter[int](), Counter[int]()
    for true, guess, count in entries:
        support[true] += count
        guessed[guess] += count
    wrong = (entry for entry in entries if entry[0] != entry[1])
    mistakes = heapq.nlargest(EXCERPT_CLASSES**2, wrong, key=lambda entry: entry[2])
    if class_count <= WHOLE_TABLE_CLASSES:
        classes = list(range(class_count))
    else:
        # In this order the two classes of a pair sit side by side, next to the diagonal.
        confused = [position for entry in mistakes for position in entry[:2]]
        largest = [position for position, _ in support.most_common(EXCERPT_CLASSES)]
        classes = list(dict.fromkeys(confused + largest))[:EXCERPT_CLASSES]
    shown = set(classes)
    counts = {(true, guess): n for true, guess, n in entries if true in shown and guess in shown}
    return ConfusionTable(classes, counts, support, guessed, mistakes[:PAIRS])


def confusion_overview(entries: Entries, class_count: int) -> str:
    """Draw every class in one image. Beyond `OVERVIEW_SIDE`, adjacent classes share a square."""
    true, predicted, count = np.array(entries).T
    side = min(class_count, OVERVIEW_SIDE)
    row, column = true * side // class_count, predicted * side // class_count
    share = count / np.bincount(row, count)[row]
    image = np.full((side, side, 3), 255.0)
    # The square root and the tinted low end keep a rare mistake visible beside the diagonal.
    for chosen, colors in (
        (true != predicted, ["#f6cfae", ORANGE, "#5e2400"]),
        (true == predicted, ["#c9dcf1", BLUE]),
    ):
        shares = np.zeros((side, side))
        np.add.at(shares, (row[chosen], column[chosen]), share[chosen])
        image[shares > 0] = gradient(colors, np.sqrt(shares[shares > 0]))

    x = Axis("Predicted class number", 0.5, class_count + 0.5, count_ticks)
    plot = Plot(x, Axis("True class number", x.end, x.start, count_ticks), 305, grid=False)
    plot.image(image)
    return plot.data_uri()
