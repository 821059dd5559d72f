"""`lknn build`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lknn import paths
from lknn.config import (
    BuildOptions,
    Preparation,
    ReadOptions,
    Roles,
    Training,
    TuneOptions,
    Weights,
    narrow,
)
from lknn.core.metrics import make_metric
from lknn.errors import BelowFloorError, InputError
from lknn.formats import InputFile, Schema, find_files, identity
from lknn.index.planner import require_engine, require_k
from lknn.pipeline.describing import describe
from lknn.pipeline.inputs import Inputs, locate, some_locations, training_schema
from lknn.pipeline.scoring import require_truth, score
from lknn.pipeline.steps import ingest_whole, lay_out, learn
from lknn.pipeline.tuning import cross_validate
from lknn.runtime.job import Hooks, Job, start_job
from lknn.stages.ingest import ingest
from lknn.stages.preprocess import choose_scale
from lknn.stages.queries import FileQueries
from lknn.stages.survey import survey
from lknn.stages.tables import with_shared_id_type
from lknn.stages.train import require_room
from lknn.store.codec import fingerprint
from lknn.store.manifest import Defaults, Keys, Manifest, Validation
from lknn.store.versions import IndexWriter, find_damage, new_version, writing_index
from lknn.version import VERSION


class _Files(NamedTuple):
    training: list[InputFile]
    teaching: list[InputFile]
    validation: list[InputFile]


def build(
    inputs: Inputs, index: str, options: BuildOptions, hooks: Hooks, repair: bool = True
) -> dict[str, Any]:
    """Make a new version of the index current, if anything has `changed`, and describe it.

    Damage counts as a change, but only `repair` looks for it when nothing else has changed.
    """
    root = paths.absolute(index)
    _require_sense(options)
    with writing_index(root) as writer:
        given = _Files(
            locate(inputs, writer.workspace, [root]),
            *(
                find_files(f, [root]) if f else []
                for f in (options.train_queries, options.validate)
            ),
        )
        keys = _keys(given, options)
        _require_held_out(given)
        current = writer.version_with_rows(keys.rows)
        if current and (repair or current.keys != keys) and find_damage(current):
            current = None
        if current and current.keys == keys:
            return describe(root, current) | {"changed": False, "notes": []}
        if not (refusal := writer.refusal(keys.whole)):
            manifest, notes = _new_version(writer, current, given, keys, options, hooks)
            if not (refusal := _under_floor(manifest.validation, options.floor)):
                writer.publish(manifest)
                return describe(root, manifest) | {"changed": True, "notes": notes}
            writer.refuse(keys.whole, refusal)
    raise BelowFloorError(f"{root}: {refusal}")


def _new_version(
    writer: IndexWriter,
    current: Manifest | None,
    given: _Files,
    keys: Keys,
    options: BuildOptions,
    hooks: Hooks,
) -> tuple[Manifest, list[str]]:
    """Also gives the job's notes."""
    schema = current.schema if current else training_schema(given.training, options)
    # So that a missing label is found before the build, not after.
    for file in given.validation[:1]:
        require_truth(file.location, schema, narrow(options, ReadOptions))
    needs = some_locations([file for files in given for file in files])
    with start_job(options, writer.workspace, needs, hooks) as job:
        if current:
            manifest = _reuse_rows(job, current, keys, options)
        else:
            manifest = _store_rows(job, given.training, schema, keys, options)
        if manifest.learned is None:
            manifest = _add_router(job, manifest, given.teaching, options)
        scored = score(job, writer.root, manifest, given.validation) if given.validation else None
    version, created = new_version()
    manifest = replace(manifest, validation=scored, stages=job.stages, devices=job.devices)
    return replace(manifest, version=version, created=created), job.notes


def _under_floor(scored: Validation | None, floor: float | None) -> str | None:
    if scored is None or floor is None or scored.score >= floor:
        return None
    return (
        f"the new index has {scored.scoring} {scored.score:.6g} on {scored.rows:,} validation "
        f"rows, under the floor of {floor:g}, so it was not made current.\n"
        "Check the training files, or lower --floor."
    )


def _require_sense(options: BuildOptions) -> None:
    for metric in options.metric:
        require_engine(options.engine, make_metric(metric, options.p))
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
    # Of the engines, only these two order the rows in a way of their own.
    order = options.engine if options.engine in ("kdtree", "learned") else None
    tuned = (options.weights,) if options.k == "auto" else None
    parts = [narrow(options, kind) for kind in (Roles, ReadOptions, Preparation)]
    rows = fingerprint(VERSION, given.training, parts, options.metric, order, tuned)
    router = fingerprint(rows, given.teaching, narrow(options, Training), options.k)
    rest = options.weights, options.engine, options.recall, given.validation, options.floor
    return Keys(rows, router, fingerprint(router, *rest))


def _defaults(options: BuildOptions, k: int, weights: Weights | None) -> Defaults:
    reading = replace(narrow(options, ReadOptions), decimal=None)  # the schema holds that
    return Defaults(
        k, weights or "uniform", options.engine, options.recall, options.missing, reading
    )


def _store_rows(
    job: Job, files: Sequence[InputFile], schema: Schema, keys: Keys, options: BuildOptions
) -> Manifest:
    reading, preparation = narrow(options, ReadOptions), narrow(options, Preparation)
    ingested = job.stage("ingest", ingest, job, files, schema, reading, options.missing)
    dataset, usable = ingested.dataset, len(ingested.dataset) - ingested.dropped
    if options.cell_rows and options.engine in ("auto", "learned"):
        require_room(job, usable, schema.width, options.cell_rows)
    if options.k == "auto":
        tuning = TuneOptions(**vars(preparation), weights=options.weights, metric=options.metric)
        best = cross_validate(job, ingested, schema, tuning).best
        defaults, metric = _defaults(options, best.k, best.weights), best.metric
    else:
        defaults, metric = _defaults(options, options.k, options.weights), options.metric[0]
    require_k(defaults.k, usable)
    layout = lay_out(job, dataset, usable, schema, metric, options.engine, preparation)
    surveyed = job.stage("survey", survey, job, layout, defaults.k, options.recall, options.seed)
    return Manifest(
        version="",
        created="",
        lknn=VERSION,
        keys=keys,
        schema=with_shared_id_type(schema, dataset),
        sources=dataset.sources,
        dropped=ingested.dropped,
        imputed=ingested.imputed,
        scale=choose_scale(schema, metric, preparation),
        defaults=defaults,
        layout=layout,
        survey=surveyed,
        learned=None,
        validation=None,
        stages={},
        devices={},
    )


def _reuse_rows(job: Job, current: Manifest, keys: Keys, options: BuildOptions) -> Manifest:
    if options.k == "auto":
        defaults = _defaults(options, current.defaults.k, current.defaults.weights)
    else:
        defaults = _defaults(options, options.k, options.weights)
    require_k(defaults.k, current.layout.rows)
    manifest = replace(current, lknn=VERSION, keys=keys, defaults=defaults)
    if current.learned and current.keys.router == keys.router:
        return manifest
    layout = replace(current.layout, router=None)
    surveyed = job.stage("survey", survey, job, layout, defaults.k, options.recall, options.seed)
    return replace(manifest, layout=layout, survey=surveyed, learned=None)


def _add_router(
    job: Job, manifest: Manifest, teaching: Sequence[InputFile], options: BuildOptions
) -> Manifest:
    layout, defaults = manifest.layout, manifest.defaults
    asked_for = options.engine == "learned" or bool(teaching)
    if layout.rows == 1 or not (
        asked_for or (options.engine == "auto" and manifest.survey.router_pays)
    ):
        return manifest
    queries = FileQueries(ingest_whole(job, manifest, teaching).dataset) if teaching else None
    training = narrow(options, Training)
    layout, learned = learn(
        job, layout, manifest.survey, defaults.k, options.seed, training, queries
    )
    return replace(manifest, layout=layout, learned=learned)
