"""A table's columns and kinds do not depend on its rows' order, its files or its format."""

import re

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

import lknn
from lknn.config import ReadOptions, Roles, RunOptions
from lknn.io import find_files
from lknn.runtime.job import Hooks, start_job
from lknn.stages.ingest.columns import find_schema
from tests.forms import WRITERS, in_form


def late(common, rare):
    """A column whose last few rows are of another sort."""
    return lambda n, rng: [*common(n - 3, rng), *rare(3, rng)]


def fractions(n, rng):
    return rng.standard_normal(n).round(4)


def words(*choices):
    return lambda n, rng: rng.choice(choices, n)


def blanks(n, rng):
    return [None] * n


def spelled(values):
    return lambda n, rng: list(map(str, values(n, rng)))


COLUMNS = {
    "mass": fractions,
    "count": lambda n, rng: rng.integers(0, 9, n),
    "Id": lambda n, rng: np.arange(n) + 1,
    "visit": lambda n, rng: np.arange(n) + 100,
    "shop_id": lambda n, rng: np.arange(n) // 2,
    "almost_id": lambda n, rng: np.r_[np.arange(n - 1), 0],
    "ripe": lambda n, rng: rng.random(n) < 0.5,
    "answer": late(words("yes", "no"), words("maybe")),
    "colour": words("red", "green", "blue"),
    "grade": late(words("1st", "A", "B"), words("7")),
    "lead": late(words("<0.1"), spelled(fractions)),
    "depth": late(spelled(fractions), words("lost")),
    "rare": late(blanks, fractions),
    "rare_word": late(blanks, words("this", "that")),
    "code": lambda n, rng: [f"C{number}x" for number in range(n)],
    "day": lambda n, rng: [f"2024-03-{day:02}" for day in rng.integers(1, 29, n)],
}


def outcome(job, paths, missing):
    """The schema's columns and id; or each problem, without the places that it names."""
    try:
        schema, _ = find_schema(
            job, find_files(list(map(str, paths))), Roles(label="y"), ReadOptions(), missing
        )
    except lknn.InputError as error:
        places = (
            r"/\S+: |( in /\S+,| at) (sheet )?(line|row) \d+|data row \d+ \(counting from 0\), "
        )
        return re.sub(places, "", str(error))
    return schema.columns, schema.id, schema.left_out


def test_shuffled_split_and_saved_at_random_a_table_reads_the_same(jobs):
    @settings(max_examples=60)
    @given(
        st.lists(st.sampled_from(list(COLUMNS)), max_size=4, unique=True),
        st.sampled_from([12, 150, 400]),
        st.sampled_from(["error", "impute"]),
        st.lists(st.sampled_from(list(WRITERS)), min_size=1, max_size=4),
        st.integers(0, 999),
    )
    def check(names, rows, missing, forms, seed):
        rng = np.random.default_rng(seed)
        columns = {name: COLUMNS[name](rows, rng) for name in names}
        table = pd.DataFrame(
            {"x": fractions(rows, rng), **columns, "y": words("p", "q")(rows, rng)}
        )
        cuts = np.sort(rng.choice(np.arange(1, rows), len(forms) - 1, replace=False))
        parts = np.split(rng.permutation(rows), cuts)
        files = [in_form(f, table.iloc[p], jobs.path()) for f, p in zip(forms, parts, strict=True)]
        assert outcome(job, files, missing) == outcome(job, [jobs.file(table)], missing)

    with start_job(RunOptions(), str(jobs.path()), [], Hooks()) as job:
        check()
