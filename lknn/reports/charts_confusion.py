"""These views of a sparse confusion matrix stay readable however many classes it has."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator

from lknn.reports.charts import BLUE, ORANGE, data_uri, new_axes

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
    image = np.ones((side, side, 4))
    # The square root and the tinted low end keep a rare mistake visible beside the diagonal.
    for chosen, colors in (
        (true != predicted, ["#f6cfae", ORANGE, "#5e2400"]),
        (true == predicted, ["#c9dcf1", BLUE]),
    ):
        shares = np.zeros((side, side))
        np.add.at(shares, (row[chosen], column[chosen]), share[chosen])
        shade = LinearSegmentedColormap.from_list("", colors)
        image[shares > 0] = shade(np.sqrt(shares[shares > 0]))

    axes = new_axes("Predicted class number", "True class number", height=4.24, grid=False)
    edge = class_count + 0.5
    axes.imshow(
        image, extent=(0.5, edge, edge, 0.5), origin="upper", aspect="auto", interpolation="none"
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    return data_uri(axes)
