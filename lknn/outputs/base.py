"""`Output` is what a job asks of each of its outputs. To add result columns, add a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from lknn.index.searcher import SearchedBlock
from lknn.reports.tally import FileTally, Tally


@dataclass(frozen=True)
class Computed:
    """This is one output's share of a block's result. Arrays cover only the answered queries."""

    columns: dict[str, pa.Array]
    tally: Tally = field(default_factory=Tally)
    lines: np.ndarray | int = 1  # how many lines of the result each query has
    losses: np.ndarray | float = np.nan  # NaN where a query's true answer is not given


class Output(ABC):
    """An output makes some columns of the result, and some figures of the report.

    Subclasses are frozen dataclasses, since tasks carry them and are identified by their fields.
    """

    payload: ClassVar[str]  # the neighbours' payload column that it needs

    @property
    def values_per_query(self) -> float:
        """Say how much memory a query needs beyond its neighbours, in units of one neighbour."""
        return 0

    @abstractmethod
    def compute(self, block: SearchedBlock) -> Computed:
        """Make one block's columns and counts, on a worker."""

    def figures(self, tally: Tally, rows: FileTally, note: Callable[[str], None]) -> dict[str, Any]:
        """Turn the counts of all the blocks into entries of the report, on the driver."""
        return {}
