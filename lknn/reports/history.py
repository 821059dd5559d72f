"""The running report of a watched folder. docs/reports.md describes the keys."""

from collections.abc import Sequence
from typing import Any

from lknn.reports import summary
from lknn.reports.tally import FileTally
from lknn.version import VERSION

Figures = dict[str, Any]


def refusal(source: str, why: str) -> Figures:
    return summary.file_figures(source, None, why, FileTally(), "search")


def run_figures(
    name: str, created: str, version: str, files: Sequence[Figures], report: Figures | None
) -> Figures:
    """There is no `report` where every file failed."""
    own = ("engine", "recall", "scanned_per_query", "seconds")
    return {
        "run": name,
        "created": created,
        "index_version": version,
        "files": len(files),
        "failed": sum(bool(file["error"]) for file in files),
        **summary.row_figures(_total(files), report["task"] if report else "search"),
        **{key: report and report[key] for key in own},
    }


def overall(folder: str, task: str, files: Sequence[Figures], runs: Sequence[Figures]) -> Figures:
    """A file that has changed counts as it is now. Files are listed newest first."""
    turns = {run["run"]: turn for turn, run in enumerate(runs)}
    return {
        "job": "classify_new_files",
        "task": task,
        "lknn": VERSION,
        "created": runs[-1]["created"],
        "folder": folder,
        **summary.row_figures(_total(files), task),
        "files": sorted(files, key=lambda file: turns[file["run"]], reverse=True),
        "runs": list(runs),
        "notes": [],
    }


def _total(files: Sequence[Figures]) -> FileTally:
    total = FileTally()
    for file in files:
        mean_loss = 1 - file["accuracy"] if "accuracy" in file else file.get("rmse", 0) ** 2
        counts = file["rows"], file["unanswered"], file["imputed"], 0, file["labelled"]
        total += FileTally(*counts, mean_loss * file["labelled"])
    return total
