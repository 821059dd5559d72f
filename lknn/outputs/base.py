"""`Output` is what a job asks of each of its outputs. To add result columns, add a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from lknn.index.searcher import SearchedBlock
from lknn.reports.tally import FileTally, Tally
from lknn.store.dataset import Dataset


@dataclass(frozen=True)
class Computed:
    """This is one output's share of a block's result. Arrays cover only the answered queries."""

    columns: dict[str, pa.Array]
    tally: Tally = field(default_factory=Tally)
    lines: np.ndarray | int = 1  # how many lines of the result each query has
    losses: np.ndarray | float = np.nan  # NaN where a query's true answer is not given
    withheld: np.ndarray | bool = False  # a mask of the queries that get no prediction


def nearest_distances(block: SearchedBlock) -> np.ndarray:
    """Return each query's distance to its nearest row, which is infinite if it has none."""
    found = block.result.neighbors
    nearest = np.full(len(found.counts), np.inf)
    nearest[found.counts > 0] = found.distances[found.starts[:-1][found.counts > 0]]
    return nearest


class Output(ABC):
    """An output makes some columns of the result, and some figures of the report.

    Subclasses are frozen dataclasses, since tasks carry them and are identified by their fields.
    """

    @property
    def payload(self) -> tuple[str, ...]:
        """Name the neighbours' payload columns that it needs."""
        return ()

    @property
    def depth(self) -> int:
        """Say how many neighbours it needs, if that may be more than the job's k."""
        return 0

    @property
    def kinds(self) -> dict[str, str]:
        """Name its columns that are `text` or a `label`, though a CSV result would not show it."""
        return {}

    @property
    def values_per_query(self) -> float:
        """Say how much memory a query needs beyond its neighbours, in units of one neighbour."""
        return 0

    @abstractmethod
    def compute(self, block: SearchedBlock) -> Computed:
        """Make one block's columns and counts, on a worker."""

    def of_input(self, rows: Dataset) -> dict[str, pa.ChunkedArray]:
        """Make the columns that some rows of one input have, whether or not they are answered."""
        return {}

    def figures(self, tally: Tally, rows: FileTally, note: Callable[[str], None]) -> dict[str, Any]:
        """Turn the counts of all the blocks into entries of the report, on the driver."""
        return {}
