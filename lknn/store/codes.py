"""A partition keeps its rows' codes, so that no job need make them again."""

import functools
from typing import Any, cast

import numpy as np

from lknn.index.codes import CODES, Code, codes_for
from lknn.index.ranges import ROW_IDS
from lknn.index.shard import Shard
from lknn.kernels.parts import RUN_ROWS, Codes, Part, Reads
from lknn.kernels.tags import NO_TAGS
from lknn.metrics import Metric
from lknn.store.arrays import StoredArray, unmap_pages
from lknn.store.groups import Group
from lknn.store.row_ids import UNCHANGED, Numbering

_ROWS = "values", ROW_IDS


def as_stored(shard: Shard) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Make every code that suits a shard, as arrays for a partition's group and as its value."""
    arrays, value = dict[str, np.ndarray](), {}
    for code in codes_for(shard.metric, shard.projection):
        fields = code.make(shard)._asdict()
        numbers = {name: own for name, own in fields.items() if not isinstance(own, np.ndarray)}
        arrays |= {f"{code.name}.{name}": fields[name] for name in fields if name not in numbers}
        value[code.name] = {"layout": code.layout, "numbers": numbers}
    return arrays, value


class StoredCodes:
    """This maps a partition's rows and codes into memory, and checks the parts that get used."""

    def __init__(self, group: Group, numbering: Numbering, tags: np.ndarray) -> None:
        self._group, self._cell_starts = group, group.read("cell_starts")
        self._numbering, self._tags = numbering, tags
        self._recounted: set[str] = set()
        self._small: dict[str, dict[str, Any]] = {}
        self._large: dict[str, StoredArray] = {}

    @classmethod
    def of(
        cls, group: Group, numbering: Numbering = UNCHANGED, tags: np.ndarray = NO_TAGS
    ) -> "StoredCodes | None":
        """Return None if the partition has no codes, or any that this machine cannot use."""
        layouts = {code.name: code.layout for code in CODES}
        suits = group.value and all(own["layout"] == layouts[n] for n, own in group.value.items())
        return (
            cls(group, numbering, tags) if suits and group.array("values").can_be_mapped else None
        )

    def forget_checks(self) -> None:
        """Have each page checked again when it is next used."""
        self._large = {}

    def mapped(
        self, code: Code[Codes], metric: Metric, first_cell: int, first_row: int, streams: bool
    ) -> Part[Codes]:
        """Map the partition, which begins at this cell and this position of its shard.

        If it `streams`, its pages leave the process's memory each time that they have been used.
        """
        large, small = code.by_row + code.by_block, self._read_small(code)
        names = [*_ROWS, *(f"{code.name}.{name}" for name in large)]
        arrays = [self._large.setdefault(name, self._group.array(name)) for name in names]
        values, row_ids, *mapped = contents = [array.mapped() for array in arrays]
        runs = np.minimum(np.arange(0, len(values) + RUN_ROWS, RUN_ROWS), len(values))

        def after_use(reads: Reads) -> None:
            marked = [(reads.runs, runs)] * len(_ROWS) + [(reads.coded_runs, runs)] * len(
                code.by_row
            )
            marked += [(reads.cells, small["starts"]) for _ in code.by_block]
            for array, content, (mask, starts) in zip(arrays, contents, marked, strict=True):
                if len(used := np.flatnonzero(mask)):
                    array.check(content, starts[used], starts[used + 1])
                    if streams:
                        unmap_pages(content)

        codes = code.kind(**dict(zip(large, mapped, strict=True)), **small)
        row_ids = row_ids if self._numbering == UNCHANGED else self._renumbered
        rows = metric.rows(values, row_ids, self._cell_starts, first_row, self._tags)
        if code.name not in self._recounted and (len(self._tags) or self._numbering != UNCHANGED):
            small |= (recounted := code.recount(codes, rows))
            codes = cast(Any, codes)._replace(**recounted)
            self._recounted.add(code.name)
        return Part(rows, codes, first_cell, after_use)

    @functools.cached_property
    def _renumbered(self) -> np.ndarray:
        return self._numbering.apply(self._group.read(ROW_IDS))

    def _read_small(self, code: Code[Any]) -> dict[str, Any]:
        """Read and keep the fields of a code that are too small to be worth mapping."""
        if code.name not in self._small:
            own = (name.partition(".") for name in self._group.arrays)
            fields = {field for prefix, _, field in own if prefix == code.name}
            self._small[code.name] = self._group.value[code.name]["numbers"] | {
                field: self._group.read(f"{code.name}.{field}")
                for field in fields.difference(code.by_row, code.by_block)
            }
        return self._small[code.name]
