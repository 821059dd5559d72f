"""Embeddings many times a worker's memory: `python -m benchmarks.streaming [ROWS [QUERIES]]`.

The rows are blends of wordnet384, in float32. Two worker processes of 1 GB each build the index,
and then search it in turn with two that have ample memory.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import datasets, tables
from benchmarks.scale import Usage, watched

_FILE_ROWS = 200_000
# The second lets a worker map the whole index at once. The two share those pages.
_MEMORIES = ("1GB", "24GB")


def main() -> None:
    rows, count = [*map(int, sys.argv[1:]), *(4_000_000, 200_000)[len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as scratch:
        (files := Path(scratch, "rows")).mkdir()
        for number, start in enumerate(range(0, rows, _FILE_ROWS), 1):
            np.save(files / f"{number}.npy", datasets.blends(min(_FILE_ROWS, rows - start), number))
        np.save(queries := Path(scratch, "queries.npy"), datasets.blends(count, 0))
        index, workers = Path(scratch, "index"), ("--workers", 2, "--device", "cpu", "--memory")
        options = "--index", index, "-k", 10, "--recall", 0.95, *workers, _MEMORIES[0]
        lines = [[f"Build, {rows:,} rows, 1GB", *watched("build", files, *options).cells(), "", ""]]
        runs = dict[str, list[Usage]]()
        for memory in _MEMORIES * 2:
            job = "neighbors", index, queries, "--out", Path(scratch, memory), *workers, memory
            runs.setdefault(memory, []).append(watched(*job))
        for memory, usages in runs.items():
            report = json.loads(Path(scratch, memory, "report.json").read_text())
            figures = f"{report['recall']['measured']:.4f}", f"{report['scanned_per_query']:,.0f}"
            # The time is the better of two, and any worker that either run lost is counted.
            usage = min(usages)._replace(workers=max((own.workers for own in usages), key=len))
            lines.append([f"{count:,} queries, {memory}", *usage.cells(), *figures])
    header = ["Job", "Time", "Driver", "Largest worker", "Workers lost", "Recall", "Rows scanned"]
    print(f"{tables.hardware()}.\n\n{tables.table(header, lines)}")


if __name__ == "__main__":
    main()
