"""Thresholds are found on samples of a job's queries, so that each file meets the recall."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lknn.index.choosing import Chooser
from lknn.index.grouping import Grouping, Picked, Sizes, count_groups, group_queries, pick
from lknn.index.queries import Queries, RangeQueries, SearchParams, Thresholds
from lknn.index.sampling import draw
from lknn.index.searcher import SearchedBlock, Searcher, SearchTask
from lknn.learned.calibration import (
    CHECK_MARGIN,
    GROUP_MARGIN,
    LABEL_COLUMNS,
    Reach,
    check_size,
    checked_threshold,
    file_threshold,
)
from lknn.learned.drift import STRATA
from lknn.tasks import Task

AUDIT_QUERIES = 1000
_AUDITED_IN_POOL = 200
_CHECKED_IN_FILE = (2, 24)  # the fewest and the most queries
_GROUPS_SHARE = 0.1  # of a large job's work, which the samples of its further groups may add
_RANKS_CHECKED = 128  # evenly spaced ranks, where k is larger


@dataclass(frozen=True)
class AuditSample:
    """These queries are kept for the audit, which measures the recall that a job delivered."""

    queries: RangeQueries
    files: np.ndarray  # each query's file
    for_job: np.ndarray  # a mask of those that stand for the job; others measure unusual files
    file_rows: np.ndarray  # how many queries of each file can be answered
    thresholds: Thresholds | None = None


@dataclass(frozen=True)
class Plan:
    """A plan says how one job's queries are to be searched."""

    params: SearchParams
    thresholds: Thresholds | None = None
    audit: AuditSample | None = None  # None where the search is exact
    widened: bool = False  # whether the check lowered the stored threshold
    note: str | None = None  # a remark for the user


def audit_sample(searcher: Searcher, queries: Queries) -> AuditSample:
    """Draw the audit's sample for a job that was given its threshold, and so needs no check."""
    grouping = Grouping.whole(queries)
    counts = count_groups(searcher, grouping)
    none = Sizes(0 * counts.groups, 0 * counts.files)
    _, picked, for_job = pick(searcher, grouping, counts, none, np.array([AUDIT_QUERIES]))
    (drawn,) = draw(searcher, queries, [picked.positions])
    return AuditSample(drawn, picked.files, for_job, counts.files)


def checked_plan(
    searcher: Searcher,
    chooser: Chooser,
    queries: Queries,
    usable: int,
    exact: SearchParams,
    votes: bool,
) -> Plan | None:
    """Search a sample of each group exactly, and lower its threshold as far as that calls for.

    Return None if the samples would cost more than the router saves. With `votes`, queries whose
    neighbours differ in class must meet the recall too.
    """
    size, stored = check_size(chooser.recall), chooser.stored_logit
    # The queries whose neighbours disagree may be few, so a vote always gets the full sample.
    main_size = size if votes else chooser.check_size(usable)
    # With too few for two samples, every query is checked and audited, with no sampling error.
    whole_job = usable <= size + AUDIT_QUERIES
    grouping = Grouping.whole(queries) if whole_job else group_queries(searcher, queries)
    counts = count_groups(searcher, grouping)
    short, (truth, truth_cost) = chooser.short, chooser.truth
    spare = max(2 * size, _GROUPS_SHARE * usable * chooser.cost(stored) / truth_cost)
    sizes = counts if whole_job else _sample_sizes(counts, grouping, main_size, size, spare)
    audit_sizes = np.full(grouping.count // STRATA, _AUDITED_IN_POOL)
    audit_sizes[0] = usable if whole_job else AUDIT_QUERIES
    checked, audited, for_job = pick(searcher, grouping, counts, sizes, audit_sizes)
    if not chooser.router_pays(usable - max(len(checked.positions) - size, 0)):
        return None
    to_check, to_audit = draw(searcher, queries, [checked.positions, audited.positions])

    columns = (LABEL_COLUMNS if short else ("cells",)) + (("targets",) if votes else ())
    # The signs' misses are judged against the next row after the neighbours, if there is one.
    k = chooser.k + bool(short and chooser.k + 1 < searcher.planner.rows)
    params = (
        replace(exact, k=k, radius=math.inf)
        if truth is None
        else SearchParams("scan", k, short=truth)
    )
    routed = SearchParams(
        "learned", exact.k, exact.radius, short=short, routed_keys=chooser.routed_keys
    )
    blocks = searcher.search(SearchTask(to_check, params, Task(_needed, routed), columns))
    needed, contested, is_judged = map(np.concatenate, zip(*blocks, strict=True))
    is_whole = np.bincount(checked.groups, minlength=grouping.count) == counts.groups
    checked = checked[is_judged]
    by_group, largest = np.full(grouping.count, stored), counts.groups.argmax()
    for group in np.flatnonzero(counts.groups):
        own, margin = checked.groups == group, CHECK_MARGIN if group == largest else GROUP_MARGIN
        if own.any():
            by_group[group] = checked_threshold(
                stored, needed[own], chooser.recall, is_whole[group], contested[own], margin
            )
        elif not is_whole[group]:
            by_group[group] = -math.inf
    logits = by_group.reshape(-1, STRATA)[grouping.pools]
    _widen_short_files(logits, checked, needed, grouping, counts, chooser.recall)

    usual = float(by_group[largest])
    widened = usual < stored or bool((logits[grouping.pools > 0] < stored).any())
    own = Thresholds.one_each(logits[audited.files, audited.groups % STRATA])
    return Plan(
        searcher.place(replace(routed, logit=usual)),
        Thresholds(grouping.firsts[:-1], logits, grouping.strata),
        AuditSample(to_audit, audited.files, for_job, counts.files, own),
        widened,
    )


def _sample_sizes(
    counts: Sizes, grouping: Grouping, main_size: int, size: int, spare: float
) -> Sizes:
    """Decide how many queries to check in each group and in each file.

    The largest group gets a sample of `main_size`. The others share what is `spare`, and each get
    from a quarter of a full check's `size` to all of it. A file whose queries all lie in one place
    can miss where its pool does not, so each file that is unlike the job has a few checked.
    """
    groups, unlike = counts.groups, grouping.pools > 0
    each = int(np.clip(spare / max((groups > size // 4).sum() - 1, 1), size // 4, size))
    wanted = np.where(np.arange(len(groups)) == groups.argmax(), main_size, each)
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
    """Lower, in place, the thresholds of each file whose checked queries fall short.

    A group's threshold serves its files only on average.
    """
    own_logits = logits[checked.files, checked.groups % STRATA]
    for file in np.unique(checked.files[(needed < own_logits[:, None]).any(axis=1)]):
        own = slice(*np.searchsorted(checked.files, [file, file + 1]))
        whole, unlike = own.stop - own.start == counts.files[file], grouping.pools[file] > 0
        lowered = file_threshold(needed[own], own_logits[own], recall, whole, unlike)
        logits[file] = np.minimum(logits[file], lowered)


def _needed(block: SearchedBlock, routed: SearchParams) -> tuple[np.ndarray, ...]:
    """Return the thresholds that find queries' neighbours, and a mask of the contested queries.

    Those are the ones whose neighbours differ in class or, given a radius, begin within it. Both
    cover only the queries in the mask that comes last. The others will meet all their eligible
    rows, since they have few, and so say nothing of the router.
    """
    index, k, batch = block.index, routed.k, block.task.queries.load(block.index)
    assert index.router is not None and k is not None
    is_judged = batch.are_routed(routed.routed_keys) & (block.result.neighbors.counts >= k)
    known = {name: table[is_judged] for name, table in block.tables().items()}
    classes = known.pop("targets", known["cells"][:, :1])[:, :k]
    contested = (classes != classes[:, :1]).any(axis=1)
    if routed.radius < math.inf:
        contested = block.table("distances")[is_judged, 0] <= routed.radius
    # Ranks are counted from the farthest, which are the hardest to find. Any further row is last.
    ranks = np.arange(k - 1, -1, -math.ceil(k / _RANKS_CHECKED))
    known = {name: table[:, np.r_[ranks, k : table.shape[1]]] for name, table in known.items()}
    reach = Reach.of(index.router, index.encoder.project(batch.values[is_judged]), known)
    return reach.under(routed.short, len(ranks)), contested, is_judged
