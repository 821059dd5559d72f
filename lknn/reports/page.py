"""This module renders report.html, and chooses its headlines and the rows of its tables."""

import heapq
from typing import Any, NamedTuple

from jinja2 import BytecodeCache, Environment, PackageLoader, StrictUndefined
from jinja2.bccache import Bucket

from lknn import user_cache
from lknn.reports import charts, charts_confusion, charts_regions, charts_scores
from lknn.reports.attention import Report, latest_answer, problems
from lknn.reports.formatting import (
    UNKNOWN,
    answer,
    clip,
    count,
    counted,
    duration,
    filter_in_words,
    number,
    percent,
    up_to_one,
    vote_in_words,
)
from lknn.reports.scores import SCORINGS
from lknn.version import VERSION

MAX_FILES = 200
MAX_CLASSES = 250
MAX_CANDIDATES = 100
MAX_NOTES = 10
MAX_RUNS = 200

_PAGES = {"tune": "tune.html", "classify_new_files": "history.html"}


class Headline(NamedTuple):
    """A headline is one of the large figures at the top of the page."""

    name: str
    value: str
    detail: str


def render(report: Report) -> str:
    """Render one self-contained page, whose size is bounded however many files or classes."""
    name = "failure.html" if report.get("error") else _PAGES.get(report["job"], "job.html")
    template = _TEMPLATES.get_template(name)
    return template.render(
        report=report, title=title(report), headlines=headlines(report), faults=problems(report)
    )


def title(report: Report) -> str:
    if report["job"] == "tune":
        return "Tuning report"
    if "runs" in report:
        return "Running report"
    if report["job"] == "inspect":
        return "Inspection report"
    if report["job"] == "neighbors":
        return "Neighbour search report"
    return f"{report['task'].capitalize()} report"


def headlines(report: Report) -> list[Headline]:
    """Return the headlines: how many rows, how accurate, how close to exact and how long."""
    files = counted(sum(not file.get("error") for file in report["files"]), "file")
    if report.get("error"):
        return [Headline("Rows answered", count(0), "")]
    answered = Headline("Rows answered", count(report["rows"]), f"from {files}")
    if "runs" in report:
        latest = latest_answer(report)
        recall = _exactness(latest) if latest else Headline("", UNKNOWN, "no row was answered")
        return [
            answered,
            _quality(report),
            recall._replace(name="Latest neighbour recall"),
            Headline("Runs", count(len(report["runs"])), "that found new or changed files"),
        ]
    time = duration(report["seconds"])
    if report["job"] == "tune":
        best, folds = report["best"], report["folds"]
        name, show = SCORINGS[report["scoring"]].title, SCORINGS[report["scoring"]].show
        validation = (
            f"± {show(best['spread'])} over {folds} folds"
            if folds
            else f"on {percent(report['holdout'])} of the rows, held out"
        )
        return [
            Headline("Rows", count(report["rows"]), f"from {files}"),
            Headline("Best k", count(best["k"]), f"{best['metric']}, {vote_in_words(best)}"),
            Headline(name, show(best["score"]), validation),
            Headline("Time", time, counted(len(report["candidates"]), "candidate")),
        ]
    if report["job"] == "inspect":
        return _inspection(report)
    if withheld := report.get("unsure", 0) + report.get("too_far", 0):
        share = percent(report["rows"] / (report["rows"] + withheld))
        answered = answered._replace(detail=f"{share} of those in {files}")
    rate = report["rows"] / report["seconds"] if report["seconds"] else None
    speed = f"{number(rate, 3)} rows a second" if rate else ""
    return [answered, _quality(report), _exactness(report), Headline("Time", time, speed)]


def _inspection(report: Report) -> list[Headline]:
    rows, copies = Headline("Rows", count(report["rows"]), "of the index"), report["duplicates"]
    duplicates = Headline(
        "Duplicates", count(copies["rows"]), f"in {counted(copies['groups'], 'group')}"
    )
    if report["task"] == "search":
        return [
            rows,
            duplicates,
            _exactness(report),
            Headline("Time", duration(report["seconds"]), ""),
        ]
    quality, suspects = _quality(report), report["suspects"]["rows"]
    kind = "labels" if report["task"] == "classification" else "targets"
    return [
        rows,
        quality._replace(name=f"{quality.name}, leaving one out"),
        Headline(
            f"Doubtful {kind}",
            count(suspects),
            f"{percent(suspects / max(report['rows'], 1))} of the rows",
        ),
        duplicates,
    ]


def _quality(report: Report) -> Headline:
    if report["job"] == "neighbors":
        if report["radius"] is not None:
            detail = f"within the radius; none for {counted(report['without_neighbors'], 'row')}"
            return Headline("Neighbours", count(report["neighbors"]), detail)
        return Headline("Neighbours", count(report["k"]), f"for each query, {report['metric']}")
    classifier = report["task"] == "classification"
    name, truth = ("Accuracy", "label") if classifier else ("RMSE", "target")
    if not report["labelled"]:
        return Headline(name, UNKNOWN, f"no answered row had a true {truth}")
    value = percent(report["accuracy"]) if classifier else number(report["rmse"])
    detail = f"on {counted(report['labelled'], 'labelled row')}"
    if (balanced := report.get("balanced_accuracy")) is not None:
        detail += f"; balanced {percent(balanced)}"
    return Headline(name, value, detail)


def _exactness(report: Report) -> Headline:
    name, recall = "Neighbour recall", report["recall"]
    if recall["sample"]:
        interval = f"{percent(recall['low'])} to {percent(recall['high'])}"
        return Headline(name, percent(recall["measured"]), f"95% interval {interval}")
    if report["engine"] == "learned":
        return Headline(name, UNKNOWN, "no query was audited")
    return Headline(name, "Exact", "no neighbour was missed")


def files_to_show(report: Report, limit: int = MAX_FILES) -> list[dict[str, Any]]:
    """Return up to `limit` files: those with problems first, then the rest in input order."""
    return heapq.nsmallest(
        limit,
        report["files"],
        key=lambda file: (not file.get("error"), not file.get("far"), not file.get("unanswered")),
    )


def classes_to_show(report: Report) -> list[tuple[int, dict[str, Any]]]:
    """Return the classes for the table, each with its position.

    The lowest F1 comes first or, with no labels, the most predicted class.
    """

    def concern(numbered: tuple[int, dict[str, Any]]) -> tuple[bool, float, int]:
        _, scores = numbered
        if not report["labelled"]:
            return False, 0, -scores["predicted"]
        return scores["f1"] is None, scores["f1"] or 0, -(scores["support"] or 0)

    return heapq.nsmallest(MAX_CLASSES, enumerate(report["classes"]), key=concern)


def label_length(classes: list[dict[str, Any]], shown: list[int]) -> int:
    """Return the shortest length for `clip` that keeps the shown labels distinct."""
    for length in range(22, 120, 2):
        if len({clip(classes[position]["label"], length) for position in shown}) == len(shown):
            return length
    return 120


def ranked_candidates(report: Report) -> list[dict[str, Any]]:
    """Return the chosen candidate, and then the others from best to worst."""
    sign = -SCORINGS[report["scoring"]].sign
    return sorted(
        report["candidates"],
        key=lambda candidate: (
            any(candidate[key] != report["best"][key] for key in report["best"]),
            sign * candidate["score"],
        ),
    )


def labelled_pairs(sample: dict[str, list[Any]]) -> list[tuple[float, float]]:
    """Return the sample's (predicted, true) pairs in which both values are known."""
    return [
        pair for pair in zip(sample["predicted"], sample["true"], strict=False) if None not in pair
    ]


class _CompiledTemplates(BytecodeCache):
    """Compiling the templates takes far longer than filling them, so it is done only once."""

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.bytecode_from_string(user_cache.read(self._name(bucket)) or b"")

    def dump_bytecode(self, bucket: Bucket) -> None:
        user_cache.write(self._name(bucket), bucket.bytecode_to_string())

    def _name(self, bucket: Bucket) -> str:
        return f"templates-{VERSION}/{bucket.key}"


_TEMPLATES = Environment(
    bytecode_cache=_CompiledTemplates(),
    loader=PackageLoader("lknn.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    answer=answer,
    count=count,
    counted=counted,
    percent=percent,
    number=number,
    duration=duration,
    clip=clip,
    filter_in_words=filter_in_words,
    up_to_one=up_to_one,
    vote_in_words=vote_in_words,
)
_TEMPLATES.globals.update(
    charts=charts,
    charts_confusion=charts_confusion,
    charts_regions=charts_regions,
    charts_scores=charts_scores,
    SCORINGS=SCORINGS,
    files_to_show=files_to_show,
    classes_to_show=classes_to_show,
    ranked_candidates=ranked_candidates,
    label_length=label_length,
    labelled_pairs=labelled_pairs,
    MAX_FILES=MAX_FILES,
    MAX_CANDIDATES=MAX_CANDIDATES,
    MAX_NOTES=MAX_NOTES,
    MAX_RUNS=MAX_RUNS,
)
