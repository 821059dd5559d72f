"""Record, from held-out queries, the threshold that each recall and k needs."""

from lknn.learned import calibration
from lknn.runtime.job import Job
from lknn.stages.labels import Labels
from lknn.store.codec import save
from lknn.store.groups import read_ranges
from lknn.store.layout import load_router


def calibrate(job: Job, router: str, labels: Labels) -> str:
    return job.run(_calibrate, [(router, labels)])[0]


def _calibrate(folder: str, router: str, labels: Labels) -> str:
    known = read_ranges(labels.held_out, ("points", "cells"))
    save(folder, calibration.calibrate(load_router(router), known["points"], known["cells"]))
    return folder
