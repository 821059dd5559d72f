"""A month of daily changes to one index: `python -m benchmarks.changes [ROWS]`.

Each day adds a file of 1% of the rows, and deletes 1% by their ids. Every figure is of a whole
command. The bytes written are all that its process wrote, scratch data included.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import lknn
from benchmarks import tables
from benchmarks.scale import clustered

DAYS, QUERIES, ROUNDS = 30, (1000, 1_000_000), 2
_FILE_ROWS = 1_000_000


class Cost(NamedTuple):
    seconds: float
    written: int


def run(*arguments: object) -> Cost:
    started, line = time.perf_counter(), [sys.executable, "-m", "lknn", *map(str, arguments)]
    # A process's count of bytes includes those of the children that it has waited for.
    before = psutil.Process().io_counters().write_chars
    subprocess.run(line, check=True, capture_output=True)
    return Cost(time.perf_counter() - started, psutil.Process().io_counters().write_chars - before)


class Month:
    def __init__(self, folder: Path, rows: int) -> None:
        self.folder, self.daily, self.count, self.gone = folder, rows // 100, 0, 0
        self.leaving = np.random.default_rng(0).permutation(rows)
        (folder / "rows").mkdir()
        for start in range(0, rows, _FILE_ROWS):
            self.add(min(_FILE_ROWS, rows - start))
        self.delete(0)

    def add(self, rows: int) -> None:
        values = clustered(rows, 1, self.count)
        vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        table = pa.table({"id": self.count + np.arange(rows), "vector": vectors})
        pq.write_table(
            table,
            self.folder / "rows" / f"{self.count}.parquet",
            row_group_size=1 << 17,
            use_dictionary=False,
        )
        self.count += rows

    def delete(self, rows: int) -> None:
        self.gone += rows
        pq.write_table(pa.table({"id": self.leaving[: self.gone]}), self.folder / "gone.parquet")

    def build(self, name: str) -> Cost:
        options = (
            "--id",
            "id",
            "--exclude",
            self.folder / "gone.parquet",
            "-k",
            10,
            "--recall",
            0.95,
        )
        return run("build", self.folder / "rows", "--index", self.folder / name, *options)

    def search(self, name: str, count: int) -> tuple[float, dict[str, Any]]:
        if not (queries := self.folder / f"{count}.npy").exists():
            np.save(queries, clustered(count, 2, 0))
        cost = run("neighbors", self.folder / name, queries, "--out", out := self.folder / "out")
        report = json.loads((out / "report.json").read_text())
        shutil.rmtree(out)
        return cost.seconds, report

    def compare(self, when: str, index: str = "index") -> list[list[str]]:
        """Search the changed index and a fresh one of as many rows, in alternating rounds."""
        self.build("fresh")
        os.sync()  # No search must share the machine with the writing of a build.
        lines, described = [], lknn.info(self.folder / index)
        state = f"{described['segments']} segments, {described['deleted']:,} deleted"
        for count in QUERIES:
            runs = [[self.search(name, count) for name in (index, "fresh")] for _ in range(ROUNDS)]
            changed, fresh = (min(seconds for seconds, _ in own) for own in zip(*runs, strict=True))
            recall = f"{runs[0][0][1]['recall']['measured']:.3f}"
            lines.append(
                [
                    when,
                    state,
                    f"{count:,}",
                    f"{changed:.2f}",
                    f"{fresh:.2f}",
                    f"{changed / fresh:.2f}x",
                    recall,
                ]
            )
        shutil.rmtree(self.folder / "fresh")
        return lines


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        month = Month(folder := Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 5_000_000)
        costs = {"Full build": month.build("index")}
        size = sum(file.stat().st_size for file in (folder / "index").rglob("*") if file.is_file())
        month.add(month.daily)
        costs["Add 1%"] = month.build("index")
        month.delete(month.daily)
        costs["Delete 1%"] = month.build("index")
        days, searches = dict[str, list[Cost]](), []
        for day in range(2, DAYS + 1):
            month.add(month.daily)
            month.delete(month.daily)
            shutil.copytree(folder / "index", folder / "before", copy_function=os.link)
            cost, kind = month.build("index"), lknn.info(folder / "index")["change"]["kind"]
            if kind == "rewrite" and kind not in days:  # The index was at its slowest yesterday.
                searches += month.compare(f"Day {day - 1}", "before")
            shutil.rmtree(folder / "before")
            days.setdefault(kind, []).append(cost)
        searches += month.compare(f"Day {DAYS}")
        for kind, own in days.items():
            costs[f"Both, mean of {len(own)} later day(s): {kind}"] = Cost(*np.mean(own, axis=0))
        costs["`lknn compact`"] = run("compact", folder / "index")
    lines = [[name, f"{s:.1f}", f"{written / size:.1%}"] for name, (s, written) in costs.items()]
    print(f"{tables.hardware()}. The index takes {size / 1e6:,.0f} MB.\n")
    print(tables.table(["Command", "Seconds", "Bytes written"], lines), "\n")
    print(
        tables.table(["When", "Index", "Queries", "Seconds", "Fresh", "Ratio", "Recall"], searches)
    )


if __name__ == "__main__":
    main()
