"""These steps merge an index's segments or rewrite it whole, for a build or for `lknn compact`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lknn.config import BuildOptions, Preparation
from lknn.index.merging import MOST_SLOWDOWN, Segment, Upkeep
from lknn.index.survey import UNSURVEYED
from lknn.options import narrow
from lknn.pipeline.info import default_chooser, planner_of
from lknn.runtime.job import Job
from lknn.stages.update.segment import NewRows, OldRows, write_segment
from lknn.store.layout import Layout, load_cell_shapes, load_hosts
from lknn.store.manifest import Manifest


def merge_if_slow(job: Job, manifest: Manifest, options: BuildOptions) -> Manifest:
    """Merge the last segments, or rewrite the index, if searching it has become too slow."""
    layout, upkeep = manifest.layout, _upkeep(manifest)
    segments = _segments(layout)
    if (first := upkeep.first_to_merge(segments)) is None:
        return manifest
    slowdown, reason = upkeep.slowdown(segments), f"there were {len(segments)} segments"
    if slowdown > MOST_SLOWDOWN:
        reason = f"a search would take {slowdown:.2f} times the work of a fresh index's"
    if first == 0:
        return rewrite(job, manifest, options, reason)
    earlier = replace(layout, partitions=tuple(p for p in layout.partitions if p.segment < first))
    merged = add_segment(
        job, manifest, earlier, OldRows.of(layout, first), layout.rows - earlier.rows, options
    )
    return replace(merged, change=replace(manifest.change, kind="merge", reason=reason))


def rewrite(
    job: Job,
    manifest: Manifest,
    options: BuildOptions,
    reason: str,
    added: Sequence[NewRows] = (),
    added_rows: int = 0,
) -> Manifest:
    """Put the rows that are not deleted, and any further ones, in new cells with no router yet."""
    layout = manifest.layout
    sources: list[NewRows | OldRows] = [*OldRows.of(layout), *added]
    empty = replace(layout, partitions=(), router=None)
    manifest = add_segment(job, manifest, empty, sources, layout.rows + added_rows, options)
    change = replace(manifest.change, kind="rewrite", reason=reason)
    return replace(manifest, survey=UNSURVEYED, learned=None, change=change)


def add_segment(
    job: Job,
    manifest: Manifest,
    kept: Layout,
    sources: Sequence[NewRows | OldRows],
    rows: int,
    options: BuildOptions,
) -> Manifest:
    """Give the manifest the partitions of `kept`, and a further segment of the sources' rows."""
    settings = manifest.fit.updates, options.engine, narrow(options, Preparation)
    layout, old = write_segment(job, kept, sources, rows, *settings), manifest.layout
    growth = (layout.rows + layout.deleted_rows) / (old.rows + old.deleted_rows)
    costs = replace(manifest.survey.costs, scan=manifest.survey.costs.scan * growth)
    return replace(manifest, layout=layout, survey=replace(manifest.survey, costs=costs))


def _segments(layout: Layout) -> list[Segment]:
    counts = np.zeros((layout.segments, 3), np.int64)
    for partition in layout.partitions:
        counts[partition.segment] += (
            partition.rows,
            partition.rows - partition.deleted_rows,
            partition.cells,
        )
    return [Segment(*own) for own in counts.tolist()]


def _upkeep(manifest: Manifest) -> Upkeep:
    layout, defaults, crowding = manifest.layout, manifest.defaults, 1.0
    is_routed = defaults.recall < 1 and defaults.engine in ("auto", "learned")
    chooser = default_chooser(manifest) if is_routed else None
    if chooser and (later := [part for part in layout.partitions if part.segment]):
        sizes, hosts = load_cell_shapes(layout.partitions).sizes.astype(float), load_hosts(later)
        own = sizes[: -len(hosts)]
        together = own + np.bincount(hosts, sizes[len(own) :], len(own))
        crowding = float(
            np.square(together / together.sum()).sum() / np.square(own / own.sum()).sum()
        )
    return Upkeep(planner_of(layout), manifest.survey.costs, defaults.k, chooser, crowding)
