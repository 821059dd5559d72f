import sys
import tracemalloc

import h5py
import numpy as np
import pytest
import zarr

from lknn.errors import InputError
from tests.io.reading import collect, read, read_queries, saved, schema_of, source_of

X = np.arange(60, dtype=np.float32).reshape(20, 3)
LABELS = ["café", "007"] * 10


def vecs(rows):
    return b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in rows)


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def save_zarr(version):
    def save(path, **arrays):
        group = zarr.open_group(path, mode="w", zarr_format=version)
        for name, values in arrays.items():
            group.create_array(name, data=values, chunks=(4, *values.shape[1:]))

    return save


BARE = {
    "a.npy": lambda path: np.save(path, X),
    "by-column.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "big-endian.npy": lambda path: np.save(path, X.astype(">i4")),
    "images.npy": lambda path: np.save(path, np.asfortranarray(X.reshape(20, 1, 3))),
    "unnamed.npz": lambda path: np.savez(path, X),
    "by-column.npz": lambda path: np.savez_compressed(path, X=np.asfortranarray(X)),
    "a.fvecs": lambda path: path.write_bytes(vecs(X)),
    "a.bvecs": lambda path: path.write_bytes(vecs(X.astype(np.uint8))),
    "no-suffix": lambda path: zarr.save_array(path, X),
}


@pytest.mark.parametrize("name", BARE)
def test_bare_arrays(tmp_path, name):
    path = tmp_path / name
    BARE[name](path)
    source = source_of(path, schema_of(path))
    assert (source.rows, source.splittable) == (20, path.suffix != ".npz")
    assert collect(source.batches(7)).numbers == X.tolist()
    assert collect(source.batches(4, 5, 15)).numbers == X[5:15].tolist()


@pytest.mark.parametrize(
    ("name", "save", "labels"),
    [
        ("a.npz", np.savez, np.array(LABELS)),
        ("a.h5", save_hdf5, np.array(LABELS, h5py.string_dtype())),
        ("2.zarr", save_zarr(2), np.array(LABELS)),
        ("3.zarr", save_zarr(3), np.array(LABELS, np.dtypes.StringDType())),
    ],
)
def test_named_arrays(tmp_path, name, save, labels):
    path = tmp_path / name
    save(path, X=X, other=X[:, :2], y=labels, key=np.arange(20), value=X[:, :1])
    rows = read(path, label="y", id="key", target="value")
    assert (rows.numbers, rows.labels) == (X.tolist(), LABELS)
    assert (rows.ids, rows.targets) == (list(map(str, range(20))), X[:, 0].tolist())
    assert source_of(path, schema_of(path, id="key")).id_types == {"int64"}
    assert read(path, features=("other",)).numbers == X[:, :2].tolist()
    with pytest.raises(InputError, match=r"no array named 'keys'(?s:.*)in it: 'key'"):
        read(path, id="keys")
    with pytest.raises(InputError, match="one value for each of the 20 rows"):
        read(path, label="other")


def test_the_ann_benchmarks_layout(tmp_path):
    path = tmp_path / "a.hdf5"
    save_hdf5(path, train=X, test=X[:2] + 1, neighbors=np.zeros((2, 5)))
    assert read(path).numbers == X.tolist()
    assert read_queries(path, schema_of(path)).numbers == (X[:2] + 1).tolist()
    np.save(tmp_path / "a.npy", X)
    assert read_queries(path, schema_of(tmp_path / "a.npy")).numbers == (X[:2] + 1).tolist()


def test_zarr_splits_at_chunks(tmp_path):
    save_zarr(3)(tmp_path / "a.zarr", X=X)
    source = source_of(tmp_path / "a.zarr", schema_of(tmp_path / "a.zarr"))
    assert source.split(7) == [(0, 8), (8, 16), (16, 20)]


def test_one_dimension_keeps_its_precision(tmp_path):
    np.save(tmp_path / "a.npy", np.array([16, 3, 255], np.uint8))
    (batch,) = source_of(tmp_path / "a.npy", schema_of(tmp_path / "a.npy")).batches(10)
    assert (batch.numbers.dtype, batch.numbers.tolist()) == (np.uint8, [[16], [3], [255]])


@pytest.mark.parametrize("order", "CF")
def test_npz_members_stream(tmp_path, order):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, X=np.zeros((250_000, 8), order=order))
    source = source_of(path, schema_of(path))
    tracemalloc.start()
    rows = sum(len(batch.numbers) for batch in source.batches(5000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 250_000
    assert peak < 4 << 20


def test_pickles_are_never_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", X=X, y=np.array(LABELS, object))
    assert read(tmp_path / "a.npz").numbers == X.tolist()
    with pytest.raises(InputError, match="array 'y' holds pickled"):
        read(tmp_path / "a.npz", label="y")
    np.save(tmp_path / "a.npy", X.astype(object))
    with pytest.raises(InputError, match="pickled"):
        read(tmp_path / "a.npy")


@pytest.mark.parametrize("name", ["a.npy", "unnamed.npz", "a.fvecs", "a.h5"])
def test_truncated_files(tmp_path, name):
    path = tmp_path / name
    BARE.get(name, lambda path: save_hdf5(path, X=X))(path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(InputError, match=f"{name}(?s:.*)cut short"):
        read(path)


def test_other_broken_arrays(tmp_path, monkeypatch):
    uneven = vecs([X[0], X[1, :2], X.ravel()[:4]])
    with pytest.raises(InputError, match="row 1: the vector has 2 numbers"):
        read(saved(tmp_path, uneven, "a.fvecs"))
    np.save(tmp_path / "a.npy", X[:0])
    with pytest.raises(InputError, match="no data rows"):
        read(tmp_path / "a.npy")
    save_hdf5(tmp_path / "a.h5", X=X)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match="`hdf5` extra"):
        read(tmp_path / "a.h5")
