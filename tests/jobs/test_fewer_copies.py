"""A build copies its rows as little as it can, and that changes no answer."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lknn
from lknn.pipeline import steps
from lknn.stages import partition
from tests import oracle
from tests.samples import clustered


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def scratch(monkeypatch):
    """The bytes that each stage has stored by the time that the trees are built."""
    sizes, build_trees = {}, steps.build_trees

    def measured(job, *arguments):
        sizes.update({stage.name: stored_bytes(stage) for stage in Path(job.workspace).iterdir()})
        return build_trees(job, *arguments)

    monkeypatch.setattr(steps, "build_trees", measured)
    return sizes


def test_a_local_array_in_few_partitions_is_written_only_as_the_index(jobs, scratch):
    rows, queries = clustered(6000, 40, 0)[0], clustered(50, 40, 1)[0]
    table = jobs.neighbors(jobs.build(rows, k=3, partition_rows=2000), queries)
    np.testing.assert_array_equal(table["neighbor"], oracle.nearest(rows, queries, 3)[1].ravel())
    assert scratch["ingest"] + scratch["partition"] < rows.nbytes / 10


@pytest.mark.parametrize(
    "change",
    [
        np.asfortranarray,
        lambda a: a.astype(">f4"),
        lambda a: a.astype("f2"),
        lambda a: a.astype("i1"),
    ],
)
def test_arrays_that_need_converting_give_the_same_answers(jobs, change):
    rows, queries = change(np.round(4 * clustered(500, 6, 0)[0])), clustered(50, 6, 1)[0]
    np.save(file := jobs.path(".npy"), rows)
    table = jobs.neighbors(jobs.build(file, k=3), queries)
    np.testing.assert_array_equal(table["neighbor"], oracle.nearest(rows, queries, 3)[1].ravel())


def test_an_array_that_changes_after_ingest_stops_the_build(jobs, monkeypatch):
    file, build_trees = jobs.file(clustered(500, 6, 0)[0]), steps.build_trees

    def changed_first(*arguments):
        np.save(file, clustered(500, 6, 1)[0])
        return build_trees(*arguments)

    monkeypatch.setattr(steps, "build_trees", changed_first)
    with pytest.raises(lknn.InputError, match="changed while it was being read"):
        jobs.build(file)


def test_small_whole_numbers_in_a_table_are_stored_narrow(jobs, scratch):
    rows = np.random.default_rng(0).integers(-300, 300, (3000, 30))
    table = pd.DataFrame(rows).add_prefix("x")
    found = jobs.neighbors(jobs.build(table, k=3, scale="none"), table[:50] + 0.25)["neighbor"]
    np.testing.assert_array_equal(found, oracle.nearest(rows, rows[:50] + 0.25, 3)[1].ravel())
    assert scratch["ingest"] < 3 * rows.size


def test_shuffled_and_unshuffled_partitions_make_the_same_index(jobs, monkeypatch):
    rows, options = clustered(3000, 8, 0)[0], {"partition_rows": 700, "missing": "drop", "k": 4}
    rows[::50, 1] = np.nan
    unshuffled = jobs.build(rows, **options)
    monkeypatch.setattr(partition, "_READ_AGAIN", 0)
    shuffled = jobs.build(rows, **options)
    assert lknn.info(shuffled)["cells"] == lknn.info(unshuffled)["cells"]
    pd.testing.assert_frame_equal(jobs.neighbors(shuffled), jobs.neighbors(unshuffled))


def test_the_build_says_what_its_network_saved(jobs):
    rows = clustered(100_000, 24, 0)[0]
    automatic = lknn.build(rows, jobs.path(), recall=0.95)
    assert (automatic["router"]["network"], automatic["router"]["network_saved"]) == (False, None)
    assert "train" not in automatic["stages"]
    trained = lknn.build(rows[:6000], jobs.path(), recall=0.95, engine="learned")["router"]
    assert trained["network"] and -0.3 < trained["network_saved"] < 0.9
