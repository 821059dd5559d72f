"""The running report sums up the runs on a watched folder. docs/reports.md describes its keys."""

from collections.abc import Sequence
from typing import Any

from lknn.reports import attention, summary
from lknn.reports.tally import FileTally
from lknn.version import VERSION

Figures = dict[str, Any]


def refusal(source: str, why: str) -> Figures:
    """Return the figures of a file that was refused for the reason `why`."""
    return summary.file_figures(source, None, why, FileTally(), "search")


def run_figures(
    name: str, created: str, version: str, files: Sequence[Figures], report: Figures | None
) -> Figures:
    """Return the figures of one run. `report` is None if every file failed."""
    own = ("engine", "recall", "scanned_per_query", "seconds")
    return {
        "run": name,
        "created": created,
        "index_version": version,
        "files": len(files),
        "failed": sum(bool(file["error"]) for file in files),
        **_total(files, report["task"] if report else "search"),
        **{key: report and report[key] for key in own},
        "notes": report["notes"] if report else [],
        "score_problems": attention.score_problems(report) if report else [],
    }


def overall(folder: str, task: str, files: Sequence[Figures], runs: Sequence[Figures]) -> Figures:
    """Return the running report, with files and notes listed newest first.

    A file that has changed counts once, as it is now.
    """
    turns = {run["run"]: turn for turn, run in enumerate(runs)}
    standing = {file["run"] for file in files if not file["error"]}
    return {
        "job": "classify_new_files",
        "task": task,
        "lknn": VERSION,
        "created": runs[-1]["created"],
        "folder": folder,
        **_total(files, task),
        "files": sorted(files, key=lambda file: turns[file["run"]], reverse=True),
        "runs": list(runs),
        # An old run's trouble must not hide a new one's, so only the latest score is judged.
        "score_problems": next(
            (r.get("score_problems", []) for r in runs[::-1] if r["labelled"]), []
        ),
        "notes": [
            f"Run of {run['created'][:19].replace('T', ' ')}: {note}"
            for run in reversed(runs)
            if run["run"] in standing
            for note in run["notes"]
        ],
    }


def _total(files: Sequence[Figures], task: str) -> Figures:
    """Add up the files' figures. Those scored under another `task` count as unlabelled."""
    total, score = FileTally(), "accuracy" if task == "classification" else "rmse"
    for file in files:
        labelled, value = (file["labelled"], file[score]) if score in file else (0, 0)
        loss = labelled * (1 - value if score == "accuracy" else value**2)
        withheld = file.get("unsure", 0), file.get("too_far", 0)
        total += FileTally(
            file["rows"], file["unanswered"], file["imputed"], 0, labelled, loss, *withheld
        )
    return summary.row_figures(total, task)
