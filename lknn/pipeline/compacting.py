"""This module runs `lknn compact`, which needs the index alone and none of its training files."""

from dataclasses import replace
from typing import Any

from lknn import paths
from lknn.config import BuildOptions, RunOptions
from lknn.pipeline.info import describe
from lknn.pipeline.merging import rewrite
from lknn.pipeline.routing import add_router
from lknn.pipeline.steps import as_new_version
from lknn.runtime.job import Hooks, Job, start_job
from lknn.stages.update.ids import merge_tables
from lknn.store.manifest import Change, Manifest
from lknn.store.row_ids import UNCHANGED
from lknn.store.versions import open_index, writing_index


def compact(index: str, options: RunOptions, hooks: Hooks) -> dict[str, Any]:
    """Rewrite an index without its deleted rows, remove its older versions, and describe it.

    The description's `still_read` lists the older versions that running jobs keep in being.
    """
    root = paths.absolute(index)
    open_index(root)  # Locking a folder that is no index would make it one.
    with writing_index(root) as writer:
        manifest, notes = open_index(root), []
        tables = manifest.ids.tables if manifest.ids else ()
        changed = not manifest.layout.is_compact or any(t.numbering != UNCHANGED for t in tables)
        if changed:
            needs = [f"{manifest.layout.encoder}/zarr.json"]
            with start_job(options, writer.workspace, needs, hooks) as job:
                manifest, notes = as_new_version(job, _compacted(job, manifest)), job.notes
            writer.publish(manifest)
        writer.forget_previous()
        writer.tidy()
        if still_read := writer.earlier_versions():
            notes.append(
                f"Running jobs still read {len(still_read)} older version(s), which may hold "
                "deleted rows. The first compact or build after they end removes those."
            )
        return describe(root, manifest) | {
            "changed": changed,
            "notes": notes,
            "still_read": still_read,
        }


def _compacted(job: Job, old: Manifest) -> Manifest:
    defaults, manifest = old.defaults, replace(old, change=Change("settings"))
    if old.ids:
        tables = job.stage("ids", merge_tables, job, old.ids.tables, force=True)
        manifest = replace(manifest, ids=replace(old.ids, tables=tables))
    if old.layout.is_compact:
        return manifest
    shaping: dict[str, Any] = old.shaping
    options = BuildOptions(engine=defaults.engine, recall=defaults.recall, **shaping)
    manifest = add_router(job, rewrite(job, manifest, options, "it was compacted"), (), options)
    if old.learned and old.learned.had_train_queries:
        job.note(
            "The router has not seen the --train-queries. The next `lknn build` trains it on them."
        )
        manifest = replace(manifest, keys=replace(old.keys, router="", whole=""))
    return manifest
