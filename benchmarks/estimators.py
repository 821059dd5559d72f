"""The estimators beside scikit-learn's: `python -m benchmarks.estimators [sparse] [dense] [other]`.

Each side has its defaults, unless a line says that it has one thread. A time is that of `fit` and
the main call together, and is the best of up to five runs, after one that compiles our kernels.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn import neighbors as reference
from sklearn.feature_extraction.text import TfidfVectorizer
from threadpoolctl import threadpool_limits

import lknn
from benchmarks import datasets, tables

_CALLS = {
    "NearestNeighbors": "kneighbors",
    "KNeighborsClassifier": "predict",
    "KNeighborsRegressor": "predict",
    "KNeighborsTransformer": "transform",
    "RadiusNeighborsClassifier": "predict",
    "RadiusNeighborsRegressor": "predict",
    "RadiusNeighborsTransformer": "transform",
    "LocalOutlierFactor": "fit_predict",
}
_SIZES = 1000, 100_000, 1_000_000
_MOST_QUERIES = {3: 250_000, 8: 25_000, 32: 10_000}  # by width, so that scikit-learn takes seconds
_K = 10


def seconds(function: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < 5 and sum(times) < 3:
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times)


def ratio(ours: float, theirs: float) -> str:
    if theirs < 0.5:
        return f"{ours * 1e3:,.1f} / {theirs * 1e3:,.1f} ms = {theirs / ours:.1f}x"
    return f"{ours:,.2f} / {theirs:,.2f} s = {theirs / ours:.1f}x"


def _fit_and_call(module: Any, name: str, options: dict[str, Any], *data: Any) -> Any:
    model, (rows, targets, queries) = getattr(module, name)(**options), data
    if _CALLS[name] == "fit_predict":
        return model.fit_predict(rows)
    return getattr(model.fit(rows, targets), _CALLS[name])(queries)


def _race(name: str, options: dict[str, Any], *data: Any) -> str:
    ours, theirs = (partial(_fit_and_call, m, name, options, *data) for m in (lknn, reference))
    ours()
    return ratio(seconds(ours), seconds(theirs))


def _blobs(count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Give float64 rows round 100 centres, and one of ten classes for each."""
    rng = np.random.default_rng(0)
    centres, own = 2 * rng.standard_normal((100, width)), rng.integers(100, size=count)
    return centres[own] + rng.standard_normal((count, width)), own % 10


def _options(name: str, rows: np.ndarray) -> dict[str, Any]:
    """Choose a radius within which the median row has about `_K` others."""
    if not name.startswith("Radius"):
        return {}
    distances = lknn.NearestNeighbors(n_neighbors=_K + 1).fit(rows).kneighbors(rows[:200])[0]
    options = {"radius": float(np.median(distances[:, -1]))}
    return options | ({"outlier_label": 0} if "Classifier" in name else {})


def dense(width: int) -> Iterator[list[str]]:
    """Time each estimator with up to a quarter as many queries as rows, and then with one."""
    for name in _CALLS:
        line, alone = [name], []
        for count in _SIZES:
            values, classes = _blobs(count + count // 4, width)
            rows, queries = np.split(values, [count])
            targets = classes[:count] if "Classifier" in name else rows[:, 0]
            options, many = _options(name, rows), _MOST_QUERIES[width]
            if name != "LocalOutlierFactor":
                line.append(_race(name, options, rows, targets, queries[:many]))
                alone.append(_race(name, options, rows, targets, queries[:1]))
            else:  # Its main call has every row for a query, which can take scikit-learn very long.
                line.append(_race(name, {}, rows, None, None) if count <= 10 * many else "")
        yield line + (alone or [""] * len(_SIZES))


def serving(width: int) -> list[str]:
    """Time one query of a classifier that is fitted and has answered 200 already."""
    line = [f"{width} columns"]
    for count in _SIZES:
        values, classes = _blobs(count + 1, width)
        times = []
        for module in (lknn, reference):
            model = module.KNeighborsClassifier().fit(values[1:], classes[1:])
            for _ in range(200):
                model.predict(values[:1])
            times.append(seconds(partial(model.predict, values[:1])))
        line.append(ratio(*times))
    return line


def sparse() -> Iterator[list[str]]:
    from sparse_dot_topn import sp_matmul_topn

    texts = np.random.default_rng(0).permutation(np.array(list(datasets.wordnet_texts()), object))

    def search(module: Any, metric: str, count: int) -> Any:
        model = module.NearestNeighbors(n_neighbors=_K, metric=metric, n_jobs=1)
        return model.fit(rows).kneighbors(queries[:count])[0]

    for stop_words in (None, "english"):
        encoder, count = TfidfVectorizer(stop_words=stop_words), datasets.QUERIES
        rows, queries = encoder.fit_transform(texts[count:]), encoder.transform(texts[:count])
        name = f"{rows.shape[0]:,} x {rows.shape[1]:,}" + ", no stop words" * bool(stop_words)
        with threadpool_limits(1):
            expected = search(reference, "cosine", 500)
            np.testing.assert_allclose(search(lknn, "cosine", 500), expected, atol=1e-12)
            ours = seconds(partial(search, lknn, "cosine", count))
            top = seconds(partial(sp_matmul_topn, queries, rows.T, _K, sort=True))
            yield [f"{name}, cosine, against sparse_dot_topn", ratio(ours, top)]
            for metric, asked in (("cosine", count), ("euclidean", count), ("cosine", 1)):
                search(lknn, metric, asked)
                both = (seconds(partial(search, m, metric, asked)) for m in (lknn, reference))
                yield [f"{name}, {metric}" + ", one query" * (asked == 1), ratio(*both)]


def other() -> Iterator[list[str]]:
    """Time the distances that are transforms of ours, and some that go to scikit-learn."""
    values, classes = _blobs(22_000, 20)
    data, weights = (values[2000:], classes[2000:], values[:2000]), np.linspace(1, 2, 20)
    settings: dict[str, dict[str, Any]] = {
        **{name: {"metric": name} for name in ("correlation", "sqeuclidean", "canberra")},
        "seuclidean": {"metric": "seuclidean", "metric_params": {"V": weights}},
        "weighted Minkowski": {"metric_params": {"w": weights}},
        "braycurtis": {"metric": "braycurtis"},
    }
    for name, options in settings.items():
        radius = lknn.NearestNeighbors(**options).fit(data[0]).kneighbors(data[2][:200])[0].mean()
        within = options | {"radius": radius, "outlier_label": 0}
        nearest = _race("KNeighborsClassifier", options, *data)
        yield [name, nearest, _race("RadiusNeighborsClassifier", within, *data)]


def _show(header: list[str], lines: Iterator[list[str]]) -> None:
    print(tables.table(header, []), end="")
    for line in lines:
        print(tables.row(line), end="", flush=True)
    print()


def main() -> None:
    warnings.simplefilter("ignore")  # Some queries have no row within the radius.
    wanted, sizes = sys.argv[1:] or ["sparse", "dense", "other"], [f"{n:,} rows" for n in _SIZES]
    print(f"{tables.hardware()}; each cell has our time, theirs, and the ratio.\n")
    if "sparse" in wanted:
        _show(["TF-IDF of WordNet, k = 10, one thread", "Time"], sparse())
    for width in _MOST_QUERIES if "dense" in wanted else ():
        _show([f"{width} columns", *sizes, *(f"{size}, one query" for size in sizes)], dense(width))
    if "dense" in wanted:
        _show(["One query of a model in use", *sizes], map(serving, _MOST_QUERIES))
    if "other" in wanted:
        _show(["20,000 x 20, 2,000 queries", "k = 5", "A radius"], other())


if __name__ == "__main__":
    main()
