"""This module runs `lknn build`, which redoes only the steps whose inputs have changed."""

from dataclasses import replace
from typing import Any

from lknn import paths
from lknn.config import BuildOptions, Preparation, ReadOptions, TuneOptions
from lknn.errors import BelowFloorError, DamagedStoreError, InputError
from lknn.index.planner import require_k
from lknn.index.survey import UNSURVEYED
from lknn.io import Schema
from lknn.options import narrow
from lknn.pipeline.candidates import Candidate, cross_validate, leave_one_out
from lknn.pipeline.info import describe
from lknn.pipeline.inputs import Inputs, Located, locating, some_locations
from lknn.pipeline.merging import rewrite
from lknn.pipeline.routing import add_router
from lknn.pipeline.scoring import require_truth, score
from lknn.pipeline.staleness import DAMAGED, BuildFiles, find_build_files, make_keys, starting_point
from lknn.pipeline.steps import as_new_version, ingest_training, lay_out
from lknn.pipeline.updating import update
from lknn.runtime.job import Hooks, Job, start_job
from lknn.stages.ingest.rows import Ingested
from lknn.stages.preprocess import choose_scale, densifying_option, require_meaningful
from lknn.stages.train import require_room
from lknn.stages.update.delete import mask_rows
from lknn.stages.update.fitness import RefitNeededError
from lknn.stages.update.ids import hash_rows, require_ids, resolve_ids
from lknn.store.disk_format import FORMAT, SHAPING
from lknn.store.layout import Layout, load_encoder
from lknn.store.manifest import Change, Defaults, Fit, Ids, Keys, Manifest, Validation
from lknn.store.row_ids import UNCHANGED
from lknn.store.versions import writing_index
from lknn.version import VERSION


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
        given = find_build_files(training, root, options)
        training, keys = replace(training, files=given.training), make_keys(given, options)
        current, reason = starting_point(writer.current(), keys, given, options, repair)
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
                    reason = DAMAGED
                manifest = manifest or _store_rows(job, training, given, options, reason)
                manifest = _finish(job, writer.root, replace(manifest, keys=keys), given, options)
            if not (refusal := _under_floor(manifest.validation, options.floor)):
                writer.publish(manifest)
                return describe(root, manifest) | {"changed": True, "notes": job.notes}
            writer.refuse(keys.whole, refusal)
    raise BelowFloorError(f"{root}: {refusal}")


def _finish(
    job: Job, root: str, manifest: Manifest, given: BuildFiles, options: BuildOptions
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
    if options.scoring and options.k != "auto":
        raise InputError("--scoring is what -k auto chooses by. Add -k auto, or leave it out.")
    if options.validate and options.label is None and options.target is None:
        raise InputError("--validate needs --label or --target to score the index by.")
    if options.train_queries and options.engine in ("scan", "kdtree"):
        raise InputError("--train-queries teaches the router. Use --engine auto or learned.")


def _defaults(options: BuildOptions, chosen: Candidate | Defaults | None) -> Defaults:
    """Return the index's defaults. Under `-k auto`, the way to vote is that which was `chosen`."""
    if options.k == "auto":
        assert chosen is not None
        k, weights, class_weight = chosen.k, chosen.weights, chosen.class_weight
    else:
        k, weights, class_weight = (
            options.k,
            options.weights or "uniform",
            options.class_weight or "none",
        )
    reading = replace(narrow(options, ReadOptions), decimal=None)  # The schema holds that.
    return Defaults(
        k, weights, options.engine, options.recall, options.missing, reading, class_weight
    )


def _choose_and_lay_out(
    job: Job, ingested: Ingested, schema: Schema, options: BuildOptions
) -> tuple[Defaults, Layout]:
    """Store the rows under the metric that is given, or that `-k auto` chooses with the vote."""
    preparation = narrow(options, Preparation)

    def laid_out(metric: str) -> Layout:
        return lay_out(
            job, ingested.dataset, ingested.usable, schema, metric, options.engine, preparation
        )

    if options.k != "auto":
        require_k(options.k, ingested.usable)
        return _defaults(options, None), laid_out(options.metric[0])
    voting = {name: getattr(options, name) for name in ("weights", "class_weight", "scoring")}
    tuning = TuneOptions(**vars(preparation), **voting)
    if "learned" in options.metric:
        tuned = leave_one_out(
            job, list(map(laid_out, dict.fromkeys(options.metric))), schema, tuning
        )
        return _defaults(options, tuned.best), tuned.layout
    best = cross_validate(job, ingested, schema, tuning)[0].best
    return _defaults(options, best), laid_out(best.metric)


def _store_rows(
    job: Job, training: Located, given: BuildFiles, options: BuildOptions, reason: str | None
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
    if options.cell_rows and options.engine in ("auto", "learned") and not schema.is_sparse:
        require_room(job, usable, schema.width, options.cell_rows)
    defaults, layout = _choose_and_lay_out(job, ingested, schema, replace(options, metric=metrics))
    return Manifest(
        version="",
        created="",
        lknn=VERSION,
        format=FORMAT,
        keys=Keys("", "", ""),
        schema=schema,
        sources=dataset.sources,
        scale=choose_scale(schema, load_encoder(layout.encoder).metric_name, preparation),
        defaults=defaults,
        layout=layout,
        survey=UNSURVEYED,
        learned=None,
        validation=None,
        stages={},
        devices={},
        fit=Fit("", layout.rows),
        change=Change("full", reason, len(dataset.sources), layout.rows),
        ids=ids,
    )


def _leave_out(
    job: Job, ingested: Ingested, name: str, given: BuildFiles, options: BuildOptions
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
    job: Job, current: Manifest, given: BuildFiles, keys: Keys, options: BuildOptions
) -> Manifest:
    """Keep the current version's rows with any changes, and its router too if that can stay."""
    metric = load_encoder(current.layout.encoder).metric_name
    if option := densifying_option(current.schema, [metric], options):
        raise RefitNeededError(f"{option} needs dense rows")
    defaults = _defaults(options, current.defaults)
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
