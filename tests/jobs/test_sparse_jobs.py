"""Every job on sparse rows, from each of the files that hold them."""

import gc
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import zarr
from sklearn.datasets import dump_svmlight_file, load_digits
from sklearn.metrics import pairwise_distances

import lknn
from lknn.io.readers import pieces, sparse_npz
from lknn.search import cluster
from lknn.stages.ingest import rows as ingest
from lknn.store.stored_shard import StoredShard
from lknn.store.versions import open_index
from tests import oracle


def texts(count, seed, width=3000):
    """Rows like short texts' weights, and their topics. Each has the last column now and then."""
    rng = np.random.default_rng(seed)
    topics, words = rng.integers(3, size=count), rng.zipf(1.2, (count, 12)) % (width // 3)
    columns = np.where(words < 4, words, words * 3 + topics[:, None])
    columns[::50, 0] = width - 1
    entries = (
        rng.integers(1, 999, columns.size) / 64,
        (np.arange(columns.size) // 12, columns.ravel()),
    )
    rows = scipy.sparse.csr_array(entries, (count, width))
    rows.indices, rows.indptr = rows.indices.astype(np.int32), rows.indptr.astype(np.int32)
    return rows, topics


def saved(form, rows, labels, path):
    """Return the data, and the options that give its labels."""
    if form == "memory":
        return rows, {"label": labels}
    if form == "libsvm":
        dump_svmlight_file(rows, labels, str(path := f"{path}.libsvm"), zero_based=False)
    elif form == "spark":
        vectors = [
            {
                "type": 0,
                "size": rows.shape[1],
                "indices": rows.indices[a:b],
                "values": rows.data[a:b],
            }
            for a, b in zip(rows.indptr[:-1], rows.indptr[1:], strict=True)
        ]
        pq.write_table(pa.table({"features": vectors, "label": labels}), path := f"{path}.parquet")
    else:
        scipy.sparse.save_npz(path := f"{path}.npz", rows.asformat(form))
        np.savez_compressed(path, **dict(np.load(path)), label=labels)
    return path, {"label": "label"}


def assert_nearest(table, rows, queries, k, metric):
    lists = (table[name].to_numpy().reshape(-1, k) for name in ("distance", "neighbor"))
    oracle.assert_nearest(*lists, rows.toarray(), queries.toarray(), metric)


@pytest.mark.parametrize("width", [90, 3000])
@pytest.mark.parametrize("form", ["memory", "libsvm", "spark", "csr", "csc", "coo"])
def test_each_form_gives_the_oracles_neighbours_and_labels(jobs, form, width):
    (rows, labels), (queries, truth) = texts(700, 0, width), texts(60, 1, width)
    data, options = saved(form, rows, labels, jobs.path())
    built = lknn.build(
        data, index := jobs.path(), metric="cosine", k=1, partition_rows=300, **options
    )
    assert (built["engine"] == "inverted", built["partitions"]) == (width > 128, 3)
    data, options = saved(form, queries, truth, jobs.path())
    table = lknn.neighbors(index, data, jobs.path(), k=4).to_pandas()
    assert_nearest(table, rows, queries, 4, "cosine")
    report = lknn.predict(index, data, jobs.path(), **(options if form == "memory" else {}))
    assert report["accuracy"] == np.mean(labels[table["neighbor"][::4]] == truth) > 0.5


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "inner_product", "jaccard"])
def test_shards_and_blocks_change_no_answer(jobs, monkeypatch, metric):
    for module, values in ((pieces, 2000), (ingest, 2000), (sparse_npz, 700)):
        monkeypatch.setattr(module, "BATCH_STORED", values)
    (rows, labels), (queries, truth) = texts(900, 0), texts(400, 1)
    file = saved("csr", rows, labels, jobs.path())[0]
    lknn.build(file, index := jobs.path(), metric=metric, k=3, partition_rows=250)
    file = saved("csr", queries, truth, jobs.path())[0]
    whole = [lknn.neighbors(index, data, jobs.path()).to_pandas() for data in (file, None)]
    assert_nearest(whole[0], rows, queries, 3, metric)
    monkeypatch.setattr(cluster, "_fits_whole", lambda *_: False)
    monkeypatch.setattr(cluster, "_SHARD_SHARE", 1e-9)
    assert len(cluster.plan_shards(cluster.Budget(1 << 30, 1), open_index(index).layout)) > 3
    for data, expected in zip((file, None), whole, strict=True):
        pd.testing.assert_frame_equal(
            lknn.neighbors(index, data, jobs.path()).to_pandas(), expected
        )


def test_dense_queries_meet_sparse_rows_and_sparse_queries_dense_rows(jobs):
    wide = scipy.sparse.eye(3, 100_000)
    lknn.build(wide, index := jobs.path(), k=1)
    assert lknn.neighbors(index, wide.toarray()[::-1]).to_pandas()["neighbor"].tolist() == [2, 1, 0]
    rows, queries = texts(300, 0)[0], texts(20, 1)[0]
    for given, asked in ((rows, queries.toarray()), (rows.toarray(), queries)):
        lknn.build(given, index := jobs.path(), k=3)
        assert_nearest(lknn.neighbors(index, asked).to_pandas(), rows, queries, 3, "euclidean")


def test_changes_filters_and_compacting(jobs):
    (rows, labels), (queries, truth) = texts(900, 0), texts(40, 1)
    (folder := jobs.path()).mkdir()
    index, asked = jobs.path(), saved("libsvm", queries, truth, jobs.path())[0]

    def build_and_check(held):
        built = lknn.build(folder, index, label="label", metric="cosine", k=3)
        assert_nearest(
            lknn.neighbors(index, asked, jobs.path()).to_pandas(), rows[held], queries, 3, "cosine"
        )
        return built

    for name, some in (("b", slice(100, 800)), ("c", slice(800, 900))):
        saved("libsvm", rows[some], labels[some], folder / name)
    build_and_check(slice(100, 900))
    saved("libsvm", rows[:100], labels[:100], folder / "a")
    (folder / "c.libsvm").unlink()
    change = build_and_check(slice(800))["change"]
    assert (change["files_read"], change["added"], change["deleted"]) == (1, 100, 100)

    table = lknn.neighbors(index, asked, jobs.path(), where="label=2").to_pandas()
    eligible = np.flatnonzero(labels[:800] == 2)
    table["neighbor"] = eligible.searchsorted(table["neighbor"])
    assert_nearest(table, rows[eligible], queries, 3, "cosine")
    assert lknn.compact(index)["segments"] == 1
    assert not build_and_check(slice(800))["changed"]
    lknn.verify(index)
    stored = zarr.open_group(open_index(index).layout.partitions[0].location, mode="r")
    assert stored["values.values"].shape == (rows[:800].nnz,)


def test_tuning_inspecting_and_a_radius(jobs):
    rows, labels = texts(600, 0)
    tuned = lknn.tune(rows, jobs.path(), label=labels, metric=["cosine", "jaccard"], max_k=9)
    assert tuned["best"]["score"] > 0.7 and {c["metric"] for c in tuned["candidates"]} == {
        "cosine",
        "jaccard",
    }
    rows = scipy.sparse.vstack([rows, rows[[7]]])
    lknn.build(
        rows, index := jobs.path(), label=np.r_[labels, labels[7]], metric="cosine", k="auto"
    )
    table = lknn.inspect(index).to_pandas()
    assert table["duplicate_of"].dropna().to_dict() == {600: 7}
    table = lknn.neighbors(index, rows[:30], radius=0.4).to_pandas()
    within = np.argwhere(pairwise_distances(rows[:30], rows, "cosine") <= 0.4)
    assert sorted(zip(table["row"], table["neighbor"], strict=True)) == list(map(tuple, within))


def test_a_width_of_two_billion_costs_no_memory(jobs):
    file = jobs.path(".svm")
    file.write_text("".join(f"{n % 2} {n}:1 {2_000_000_000 + n % 2}:2\n" for n in range(1, 200)))
    for _ in range(2):  # The first loads the libraries.
        tracemalloc.start()
        lknn.build(file, index := jobs.path(), label="label")
        accuracy = lknn.predict(index, file, jobs.path())["accuracy"]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert accuracy == 1 and peak < 50e6


def test_options_that_need_dense_rows_get_them_unless_the_rows_are_too_wide(jobs):
    rows = texts(100, 0)[0]
    lknn.build(rows, index := jobs.path(), metric="chebyshev", k=2)
    assert_nearest(lknn.neighbors(index, rows[:9]).to_pandas(), rows, rows[:9], 2, "chebyshev")
    rows = texts(100, 0, 6000)[0]
    for options in ({"metric": "chebyshev"}, {"pca": 5}, {"engine": "learned"}):
        with pytest.raises(lknn.InputError, match=f"--{next(iter(options))}.*6,000 columns wide"):
            lknn.build(rows, jobs.path(), **options)
    lknn.build(rows, index := jobs.path())
    with pytest.raises(lknn.InputError, match="learned cannot search wide sparse rows"):
        lknn.neighbors(index, rows, engine="learned")


def test_a_shard_that_is_let_go_frees_its_rows_at_once(jobs):
    lknn.build(texts(50, 0)[0], index := jobs.path())
    shard = StoredShard(open_index(index).layout, 0, 1)
    gc.disable()  # A worker cannot wait for the collector before it loads the next shard.
    try:
        rows = weakref.ref(shard.cells)
        del shard
        assert rows() is None
    finally:
        gc.enable()


def libsvm(jobs, text):
    (file := jobs.path(".libsvm")).write_text(text)
    return file


@pytest.mark.parametrize("last", [3, 9000])
def test_libsvm_lines_may_have_comments_query_ids_no_pairs_or_no_label(jobs, last):
    text = f"# made by hand\n+1 qid:4 {last}:2 1:1.5e0 # first\r\n\n-1 qid:5\n-1\tqid:5  2:+1 1:0\n"
    index = jobs.build(libsvm(jobs, text), label="label", carry="qid")
    table = jobs.neighbors(index, libsvm(jobs, "1:1.5\n"), k=3, show=["qid", "label"])
    np.testing.assert_allclose(table["distance"], [1.5, 3.25**0.5, 2])
    assert table["neighbor_qid"].astype(int).tolist() == [5, 5, 4]
    table, report = jobs.predict(index, libsvm(jobs, f"1 {last}:2 {last + 1}:7\n"))
    assert report["accuracy"] == 1


@pytest.mark.parametrize("last", [3, 9000])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_a_libsvm_querys_higher_indices_count_in_its_distances(jobs, metric, last):
    index = jobs.build(libsvm(jobs, f"0 1:1 {last}:2\n0 1:4\n"), metric=metric, k=2)
    text = f"1:1 {last + 1}:3 {last + 20}:-4\n1:2\n{last + 9}:1\n"
    table = jobs.neighbors(index, libsvm(jobs, text))
    rows, queries = [[1, 2, 0, 0], [4, 0, 0, 0]], [[1, 0, 3, -4], [2, 0, 0, 0], [0, 0, 1, 0]]
    np.testing.assert_allclose(
        table["distance"], oracle.nearest(rows, queries, 2, metric)[0].ravel()
    )


@pytest.mark.parametrize("from_zero", [False, True])
def test_a_libsvm_file_that_counts_from_another_index_is_flagged_with_the_cause(jobs, from_zero):
    rows, labels = load_digits(return_X_y=True)

    def saved(some, zero_based):
        path = jobs.path().with_suffix(".libsvm")
        dump_svmlight_file(rows[some], labels[some], str(path), zero_based=zero_based)
        return path

    index = jobs.build(saved(slice(None, None, 2), from_zero), label="label", k=3)
    for zero_based in (False, True):
        notes = lknn.predict(index, saved(slice(1, 400, 2), zero_based), jobs.path())["notes"]
        assert any("counts its indices" in note for note in notes) == (zero_based != from_zero)


def test_a_growing_vocabulary_is_an_update(jobs):
    (folder := jobs.path()).mkdir()
    (folder / "a.libsvm").write_text("".join(f"0 {n}:1\n" for n in range(1, 300)))
    lknn.build(folder, index := jobs.path(), k=2)
    (folder / "b.libsvm").write_text("0 900:1 950:2\n")
    assert lknn.build(folder, index, k=2)["change"]["files_read"] == 1
    table = jobs.neighbors(index, libsvm(jobs, "950:2\n"))
    assert (table["neighbor"].tolist(), table["distance"].tolist()) == ([299, 0], [1, 5**0.5])


def test_a_few_long_rows_make_no_large_partition(jobs):
    lengths = np.r_[np.full(60_000, 2), np.full(400, 5000)]
    columns = np.concatenate([np.arange(length) for length in lengths])
    rows = scipy.sparse.csr_array(
        (columns + 0.5, columns, np.cumsum([0, *lengths])), (60_400, 10**6)
    )
    scipy.sparse.save_npz(file := jobs.path(".npz"), rows, compressed=False)
    lknn.build(file, index := jobs.path(), partition_rows=40_000, memory="730MiB")
    assert max(partition.bytes for partition in open_index(index).layout.partitions) < 16e6


def test_a_sparse_matrix_can_query_a_table_of_numbers_and_bring_text_labels(jobs):
    index = jobs.build({"a": [0, 9], "b": [9, 0], "y": ["p", "q"]}, label="y")
    queries = scipy.sparse.csr_array([[8, 0], [0, 8]])
    assert lknn.predict(index, queries, label=["q", "p"])["accuracy"] == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 3", "line 3: '3' is not index:value"),
        ("1 3:x", "line 3: '3:x' is not index:value"),
        ("1 -3:1", "line 3: '-3:1' is not index:value"),
        ("1 3:", "line 3: '3:' is not index:value"),
        ("1 3000000000:1", "line 3: '3000000000:1' has an index past"),
        ("1 5:1 3:1 5:2", "line 3, column 'features': the index 5 appears twice"),
        ("1,100 7:1", "line 3: '1,100' is several labels"),
        ("1 7:nan", r"data row 1 \(counting from 0\), column 7 is empty or NaN"),
        ("1 7:1e200", "column 7 is 1e\\+200, past the limit"),
    ],
)
def test_a_bad_libsvm_line_is_named(jobs, line, message):
    with pytest.raises(lknn.InputError, match=message):
        jobs.build(libsvm(jobs, f"0 1:1 900:1\n\n{line}\n"), label="label")


def test_libsvm_queries_are_refused_where_the_first_index_is_in_doubt(jobs):
    lknn.build(texts(50, 0)[0], index := jobs.path())
    with pytest.raises(lknn.InputError, match="start at 0 or at 1"):
        jobs.neighbors(index, libsvm(jobs, "1 5:1\n"))
    with pytest.raises(lknn.InputError, match="start at 0 or at 1"):
        lknn.neighbors(jobs.build(libsvm(jobs, "1 2998:1\n")), texts(5, 0)[0])


def test_libsvm_text_under_another_suffix_is_not_read_as_a_table(jobs):
    (file := jobs.path(".txt")).write_text("0 1:1 10:1\n" * 30)
    with pytest.raises(lknn.InputError, match="--input-format libsvm"):
        jobs.build(file)
    assert lknn.info(jobs.build(file, input_format="libsvm"))["columns"] == 11


def test_gaps_in_sparse_rows_are_dropped_or_filled_with_zero(jobs):
    def vector(*values):
        return {"type": 0, "size": 500, "indices": [3, 499][: len(values)], "values": values}

    dense = {"type": 1, "size": None, "indices": None, "values": [0.0] * 499 + [7.0]}
    vectors = [vector(1.0), vector(2.0, np.nan), None, dense, *[vector(99.0)] * 50]
    pq.write_table(pa.table({"features": vectors}), file := jobs.path(".parquet"))
    found = {}
    for missing in ("drop", "impute"):
        lknn.build(file, index := jobs.path(), missing=missing)
        table = lknn.neighbors(index, np.zeros((1, 500)), radius=10).to_pandas()
        found[missing] = dict(zip(table["neighbor"], table["distance"], strict=True))
        assert lknn.info(index)["engine"] == "inverted"
    assert found == {"drop": {0: 1, 3: 7}, "impute": {2: 0, 0: 1, 1: 2, 3: 7}}


def test_a_damaged_sparse_file_is_refused(jobs):
    parts = {"data": [1.0], "indices": [900], "indptr": [0, 1], "shape": [1, 500]}
    np.savez(file := jobs.path(".npz"), **parts)
    with pytest.raises(lknn.InputError, match=r"cannot be read: .*must be < 500"):
        jobs.build(file)
    vectors = [{"type": 0, "size": 500, "indices": [500], "values": [1.0]}]
    pq.write_table(pa.table({"features": vectors}), file := jobs.path(".parquet"))
    with pytest.raises(lknn.InputError, match="row 0, column 'features': the index 500 lies out"):
        jobs.build(file)
