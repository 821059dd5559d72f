"""The output of `--keep` copies columns of the input to the result."""

from dataclasses import dataclass

import pyarrow as pa

from lknn.index.searcher import SearchedBlock
from lknn.outputs.base import Computed, Output
from lknn.store.dataset import Dataset
from lknn.store.kept_columns import read_kept


@dataclass(frozen=True)
class KeptColumns(Output):
    """Ingest has stored these columns beside the rows. Each input has its own, and their types."""

    def compute(self, block: SearchedBlock) -> Computed:
        return Computed({})

    def of_input(self, rows: Dataset) -> dict[str, pa.ChunkedArray]:
        table = read_kept(rows)
        return dict(zip(table.column_names, table.columns, strict=True))
