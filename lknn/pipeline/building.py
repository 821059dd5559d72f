"""This module runs `lknn build`, which redoes only the steps whose inputs have changed."""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any, NamedTuple

from lknn import paths
from lknn.config import BuildOptions, Preparation, ReadOptions, Training, TuneOptions, Weights
from lknn.errors import BelowFloorError, InputError
from lknn.index.learning import plan_network, wants_router
from lknn.index.planner import Costs, require_k
from lknn.index.survey import Survey, survey
from lknn.io import InputFile, find_files, identity
from lknn.learned.calibration import Calibration
from lknn.options import changed_values, narrow
from lknn.pipeline.info import describe
from lknn.pipeline.inputs import Inputs, Located, locating, some_locations
from lknn.pipeline.scoring import require_truth, score
from lknn.pipeline.steps import ingest_training, ingest_whole, lay_out, learn
from lknn.pipeline.tuning import cross_validate
from lknn.runtime.job import Hooks, Job, start_job
from lknn.search.cluster import JobSearcher
from lknn.search.queries import FileQueries
from lknn.stages.preprocess import choose_scale, require_meaningful
from lknn.stages.train import fit_linear, require_room
from lknn.store.codec import fingerprint, load
from lknn.store.disk_format import FORMAT
from lknn.store.layout import load_router
from lknn.store.manifest import Defaults, Keys, Learned, Manifest, Validation
from lknn.store.migrations import keys_in_format_1
from lknn.store.versions import find_damage, new_version, writing_index
from lknn.version import VERSION


class _Files(NamedTuple):
    training: Sequence[InputFile]
    train_queries: Sequence[InputFile]
    validation: Sequence[InputFile]


def build(
    inputs: Inputs, index: str, options: BuildOptions, hooks: Hooks, repair: bool = True
) -> dict[str, Any]:
    """Make a new version of the index current if anything has changed, and describe the index.

    Damage counts as a change, but only `repair` looks for it when nothing else has changed.
    """
    root = paths.absolute(index)
    _require_sense(options)
    with (
        writing_index(root) as writer,
        locating(inputs, writer.workspace, [root], options.input_format) as training,
    ):
        others = options.train_queries, options.validate
        train_queries, validation = (
            find_files(f, [root], options.input_format) if f else [] for f in others
        )
        given = _Files(training.files, train_queries, validation)
        _require_held_out(given)
        keys = _keys(given, options)
        current = _version_with_rows(writer.current(), keys, given, options)
        if current and (repair or current.keys != keys) and find_damage(current):
            current = None
        if current and current.keys == keys:
            return describe(root, current) | {"changed": False, "notes": []}
        if not (refusal := writer.refusal(keys.whole)):
            needs = some_locations([file for files in given for file in files])
            with start_job(options, writer.workspace, needs, hooks) as job:
                if current:
                    manifest = _reuse_rows(job, current, keys, options)
                else:
                    manifest = _store_rows(job, training, validation, keys, options)
                manifest = _finish(job, writer.root, manifest, given, options)
            if not (refusal := _under_floor(manifest.validation, options.floor)):
                writer.publish(manifest)
                return describe(root, manifest) | {"changed": True, "notes": job.notes}
            writer.refuse(keys.whole, refusal)
    raise BelowFloorError(f"{root}: {refusal}")


def _version_with_rows(
    current: Manifest | None, keys: Keys, given: _Files, options: BuildOptions
) -> Manifest | None:
    """Return the current version if it holds the rows that are asked for, and otherwise None.

    A version in format 1 has its keys brought up to date first.
    """
    if current and (released := keys_in_format_1(current, given, options)):
        pairs = zip(astuple(current.keys), astuple(released), astuple(keys), strict=True)
        updated = Keys(*(new if own == old else own for own, old, new in pairs))
        current = replace(current, keys=updated)
    return current if current and current.keys.rows == keys.rows else None


def _finish(
    job: Job, root: str, manifest: Manifest, given: _Files, options: BuildOptions
) -> Manifest:
    """Add a router if one is wanted, score the index, and name the new version."""
    if manifest.learned is None:
        manifest = _add_router(job, manifest, given.train_queries, options)
    scored = score(job, root, manifest, given.validation) if given.validation else None
    version, created = new_version()
    manifest = replace(manifest, validation=scored, stages=job.stages, devices=job.devices)
    return replace(manifest, version=version, created=created)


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
    """Hash the files and options that decide the rows, the router and the whole version.

    Nothing of lknn's own goes in, so an upgrade rebuilds nothing.
    """
    # Of the engines, only these two order the rows in a way of their own.
    order = options.engine if options.engine in ("kdtree", "learned") else None
    tuned = (options.weights,) if options.k == "auto" else None
    files = [[(f.location, f.stamp, f.touched) for f in some] for some in given]
    rows = fingerprint(files[0], changed_values(options, "rows"), order, tuned)
    router = fingerprint(rows, files[1], changed_values(options, "router"))
    return Keys(rows, router, fingerprint(router, files[2], changed_values(options, "manifest")))


def _defaults(options: BuildOptions, k: int, weights: Weights | None) -> Defaults:
    reading = replace(narrow(options, ReadOptions), decimal=None)  # The schema holds that.
    return Defaults(
        k, weights or "uniform", options.engine, options.recall, options.missing, reading
    )


def _store_rows(
    job: Job, training: Located, validation: Sequence[InputFile], keys: Keys, options: BuildOptions
) -> Manifest:
    """Build an index from the training files, as far as its cells. It has yet to be surveyed."""
    preparation = narrow(options, Preparation)
    schema, ingested, metrics = job.stage("ingest", ingest_training, job, training, options)
    # A missing label column should be found before the build, and not after it.
    for file in validation[:1]:
        require_truth(file.location, schema, narrow(options, ReadOptions))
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
        keys=keys,
        schema=schema,
        sources=dataset.sources,
        dropped=ingested.dropped,
        imputed=ingested.imputed,
        scale=choose_scale(schema, metric, preparation),
        defaults=defaults,
        layout=layout,
        survey=Survey(Costs(math.inf, None)),
        learned=None,
        validation=None,
        stages={},
        devices={},
    )


def _reuse_rows(job: Job, current: Manifest, keys: Keys, options: BuildOptions) -> Manifest:
    """Keep the current version's rows, and its router too if nothing has changed for that."""
    if options.k == "auto":
        defaults = _defaults(options, current.defaults.k, current.defaults.weights)
    else:
        defaults = _defaults(options, options.k, options.weights)
    require_k(defaults.k, current.layout.rows)
    manifest = replace(current, lknn=VERSION, format=FORMAT, keys=keys, defaults=defaults)
    if current.learned and current.keys.router == keys.router:
        return manifest
    return replace(manifest, layout=replace(current.layout, router=None), learned=None)


def _add_router(
    job: Job, manifest: Manifest, train_queries: Sequence[InputFile], options: BuildOptions
) -> Manifest:
    """Survey the rows, and give the index the router that the options or the survey call for."""
    layout, k, recall = manifest.layout, manifest.defaults.k, options.recall
    searcher = JobSearcher(job, layout)
    surveyed, labelled = job.stage("survey", survey, searcher, k, recall, options.seed)
    manifest, training = replace(manifest, survey=surveyed), narrow(options, Training)
    engine = "learned" if train_queries else options.engine
    if not wants_router(engine, surveyed, layout.rows):
        return manifest
    stopping = None
    if engine == "auto" and training == Training():  # Whoever shapes the network wants one.
        router, calibration = job.stage("calibrate", fit_linear, job, layout, labelled)
        known = load_router(router), load(calibration, Calibration)
        if not (stopping := plan_network(searcher, surveyed, *known, k, recall)):
            learned = Learned(calibration, "cpu", training_queries=0)
            return replace(manifest, layout=replace(layout, router=router), learned=learned)
    given = ingest_whole(job, manifest, train_queries) if train_queries else None
    queries = FileQueries(given.dataset) if given else None
    return learn(job, manifest, k, options.seed, training, queries, stopping)
