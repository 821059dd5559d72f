"""A carried column is stored as codes into its distinct values, and an empty text is missing.

So a filter tests each distinct value once, and a column of few values takes a byte a row.
"""

import numpy as np
import pyarrow as pa

from lknn.io.records import TEXT
from lknn.store.groups import Group


def coded_arrays(name: str, text: pa.Array) -> dict[str, np.ndarray]:
    """Return the arrays that store a column of text under `name`."""
    codes, names = encoded(text)
    return {name: codes, f"{name}.names": np.asarray(names).astype(TEXT)}


def encoded(text: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return the code of each value, and the distinct values."""
    coded = text.fill_null("").dictionary_encode()
    codes = coded.indices.to_numpy().astype(np.min_scalar_type(len(coded.dictionary)))
    return codes, coded.dictionary


def decoded(codes: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Return each row's text as a Python string. Rows share those, and so are quick to reorder."""
    return names.astype(object)[codes]


def read_coded(
    group: Group, name: str, start: int = 0, stop: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Read the codes of rows `start:stop`, and all the column's distinct values."""
    return group.read(name, start, stop), group.read(f"{name}.names")
