"""This module runs `lknn build`, which redoes only the steps whose inputs have changed."""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any, NamedTuple

from lknn import paths
from lknn.config import BuildOptions, Preparation, ReadOptions, TuneOptions, Weights
from lknn.errors import BelowFloorError, DamagedStoreError, InputError
from lknn.index.planner import Costs, require_k
from lknn.index.survey import Survey
from lknn.io import InputFile, find_files, identity
from lknn.options import changed_values, narrow
from lknn.pipeline.info import describe
from lknn.pipeline.inputs import Inputs, Located, locating, some_locations
from lknn.pipeline.merging import rewrite
from lknn.pipeline.routing import add_router
from lknn.pipeline.scoring import require_truth, score
from lknn.pipeline.steps import as_new_version, ingest_training, lay_out
from lknn.pipeline.tuning import cross_validate
from lknn.pipeline.updating import update
from lknn.runtime.job import Hooks, Job, start_job
from lknn.stages.ingest.rows import Ingested
from lknn.stages.preprocess import choose_scale, require_meaningful
from lknn.stages.train import require_room
from lknn.stages.update.delete import mask_rows
from lknn.stages.update.fitness import RefitNeededError
from lknn.stages.update.ids import hash_rows, require_ids, resolve_ids
from lknn.store.codec import fingerprint
from lknn.store.dataset import stamp_of
from lknn.store.disk_format import FORMAT, SHAPING
from lknn.store.manifest import Change, Defaults, Fit, Ids, Keys, Manifest, Validation
from lknn.store.migrations import keys_in_format_1
from lknn.store.row_ids import UNCHANGED
from lknn.store.versions import find_damage, writing_index
from lknn.version import VERSION

_DAMAGED = "the index was damaged"


class _Files(NamedTuple):
    training: Sequence[InputFile]
    train_queries: Sequence[InputFile]
    validation: Sequence[InputFile]
    exclude: Sequence[InputFile]


def build(
    inputs: Inputs, index: str, options: BuildOptions, hooks: Hooks, repair: bool = True
) -> dict[str, Any]:
    """Make a new version of the index current if anything has changed, and describe the index.

    Damage counts as a change, but only `repair` reads the whole index to look for it.
    """
    root = paths.absolute(index)
    _require_sense(options)
    with (
        writing_index(root) as writer,
        locating(inputs, writer.workspace, [root], options.input_format) as training,
    ):
        given = _find_files(training, root, options)
        training, keys = replace(training, files=given.training), _keys(given, options)
        current, reason = _starting_point(writer.current(), keys, given, options, repair)
        if current and current.keys == keys:
            return describe(root, current) | {"changed": False, "notes": []}
        if options.full or not (refusal := writer.refusal(keys.whole)):
            needs = some_locations([file for files in given for file in files])
            with start_job(options, writer.workspace, needs, hooks) as job:
                manifest = None
                try:
                    manifest = current and _reuse_rows(job, current, given, keys, options)
                except RefitNeededError as error:
                    reason = str(error)
                except DamagedStoreError:
                    reason = _DAMAGED
                manifest = manifest or _store_rows(job, training, given, options, reason)
                manifest = _finish(job, writer.root, replace(manifest, keys=keys), given, options)
            if not (refusal := _under_floor(manifest.validation, options.floor)):
                writer.publish(manifest)
                return describe(root, manifest) | {"changed": True, "notes": job.notes}
            writer.refuse(keys.whole, refusal)
    raise BelowFloorError(f"{root}: {refusal}")


def _find_files(training: Located, root: str, options: BuildOptions) -> _Files:
    others = options.train_queries, options.validate
    train_queries, validation = (
        find_files(f, [root], options.input_format) if f else [] for f in others
    )
    exclude = find_files(options.exclude, [root]) if options.exclude else []
    # A list of ids may well be kept in the folder of the training files.
    listing = {identity(file.location) for file in exclude}
    files = [
        file for file in training.files if not (listing and identity(file.location) in listing)
    ]
    if not files:
        raise InputError("Every training file is named in --exclude too, which takes lists of ids.")
    _require_held_out(given := _Files(files, train_queries, validation, exclude))
    return given


def _starting_point(
    current: Manifest | None, keys: Keys, given: _Files, options: BuildOptions, repair: bool
) -> tuple[Manifest | None, str | None]:
    """Return the current version if the build can start from it, and otherwise the reason."""
    if current is None or options.full:
        return None, "--full was given" if current else None
    if current.format == 1:
        current = _with_present_keys(current, given, options)
    if current.keys.rows != keys.rows:
        files = "files or " * (current.format == 1)
        return None, f"the {files}options that shape the rows have changed"
    return (None, _DAMAGED) if repair and find_damage(current) else (current, None)


def _with_present_keys(current: Manifest, given: _Files, options: BuildOptions) -> Manifest:
    """Bring the keys of a version in format 1 up to date, if its own files are as they were.

    That format has one key for all the files, so it cannot tell which of them has changed.
    """
    locations = {source.location for source in current.sources}
    for files in (given.training, [file for file in given.training if file.location in locations]):
        then = given._replace(training=files, exclude=())
        released = keys_in_format_1(current, then[:3], options)
        if released and released.rows == current.keys.rows:
            present = _keys(then, replace(options, latest=False, exclude=()))
            triples = zip(astuple(current.keys), astuple(released), astuple(present), strict=True)
            keys = Keys(*(new if own == old else own for own, old, new in triples))
            stamps = {file.location: stamp_of(file) for file in files}
            sources = tuple(replace(s, stamp=stamps.get(s.location)) for s in current.sources)
            return replace(current, keys=keys, sources=sources)
    return current


def _finish(
    job: Job, root: str, manifest: Manifest, given: _Files, options: BuildOptions
) -> Manifest:
    """Add a router if one is wanted, score the index, and name the new version."""
    require_k(manifest.defaults.k, manifest.layout.rows)
    if manifest.learned is None and manifest.layout.is_compact:
        manifest = add_router(job, manifest, given.train_queries, options)
    scored = score(job, root, manifest, given.validation) if given.validation else None
    shaping = {name: value for name in SHAPING if (value := getattr(options, name))}
    return as_new_version(job, replace(manifest, validation=scored, shaping=shaping))


def _under_floor(scored: Validation | None, floor: float | None) -> str | None:
    """Return the reason to refuse a version that scores under the floor, or else None."""
    if scored is None or floor is None or scored.score >= floor:
        return None
    return (
        f"the new index has {scored.scoring} {scored.score:.6g} on {scored.rows:,} validation "
        f"rows, under the floor of {floor:g}, so it was not made current.\n"
        "Check the training files, or lower --floor."
    )


def _require_sense(options: BuildOptions) -> None:
    """Refuse options that contradict each other."""
    require_meaningful(options, options.engine)
    if len(options.metric) != 1 and options.k != "auto":
        raise InputError("Give --metric one name, or several with -k auto to choose among them.")
    if options.k == "auto" and options.label is None and options.target is None:
        raise InputError("-k auto needs --label or --target to score each k by.")
    if options.validate and options.label is None and options.target is None:
        raise InputError("--validate needs --label or --target to score the index by.")
    if options.train_queries and options.engine in ("scan", "kdtree"):
        raise InputError("--train-queries teaches the router. Use --engine auto or learned.")


def _require_held_out(given: _Files) -> None:
    trained = {identity(file.location) for file in given.training}
    for file in given.validation:
        if identity(file.location) in trained:
            raise InputError(
                f"{file.location} is a training file too, so each of its rows would find itself. "
                "Keep the --validate files apart."
            )


def _keys(given: _Files, options: BuildOptions) -> Keys:
    """Hash the files and options that decide each part of a version.

    Nothing of lknn's own goes in, so an upgrade rebuilds nothing.
    """
    # Of the engines, only these two order the rows in a way of their own.
    order = options.engine if options.engine in ("kdtree", "learned") else None
    tuned = (options.weights,) if options.k == "auto" else None
    files = [[(f.location, f.stamp, f.touched) for f in some] for some in given]
    rows = fingerprint(changed_values(options, "rows"), order, tuned)
    router = fingerprint(rows, files[1], changed_values(options, "router"))
    held = fingerprint(files[0], files[3], changed_values(options, "changes"))
    whole = fingerprint(router, held, files[2], changed_values(options, "manifest"))
    return Keys(rows, router, whole, held)


def _defaults(options: BuildOptions, k: int, weights: Weights | None) -> Defaults:
    reading = replace(narrow(options, ReadOptions), decimal=None)  # The schema holds that.
    return Defaults(
        k, weights or "uniform", options.engine, options.recall, options.missing, reading
    )


def _store_rows(
    job: Job, training: Located, given: _Files, options: BuildOptions, reason: str | None
) -> Manifest:
    """Build an index from the training files, as far as its cells. It has yet to be surveyed."""
    preparation = narrow(options, Preparation)
    schema, ingested, metrics = job.stage("ingest", ingest_training, job, training, options)
    # A missing label column should be found before the build, and not after it.
    for file in given.validation[:1]:
        require_truth(file.location, schema, narrow(options, ReadOptions))
    require_ids(schema.id, options)
    ids = None
    if schema.id:
        ingested, ids = job.stage("ids", _leave_out, job, ingested, schema.id, given, options)
    dataset, usable = ingested.dataset, ingested.usable
    if options.cell_rows and options.engine in ("auto", "learned"):
        require_room(job, usable, schema.width, options.cell_rows)
    if options.k == "auto":
        tuning = TuneOptions(**vars(replace(preparation, metric=metrics)), weights=options.weights)
        best = cross_validate(job, ingested, schema, tuning).best
        defaults, metric = _defaults(options, best.k, best.weights), best.metric
    else:
        defaults, metric = _defaults(options, options.k, options.weights), metrics[0]
    require_k(defaults.k, usable)
    layout = lay_out(job, dataset, usable, schema, metric, options.engine, preparation)
    return Manifest(
        version="",
        created="",
        lknn=VERSION,
        format=FORMAT,
        keys=Keys("", "", ""),
        schema=schema,
        sources=dataset.sources,
        scale=choose_scale(schema, metric, preparation),
        defaults=defaults,
        layout=layout,
        survey=Survey(Costs(math.inf, None)),
        learned=None,
        validation=None,
        stages={},
        devices={},
        fit=Fit("", layout.rows),
        change=Change("full", reason, len(dataset.sources), layout.rows),
        ids=ids,
    )


def _leave_out(
    job: Job, ingested: Ingested, name: str, given: _Files, options: BuildOptions
) -> tuple[Ingested, Ids]:
    """Apply `--latest` and `--exclude` to the rows of a full build, by their ids in `name`."""
    dataset = ingested.dataset
    ids = resolve_ids(job, hash_rows(job, dataset), len(dataset), name, given.exclude, options)
    if ids.left_out:
        ingested = mask_rows(job, ingested, UNCHANGED, ids.left_out, keep=False)
    if not ingested.usable:
        raise InputError("--exclude and --latest leave no training row that can be used.")
    return ingested, ids


def _reuse_rows(
    job: Job, current: Manifest, given: _Files, keys: Keys, options: BuildOptions
) -> Manifest:
    """Keep the current version's rows with any changes, and its router too if that can stay."""
    if options.k == "auto":
        defaults = _defaults(options, current.defaults.k, current.defaults.weights)
    else:
        defaults = _defaults(options, options.k, options.weights)
    manifest = replace(current, defaults=defaults, change=Change("settings"))
    if has_other_router := current.keys.router != keys.router:
        manifest = replace(manifest, layout=replace(current.layout, router=None), learned=None)
    if current.keys.files != keys.files:
        manifest = update(job, manifest, given.training, given.exclude, options)
    # Without a router, another recall or engine may call for one.
    asks_anew = (defaults.recall, defaults.engine) != (
        current.defaults.recall,
        current.defaults.engine,
    )
    if (
        has_other_router or (asks_anew and not manifest.learned)
    ) and not manifest.layout.is_compact:
        manifest = rewrite(job, manifest, options, "the options of the search have changed")
    return manifest
