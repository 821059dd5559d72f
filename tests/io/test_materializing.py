import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from lknn.errors import InputError
from lknn.io import materialize, materializing
from tests.io.reading import collect, schema_of, source_of

X = np.arange(24.0).reshape(12, 2)
FRAME = pd.DataFrame(X, index=np.arange(12) * 3)
LABELS = np.array(["b", "007", None] * 4, object)
DATA = {
    "numpy": lambda: X,
    "lists": X.tolist,
    "pandas": lambda: FRAME,
    "dask array": lambda: da.from_array(X, chunks=(5, 1)),
    "dask array of unknown size": lambda: dd.from_pandas(FRAME, npartitions=2).to_dask_array(),
    "dask frame": lambda: dd.from_pandas(FRAME, npartitions=3),
}
EXTRAS = {
    "numpy": lambda: LABELS,
    "pandas": lambda: pd.Series(LABELS, dtype="category"),
    "dask": lambda: dd.from_pandas(pd.Series(LABELS), npartitions=2),
}


def read_back(locations, **roles):
    schema = schema_of(locations[0], **roles)
    sources = [source_of(location, schema, training=True) for location in locations]
    rows = collect(batch for source in sources for batch in source.batches(5))
    return set().union(*(source.id_types for source in sources)), rows


@pytest.mark.parametrize("labels", EXTRAS)
@pytest.mark.parametrize("data", DATA)
def test_objects_read_back_in_row_order(tmp_path, monkeypatch, data, labels):
    monkeypatch.setattr(materializing, "MAX_CHUNK_ROWS", 7)
    locations = materialize(
        DATA[data](), str(tmp_path), {"y": EXTRAS[labels](), "key": np.arange(12)}
    )
    id_types, rows = read_back(locations, label="y", id="key")
    assert (rows.numbers, rows.labels) == (X.tolist(), LABELS.tolist())
    assert (id_types, rows.ids) == ({"int64"}, list(map(str, range(12))))


def test_a_column_of_vectors(tmp_path):
    _, rows = read_back(materialize(pd.DataFrame({"v": list(X)}), str(tmp_path)))
    assert rows.numbers == X.tolist()


@pytest.mark.parametrize(
    ("data", "extra", "message"),
    [
        (X, {"y": [1, 2]}, "one value for each of the 12 rows"),
        (FRAME, {"0": X[:, 0]}, "already has a column"),
        (X[:0], {}, "no rows"),
        ([[1, 2], [3]], {}, "rectangular"),
        (np.array([["a"]]), {}, "real numbers"),
    ],
)
def test_bad_objects(tmp_path, data, extra, message):
    with pytest.raises(InputError, match=message):
        materialize(data, str(tmp_path), extra)
