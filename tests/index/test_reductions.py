"""Chunked statistics, votes, folds and cuts against plain NumPy and Python."""

import collections
import functools
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.decomposition import PCA

from lknn.kernels.dense import multiply
from lknn.kernels.votes import class_shares, neighbor_weights, shares_by_rank, vote
from lknn.preprocessing.folds import Folds
from lknn.preprocessing.moments import ColumnMoments, Scatter, whitening
from lknn.preprocessing.splits import fit_splits
from lknn.preprocessing.transform import Transform
from tests.samples import awkward

chunked = given(seed=st.integers(0, 999), chunks=st.integers(1, 12))


def merged(kind, values, chunks):
    return functools.reduce(operator.add, map(kind.of, np.array_split(values, chunks)))


@chunked
def test_column_moments_skip_gaps_and_survive_an_offset(seed, chunks):
    values = awkward("normal", 60, 4, seed) + 1e8
    values[np.random.default_rng(seed).random(values.shape) < 0.3] = np.nan
    values[:30, 0] = np.nan
    moments = merged(ColumnMoments, values, chunks)
    np.testing.assert_allclose(moments.mean, np.nanmean(values, axis=0), rtol=1e-14)
    np.testing.assert_allclose(
        moments.squares / moments.count, np.nanvar(values, axis=0), rtol=1e-6
    )
    np.testing.assert_array_equal(moments.low, np.nanmin(values, axis=0))


@settings(max_examples=25)
@chunked
def test_pca_across_chunks_is_scikit_learns(seed, chunks):
    values = awkward("normal", 200, 6, seed) * [9, 5, 3, 2, 1, 0.1] + 1e6
    for wanted in (3, 0.9):
        reference = PCA(wanted, svd_solver="full").fit(values)
        transform = Transform().projected(merged(Scatter, values, chunks), wanted, whiten=False)
        np.testing.assert_allclose(transform.variance_shares, reference.explained_variance_ratio_)
        np.testing.assert_allclose(
            abs(transform.apply(values)), abs(reference.transform(values)), atol=1e-6
        )


def test_case_17_pca_of_float32_with_an_offset():
    values = np.array([[50000, 50002], [50002, 50000], [50001, 50001]], np.float32)
    axis = Transform().projected(merged(Scatter, values, 2), 1, whiten=False).matrix[:, 0]
    np.testing.assert_allclose(axis * np.sign(axis[0]), [0.5**0.5, -(0.5**0.5)])


def test_whitening_is_the_pseudo_inverse_and_keeps_a_column_in_tiny_units():
    values = awkward("normal", 100, 3, 0)
    singular = np.cov(np.column_stack([values, 3 * values[:, 0] - values[:, 1], np.ones(100)]).T)
    matrix = whitening(singular)
    np.testing.assert_allclose(matrix @ matrix.T, np.linalg.pinv(singular), atol=1e-10)
    stretched = values * [1e-9, 1, 1e6]
    np.testing.assert_allclose(
        np.cov((stretched @ whitening(np.cov(stretched.T))).T), np.eye(3), atol=1e-9
    )


def test_a_product_does_not_depend_on_its_batch():
    left, right = awkward("normal", 101, 37, 0), awkward("normal", 37, 45, 1)
    whole = multiply(left, right)
    np.testing.assert_allclose(whole, left @ right, atol=1e-12)
    np.testing.assert_array_equal(whole, np.vstack([multiply(row[None], right) for row in left]))


@given(seed=st.integers(0, 999), weighting=st.sampled_from(["uniform", "distance"]))
def test_votes_go_to_the_most_weight_and_then_to_the_nearest_member(seed, weighting):
    rng = np.random.default_rng(seed)
    classes, distances = (
        rng.integers(4, size=(20, 9)),
        np.sort(rng.choice([0.0, 1, 1, 2, 2, 4, 4, 8], (20, 9))),
    )
    weights = neighbor_weights(distances, weighting)
    for k in range(1, 10):
        winners, confidence, tied = vote(classes[:, :k], weights[:, :k])
        for query in range(20):
            totals = collections.Counter()
            for member, weight in zip(classes[query, :k], weights[query], strict=False):
                totals[member] += weight
            leaders = [member for member in totals if totals[member] == max(totals.values())]
            assert winners[query] == leaders[0]
            assert tied[query] == (len(leaders) > 1)
        np.testing.assert_allclose(
            shares_by_rank(classes[:, :k], weights[:, :k]).max(axis=1), confidence
        )
        np.testing.assert_allclose(
            class_shares(classes[:, :k], weights[:, :k], 4).max(axis=1), confidence
        )


@given(seed=st.integers(0, 999), count=st.integers(2, 10))
def test_folds_are_even_within_every_class(seed, count):
    classes = np.sort(np.random.default_rng(seed).choice(4, 203, p=[0.7, 0.2, 0.07, 0.03]))

    def deal(folds):
        turns = folds.first_turns(np.bincount(classes))
        return np.concatenate(
            [folds.deal(classes[at:][:50], turns, at) for at in range(0, 203, 50)]
        )

    folds = deal(Folds(count, None, seed))
    for rows in [slice(None), *(classes == c for c in range(4))]:
        assert np.ptp(np.bincount(folds[rows], minlength=count)) <= 1
    held = deal(Folds(1, 0.25, seed)) == 0
    assert abs(held[classes == 0].sum() - (classes == 0).sum() / 4) <= 1
    assert (folds != deal(Folds(count, None, seed + 1))).any()


def test_even_copies_of_one_row_are_cut_evenly():
    points, row_ids = np.zeros((1000, 3), np.float32), np.arange(1000)
    splits = fit_splits(points[::5], row_ids[::5], 5, along_axes=False)
    assert np.bincount(splits.assign(points, row_ids)).tolist() == [200] * 5
