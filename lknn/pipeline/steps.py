"""These are the sequences of stages that more than one job needs."""

from collections.abc import Sequence
from dataclasses import replace

from lknn.config import BuildOptions, Preparation, ReadOptions, Roles, Training, TuneOptions
from lknn.index.check import check
from lknn.index.learning import Stopping, find_labels
from lknn.index.queries import Queries
from lknn.index.ranges import count_rows
from lknn.index.thresholds import Plan
from lknn.io import InputFile, Schema
from lknn.io.materializing import IN_MEMORY
from lknn.io.schema.coordinates import default_metric
from lknn.options import narrow
from lknn.outputs.tables import with_shared_id_type
from lknn.pipeline.inputs import Located
from lknn.pipeline.resolving import ResolvedQuery, query_rules
from lknn.runtime.job import Job
from lknn.search.cluster import JobSearcher
from lknn.search.queries import FileQueries
from lknn.stages.ingest.columns import find_schema
from lknn.stages.ingest.rows import Ingested, Rules, ingest, ingest_all
from lknn.stages.partition import partition
from lknn.stages.preprocess import allows_offsets, densifying_option, preprocess, sparse_encoder
from lknn.stages.query import Answered, query
from lknn.stages.select import select
from lknn.stages.train import calibrate, train
from lknn.stages.trees import build_trees
from lknn.stages.update.segment import NewRows, write_segment
from lknn.store.dataset import Dataset
from lknn.store.disk_format import FORMAT
from lknn.store.layout import Layout
from lknn.store.manifest import Learned, Manifest
from lknn.store.row_ids import UNCHANGED
from lknn.store.versions import new_version
from lknn.version import VERSION


def ingest_training(
    job: Job, given: Located, options: BuildOptions | TuneOptions
) -> tuple[Schema, Ingested, tuple[str, ...]]:
    """Pass over the files twice: once to learn what their columns are, and once to store them.

    Return the schema, the stored rows, and the options' metrics with `auto` resolved.
    """
    reading, preparation = narrow(options, ReadOptions), narrow(options, Preparation)
    for note in given.notes:
        job.note(note)
    schema, profile = find_schema(
        job, given.files, narrow(options, Roles), reading, options.missing
    )
    automatic = "euclidean"
    if "auto" in options.metric and not preparation.rescales:
        automatic = default_metric(schema, profile, job.note)
    metrics = tuple(automatic if name == "auto" else name for name in options.metric)
    if option := densifying_option(schema, metrics, options):
        job.note(f"The sparse rows were made dense for {option}, and so take far more space.")
        schema = replace(schema, is_sparse=False)
    if not all(allows_offsets(schema, metric, preparation) for metric in metrics):
        schema = replace(schema, offsets=())
    ingested = ingest(job, given.files, Rules(schema, reading, options.missing))
    if given.in_memory:
        ingested = replace(ingested, dataset=ingested.dataset.as_one_input(IN_MEMORY))
    return with_shared_id_type(schema, ingested.dataset.sources), ingested, metrics


def ingest_whole(job: Job, manifest: Manifest, files: Sequence[InputFile]) -> Ingested:
    """Ingest the training queries or validation files of a build, of which none may be bad."""
    defaults = manifest.defaults
    reading = replace(defaults.reading, decimal=manifest.schema.decimal)
    rules = query_rules(manifest, reading, defaults.missing)
    return job.stage("ingest", ingest_all, job, files, rules)


def lay_out(
    job: Job,
    dataset: Dataset,
    usable: int,
    schema: Schema,
    metric: str,
    engine: str,
    options: Preparation,
) -> Layout:
    """Turn a dataset into an index that the exact engines can search."""
    if schema.is_sparse:
        encoder = job.keep(sparse_encoder(dataset, metric, options))
        empty = Layout(dataset.vocabulary, encoder, schema.payload, ())
        return write_segment(job, empty, [NewRows(dataset, UNCHANGED)], usable, 0, engine, options)
    prepared = job.stage("preprocess", preprocess, job, dataset, usable, schema, metric, options)
    ranges = job.stage("partition", partition, job, prepared, engine, options)
    empty = Layout(dataset.vocabulary, prepared.encoder, prepared.payload, ())
    return job.stage("trees", build_trees, job, ranges, empty, prepared.rows, engine, options)


def learn(
    job: Job,
    manifest: Manifest,
    k: int,
    seed: int,
    options: Training,
    queries: FileQueries | None = None,
    stopping: Stopping | None = None,
) -> Manifest:
    """Train and calibrate a network as the router, and return the manifest with it added."""
    layout, survey = manifest.layout, manifest.survey
    labels = job.stage("labels", find_labels, JobSearcher(job, layout), survey, k, seed, queries)
    trained = job.stage("train", train, job, layout, labels, options, seed, stopping)
    layout = replace(layout, router=trained.router)
    recall = manifest.defaults.recall
    calibration, saved = job.stage("calibrate", calibrate, job, layout, labels, k, recall)
    learned = Learned(
        calibration, trained.device, count_rows(labels.training), saved, bool(queries)
    )
    return replace(manifest, layout=layout, learned=learned)


def as_new_version(job: Job, manifest: Manifest) -> Manifest:
    """Name the version that a job has made, and record the job's stages in it."""
    version, created = new_version()
    fit = replace(manifest.fit, version=manifest.fit.version or version)
    manifest = replace(
        manifest, lknn=VERSION, format=FORMAT, stages=job.stages, devices=job.devices
    )
    return replace(manifest, version=version, created=created, fit=fit)


def check_and_query(
    job: Job, asked: ResolvedQuery, queries: Queries, usable: int
) -> tuple[JobSearcher, Plan, list[Answered]]:
    """Plan the search of some queries, of which `usable` can be answered, and answer them."""
    manifest, searcher = asked.manifest, JobSearcher(job, asked.manifest.layout)
    if asked.filter:
        searcher = job.stage("select", select, job, manifest.layout, asked.filter)
    known = manifest.survey.costs, manifest.load_calibration()
    plan = job.stage("check", check, searcher, *known, queries, usable, asked.request)
    if plan.note:
        job.note(plan.note)
    return searcher, plan, job.stage("query", query, searcher, queries, plan, asked.result)
