"""Faults reported by users of other kNN tools, in every engine, on one partition and many."""

import numpy as np
import pytest

import lknn

LAYOUTS = [
    {"engine": engine, "partition_rows": rows}
    for engine in ("kdtree", "scan", "learned")
    for rows in (None, 2)
]
CROSS = [[1.0, 0], [0, 1], [-1, 0], [0, -1]]


@pytest.fixture(params=LAYOUTS, ids=lambda layout: "-".join(map(str, layout.values())))
def layout(request):
    return request.param | ({"train_steps": 5} if request.param["engine"] == "learned" else {})


def pairs(table):
    return list(zip(table["neighbor"], table["distance"], strict=True))


def test_cases_1_2_3_a_large_offset_alone_in_a_crowd_and_on_a_row(jobs, layout):
    rows = np.array([[100003, 1e5], [100001, 1e5], [100002, 1e5]], np.float32)
    index, query = jobs.build(rows, k=3, **layout), np.array([[1e5, 1e5]], np.float32)
    assert pairs(jobs.neighbors(index, query)) == [(1, 1), (2, 2), (0, 3)]
    crowd = (1e5 + 50 * np.random.default_rng(0).standard_normal((70_000, 2))).astype(np.float32)
    crowd[41_000], crowd[5] = query[0], rows[2]
    table = jobs.neighbors(index, crowd)
    assert pairs(table[table["row"] == 41_000]) == [(1, 1), (2, 2), (0, 3)]
    assert pairs(table[table["row"] == 5])[0] == (2, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": "zscore", "pca": 3},
        {"metric": "mahalanobis"},
        {"metric": "cosine"},
        {"metric": "tanimoto"},
    ],
)
def test_case_3_a_stored_row_is_at_zero_after_any_transform(jobs, options):
    rows = np.random.default_rng(0).standard_normal((300, 5)) * 1e3 + 1e6
    table = jobs.neighbors(jobs.build(rows, partition_rows=100, **options), rows[::-7])
    assert pairs(table) == [(row, 0) for row in range(299, -1, -7)]


def test_case_4_small_integers_do_not_wrap(jobs, layout):
    index = jobs.build(np.array([16, 3, 255], np.uint8), k=3, **layout)
    assert pairs(jobs.neighbors(index, np.array([0], np.uint8))) == [(1, 3), (0, 16), (2, 255)]


def test_cases_5_6_ties_go_to_the_lower_row_at_every_k(jobs, layout):
    index = jobs.build(CROSS, **layout)
    for k in range(1, 5):
        assert list(jobs.neighbors(index, [[0.0, 0]], k=k)["neighbor"]) == list(range(k))


def test_case_7_a_tied_vote_goes_to_the_nearest_member(jobs, layout):
    index = jobs.build("x,y\n1,b\n2,a\n", label="y", k=2, scale="none", **layout)
    table, _ = jobs.predict(index, "x\n0\n", proba=True)
    assert table.to_dict("records") == [
        {"row": 0, "prediction": "b", "confidence": 0.5, "proba_a": 0.5, "proba_b": 0.5}
    ]


def test_case_8_rows_at_distance_zero_share_the_weight(jobs, layout):
    options = {"target": "y", "k": 3, "weights": "distance", "scale": "none"}
    index = jobs.build("x,y\n0,2\n0,4\n1,100\n", **options, **layout)
    assert list(jobs.predict(index, "x\n0\n")[0]["prediction"]) == [3]


def test_case_9_a_self_join_leaves_a_row_out_by_its_number(jobs, layout):
    assert pairs(jobs.neighbors(jobs.build([5.0, 5, 9], **layout))) == [(1, 0), (0, 0), (0, 4)]


def test_case_10_a_file_of_copies(jobs, layout):
    many = layout | {"partition_rows": layout["partition_rows"] and 80_000, "cell_rows": 4096}
    rows = np.repeat([7.0, 8.0], 15_000 if layout["engine"] == "learned" else 150_000)
    assert list(jobs.neighbors(jobs.build(rows, **many), [7.9])["neighbor"]) == [len(rows) // 2]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_case_11_a_value_that_is_no_number(jobs, bad):
    expected = r"f\d+\.npy: data row 1 .*column 0 is .*\n.*--missing impute.*--missing drop"
    with pytest.raises(lknn.InputError, match=expected):
        jobs.build([0, bad, 1])
    with pytest.raises(lknn.InputError, match=expected):
        jobs.neighbors(jobs.build([0.0, 1]), [0, bad, 1])


def test_case_12_k_above_the_row_count(jobs, layout):
    with pytest.raises(lknn.InputError, match="k is 3, but a query has only 2 training rows"):
        jobs.build([0.0, 1], k=3, **layout)
    index = jobs.build([0.0, 1], **layout)
    with pytest.raises(lknn.InputError, match="k is 3"):
        jobs.neighbors(index, [0.0], k=3)
    with pytest.raises(lknn.InputError, match="only 1 other"):
        jobs.neighbors(index, k=2)


@pytest.mark.parametrize("partition_rows", [None, 2])
def test_case_13_the_search_widens_until_it_has_k(jobs, partition_rows):
    index = jobs.build([0.0, 10, 11], engine="learned", cell_rows=2, partition_rows=partition_rows)
    assert list(jobs.neighbors(index, [0.0], k=2, threshold=1)["neighbor"]) == [0, 1]


def test_case_14_zero_vectors_and_empty_sets(jobs, layout):
    rows = [[0.0, 0], [1, 0], [1, 1]]
    if layout["engine"] == "kdtree":
        with pytest.raises(lknn.InputError, match="kd-tree cannot bound"):
            jobs.build(rows, metric="cosine", **layout)
        return
    for metric, expected in [
        ("cosine", [1, 1, 1]),
        ("jaccard", [0, 1, 1]),
        ("tanimoto", [0, 1, 1]),
    ]:
        index = jobs.build(rows, metric=metric, k=3, **layout)
        assert pairs(jobs.neighbors(index, [[0.0, 0]])) == list(enumerate(expected))


def test_case_15_mahalanobis_uses_the_training_rows_covariance(jobs, layout):
    index = jobs.build([[0.0, 0], [2, 0], [0, 4], [2, 4]], metric="mahalanobis", k=4, **layout)
    for queries in ([[0.0, 0]], [[0.0, 0], [100, 0]]):
        distances = jobs.neighbors(index, queries)["distance"][:4]
        np.testing.assert_allclose(distances, np.sqrt([0, 3, 3, 6]))


@pytest.mark.parametrize("scale", ["zscore", "minmax"])
def test_case_16_a_constant_column_adds_nothing(jobs, layout, scale):
    index = jobs.build([[0.1, 0], [0.1, 1], [0.1, 2]], scale=scale, **layout)
    assert pairs(jobs.neighbors(index, [[55.0, 1]])) == [(1, 0)]


def test_case_17_pca_of_float32_with_an_offset(jobs, layout):
    rows = np.array([[50000, 50002], [50002, 50000], [50001, 50001]], np.float32)
    table = jobs.neighbors(jobs.build(rows, pca=1, k=3, **layout), rows[:1])
    np.testing.assert_allclose(pairs(table), [(0, 0), (2, 2**0.5), (1, 8**0.5)])


def test_case_18_columns_match_by_name(jobs, layout):
    index = jobs.build("a,b\n0,9\n9,0\n5,5\n", **layout)
    assert pairs(jobs.neighbors(index, "b,a\n0,9\n")) == [(1, 0)]


def test_case_19_files_are_numbered_in_natural_order(jobs, layout):
    (folder := jobs.path()).mkdir()
    for number in range(11):
        np.save(folder / f"{number}.npy", [[float(number)]])
    index = jobs.build(folder, **layout)
    assert list(jobs.neighbors(index, [2.0, 10.0])["neighbor"]) == [2, 10]
    assert lknn.info(index)["files"][10] == {
        "input": str(folder / "10.npy"),
        "first_row": 10,
        "rows": 1,
    }


def test_case_20_an_empty_radius_gives_no_neighbours(jobs, layout):
    index = jobs.build([0.0, 1, 2], **layout)
    table = jobs.neighbors(index, [50.0, 1.5, 60], radius=0.5)
    assert list(zip(table["row"], table["neighbor"], strict=True)) == [(1, 1), (1, 2)]
    assert jobs.neighbors(index, [50.0], radius=0.5).empty
