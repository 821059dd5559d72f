"""Inputs at which a figure or a distance is easily wrong."""

import re

import numpy as np
import pytest

import lknn
from tests.samples import clustered


def test_under_hamming_a_missing_category_matches_nothing(jobs):
    rows = "colour,size\nred,1\n,1\n,1\nred,1\n"
    index = jobs.build(rows, metric="hamming", missing="impute")
    assert list(jobs.neighbors(index, "colour,size\npurple,1\n,1\n")["distance"]) == [1, 1]
    assert list(jobs.neighbors(index)["distance"]) == [0, 1, 1, 0]


def test_a_column_of_rounding_errors_adds_nothing(jobs):
    index = jobs.build({"x": [0.0, 1.0, 3.0], "total": [1.0, 1 - 2e-16, 1 + 4e-16]})
    table = jobs.neighbors(index, {"x": [1.0], "total": [1.000001]})
    assert table[["neighbor", "distance"]].values.tolist() == [[1, 0]]


def test_labels_match_by_value_only_as_whole_numbers(jobs):
    index = jobs.build("x,y\n0,1234567890123456789\n5,1.1\n9,7\n", label="y")
    assert jobs.predict(index, "x,y\n0,1234567890123456788\n5,1.10\n")[1]["accuracy"] == 0
    assert jobs.predict(index, "x,y\n9,7.00\n9,7.000e+00\n")[1]["accuracy"] == 1


def test_a_constant_target_has_no_r2(jobs):
    index = jobs.build("x,t\n0,1\n9,2\n", target="t")
    assert jobs.predict(index, "x,t\n" + "1,19.99\n" * 30)[1]["r2"] is None


def test_an_empty_radius_is_far_only_if_it_is_wide_enough_to_tell(jobs):
    rows = clustered(500, 3, 0)[0]
    index, queries = jobs.build(rows), jobs.file(rows[:50] + 1000)
    for radius, share in ((50, 1), (1e-6, None)):
        (file,) = lknn.neighbors(index, queries, jobs.path(), radius=radius)["files"]
        assert (file["far_share"], file["far"]) == (share, bool(share))


def test_a_radius_search_counts_what_it_found(jobs):
    index, queries = jobs.build(np.arange(5.0)), jobs.file(np.array([0.5, 2, 50, 60]))
    report = lknn.neighbors(index, queries, out := jobs.path(), radius=1)
    assert (report["neighbors"], report["without_neighbors"]) == (5, 2)
    assert "none for 2 rows" in (out / "report.html").read_text()


def test_doubled_training_rows_do_not_make_new_ones_far(jobs):
    rows, queries = np.random.default_rng(0).normal(size=(2, 500, 3))
    index = jobs.build(np.concatenate([rows, rows]))
    report = lknn.neighbors(index, [jobs.file(queries), jobs.file(queries + 9)], jobs.path())
    assert [file["far"] for file in report["files"]] == [False, True]


def test_the_page_scores_only_labelled_rows(jobs):
    rows = "x,y\n0,a\n5,b\n9,c\n"
    queries = jobs.file("x,y\n0,a\n5,a\n9,c\n" + "0,\n" * 70)
    lknn.predict(jobs.build(rows, label="y"), queries, out := jobs.path())
    cells = r'<bdi>(.)</bdi></td><td class="wide">(\d+)</td><td class="wide">(\d+)<'
    table = re.findall(cells, (out / "report.html").read_text())
    assert table == [("b", "0", "1"), ("a", "2", "1"), ("c", "1", "1")]


def test_a_regressors_sample_keeps_its_few_targets(jobs):
    index = jobs.build("x,t\n0,1\n9,2\n", target="t")
    sample = jobs.predict(index, "x,t\n" + "1,\n" * 9000 + "2,7\n" * 12)[1]["sample"]
    assert sample["true"].count(7) == 12


def test_every_validation_file_is_scored(jobs):
    rows, good = jobs.file("x,y\n0,a\n9,b\n"), jobs.file("x,y\n1,a\n")
    options = {"label": "y", "k": 1, "floor": 0.9}
    built = lknn.build(rows, jobs.path(), validate=[good, jobs.file("x,y\n8,\n")], **options)
    assert built["notes"] == ["1 of 2 validation rows have gaps, and were not scored."]
    with pytest.raises(lknn.InputError, match="no column named 'y'"):
        lknn.build(rows, jobs.path(), validate=[good, jobs.file("x,label\n1,b\n")], **options)


@pytest.mark.parametrize(
    "options", [{}, {"pca": 2}, {"metric": "mahalanobis", "scale": "none"}], ids=str
)
def test_a_value_that_scaling_takes_past_the_limit_fails_only_its_file(jobs, options):
    index = jobs.build("wide,tiny,same\n0,1e-20,1\n5,4e-20,1\n9,2e-20,1\n", **options)
    rows = "1e140,0,1e150\n", "1,0,1\n1,1e140,1\n"
    files = [jobs.file(f"wide,tiny,same\n{some}") for some in rows]
    with pytest.raises(lknn.FilesFailedError) as failure:
        lknn.neighbors(index, files, jobs.path())
    good, bad = failure.value.report["files"]
    assert (good["rows"], good["error"]) == (1, None)
    assert "row 1 (counting from 0), column 'tiny' is 1e+140, which scaling" in bad["error"]


def test_an_estimator_refuses_such_a_value_too():
    model = lknn.NearestNeighbors(n_neighbors=1, metric="mahalanobis")
    with pytest.raises(lknn.InputError, match="once scaled"):
        model.fit([[1e-20], [2e-20], [4e-20]]).kneighbors([[1e140]])
