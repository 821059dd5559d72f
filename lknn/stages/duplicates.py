"""The duplicates stage joins the blocks' links into groups, and fills in `duplicate_of`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lknn.errors import InputError
from lknn.index.ranges import ROW_IDS, Range, count_rows
from lknn.outputs.inspection import first_of_groups
from lknn.outputs.stored import StoredColumn
from lknn.reports.tally import EXAMPLES
from lknn.runtime import cache
from lknn.runtime.budget import format_bytes
from lknn.runtime.job import Job
from lknn.stages.query import Answered, total_tally
from lknn.store.arrow_files import read_table, write_table
from lknn.store.groups import read_ranges, write_range
from lknn.tasks import Task

_LINK_BYTES = 128  # at the peak of joining them
_LISTED = 8  # of a group's rows, and of its answers


@dataclass(frozen=True)
class _Groups:
    later: Range  # the rows that are not their group's first, in order, and those `firsts`
    figures: dict[str, Any]


def join_duplicates(
    job: Job, answers: list[Answered], column: StoredColumn | None
) -> tuple[list[Answered], dict[str, Any]]:
    """Return the answers with their groups, and the report's figures on those.

    `column` is the label or target, on which the rows of a group may disagree.
    """
    if not (links := total_tally(answers).links):
        return answers, {"rows": 0, "groups": 0, "conflicting": 0, "worst": []}
    if (needed := _LINK_BYTES * count_rows(links)) > job.budget.worker:
        raise InputError(
            f"Grouping so many duplicates takes a worker {format_bytes(needed)}. Raise --memory, "
            "or use a smaller --radius."
        )
    (groups,) = job.run([Task(_join, links, column)])
    return job.run([Task(_fill, answer, groups.later) for answer in answers]), groups.figures


def _join(folder: str, links: Sequence[Range], column: StoredColumn | None) -> _Groups:
    cache.clear()
    stored = read_ranges(links, (ROW_IDS, "firsts", "targets"))
    # Every first row is listed among its block's rows too, so each place lies in the first half.
    rows, places, firsts = first_of_groups(np.r_[stored[ROW_IDS], stored["firsts"]])
    targets = stored["targets"][places] if column else np.zeros(len(rows))
    leaders, groups, sizes = np.unique(firsts, return_inverse=True, return_counts=True)
    conflicts = np.bincount(groups, targets != targets[rows.searchsorted(firsts)]) > 0
    worst = []
    for group in np.lexsort((leaders, -sizes, ~conflicts))[:EXAMPLES]:
        own = groups == group
        values = column.listed(np.unique(targets[own])[:_LISTED]) if column else []
        worst.append(
            {"size": int(sizes[group]), "rows": rows[own][:_LISTED].tolist(), "values": values}
        )
    later = write_range(folder, {ROW_IDS: rows[rows != firsts], "firsts": firsts[rows != firsts]})
    counts = {"rows": later.stop, "groups": len(sizes), "conflicting": int(conflicts.sum())}
    return _Groups(later, counts | {"worst": worst})


def _fill(folder: str, answer: Answered, later: Range) -> Answered:
    (piece,), known = answer.pieces, read_ranges([later], (ROW_IDS, "firsts"), (ROW_IDS, "firsts"))
    rows = (table := read_table(piece.location))["row"].to_numpy()
    places = np.minimum(known[ROW_IDS].searchsorted(rows), later.stop - 1)
    firsts = pa.array(known["firsts"][places], mask=known[ROW_IDS][places] != rows)
    at, location = table.schema.get_field_index("duplicate_of"), f"{folder}.arrow"
    write_table(location, table.set_column(at, "duplicate_of", firsts))
    return replace(answer, pieces=[replace(piece, location=location)])
