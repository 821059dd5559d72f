"""Made-up contents of report.json, one of each kind."""

from collections import Counter

import numpy as np

HOSTILE = '<script>alert(1)</script><img src=x onerror="alert(2)"> $x^$ 猫 | *b* {{7*7}}'


def file_entry(name, **changes):
    entry = {"input": f"queries/{name}", "output": f"out/{name}", "error": None, "rows": 6000}
    entry |= {"unanswered": 0, "imputed": 0, "labelled": 0, "far_share": 0.011, "far": False}
    return entry | changes


def neighbors():
    thresholds = np.logspace(-7, -0.3, 40)
    return {
        "job": "neighbors",
        "lknn": "0.1.0",
        "created": "2026-03-01T09:30:00+00:00",
        "task": "search",
        "rows": 12_000,
        "unanswered": 0,
        "imputed": 0,
        "labelled": 0,
        "seconds": 8.42,
        "engine": "learned",
        "k": 5,
        "radius": None,
        "weights": "uniform",
        "metric": "euclidean",
        "p": None,
        "neighbors": 60_000,
        "without_neighbors": 0,
        "threshold": 0.0004,
        "short_codes": True,
        "second_cells": True,
        "recall": {"target": 0.99, "measured": 0.992, "low": 0.989, "high": 0.994, "sample": 1000}
        | {"nearest_found": 0.998, "prediction_differs": None, "widened": False},
        "scanned_per_query": 15_400.2,
        "stages": {"read": 1.2, "search": 5.6, "audit": 1.1, "write": 0.4},
        "devices": {"search": "cpu"},
        "notes": [],
        "index": {"path": "indexes/main", "version": 1, "rows": 1_000_000, "columns": 128}
        | {"partitions": 4, "cells": 4096, "pca_variance": (0.2 * 0.79 ** np.arange(16)).tolist()}
        | {
            "curve": {
                "threshold": thresholds.tolist(),
                "recall": (1 - 0.5 * thresholds**0.53).tolist(),
                "scanned": (680 * thresholds**-0.4).tolist(),
            }
        },
        "files": [file_entry("monday.csv"), file_entry("tuesday.csv")],
    }


def exact_radius():
    report = neighbors() | {"engine": "kdtree", "k": None, "radius": 0.5, "threshold": None}
    report["recall"] |= {"measured": 1.0, "low": 1.0, "high": 1.0, "sample": 0}
    report["index"] |= {"curve": None, "pca_variance": None, "cells": None}
    return report


def classifier(class_count=10, labelled=True):
    random = np.random.default_rng(0)
    rows = max(12_000, class_count)
    true = np.arange(rows) % class_count
    wrong = random.random(rows) < (random.random(class_count) ** 3 * 0.4)[true]
    offset = np.where(random.random(rows) < 0.7, 3, random.integers(class_count, size=rows))
    predicted = (true + wrong * offset) % class_count
    confusion = Counter(zip(true.tolist(), predicted.tolist(), strict=True))
    guesses, support = Counter(predicted.tolist()), Counter(true.tolist())
    classes = []
    for position in range(class_count):
        hits, guessed, actual = confusion[position, position], guesses[position], support[position]
        scores = {"support": actual, "precision": hits / guessed if guessed else None}
        scores |= {"recall": hits / actual, "f1": 2 * hits / (guessed + actual)}
        if not labelled:
            scores = dict.fromkeys(scores) | {"support": 0}
        label = HOSTILE if position == 1 else f"species {position}"
        classes.append({"label": label, "predicted": guessed} | scores)
    report = neighbors() | {"job": "predict", "task": "classification", "rows": rows}
    report["recall"]["prediction_differs"] = 0.001
    report["classes"] = classes
    report["confidence"] = np.histogram(random.beta(6, 1, rows), 20, (0, 1))[0].tolist()
    if labelled:
        accuracy = float(np.mean(true == predicted))
        report |= {"labelled": rows, "accuracy": accuracy, "balanced_accuracy": accuracy}
        report["confusion"] = [[*pair, count] for pair, count in confusion.items()]
        for file in report["files"]:
            file |= {"labelled": file["rows"], "accuracy": accuracy}
    return report


def regressor(labelled=True):
    random = np.random.default_rng(0)
    true = random.gamma(4, 50_000, 2000)
    predicted = 0.85 * true + random.normal(30_000, 25_000, 2000)
    report = exact_radius() | {"job": "predict", "task": "regression", "k": 5, "radius": None}
    report["sample"] = {"predicted": predicted.tolist(), "true": [None] * 2000}
    if labelled:
        report["sample"]["true"][5:] = true[5:].tolist()
        report |= {"labelled": 11_970, "rmse": 29_154.7, "mae": 23_101.2, "r2": 0.915}
        report["files"][0] |= {"labelled": 6000, "rmse": 29_154.7}
    return report


def troubled():
    report = classifier() | {"unanswered": 3, "imputed": 40, "notes": [f"Ignored {HOSTILE}."]}
    report["recall"] |= {"measured": 0.95, "low": 0.94, "high": 0.96, "widened": True}
    report["files"][1] |= {"far": True, "far_share": 0.62, "unanswered": 3, "imputed": 40}
    error = f"line 7 has 3 values, not 4: {HOSTILE}"
    report["files"].append(file_entry(HOSTILE, error=error, output=None, rows=0, far_share=None))
    return report


def tuning(task="classification"):
    random = np.random.default_rng(0)
    classify = task == "classification"
    candidates = []
    for handicap, metric in enumerate(("euclidean", "manhattan")):
        for bonus, weights in enumerate(("uniform", "distance")):
            for k in (1, 3, 5, 7, 9, 15, 21, 31, 51):
                loss = float(0.03 + 0.01 * np.log(k / 7) ** 2 + 0.012 * handicap - 0.005 * bonus)
                score = 1 - loss if classify else 100 * loss
                candidates.append(
                    {"k": k, "weights": weights, "metric": metric, "score": score}
                    | {"spread": 0.008 if classify else 0.4, "scores": [score] * 5}
                )
    best = (max if classify else min)(candidates, key=lambda candidate: candidate["score"])
    labels = np.arange(300) % 3
    points = random.normal(size=(300, 2)) + np.array([[-1.5, -1], [1.5, -1], [0, 1.5]])[labels]
    values = labels if classify else points.sum(axis=1)
    grid = np.stack(np.meshgrid(np.linspace(-5, 5, 80), np.linspace(-4, 5, 80)), axis=-1)
    nearest = np.argsort(((grid[:, :, None] - points) ** 2).sum(axis=-1), axis=-1)
    maps = []
    for k in (1, 7, 51):
        near = values[nearest[..., :k]]
        votes = (near[..., None] == np.arange(3)).sum(axis=2)
        tied = (votes == votes.max(axis=-1, keepdims=True)).sum(axis=-1) > 1
        answers = np.where(tied, -1, votes.argmax(axis=-1)) if classify else near.mean(axis=-1)
        maps.append({"k": k, "values": answers.tolist()})
    return {
        "job": "tune",
        "lknn": "0.1.0",
        "created": "2026-03-01T09:30:00+00:00",
        "task": task,
        "rows": 300,
        "seconds": 75.3,
        "stages": {"read": 0.3, "score": 70.0, "regions": 5.0},
        "notes": [],
        "files": [{"input": "train.csv", "rows": 300}],
        "folds": 5 if classify else None,
        "holdout": None if classify else 0.2,
        "scoring": "accuracy" if classify else "rmse",
        "best": {key: value for key, value in best.items() if key != "scores"},
        "candidates": candidates,
        "regions": {
            "axes": ["price in $ or $^", "体重 <kg>"],
            "projected": not classify,
            "extent": [-5, 5, -4, 5],
            "classes": ["Adelie", HOSTILE, "Gentoo"] if classify else None,
            "points": dict(zip("xy", points.T.tolist(), strict=True), value=values.tolist()),
            "maps": maps,
        },
    }


KINDS = {
    "classifier": classifier,
    "200-classes": lambda: classifier(200),
    "unlabelled": lambda: classifier(labelled=False),
    "regressor": regressor,
    "unlabelled-regressor": lambda: regressor(labelled=False),
    "neighbors": neighbors,
    "exact-radius": exact_radius,
    "troubled": troubled,
    "tune-classifier": tuning,
    "tune-regressor": lambda: tuning("regression"),
}
