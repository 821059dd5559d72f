"""The Prefect artifact shows a report's first screen and its table of files as Markdown."""

import re
from collections.abc import Sequence
from typing import Any

from lknn.reports import page
from lknn.reports.attention import Report, problems
from lknn.reports.formatting import clip, count, counted, number, percent

MAX_FILES = 100

# Users' text must not form inline markup or HTML, turn into a link, or open a list.
_MARKUP = re.compile(r"""[\\`*_~\[\]<>&"'|#$@]|:(?=\S)|(?<=www)\.|^[-+]|(?<=\d)[.)](?= )""", re.I)


def summary_markdown(report: Report) -> str:
    figures = [[escape(part) for part in headline] for headline in page.headlines(report)]
    faults = [f"- **{escape(problem)}**" for problem in problems(report)]
    notes = [f"- {escape(note, 600)}" for note in report["notes"][: page.MAX_NOTES]]
    files = page.files_to_show(report, MAX_FILES)
    blocks = [
        f"# {page.title(report)}",
        _table(["Figure", "Value", "Detail"], figures),
        "\n".join(faults) or "Nothing went wrong.",
        "\n".join(["## Notes", "", *notes]) if notes else "",
        _left_out(len(report["notes"]) - len(notes), "note"),
    ]
    if files:
        rows = [_file_cells(report, file) for file in files]
        blocks += [
            "## Files",
            _table(list(rows[0]), [list(row.values()) for row in rows]),
            _left_out(len(report["files"]) - len(files), "file"),
        ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def escape(value: object, length: int = 120) -> str:
    """Return a value as one clipped line of plain text.

    Markup is replaced by character references, which are inert in both Markdown and HTML.
    """
    line = " ".join(clip(value, length).split())
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", line)


def _file_cells(report: Report, file: dict[str, Any]) -> dict[str, str]:
    """Return a file's row of the table, keyed by the columns' headings."""
    cells = {"File": escape(file["input"]), "Rows": count(file["rows"])}
    if report["job"] == "tune":
        return cells
    cells["Unanswered"] = count(file["unanswered"])
    if report["labelled"] and report["task"] == "classification":
        cells["Accuracy"] = escape(percent(file.get("accuracy")))
    if report["labelled"] and report["task"] == "regression":
        cells["RMSE"] = number(file.get("rmse"))
    cells["Far rows"] = escape(percent(file["far_share"]))
    if file["error"]:
        cells["Status"] = f"**Failed:** {escape(file['error'], 600)}"
    else:
        cells["Status"] = "**Far from the training data**" if file["far"] else "Done"
    return cells


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _left_out(more: int, noun: str) -> str:
    return f"{counted(more, f'more {noun}')} in report.json." if more else ""
