"""How good the answers are: `python -m benchmarks.answers FOLDER [PART...]`.

FOLDER holds four public tables that no package ships in this form: UCI's letter table as
letter-train.csv and letter-test.csv (its first 16,000 rows and the rest, with the label `letter`),
UCI's winequality-red.csv, and Woods et al.'s mammography.csv (with the label `calcification`).
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import ensemble, metrics

import lknn
from benchmarks import datasets, tables


class Table(NamedTuple):
    train: pd.DataFrame
    test: pd.DataFrame
    answer: str
    role: str = "label"

    @classmethod
    def split(cls, rows: pd.DataFrame, answer: str, role: str = "label", seed: int = 0) -> "Table":
        shuffled, count = rows.sample(frac=1, random_state=seed), len(rows) * 4 // 5
        return cls(shuffled[:count], shuffled[count:], answer, role)


def load(name: str, folder: Path, seed: int = 0) -> Table:
    if name == "letter":
        train, test = (pd.read_csv(folder / f"letter-{part}.csv") for part in ("train", "test"))
        return Table(train, test, "letter")
    if name == "red wine":
        return Table.split(
            pd.read_csv(folder / "winequality-red.csv", sep=";"), "quality", "target"
        )
    if name == "mammography":
        return Table.split(pd.read_csv(folder / "mammography.csv"), "calcification", seed=seed)
    if name == "california":
        return Table.split(datasets.widedeep_table("california_housing"), "MedHouseVal", "target")
    if name in ("adult", "fashion_mnist"):
        rows, label, count = datasets.labelled_table(name)
        return Table(rows[:count], rows[count:], label)
    if name == "wordnet384":
        senses = datasets.cached(name)
        return Table.split(pd.DataFrame({"vector": list(senses["X"]), "y": senses["y"]}), "y")
    rng = np.random.default_rng(0)
    noise = pd.DataFrame(rng.normal(size=(20_000, 20))).add_prefix("x")
    return Table.split(noise.assign(y=rng.integers(2, size=len(noise))), "y")


def seconds_of(*arguments: object) -> float:
    started, line = time.perf_counter(), [sys.executable, "-m", "lknn", *map(str, arguments)]
    subprocess.run(line, check=True, capture_output=True)
    return time.perf_counter() - started


def build(table: Table, scratch: Path, *options: object) -> tuple[Path, float]:
    """Run the command on a Parquet file, and return the index and the seconds taken."""
    index = scratch / str(time.monotonic_ns())
    table.train.to_parquet(file := index.with_suffix(".parquet"), index=False)
    return index, seconds_of(
        "build", file, "--index", index, f"--{table.role}", table.answer, *options
    )


def boosted_error(table: Table) -> float:
    both = pd.concat([table.train, table.test])
    truth = both.pop(table.answer).to_numpy()
    both = both.astype(dict.fromkeys(both.select_dtypes(exclude="number"), "category"))
    is_label, count = table.role == "label", len(table.train)
    kind = "HistGradientBoostingClassifier" if is_label else "HistGradientBoostingRegressor"
    model = getattr(ensemble, kind)(random_state=0).fit(both[:count], truth[:count])
    error = metrics.zero_one_loss if is_label else metrics.root_mean_squared_error
    return float(error(truth[count:], model.predict(both[count:])))


def learned(folder: Path, scratch: Path) -> Iterator[str]:
    results, ratios = [], []
    for name in ("letter", "red wine", "california", "adult", "wordnet384", "noise"):
        table, errors = load(name, folder), []
        for metric in ("auto", "learned"):
            index, seconds = build(table, scratch, "--metric", metric, "-k", "auto")
            report = lknn.predict(index, table.test)
            errors.append(1 - report["accuracy"] if table.role == "label" else report["rmse"])
        if name not in ("wordnet384", "noise"):
            errors.append(boosted_error(table))
            ratios.append(errors[1] / errors[2])
        cells = [f"{1 - e:.2%}" if table.role == "label" else f"{e:.3f}" for e in errors] + [""]
        chosen = f"{report['index']['distance']['map']}, k = {report['k']}, {report['weights']}"
        results.append([name, *cells[:3], chosen, f"{seconds:.0f} s"])
    yield tables.table(["Table", "Plain", "Learned", "Boosted trees", "Chosen", "Build"], results)
    yield f"Errors over those of boosted trees: {statistics.fmean(ratios):.2f} on average."


def rare_class(folder: Path, scratch: Path) -> Iterator[str]:
    for options in ((), ("--class-weight", "balanced")):
        splits = (load("mammography", folder, seed) for seed in range(5))
        reports = [
            lknn.predict(build(t, scratch, "-k", "auto", *options)[0], t.test) for t in splits
        ]
        for name in ("balanced_accuracy", "roc_auc"):
            each = [report[name] for report in reports]
            spread = f"{np.mean(each):.3f}, from {min(each):.3f} to {max(each):.3f}"
            yield f"Mammography, -k auto {' '.join(options)}: {name} {spread}"


def doubt(folder: Path, scratch: Path) -> Iterator[str]:
    results = []
    for name, accuracy, *options in (
        ("letter", 0.99),
        ("letter", 0.99, "--metric", "learned", "-k", "auto"),
        ("fashion_mnist", 0.95, "--scale", "none"),
    ):
        table, rng = load(str(name), folder), np.random.default_rng(0)
        index, columns = build(table, scratch, *options)[0], table.test.drop(columns=table.answer)
        noise = rng.uniform(columns.min(), columns.max(), (1000, columns.shape[1])).round()
        report, refused = (
            lknn.predict(index, rows, abstain=accuracy)
            for rows in (table.test, pd.DataFrame(noise, columns=columns.columns))
        )
        shares = report["accuracy"], report["rows"] / len(table.test), refused["too_far"] / 1000
        results.append(
            [" ".join(map(str, [name, *options])), accuracy, *(f"{s:.2%}" for s in shares)]
        )
    yield tables.table(
        ["Table", "--abstain", "Accuracy", "Answered", "Noise refused as far"], results
    )


def wrong_labels(folder: Path, scratch: Path) -> Iterator[str]:
    table, rng = load("letter", folder), np.random.default_rng(0)
    codes, letters = pd.factorize(table.train["letter"])
    changed = rng.random(len(codes)) < 0.03
    labels = letters[(codes + changed * rng.integers(1, len(letters), len(codes))) % len(letters)]
    for metric in ("auto", "learned"):
        index = build(
            table._replace(train=table.train.assign(letter=labels)), scratch, "--metric", metric
        )[0]
        area = metrics.roc_auc_score(changed, -lknn.inspect(index).to_pandas()["label_score"])
        yield f"Letter with 3% wrong labels, --metric {metric}: label_score's AUC is {area:.4f}"


def reasons(folder: Path, scratch: Path) -> Iterator[str]:
    """Time `predict` on a million noisy copies of letter's test rows, with and without reasons."""
    table, rng, results = load("letter", folder), np.random.default_rng(0), []
    index = build(table._replace(train=table.train.assign(id=table.train.index)), scratch)[0]
    rows = table.test.drop(columns="letter").sample(1_000_000, replace=True, random_state=0)
    rows += rng.integers(-1, 2, rows.shape)
    rows = rows.assign(
        batch=rng.integers(1000, size=len(rows)), note=rng.choice(["new", "old"], len(rows))
    )
    rows.to_csv(scratch / "many.csv", index=False)
    rows.to_parquet(scratch / "many.parquet", index=False)
    extras: list[Any] = [(), ("--keep", "batch,note"), ("--explain", 3)]
    extras.append(extras[1] + extras[2])
    for name in ("many.parquet", "many.csv"):
        line = "predict", index, scratch / name, "--out", scratch / f"out-{name}"
        runs = [[seconds_of(*line, *extra) for extra in extras] for _ in range(9)]
        plain, *others = np.median(runs, axis=0)
        results.append([name, f"{plain:.2f} s", *(f"{own / plain - 1:+.0%}" for own in others)])
    yield tables.table(["Input", "Plain", "--keep", "--explain 3", "Both"], results)


def main() -> None:
    parts = {part.__name__: part for part in (learned, rare_class, doubt, wrong_labels, reasons)}
    print(f"{tables.hardware()}.\n")
    for name in sys.argv[2:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            print(*parts[name](Path(sys.argv[1]), Path(scratch)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
