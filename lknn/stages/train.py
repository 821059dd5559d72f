"""The router is trained in one task, on a GPU worker if there is one, and then calibrated."""

import contextlib
import functools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lknn import paths
from lknn.config import Training
from lknn.errors import DamagedStoreError, InputError
from lknn.gpu.devices import TRAINING
from lknn.index import learning
from lknn.index.learning import Labels, Stopping
from lknn.index.ranges import Range
from lknn.learned.schedule import make_schedule, training_bytes
from lknn.runtime import cache
from lknn.runtime.job import Job
from lknn.search.view import StoredView
from lknn.store.codec import save
from lknn.store.groups import Group, write_group
from lknn.store.layout import Layout
from lknn.tasks import Task


@dataclass(frozen=True)
class Trained:
    """This gives the location of a stored router, and the device that trained it."""

    router: str
    device: str


def require_room(job: Job, rows: int, width: int, cell_rows: int) -> None:
    """Refuse, before any tree is built, a router with more outputs than a worker can train."""
    room, needed = job.budget.worker // 2, training_bytes(-(-rows // cell_rows), width)
    if needed > room:
        raise InputError(
            f"A router with an output for every {cell_rows} of {rows:,} rows does not fit a "
            f"worker. Use --cell-rows {-(-needed * cell_rows // room)} or more, or raise --memory."
        )


def train(
    job: Job,
    layout: Layout,
    labels: Labels,
    options: Training,
    seed: int,
    stopping: Stopping | None,
) -> Trained:
    """Train and store the router. An interrupted job goes on from its latest checkpoint."""
    checkpoints = job.folder("checkpoints", layout, labels, options, seed, stopping)
    place = checkpoints, job.gpus.inspect(TRAINING).name, job.lone_task_threads
    task = Task(_train, layout, labels, options, seed, stopping, place=place)
    (trained,) = job.run([task], on_gpu=job.gpus.count > 0)
    job.ran_on(trained.device)
    return trained


def fit_linear(job: Job, layout: Layout, labelled: Sequence[Range]) -> tuple[str, str]:
    """Fit and calibrate a router with no network. Return its location and its calibration's."""
    return job.run([Task(_fit_linear, layout, labelled)])[0]


def _fit_linear(folder: str, layout: Layout, labelled: Sequence[Range]) -> tuple[str, str]:
    router = learning.fit_linear(index := StoredView(layout, folder), labelled)
    calibration = learning.calibrate(index, router, labelled)
    return save(f"{folder}-router", router), save(folder, calibration)


def calibrate(job: Job, layout: Layout, labels: Labels, k: int, recall: float) -> tuple[str, float]:
    """Record the threshold that each recall and k needs of a network.

    Returns the record's location, and the share of the linear router's scanning that is saved.
    """
    return job.run([Task(_calibrate, layout, labels, k, recall)])[0]


def _calibrate(
    folder: str, layout: Layout, labels: Labels, k: int, recall: float
) -> tuple[str, float]:
    index = StoredView(layout, folder)
    assert index.router is not None
    saved = learning.network_saving(index, index.router, labels, k, recall)
    return save(folder, learning.calibrate(index, index.router, labels.held_out)), saved


def _train(
    folder: str,
    layout: Layout,
    labels: Labels,
    options: Training,
    seed: int,
    stopping: Stopping | None,
    *,
    place: tuple[str, str, int],
) -> Trained:
    cache.clear()
    from lknn.learned import training

    checkpoints, device, threads = place
    examples = learning.training_set(index := StoredView(layout, folder), labels)
    schedule = make_schedule(examples, options, may_stop=stopping is not None)
    goes_on = functools.partial(stopping.goes_on, index, labels) if stopping else None

    def checkpoint(arrays: dict[str, np.ndarray]) -> None:
        older = paths.children(checkpoints)
        write_group(f"{checkpoints}/{arrays['step'][0]:012}-{uuid.uuid4().hex[:8]}", arrays)
        for name in older:
            paths.remove(f"{checkpoints}/{name}")

    router = training.train(
        examples, schedule, seed, device, threads, _latest(checkpoints), checkpoint, goes_on
    )
    return Trained(save(folder, router), device)


def _latest(checkpoints: str) -> dict[str, np.ndarray] | None:
    """Read the newest checkpoint that is whole, if there is one."""
    for name in reversed(paths.children(checkpoints)):
        with contextlib.suppress(DamagedStoreError):  # The job may have died while writing it.
            group = Group(f"{checkpoints}/{name}")
            return {array: group.read(array) for array in group.arrays}
    return None
