"""Seeded data, awkward in the ways that break nearest-neighbour code."""

import numpy as np
from hypothesis import strategies as st

KINDS = ["normal", "integers", "duplicates", "offset", "tiny", "constant", "outliers", "bits"]


def awkward(kind, count, width, seed, dtype=np.float64):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((count, width))
    if kind == "integers":
        values = np.round(values * 1.5) + 0.0
    elif kind == "duplicates":
        values = values[rng.integers(0, max(count // 10, 1), count)]
    elif kind == "offset":
        values += 1e5 if dtype == np.float32 else 1e11
    elif kind == "tiny":
        values *= 1e-30 if dtype == np.float32 else 1e-70
    elif kind == "constant":
        values[:, ::2] = 0.1
    elif kind == "outliers":
        values *= 10.0 ** rng.choice([0, 0, 0, -6, 3, 12], (count, 1))
    elif kind == "bits":
        values = (values > 0.7) * 1.0
    return values.astype(dtype)


@st.composite
def problems(draw, most_rows=700, widths=(1, 2, 3, 7, 16, 21, 70)):
    """(kind, rows, queries, k). The first queries are stored rows."""
    kind, count = draw(st.sampled_from(KINDS)), draw(st.integers(1, most_rows))
    count = draw(st.sampled_from([count, most_rows - count // 4]))
    dtype = draw(st.sampled_from([np.float32, np.float64]))
    values = awkward(
        kind, count + 37, draw(st.sampled_from(widths)), draw(st.integers(0, 999)), dtype
    )
    rows, queries = values[:count], np.vstack([values[:3], values[count:]])
    return kind, rows, queries, min(count, draw(st.sampled_from([1, 2, 5, 10, 21, 33, 90])))


def clustered(count, width, seed, clusters=40):
    """Rows and their cluster numbers. The clusters are the same for every seed."""
    centres = 2 * np.random.default_rng(12345).standard_normal((clusters, width))
    rng = np.random.default_rng(seed)
    labels = rng.integers(clusters, size=count)
    return (centres[labels] + rng.standard_normal((count, width))).astype(np.float32), labels


def embeddings(rows, width, seed):
    """Give unit vectors like a model's: topics that overlap, in a space whose spectrum falls."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    topics, mixing = fixed.standard_normal((60, 24)), fixed.standard_normal((24, width))
    latent = topics[rng.integers(60, size=rows)] + 2 * rng.standard_normal((rows, 24))
    values = latent @ mixing + 3 * rng.standard_normal((rows, width)) + 3
    return (values / np.linalg.norm(values, axis=1, keepdims=True)).astype(np.float32)
