"""Whole jobs on small files, through the public functions and the command."""

import hashlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import lknn
from tests.forms import in_form


class Harness:
    def __init__(self, folder):
        self.folder, self._count = folder, itertools.count()

    def path(self, suffix=""):
        return self.folder / f"f{next(self._count)}{suffix}"

    def file(self, data):
        """Text or a dict of columns as CSV; anything else as .npy, with bare numbers as rows."""
        if isinstance(data, Path):
            return data
        if isinstance(data, str):
            (path := self.path(".csv")).write_text(data, encoding="utf-8")
        elif isinstance(data, dict | pd.DataFrame):
            pd.DataFrame(data).to_csv(path := self.path(".csv"), index=False)
        else:
            np.save(path := self.path(".npy"), np.asarray(data).reshape(len(data), -1))
        return path

    def given(self, form, columns):
        """A table as a file or an object of that form."""
        return in_form(form, pd.DataFrame(columns), self.path())

    def build(self, rows, **options):
        lknn.build(self.file(rows), index := self.path(), **{"k": 1, **options})
        return index

    def neighbors(self, index, queries=None, **options):
        data = None if queries is None else self.file(queries)
        return lknn.neighbors(index, data, self.path(), **options).to_pandas()

    def predict(self, index, queries, **options):
        report = lknn.predict(index, self.file(queries), self.path(), **options)
        return report.to_pandas(), report


def command(*arguments, cwd=None, **environment):
    line = [sys.executable, "-m", "lknn", *map(str, arguments)]
    return subprocess.run(
        line, capture_output=True, text=True, cwd=cwd, env=os.environ | environment
    )


def features(described):
    return {column["name"]: column["kind"] for column in described["features"]}


def snapshot(folder):
    """Every file below a folder, with a digest of its content."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
