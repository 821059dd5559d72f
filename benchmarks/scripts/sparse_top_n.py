"""Classify sparse rows by cosine as a user would by hand: `sparse_top_n.py TRAIN QUERIES OUT`."""

import os
import sys
from typing import Any

import numpy as np
import scipy.sparse
from sparse_dot_topn import sp_matmul_topn

K = 10


def load(path: str, width: int | None = None) -> tuple[Any, np.ndarray]:
    if path.endswith(".npz"):
        return scipy.sparse.load_npz(path), np.load(path)["label"]
    from sklearn.datasets import load_svmlight_file

    rows, labels = load_svmlight_file(path, n_features=width, zero_based=True)
    return rows, labels.astype(int)


if __name__ == "__main__":
    rows, labels = load(sys.argv[1])
    queries, truth = load(sys.argv[2], rows.shape[1])
    # TF-IDF's rows have unit length, so their products are their cosines.
    near = sp_matmul_topn(queries, rows.T, K, n_threads=os.cpu_count())
    votes = np.zeros((len(truth), labels.max() + 1), np.int32)
    np.add.at(
        votes, (np.repeat(np.arange(len(truth)), np.diff(near.indptr)), labels[near.indices]), 1
    )
    np.savetxt(sys.argv[3], predictions := votes.argmax(axis=1), "%d")
    print((predictions == truth).mean())
