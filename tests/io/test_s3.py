"""The same calls on s3:// URLs, against a moto server on loopback."""

import gzip

import dask.array as da
import fsspec.config
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from moto.server import ThreadedMotoServer

from lknn import paths
from lknn.io import find_files, materialize, read_result, write_result
from lknn.s3 import S3
from tests.io.reading import read

X = np.arange(6.0).reshape(3, 2)


@pytest.fixture(scope="module")
def bucket():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        settings = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
        patch.setitem(fsspec.config.conf, "s3", settings)
        S3.clear_instance_cache()
        paths.filesystem("s3://formats").mkdir("formats")
        yield "s3://formats"
        S3.clear_instance_cache()
    server.stop()


def test_inputs(bucket):
    with paths.write_whole(f"{bucket}/in/a.csv.gz") as stream:
        stream.write(gzip.compress(b"a,b\n0,1\n2,3\n4,5\n"))
    with paths.write_whole(f"{bucket}/in/b.npz") as stream:
        np.savez(stream, X=X)
    materialize(da.from_array(X), f"{bucket}/in/sub")
    materialize(pd.DataFrame(X), f"{bucket}/in/sub")
    files = find_files([f"{bucket}/in"])
    assert [file.location.removeprefix(f"{bucket}/in/") for file in files] == [
        "a.csv.gz",
        "b.npz",
        "sub/0-0.arrows",
        "sub/0-0.zarr",
    ]
    assert find_files([f"{bucket}/in/*"]) == files
    for file in files:
        assert read(file.location).numbers == X.tolist()


@pytest.mark.parametrize("suffix", ["csv", "parquet", "zarr"])
def test_results(bucket, suffix):
    table = pa.table({"prediction": ["a", None]})
    location = f"{bucket}/{suffix}/a.{suffix}"
    write_result(location, table.schema, [table, table])
    write_result(location, table.schema, [table])
    assert read_result(location).equals(table)
    assert paths.children(f"{bucket}/{suffix}") == [f"a.{suffix}"]
