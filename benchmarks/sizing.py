"""Partitions, shards and tasks, projected by the planner itself: `python -m benchmarks.sizing`.

For float32 rows of 64 columns and 10,000,000 queries at k = 10. No such data is made.
"""

import tempfile
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import lknn
from benchmarks import tables
from lknn.index.cells import default_cell_rows
from lknn.index.engines import ENGINES
from lknn.runtime.budget import Budget
from lknn.search.cluster import fitting_queries, plan_shards
from lknn.stages.partition import partition_sizes
from lknn.store.layout import Layout, Partition, load_encoder
from lknn.store.versions import open_index

WIDTH, K, QUERIES = 64, 10, 10_000_000
_CASES = [
    (10**7, 1, 1),
    (10**7, 16, 4),
    (10**8, 4, 1),
    (10**8, 16, 4),
    (10**9, 16, 4),
    (10**9, 64, 8),
]


class Sizing(NamedTuple):
    partitions: int
    partition_bytes: int
    cells: int
    shards: int
    block: int  # queries


def project(small: Layout, rows: int, budget: Budget) -> Sizing:
    """`small` is an index of such rows, for their size and their model."""
    row_bytes, projection = (
        small.partitions[0].bytes // small.partitions[0].rows,
        load_encoder(small.encoder).projection,
    )
    codes = ENGINES["scan"].row_bytes(load_encoder(small.encoder).metric, projection)
    size = partition_sizes(budget, rows, 4 * WIDTH, codes, projection.width, texts=0)[0]
    count = -(-rows // size)
    cells = -(-rows // count // default_cell_rows(rows, projection.width))
    each = Partition("", rows // count, cells, rows // count * row_bytes)
    layout = replace(small, partitions=(each,) * count)
    shards, block = len(plan_shards(budget, layout)), fitting_queries(budget, layout, K)
    return Sizing(count, each.bytes, cells * count, shards, block)


def sizing_table(small: Layout) -> str:
    lines = []
    for rows, gigabytes, threads in _CASES:
        plan = project(small, rows, Budget(gigabytes * 10**9, threads))
        stored = f"{plan.partitions * plan.partition_bytes / 1e9:,.0f} GB"
        partitions = f"{plan.partitions:,} of {plan.partition_bytes / 1e6:.0f} MB"
        blocks = f"{-(-QUERIES // plan.block)} of up to {plan.block:,}"
        worker = f"{gigabytes} GB, {threads}"
        lines.append(
            [f"{rows:,}", worker, stored, partitions, f"{plan.cells:,}", plan.shards, blocks]
        )
    header = [
        "Rows",
        "Worker's memory, threads",
        "Index",
        "Partitions",
        "Cells",
        "Shards",
        "Blocks",
    ]
    return tables.table(header, lines)


def main() -> None:
    with tempfile.TemporaryDirectory() as index:
        lknn.build(np.random.default_rng(0).standard_normal((100, WIDTH), np.float32), index)
        print(sizing_table(open_index(index).layout))


if __name__ == "__main__":
    main()
