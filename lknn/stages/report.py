"""The report stage writes report.json and report.html."""

from typing import Any

from lknn import paths
from lknn.reports.attention import problems
from lknn.store.outputs import OutputFolder, report_files


def write_report(folder: OutputFolder, report: dict[str, Any], location: str) -> None:
    """Add the entry `attention` to the report, and write both its files in `location`."""
    from lknn.reports.page import render  # A build has no need to import Jinja.

    report["attention"] = problems(report)
    page = render(report)
    as_json, as_html = report_files(location)
    folder.claim([as_json, as_html])
    paths.write_json(as_json, report, indent=1)
    with paths.write_whole(as_html) as stream:
        stream.write(page.encode())
