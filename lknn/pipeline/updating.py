"""This module applies the changes in the training files to an index, and reads only those files.

Afterwards the index holds the rows that a fresh build would, under the same row ids.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lknn.config import BuildOptions, Preparation, ReadOptions, Roles
from lknn.errors import InputError
from lknn.io import InputFile
from lknn.io.schema.inference import fit_problem
from lknn.options import narrow
from lknn.outputs.tables import with_shared_id_type
from lknn.pipeline.merging import add_segment, merge_if_slow, rewrite
from lknn.runtime.job import Job
from lknn.stages.ingest.columns import profile_files, refuse_rows_given_twice
from lknn.stages.ingest.rows import Ingested, NoReadableFileError, Rules, ingest
from lknn.stages.ingest.vocabulary import joined_vocabulary
from lknn.stages.update.delete import mark_deleted, mask_rows
from lknn.stages.update.fitness import (
    RefitNeededError,
    measure_drift,
    measure_loss,
    with_categories,
)
from lknn.stages.update.ids import (
    hash_rows,
    hash_stored_rows,
    merge_tables,
    require_ids,
    resolve_ids,
)
from lknn.stages.update.segment import NewRows
from lknn.store.dataset import Source, Vocabulary, load_vocabulary, stamp_of
from lknn.store.layout import load_encoder
from lknn.store.manifest import Change, Ids, Manifest
from lknn.store.row_ids import GONE, UNCHANGED, Numbering, RowSet, Run, load_row_set

_MOST_TURNOVER = 2  # rows added or deleted, for each that the index was fitted to


class _Added(NamedTuple):
    """These are ingested rows, and the row ids that they have among all the training files."""

    ingested: Ingested
    numbering: Numbering


def update(
    job: Job,
    old: Manifest,
    files: Sequence[InputFile],
    exclude: Sequence[InputFile],
    options: BuildOptions,
) -> Manifest:
    """Bring an index up to date with its training files, or raise `RefitNeededError`."""
    require_ids(old.schema.id, options)
    refuse_rows_given_twice(files)
    stamps = {file.location: stamp_of(file) for file in files}
    unchanged = [s for s in old.sources if s.stamp and stamps.get(s.location) == s.stamp]
    if not unchanged:
        raise RefitNeededError("no training file is as it was")
    if old.schema.id and not old.ids and any(source.dropped for source in old.sources):
        raise RefitNeededError("an index in format 1 does not record the ids of its dropped rows")
    known = {source.location for source in unchanged}
    changed = [file for file in files if file.location not in known]
    new = job.stage("ingest", _ingest, job, old, changed, options) if changed else None
    sources = _in_order(files, [*unchanged, *(new.dataset.sources if new else ())])
    added = [_Added(new, _numbering(new.dataset.sources, sources))] if new else []

    numbering = _numbering(unchanged, sources)
    if numbering.runs == (Run(0, _count(old.sources), 0),):
        numbering = UNCHANGED
    manifest = _renumbered(old, numbering, sources)
    if old.schema.id:
        manifest = replace(
            manifest, ids=job.stage("ids", _resolve_ids, job, manifest, added, exclude, options)
        )
    if left_out := manifest.ids.left_out if manifest.ids else None:
        added = [
            own._replace(ingested=job.stage("delete", mask_rows, job, *own, left_out, False))
            for own in added
        ]
    added += _restored(job, old, manifest, numbering, files, options)
    change = Change("update", files_read=sum(len(own.ingested.dataset.sources) for own in added))
    added = [own for own in added if own.ingested.usable]

    layout, vocabulary = manifest.layout, load_vocabulary(manifest.layout.vocabulary)
    if left_out or len(unchanged) < len(old.sources):
        layout, vocabulary = job.stage("delete", mark_deleted, job, layout, left_out)
    change = replace(
        change,
        added=sum(own.ingested.usable for own in added),
        deleted=old.layout.rows - layout.rows,
    )
    fit = replace(
        old.fit,
        updates=old.fit.updates + 1,
        changed_rows=old.fit.changed_rows + change.added + change.deleted,
    )
    if not layout.rows or fit.changed_rows > _MOST_TURNOVER * fit.rows:
        raise RefitNeededError(f"most of the rows have changed since version {fit.version}")
    manifest = replace(manifest, layout=layout, change=change, fit=fit)
    if change.deleted:
        drift = job.stage("delete", measure_loss, job, old.layout, manifest, options.missing)
        manifest = replace(manifest, fit=replace(fit, drift=drift))
    return _add(job, manifest, vocabulary, added, options)


def _ingest(
    job: Job, manifest: Manifest, files: Sequence[InputFile], options: BuildOptions
) -> Ingested | None:
    """Ingest further training files under the index's schema. Return None if they have no rows."""
    schema, reading, roles = manifest.schema, narrow(options, ReadOptions), narrow(options, Roles)
    try:
        profile = profile_files(job, files, roles, reading, schema.layout)
        if problem := fit_problem(schema, profile, roles):
            raise RefitNeededError(problem)
        return ingest(
            job, files, Rules(schema, reading, options.missing, None, manifest.layout.encoder)
        )
    except InputError as error:
        if isinstance(error, NoReadableFileError) and len(error.empty) == len(files):
            return None
        # Among all the files a column may be of another kind. If not, that build names the fault.
        job.note(str(error).splitlines()[0])
        raise RefitNeededError("a file does not fit the index's columns") from None


def _in_order(files: Sequence[InputFile], sources: Sequence[Source]) -> tuple[Source, ...]:
    """Put sources in the order of their files, and number their rows consecutively."""
    by_location = {source.location: source for source in sources}
    ordered = [by_location[file.location] for file in files if file.location in by_location]
    firsts = np.cumsum([0, *(source.rows for source in ordered)]).tolist()
    return tuple(replace(source, first=at) for source, at in zip(ordered, firsts, strict=False))


def _numbering(some: Sequence[Source], every: Sequence[Source]) -> Numbering:
    """Map the row ids of some sources to those that the same files have among `every`."""
    firsts = {source.location: source.first for source in every}
    return Numbering.of(Run(s.first, s.first + s.rows, firsts[s.location]) for s in some)


def _count(sources: Sequence[Source]) -> int:
    return sum(source.rows for source in sources)


def _renumbered(old: Manifest, numbering: Numbering, sources: tuple[Source, ...]) -> Manifest:
    layout, ids = old.layout, old.ids
    partitions = tuple(replace(p, numbering=p.numbering.then(numbering)) for p in layout.partitions)
    if ids:
        ids = Ids(tuple(replace(t, numbering=t.numbering.then(numbering)) for t in ids.tables))
    schema, layout = (
        with_shared_id_type(old.schema, sources),
        replace(layout, partitions=partitions),
    )
    return replace(old, schema=schema, sources=sources, layout=layout, ids=ids)


def _resolve_ids(
    job: Job,
    manifest: Manifest,
    added: Sequence[_Added],
    exclude: Sequence[InputFile],
    options: BuildOptions,
) -> Ids:
    tables = [*manifest.ids.tables] if manifest.ids else hash_stored_rows(job, manifest.layout)
    for ingested, numbering in added:
        tables += hash_rows(job, ingested.dataset, numbering)
    name, rows = manifest.schema.id or "", _count(manifest.sources)
    return resolve_ids(job, merge_tables(job, tables), rows, name, exclude, options)


def _restored(
    job: Job,
    old: Manifest,
    manifest: Manifest,
    numbering: Numbering,
    files: Sequence[InputFile],
    options: BuildOptions,
) -> list[_Added]:
    """Read again the rows of unchanged files that were left out, and no longer are.

    That happens when an id leaves `--exclude`, or the row that superseded another has gone.
    """
    if not (old.ids and manifest.ids):
        return []
    row_ids = numbering.apply(load_row_set(old.ids.left_out).members())
    row_ids = row_ids[(row_ids != GONE) & ~load_row_set(manifest.ids.left_out).contains(row_ids)]
    if not len(row_ids):
        return []
    sources = manifest.sources
    holders = np.unique(np.searchsorted([source.first for source in sources], row_ids, "right") - 1)
    locations = {sources[at].location for at in holders}
    again = job.stage(
        "ingest", _ingest, job, manifest, [f for f in files if f.location in locations], options
    )
    assert again is not None
    job.note(f"{len(row_ids):,} row(s) that --exclude or --latest had left out are back.")
    own, listed = (
        _numbering(again.dataset.sources, sources),
        job.keep(RowSet.of(_count(sources), [row_ids])),
    )
    return [_Added(job.stage("delete", mask_rows, job, again, own, listed, True), own)]


def _add(
    job: Job,
    manifest: Manifest,
    vocabulary: Vocabulary,
    added: Sequence[_Added],
    options: BuildOptions,
) -> Manifest:
    """Add the rows to an index whose remaining ones have `vocabulary`, and merge what needs it."""
    layout, rows = manifest.layout, manifest.change.added
    earlier, encoder = load_vocabulary(layout.vocabulary), load_encoder(layout.encoder)
    for ingested, _ in added:
        new = load_vocabulary(ingested.dataset.vocabulary)
        vocabulary = joined_vocabulary(job, vocabulary, new, manifest.schema)
    has_other_columns = vocabulary.lists[1:] != earlier.lists[1:]
    is_untracked = earlier.categories and "categories" not in layout.payload
    if is_untracked and (has_other_columns or manifest.change.deleted):
        raise RefitNeededError("an index in format 1 does not record its rows' categories")
    if has_other_columns:
        encoder = with_categories(encoder, vocabulary)
        layout = replace(layout, encoder=job.keep(encoder))
    if vocabulary.lists != earlier.lists:
        partitions = (
            replace(p, vocabulary=p.vocabulary or layout.vocabulary) for p in layout.partitions
        )
        layout = replace(layout, vocabulary=job.keep(vocabulary), partitions=tuple(partitions))
    manifest = replace(manifest, layout=layout)
    for ingested, _ in added:
        drift = job.stage(
            "preprocess",
            measure_drift,
            job,
            manifest,
            encoder,
            ingested,
            narrow(options, Preparation),
        )
        manifest = replace(manifest, fit=replace(manifest.fit, drift=drift))

    sources = [NewRows(ingested.dataset, numbering) for ingested, numbering in added]
    if has_other_columns:
        reason = "the categories have changed, and with them the rows' columns"
        return rewrite(job, manifest, options, reason, sources, rows)
    if sources:
        manifest = add_segment(job, manifest, layout, sources, rows, options)
    return merge_if_slow(job, manifest, options)
