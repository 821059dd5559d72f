"""`lknn demo` takes scikit-learn's handwritten digits through the whole pipeline."""

import numpy as np
import pyarrow as pa
from sklearn.datasets import load_digits

from lknn import paths
from lknn.cli.bars import watching
from lknn.cli.running import run_flow
from lknn.cli.summaries import show_index, show_report
from lknn.config import BuildOptions, PredictOptions
from lknn.io import write_result
from lknn.store.outputs import writing_output

_TRAINING_ROWS = 1347
_QUERY_FILES = 3


def run_demo(out: str) -> None:
    root = paths.absolute(out)
    training, *queries = _write_digits(f"{root}/data")
    index, results = f"{root}/index", f"{root}/results"
    building = BuildOptions(
        label="digit",
        id="id",
        scale="none",
        engine="learned",
        partition_rows=400,
        cell_rows=16,
        workers=2,
    )
    print(
        f"Building an index of {_TRAINING_ROWS:,} digits. A first run compiles the kernels.",
        flush=True,
    )
    with watching() as progress:
        built = run_flow("build", {"files": [training], "index": index}, building, progress)
    show_index(built)
    print(f"\nClassifying {_QUERY_FILES} files.", flush=True)
    with watching() as progress:
        locations = {"index": index, "files": queries, "out": results}
        report = run_flow("predict", locations, PredictOptions(workers=2), progress)
    show_report(report, results)


def _write_digits(root: str) -> list[str]:
    """Write the digits as CSV files, and return their locations, the training file first."""
    digits = load_digits()
    columns = dict(zip(digits.feature_names, digits.data.T, strict=True))
    table = pa.table({"id": np.arange(len(digits.target)), **columns, "digit": digits.target})
    order = np.random.default_rng(0).permutation(len(table))
    parts = {f"{root}/train.csv": order[:_TRAINING_ROWS]}
    for number, rows in enumerate(np.array_split(order[_TRAINING_ROWS:], _QUERY_FILES)):
        parts[f"{root}/queries-{number + 1}.csv"] = rows
    with writing_output(root) as folder:
        folder.claim(list(parts))
        for location, rows in parts.items():
            write_result(location, table.schema, [table.take(rows)])
    return list(parts)
