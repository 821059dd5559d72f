"""This step surveys an index's new cells, and gives it a router if one is called for."""

from collections.abc import Sequence
from dataclasses import replace

from lknn.config import BuildOptions, Training
from lknn.index.learning import plan_network, wants_router
from lknn.index.survey import survey
from lknn.io import InputFile
from lknn.learned.calibration import Calibration
from lknn.options import narrow
from lknn.pipeline.steps import ingest_whole, learn
from lknn.runtime.job import Job
from lknn.search.cluster import JobSearcher
from lknn.search.queries import FileQueries
from lknn.stages.train import fit_linear
from lknn.store.codec import load
from lknn.store.layout import load_router
from lknn.store.manifest import Learned, Manifest


def add_router(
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
