"""A partition keeps the scan's quantized copy of its rows, so that no job need make it again."""

from typing import Any

import numpy as np

from lknn.index.ranges import ROW_IDS
from lknn.kernels.blocks import BLOCK_LAYOUT, CodedRows, QuantizedBlocks
from lknn.metrics import Metric
from lknn.store.groups import Group

_PREFIX = "codes."
_MAPPED = "values", ROW_IDS, f"{_PREFIX}words", f"{_PREFIX}terms"


def as_stored(blocks: QuantizedBlocks) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Give the blocks as arrays for a partition's group, and as the group's value."""
    fields = blocks._asdict()
    arrays = {name: field for name, field in fields.items() if isinstance(field, np.ndarray)}
    numbers = {name: field for name, field in fields.items() if name not in arrays}
    value = {"codes": {"layout": BLOCK_LAYOUT, "numbers": numbers}}
    return {_PREFIX + name: array for name, array in arrays.items()}, value


class StoredCodes:
    """This maps a partition's rows and blocks into memory, and checks the parts that get used."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.forget_checks()
        self._cell_starts = group.read("cell_starts")
        small = (name for name in group.arrays if name.startswith(_PREFIX) and name not in _MAPPED)
        self._fields: dict[str, Any] = {
            name.removeprefix(_PREFIX): group.read(name) for name in small
        }
        self._fields |= group.value["codes"]["numbers"]

    @classmethod
    def of(cls, group: Group) -> "StoredCodes | None":
        """Return None if the partition has no codes, or none that this machine can use."""
        suits = group.value and group.value["codes"]["layout"] == BLOCK_LAYOUT
        return cls(group) if suits and all(group.array(n).can_be_mapped for n in _MAPPED) else None

    def forget_checks(self) -> None:
        """Have each page checked again when it is next used."""
        self._arrays = [self._group.array(name) for name in _MAPPED]

    def mapped(self, metric: Metric, first_cell: int, first_position: int) -> CodedRows:
        """Map the partition, which begins at this cell and this position of its shard."""
        values, row_ids, words, terms = contents = [array.mapped() for array in self._arrays]
        blocks = QuantizedBlocks(words, terms, **self._fields)

        def check(scanned: np.ndarray, reranked: np.ndarray) -> None:
            of_rows = self._cell_starts[reranked], self._cell_starts[reranked + 1]
            of_blocks = blocks.starts[scanned], blocks.starts[scanned + 1]
            spans = of_rows, of_rows, of_blocks, of_blocks
            for array, content, span in zip(self._arrays, contents, spans, strict=True):
                array.check(content, *span)

        rows = metric.rows(values, row_ids, self._cell_starts, first_position)
        return CodedRows(rows, blocks, first_cell, check)
