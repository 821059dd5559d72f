"""Keep the recall promise for each file, by thresholds found on samples of the job's queries."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lknn.index.choosing import Chooser
from lknn.index.shard import Search
from lknn.learned.calibration import (
    CHECK_MARGIN,
    GROUP_MARGIN,
    check_size,
    checked_threshold,
    file_threshold,
)
from lknn.learned.drift import STRATA
from lknn.runtime.job import Job
from lknn.stages.errands import Errand, Matches
from lknn.stages.grouping import Grouping, Picked, Sizes, count_groups, group_queries, pick
from lknn.stages.queries import FileQueries, Queries, StoredQueries, draw
from lknn.stages.searching import in_blocks, run_errands
from lknn.store.layout import Layout, load_model, load_router

AUDIT_QUERIES = 1000
_AUDITED_IN_POOL = 200
_CHECKED_IN_FILE = (2, 24)  # the fewest and the most
_GROUPS_SHARE = 0.1  # of a large job's work, which the samples of its further groups may add
_RANKS_CHECKED = 128  # of a larger k, evenly spaced


@dataclass(frozen=True)
class Audited:
    """A sample for the audit, with each query's file, and a mask of those that stand for the job.
    The others were drawn to measure files that are unlike it."""

    queries: StoredQueries
    files: np.ndarray
    for_job: np.ndarray
    file_rows: np.ndarray  # the answerable ones


@dataclass(frozen=True)
class Plan:
    search: Search
    queries: Queries  # with any thresholds of their own
    audited: Audited | None = None
    widened: bool = False
    neighbors_per_query: float = 0  # for a radius, as a sample suggests


def audit_sample(job: Job, layout: Layout, queries: Queries) -> Audited:
    """For a job that was given its threshold, and so needs no check."""
    grouping = Grouping.whole(queries)
    counts = count_groups(queries, grouping)
    none = Sizes(0 * counts.groups, 0 * counts.files)
    _, picked, for_job = pick(queries, grouping, counts, none, np.array([AUDIT_QUERIES]))
    (drawn,) = draw(job, layout, queries, [picked.positions])
    return Audited(drawn, picked.files, for_job, counts.files)


def checked_plan(
    job: Job,
    layout: Layout,
    chooser: Chooser,
    stored: float,
    exact: Plan,
    learned: Search,
    usable: int,
    votes: bool,
) -> Plan | None:
    """Search a sample of each group exactly. None if the samples would cost more than is saved."""
    queries, size = exact.queries, check_size(chooser.recall)
    # Too few for two samples: every query is checked and audited, with no sampling error.
    whole_job = usable <= size + AUDIT_QUERIES
    grouping = Grouping.whole(queries) if whole_job else group_queries(job, layout, queries)
    counts = count_groups(queries, grouping)
    spare = max(2 * size, _GROUPS_SHARE * usable * chooser.cost(stored) / chooser.costs.exact)
    sizes = counts if whole_job else _sample_sizes(counts, grouping, size, spare)
    audit_sizes = np.full(grouping.count // STRATA, _AUDITED_IN_POOL)
    audit_sizes[0] = usable if whole_job else AUDIT_QUERIES
    checked, audited, for_job = pick(queries, grouping, counts, sizes, audit_sizes)
    beyond_usual = max(len(checked.positions) - size, 0)
    if chooser.stored_threshold(usable - beyond_usual, exact.search.on_gpu) is None:
        return None
    to_check, to_audit = draw(job, layout, queries, [checked.positions, audited.positions])

    columns = ("cells", "targets") if votes else ("cells",)
    errand = Errand(to_check, exact.search, columns, _needed, (layout.model, layout.router))
    parts = run_errands(job, layout, in_blocks(job, layout, errand))
    needed, contested = map(np.concatenate, zip(*parts, strict=True))
    by_group, largest = np.full(grouping.count, stored), counts.groups.argmax()
    for group in np.flatnonzero(counts.groups):
        own, margin = checked.groups == group, CHECK_MARGIN if group == largest else GROUP_MARGIN
        whole = own.sum() == counts.groups[group]
        by_group[group] = checked_threshold(
            stored, needed[own], chooser.recall, whole, contested[own], margin
        )
    logits = by_group.reshape(-1, STRATA)[grouping.pools]
    _widen_short_files(logits, checked, needed, grouping, counts, chooser.recall)

    if isinstance(queries, FileQueries):
        queries = replace(queries, strata=grouping.strata, logits=logits)
    to_audit = replace(to_audit, logits=logits[audited.files, audited.groups % STRATA])
    usual = float(by_group[largest])
    widened = usual < stored or bool((logits[grouping.pools > 0] < stored).any())
    sample = Audited(to_audit, audited.files, for_job, counts.files)
    return Plan(replace(learned, logit=usual), queries, sample, widened)


def _sample_sizes(counts: Sizes, grouping: Grouping, size: int, spare: float) -> Sizes:
    """The largest group gets a sample of the full size, and the others share what is `spare`.

    A file whose queries all lie in one place can miss where its pool does not, so each file that
    is unlike the job has a few of its queries checked.
    """
    groups, unlike = counts.groups, grouping.pools > 0
    each = int(np.clip(spare / max((groups > size // 4).sum() - 1, 1), size // 4, size))
    wanted = np.where(np.arange(len(groups)) == groups.argmax(), size, each)
    few = int(np.clip(spare / max(unlike.sum(), 1), *_CHECKED_IN_FILE))
    return Sizes(np.minimum(groups, wanted), np.minimum(counts.files, few * unlike))


def _widen_short_files(
    logits: np.ndarray,
    checked: Picked,
    needed: np.ndarray,
    grouping: Grouping,
    counts: Sizes,
    recall: float,
) -> None:
    """A group's threshold serves its files on average. Lower that of one that is seen to miss."""
    own_logits = logits[checked.files, checked.groups % STRATA]
    for file in np.unique(checked.files[(needed < own_logits[:, None]).any(axis=1)]):
        own = slice(*np.searchsorted(checked.files, [file, file + 1]))
        whole, unlike = own.stop - own.start == counts.files[file], grouping.pools[file] > 0
        lowered = file_threshold(needed[own], own_logits[own], recall, whole, unlike)
        logits[file] = np.minimum(logits[file], lowered)


def _needed(
    folder: str, queries: Queries, matches: Matches, stored: str, router: str
) -> tuple[np.ndarray, np.ndarray]:
    """See `learned.calibration`. Also says whose neighbours disagree on the class."""
    model = load_model(stored)
    points = model.sketch.points(model.metric, queries.ask(model).values)
    cells = matches.columns["cells"].reshape(len(points), -1)
    classes = matches.columns.get("targets", np.zeros(len(points))).reshape(len(points), -1)
    # Counted from the farthest, which are the hardest to find.
    some = cells[:, :: -math.ceil(cells.shape[1] / _RANKS_CHECKED)]
    return load_router(router).needed(points, some), (classes != classes[:, :1]).any(axis=1)
