"""`lknn build`."""

from collections.abc import Sequence
from dataclasses import replace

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
from lknn.errors import InputError
from lknn.formats import InputFile, Schema, find_files, infer_schema
from lknn.index.planner import require_engine, require_k
from lknn.pipeline.inputs import Inputs, locate, some_locations
from lknn.pipeline.steps import lay_out, learn
from lknn.pipeline.tuning import cross_validate
from lknn.runtime.job import Hooks, Job, start_job
from lknn.stages.ingest import ingest
from lknn.stages.preprocess import choose_scale
from lknn.stages.queries import FileQueries
from lknn.stages.survey import survey
from lknn.stages.tables import with_shared_id_type
from lknn.stages.train import require_room
from lknn.store.codec import fingerprint
from lknn.store.manifest import Defaults, Keys, Manifest
from lknn.store.versions import new_version, writing_index
from lknn.version import VERSION


def build(inputs: Inputs, index: str, options: BuildOptions, hooks: Hooks) -> tuple[Manifest, bool]:
    """Make a new version of the index current. Also says whether anything had to be done."""
    root = paths.absolute(index)
    _require_sense(options)
    with writing_index(root) as writer:
        files = locate(inputs, writer.workspace, [root])
        teaching = find_files(options.train_queries, [root]) if options.train_queries else []
        schema = infer_schema(
            files[0].location, narrow(options, Roles), narrow(options, ReadOptions)
        )
        for metric in options.metric:
            choose_scale(schema, metric, narrow(options, Preparation))
        keys = _keys(files, teaching, options)
        current = writer.reusable_version(keys.rows)
        if current and current.keys == keys:
            return current, False
        with start_job(options, writer.workspace, some_locations(files + teaching), hooks) as job:
            if current:
                manifest = _reuse_rows(job, current, keys, options)
            else:
                manifest = _store_rows(job, files, schema, keys, options)
            if manifest.learned is None:
                manifest = _add_router(job, manifest, teaching, options)
        version, created = new_version()
        manifest = replace(manifest, version=version, created=created, stages=job.stages)
        writer.publish(manifest)
        return manifest, True


def _require_sense(options: BuildOptions) -> None:
    for metric in options.metric:
        require_engine(options.engine, make_metric(metric, options.p))
    if len(options.metric) != 1 and options.k != "auto":
        raise InputError("Give --metric one name, or several with -k auto to choose among them.")
    if options.k == "auto" and options.label is None and options.target is None:
        raise InputError("-k auto needs --label or --target to score each k by.")
    if options.train_queries and options.engine in ("scan", "kdtree"):
        raise InputError("--train-queries teaches the router. Use --engine auto or learned.")


def _keys(files: Sequence[InputFile], teaching: Sequence[InputFile], options: BuildOptions) -> Keys:
    # Of the engines, only these two order the rows in a way of their own.
    order = options.engine if options.engine in ("kdtree", "learned") else None
    tuned = (options.weights,) if options.k == "auto" else None
    parts = [narrow(options, kind) for kind in (Roles, ReadOptions, Preparation)]
    rows = fingerprint(VERSION, files, parts, options.metric, order, tuned)
    router = fingerprint(rows, teaching, narrow(options, Training), options.k)
    return Keys(rows, router, fingerprint(router, options.weights, options.engine, options.recall))


def _defaults(options: BuildOptions, k: int, weights: Weights | None) -> Defaults:
    reading = narrow(options, ReadOptions)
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
        stages={},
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
    queries = None
    if teaching:
        arguments = manifest.schema, defaults.reading, defaults.missing, layout.vocabulary
        ingested = job.stage("ingest", ingest, job, teaching, *arguments)
        if ingested.failures:
            raise InputError(next(iter(ingested.failures.values())))
        queries = FileQueries(ingested.dataset)
    training = narrow(options, Training)
    layout, learned = learn(
        job, layout, manifest.survey, defaults.k, options.seed, training, queries
    )
    return replace(manifest, layout=layout, learned=learned)
