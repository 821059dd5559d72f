"""Runs of stages that more than one job needs."""

from collections.abc import Sequence
from dataclasses import replace

from lknn.config import BuildOptions, Preparation, ReadOptions, Roles, Training, TuneOptions, narrow
from lknn.formats import InputFile, Schema
from lknn.formats.spilling import IN_MEMORY
from lknn.pipeline.inputs import Located
from lknn.runtime.job import Job
from lknn.stages.calibrate import calibrate
from lknn.stages.columns import find_schema
from lknn.stages.ingest import Ingested, ingest, ingest_all
from lknn.stages.labels import label
from lknn.stages.partition import partition
from lknn.stages.preprocess import allows_offsets, preprocess
from lknn.stages.queries import FileQueries
from lknn.stages.tables import with_shared_id_type
from lknn.stages.train import train
from lknn.stages.trees import build_trees
from lknn.store.dataset import Dataset
from lknn.store.layout import Layout
from lknn.store.manifest import Learned, Manifest, Survey


def ingest_training(
    job: Job, given: Located, options: BuildOptions | TuneOptions
) -> tuple[Schema, Ingested]:
    """Two passes over the files: one to learn what their columns are, and one to store them."""
    reading, preparation = narrow(options, ReadOptions), narrow(options, Preparation)
    for note in given.notes:
        job.note(note)
    schema = find_schema(job, given.files, narrow(options, Roles), reading, options.missing)
    if not all(allows_offsets(schema, metric, preparation) for metric in options.metric):
        schema = replace(schema, offsets=())
    ingested = ingest(job, given.files, schema, reading, options.missing)
    if given.in_memory:
        ingested = replace(ingested, dataset=ingested.dataset.as_one_input(IN_MEMORY))
    return with_shared_id_type(schema, ingested.dataset), ingested


def ingest_whole(job: Job, manifest: Manifest, files: Sequence[InputFile]) -> Ingested:
    """Query files that a build needs, of which none may be bad."""
    defaults = manifest.defaults
    reading = replace(defaults.reading, decimal=manifest.schema.decimal)
    rules = manifest.schema, reading, defaults.missing, manifest.layout
    return job.stage("ingest", ingest_all, job, files, *rules)


def lay_out(
    job: Job,
    dataset: Dataset,
    usable: int,
    schema: Schema,
    metric: str,
    engine: str,
    options: Preparation,
) -> Layout:
    """From a dataset to an index that the exact engines can search."""
    prepared = job.stage("preprocess", preprocess, job, dataset, usable, schema, metric, options)
    ranges = job.stage("partition", partition, job, dataset, prepared, schema, engine, options)
    return job.stage(
        "trees", build_trees, job, ranges, prepared, dataset.vocabulary, engine, options
    )


def learn(
    job: Job,
    layout: Layout,
    survey: Survey,
    k: int,
    seed: int,
    options: Training,
    queries: FileQueries | None = None,
) -> tuple[Layout, Learned]:
    """Add a calibrated router."""
    labels = job.stage("labels", label, job, layout, survey, k, seed, queries)
    trained = job.stage("train", train, job, layout, labels, options, seed)
    calibration = job.stage("calibrate", calibrate, job, trained.router, labels)
    learned = Learned(calibration, trained.device, labels.count)
    return replace(layout, router=trained.router), learned
