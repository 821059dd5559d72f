"""The output of `lknn neighbors` has a line for each neighbour of each query."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from lknn.index.searcher import SearchedBlock
from lknn.outputs.base import Computed, Output
from lknn.outputs.tables import typed
from lknn.reports.tally import FileTally, Tally


@dataclass(frozen=True)
class NeighborList(Output):
    """This output lists each neighbour's rank, row id, id and distance."""

    id_type: str | None  # None if the training rows have no ids
    payload = "ids"

    def compute(self, block: SearchedBlock) -> Computed:
        found, fetched, _ = block.result
        columns = {"rank": pa.array(found.ranks), "neighbor": pa.array(found.row_ids)}
        if self.id_type is not None:
            columns["neighbor_id"] = typed(fetched["ids"], self.id_type)
        tally = Tally(neighbors=len(found.row_ids))
        return Computed(columns | {"distance": pa.array(found.distances)}, tally, found.counts)

    def figures(self, tally: Tally, rows: FileTally, note: Callable[[str], None]) -> dict[str, Any]:
        return {"neighbors": tally.neighbors}
