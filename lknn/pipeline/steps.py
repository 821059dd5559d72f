"""Runs of stages that more than one job needs."""

from collections.abc import Sequence
from dataclasses import replace

from lknn.config import Preparation, Training
from lknn.errors import InputError
from lknn.formats import InputFile, Schema
from lknn.runtime.job import Job
from lknn.stages.calibrate import calibrate
from lknn.stages.ingest import Ingested, ingest
from lknn.stages.labels import label
from lknn.stages.partition import partition
from lknn.stages.preprocess import preprocess
from lknn.stages.queries import FileQueries
from lknn.stages.train import train
from lknn.stages.trees import build_trees
from lknn.store.dataset import Dataset
from lknn.store.layout import Layout
from lknn.store.manifest import Learned, Manifest, Survey


def ingest_whole(job: Job, manifest: Manifest, files: Sequence[InputFile]) -> Ingested:
    """Query files that a build needs, of which none may be bad."""
    defaults = manifest.defaults
    reading = replace(defaults.reading, decimal=manifest.schema.decimal)
    rules = manifest.schema, reading, defaults.missing, manifest.layout
    ingested = job.stage("ingest", ingest, job, files, *rules)
    if ingested.failures:
        raise InputError(next(iter(ingested.failures.values())))
    return ingested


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
