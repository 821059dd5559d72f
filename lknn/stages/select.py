"""The select stage applies a job's filter to the index, by giving each partition's rows tags."""

from dataclasses import dataclass, replace

from lknn.index.ranges import TAGS
from lknn.index.selection import Selection
from lknn.io.errors import shown
from lknn.kernels.keys import group_by_key
from lknn.runtime.job import Job
from lknn.search.cluster import JobSearcher
from lknn.search.filters import Filter
from lknn.store.groups import Group, write_group
from lknn.store.layout import Layout, load_hosting_router
from lknn.tasks import Task


@dataclass(frozen=True)
class _Selected:
    tags: str
    selection: Selection
    absent: list[set[str]]  # see `RowTags`
    notes: list[str]


def select(job: Job, layout: Layout, wanted: Filter) -> JobSearcher:
    """Return a searcher that finds only the eligible rows, and whose router favours their cells."""
    selected = job.run([Task(_select, layout.only(part), wanted) for part in layout.partitions])
    selection, router = Selection.joined([own.selection for own in selected]), layout.router
    for note in next((own.notes for own in selected if own.notes), []):
        job.note(note)
    for at, condition in enumerate(wanted.where):
        for value in sorted(set.intersection(*(own.absent[at] for own in selected)))[:3]:
            job.note(f"--where: no row has {shown(value)} in the column {shown(condition.column)}.")
    if router:
        router = job.keep(
            load_hosting_router(router, layout.partitions).favouring(selection.cell_rows)
        )
    pairs = zip(layout.partitions, selected, strict=True)
    partitions = tuple(replace(partition, tags=own.tags) for partition, own in pairs)
    return JobSearcher(job, replace(layout, partitions=partitions, router=router), selection)


def _select(folder: str, layout: Layout, wanted: Filter) -> _Selected:
    (partition,) = layout.partitions
    tags, absent, notes = wanted.row_tags(layout, partition)
    write_group(folder, {TAGS: tags})
    starts = Group(partition.location).read("cell_starts")
    return _Selected(folder, Selection.of(tags, group_by_key(tags[:, 0]), starts), absent, notes)
