import os

import numpy as np
import pytest
import zarr

from lknn.errors import InputError
from lknn.io import InputFile, find_files, result_locations, top_folder
from tests.io.reading import saved


def found(folder, *patterns, exclude=()):
    files = find_files([str(folder / p) for p in patterns], [str(folder / e) for e in exclude])
    return [os.path.relpath(file.location, folder) for file in files]


def touch(folder, *names):
    for name in names:
        saved(folder, "a\n1\n", name)


def test_natural_order_within_a_pattern_and_given_order_between(tmp_path):
    names = [f"{number}.npy" for number in range(11)]
    touch(tmp_path, *names)
    assert found(tmp_path, ".") == found(tmp_path, "*.npy") == names
    assert found(tmp_path, "10.npy", "*") == ["10.npy", *names[:10]]


@pytest.mark.parametrize("pattern", [".", "*", "**/*"])
def test_folders_skip_what_is_not_data(tmp_path, pattern):
    touch(tmp_path, "a.CSV", "sub/b.tsv.gz", "out/a.csv", "notes.txt", "report.json")
    touch(tmp_path, "_SUCCESS", "._a.csv", "~$a.xlsx", ".cache/c.csv", "_temporary/d.csv")
    zarr.save_array(tmp_path / "vectors", np.ones((4, 2)))
    assert found(tmp_path, pattern, exclude=["out"]) == ["a.CSV", "sub/b.tsv.gz", "vectors"]


def test_names_asked_for_are_taken(tmp_path):
    touch(tmp_path, "a.txt", "b[1].csv", "_c.csv")
    assert found(tmp_path, "*.txt", "b[1].csv", "_*.csv") == ["a.txt", "b[1].csv", "_c.csv"]


def test_links_count_once(tmp_path):
    touch(tmp_path, "a.csv")
    (tmp_path / "b.csv").symlink_to(tmp_path / "a.csv")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert found(tmp_path, ".") == ["a.csv"]


def test_stamps_follow_content(tmp_path):
    touch(tmp_path, "a.csv")
    zarr.save_array(tmp_path / "b.zarr", np.ones((4, 2)))
    before = find_files([str(tmp_path)])
    assert find_files([str(tmp_path)]) == before
    for path in (tmp_path / "a.csv", tmp_path / "b.zarr/c/0/0"):
        os.utime(path, (1, 1))
    assert not set(find_files([str(tmp_path)])) & set(before)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("b.csv", "no such file"), ("*.csv", "no data files"), (".", "no data"), ("a.pdf", "suffix")],
)
def test_nothing_found(tmp_path, pattern, message):
    touch(tmp_path, "a.pdf")
    with pytest.raises(InputError, match=message):
        found(tmp_path, pattern)


def results(*locations, out="/out", format=None):
    files = [InputFile(location, 1, "") for location in locations]
    return result_locations(files, top_folder([], files), out, format)


def test_results_mirror_the_inputs():
    assert results("/in/a.v2.tsv.gz") == ["/out/a.v2.csv"]
    assert results("/in/x/a.xlsx", "/in/y/a.npy") == ["/out/x/a.csv", "/out/y/a.parquet"]
    assert results("s3://b/in/report.json", format="zarr") == ["/out/report.zarr"]


def test_inputs_never_share_a_result():
    assert results("/in/a.csv", "/in/a.tsv") == ["/out/a.csv.csv", "/out/a.tsv.csv"]
    crowded = results("/in/a.csv", "/in/A.csv", "/in/a.csv.csv", "/in/a.csv.gz")
    assert len({location.lower() for location in crowded}) == 4
    assert results("/in/a.npy", "/in/a.parquet/0.parquet")[0] == "/out/a.npy.parquet"


def test_inputs_are_never_overwritten(tmp_path):
    touch(tmp_path, "in/a.csv")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    with pytest.raises(InputError, match="would overwrite"):
        results(f"{tmp_path}/in/a.csv", out=f"{tmp_path}/link")
    with pytest.raises(InputError, match="would overwrite"):
        results("/in/a.zarr", out="/in/a.zarr")
