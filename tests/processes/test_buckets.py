"""Jobs on S3, in the ways that a bucket differs from a disk."""

import errno
import io

import numpy as np
import pandas as pd
import pytest
import s3fs
import zarr

import lknn
from lknn import pipeline
from lknn.config import PredictOptions
from lknn.io import find_files
from lknn.runtime.job import Hooks
from tests.io.reading import read
from tests.processes.s3 import put, serving_s3, using_s3
from tests.samples import clustered

ROWS = clustered(100, 8, 0)[0]


@pytest.fixture
def bucket(monkeypatch):
    with serving_s3("own") as s3, using_s3(s3.direct, monkeypatch):
        yield s3.filesystem()


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    lknn.build(ROWS, index := str(tmp_path_factory.mktemp("index")), target=ROWS[:, 0], k=1)
    return index


def watch(index, folder="in"):
    places = index, f"s3://own/{folder}", "s3://own/out"
    return pipeline.classify_new_files(*places, PredictOptions(), 30, Hooks()).files


def predictions(bucket, name):
    return list(pd.read_parquet(io.BytesIO(bucket.cat_file(f"own/out/{name}")))["prediction"])


def mark_folder(bucket, key):
    """As the AWS console does."""
    bucket.call_s3("put_object", Bucket="own", Key=f"{key}/", Body=b"")


def test_a_prefix_is_watched(bucket, index):
    assert watch(index) == []
    for rows in (slice(5), slice(5, 10)):
        put(bucket, "own/in/day/a.npy", ROWS[rows])
        assert [file["output"] for file in watch(index)] == ["s3://own/out/day/a.parquet"]
        assert watch(index) == []
        assert predictions(bucket, "day/a.parquet") == list(ROWS[rows, 0])


def test_an_index_in_a_bucket_is_changed_and_compacted(bucket):
    def nearest():
        report = lknn.neighbors("s3://own/index", ROWS[[0, 95]], "s3://own/found", where="y>=0")
        return list(report.to_pandas()["neighbor"])

    def build(**options):
        return lknn.build("s3://own/rows", "s3://own/index", id="key", target="y", k=1, **options)

    table = pd.DataFrame(ROWS).add_prefix("x").assign(key=range(100), y=1.0)
    bucket.pipe_file("own/rows/b.csv", table[:90].to_csv(index=False).encode())
    build()
    bucket.pipe_file("own/rows/a.csv", table[90:].to_csv(index=False).encode())
    bucket.pipe_file("own/gone.csv", b"key\n1\n")
    change = build(exclude="s3://own/gone.csv")["change"]
    assert (change["files_read"], change["added"], change["deleted"], nearest()) == (
        1,
        10,
        1,
        [10, 5],
    )
    assert (lknn.compact("s3://own/index")["deleted"], nearest()) == (0, [10, 5])
    assert len(bucket.ls("own/index/versions", refresh=True)) == 1


def test_an_emptied_prefix_keeps_its_results_and_a_moved_one_is_followed(bucket, index):
    put(bucket, "own/in/a.npy", ROWS[:5])
    watch(index)
    bucket.mv("own/in/a.npy", "own/moved/a.npy")
    put(bucket, "own/other/a.npy", ROWS[5:9])
    with pytest.raises(lknn.InputError, match="holds the results of"):
        watch(index, "other")
    assert watch(index, "moved") == []
    assert predictions(bucket, "a.parquet") == list(ROWS[:5, 0])


def test_an_archived_object_is_answered_once_it_is_restored(bucket, index):
    np.save(content := io.BytesIO(), ROWS[:5])
    place = {"Bucket": "own", "Key": "in/a.npy"}
    bucket.call_s3("put_object", Body=content.getvalue(), StorageClass="GLACIER", **place)
    assert "storage class" in watch(index)[0]["error"]
    assert watch(index) == []
    bucket.call_s3("restore_object", RestoreRequest={"Days": 1}, **place)
    assert [file["rows"] for file in watch(index)] == [5]


def test_a_failed_read_is_not_blamed_on_an_archive(bucket, index, monkeypatch):
    def slow_down(*arguments):
        raise OSError(errno.EBUSY, "SlowDown")

    np.savez(content := io.BytesIO(), X=ROWS[:5])
    bucket.pipe_file("own/in/a.npz", content.getvalue())
    with monkeypatch.context() as patch, pytest.raises(OSError, match="SlowDown"):
        patch.setattr(s3fs.S3File, "_fetch_range", slow_down)
        watch(index)
    assert [file["rows"] for file in watch(index)] == [5]


def test_keys_that_no_disk_could_hold_are_found(bucket, index):
    keys = ["//c.npy", "/a.npy", "/sub/b.npy", "a.npy", "a.npy/d.npy", "sub//e.npy"]
    for number, key in enumerate([*keys, "/_hidden/f.npy"]):
        put(bucket, f"own/in/{key}", ROWS[number : number + 1])
    mark_folder(bucket, "in/")
    assert [file.location for file in find_files(["s3://own/in"])] == [
        f"s3://own/in/{key}" for key in keys
    ]
    results = [file["output"].removeprefix("s3://own/out/") for file in watch(index)]
    assert [predictions(bucket, name) for name in results] == ROWS[:6, :1].tolist()
    assert watch(index) == []


def test_a_leading_slash_is_refused_only_on_data(bucket):
    put(bucket, "own/a.npy", ROWS)
    bucket.call_s3("put_object", Bucket="own", Key="/logs/notes.md", Body=b"text")
    assert [file.location for file in find_files(["s3://own"])] == ["s3://own/a.npy"]
    bucket.call_s3("put_object", Bucket="own", Key="/b.csv", Body=b"1")
    with pytest.raises(lknn.InputError, match=r"s3://own//b\.csv"):
        find_files(["s3://own"])


def test_folder_markers_are_not_files(bucket, tmp_path):
    zarr.save_group(tmp_path / "a.zarr", **{"inner/X": ROWS})
    bucket.put(str(tmp_path / "a.zarr"), "own/a.zarr", recursive=True)
    for key in ("index", "a.zarr", "a.zarr/inner"):
        mark_folder(bucket, key)
    assert read("s3://own/a.zarr").numbers == ROWS.tolist()
    assert lknn.build("s3://own/a.zarr", "s3://own/index/", k=1)["rows"] == len(ROWS)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("s3://", "Name the bucket"),
        ("s3:///out", "Name the bucket"),
        ("s3://own//out", "one slash"),
        ("s3://key:se/cret@own/out", "^A URL with credentials"),
        ("s3://absent/out", "s3://absent/out.*bucket does not exist"),
    ],
)
def test_a_bad_url_is_named(bucket, index, out, message):
    with pytest.raises(lknn.InputError, match=message):
        lknn.predict(index, ROWS, out)
