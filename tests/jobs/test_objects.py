"""NumPy, pandas and Dask objects in place of files, and the caller's process around a job."""

import copy
from concurrent.futures import ThreadPoolExecutor

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import pytest

import lknn
from tests.samples import clustered

ROWS, LABELS = clustered(600, 3, 0, clusters=5)
FRAME = pd.DataFrame(ROWS.astype(float), columns=list("abc")).assign(y=LABELS)


@pytest.mark.parametrize(
    ("data", "label"),
    [
        (ROWS, LABELS),
        (FRAME, "y"),
        (FRAME[list("abc")], FRAME["y"]),
        (dask.array.from_array(ROWS, chunks=(77, 2)), dask.array.from_array(LABELS, chunks=100)),
        (dask.dataframe.from_pandas(FRAME, npartitions=4), "y"),
    ],
    ids=["numpy", "pandas", "series", "dask array", "dask frame"],
)
def test_objects_in_memory(jobs, data, label):
    lknn.build(data, index := jobs.path(), label=label, k=1)
    truth = {} if isinstance(label, str) else {"label": label}
    report = lknn.predict(index, data, jobs.path(), **truth)
    assert report.accuracy == 1
    assert list(report.to_pandas()["prediction"]) == list(LABELS)
    assert list(report.to_pandas()["row"]) == list(range(len(ROWS)))
    assert [file["rows"] for file in report["files"]] == [len(ROWS)]


@pytest.mark.parametrize("step", ["merge", "shuffle"])
def test_a_series_keeps_to_its_rows_through_a_shuffle(jobs, step):
    keyed = FRAME.assign(key=np.arange(len(FRAME)))
    frame = dask.dataframe.from_pandas(keyed, npartitions=6)
    if step == "merge":
        labels = dask.dataframe.from_pandas(keyed[["key", "y"]][::-1], npartitions=5, sort=False)
        frame = frame.drop(columns="y").merge(labels, on="key")
    else:
        frame = frame.shuffle("key")
    lknn.build(frame[list("abc")], index := jobs.path(), label=frame["y"], id=frame["key"], k=1)
    assert lknn.predict(index, FRAME, jobs.path()).accuracy == 1
    assert list(jobs.neighbors(index, FRAME)["neighbor_id"]) == list(keyed["key"])
    apart = [frame[names].to_dask_array(lengths=True) for names in (list("abc"), "y")]
    for data, label in (apart, (frame[list("abc")].persist(), frame["y"])):
        with pytest.raises(lknn.InputError, match="cannot be matched to rows by position"):
            lknn.build(data, jobs.path(), label=label)


def test_empty_partitions(jobs):
    frame = dask.dataframe.from_pandas(FRAME.assign(n=np.arange(len(FRAME))), npartitions=3)
    last = frame[frame["n"] >= 500][list("abc")]
    lknn.build(last, index := jobs.path(), label=LABELS[500:].astype(str), k=1)
    table = lknn.predict(index, last, jobs.path()).to_pandas()
    assert list(table["row"]) == list(range(100))
    assert list(table["prediction"]) == list(LABELS[500:].astype(str))


def test_a_bad_partition_fails_its_whole_frame(jobs):
    frame = dask.dataframe.from_pandas(FRAME.assign(a=FRAME["a"].shift(-1)), npartitions=3)
    with pytest.raises(lknn.InputError, match="column 'a' is empty"):
        lknn.predict(jobs.build(FRAME, label="y"), frame, out := jobs.path())
    assert not out.exists()


def test_a_report_does_not_give_a_later_jobs_rows(jobs):
    index, out = jobs.build(ROWS), jobs.path()
    first, second = (lknn.neighbors(index, rows, out) for rows in (ROWS[:9], ROWS[9:14]))
    assert list(second.to_pandas()["neighbor"]) == list(range(9, 14))
    with pytest.raises(lknn.InputError, match="has been replaced"):
        first.to_pandas()


@pytest.mark.parametrize("wrap", [lambda array: array, dask.array.from_array])
def test_masked_values_are_missing_and_long_ids_stay_whole(jobs, wrap):
    rows, ids = wrap(np.ma.masked_equal([[0], [1], [-9999], [3]], -9999)), 2**60 + np.arange(4)
    assert lknn.build(rows, jobs.folder / "i", id=ids, k=1, missing="drop")["dropped"] == 1
    found = lknn.neighbors(jobs.folder / "i", rows, jobs.path()).to_pandas()["neighbor_id"]
    assert found.fillna(-1).tolist() == [ids[0], ids[1], -1, ids[3]]


def test_a_masked_id_does_not_round_the_others(jobs):
    ids = np.ma.array(2**60 + np.arange(3), mask=[0, 0, 1])
    lknn.build(ROWS[:3], index := jobs.path(), id=ids, k=1)
    assert list(jobs.neighbors(index, ROWS[:2])["neighbor_id"]) == [str(2**60), str(2**60 + 1)]


def test_intervals_are_categories_and_odd_columns_can_be_ignored(jobs):
    frame = FRAME.assign(band=pd.cut(FRAME["a"], 3), z=1j, extra=[{}] * len(FRAME))
    built = lknn.build(frame, jobs.path(), label="y", ignore=["z", "extra"])
    assert built["features"][-1] == {"name": "band", "kind": "category"}


def test_overlapping_jobs_leave_the_callers_dask_alone(jobs):
    index, before = jobs.build(ROWS), copy.deepcopy(dask.config.config)
    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(lknn.neighbors, index, ROWS, jobs.path()) for _ in range(3)]
        while not all(job.done() for job in running):
            assert dask.array.ones(5).sum().compute() == 5
    assert [job.result()["rows"] for job in running] == [len(ROWS)] * 3
    assert dask.config.config == before
