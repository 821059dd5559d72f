"""Train the router, in one task: on a worker with a GPU resource if there is one."""

import contextlib
import uuid
from dataclasses import dataclass

import numpy as np

from lknn import paths
from lknn.config import Training
from lknn.errors import DamagedStoreError, InputError
from lknn.learned.router import network_inputs
from lknn.learned.schedule import Lesson, group_partitions, make_schedule, training_bytes
from lknn.runtime import cache
from lknn.runtime.job import Job
from lknn.stages.labels import Labels
from lknn.store.codec import save
from lknn.store.groups import Group, read_ranges, write_group
from lknn.store.layout import Layout, load_cell_summaries


@dataclass(frozen=True)
class Trained:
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


def train(job: Job, layout: Layout, labels: Labels, options: Training, seed: int) -> Trained:
    part = layout, labels, options, seed
    device = "cuda" if job.card.trains else "cpu"
    gpu = job.card.trains or (job.device != "cpu" and bool(job.workers.with_gpu()))
    extra = job.folder("checkpoints", part), device, job.lone_task_threads
    trained = job.run(_train, [part], gpu=gpu, supply=lambda _: [extra])[0]
    job.ran_on(trained.device)
    return trained


def _train(
    folder: str,
    layout: Layout,
    labels: Labels,
    options: Training,
    seed: int,
    checkpoints: str,
    device: str,
    threads: int,
) -> Trained:
    cache.clear()
    from lknn.learned import training

    centroids, sizes = load_cell_summaries(layout.partitions)
    inputs, at = np.empty((labels.count, centroids.shape[1] + 1), np.float32), 0
    for part in labels.training:
        inputs[at : at + part.stop] = network_inputs(Group(part.location).read("points"))
        at += part.stop
    cells = read_ranges(labels.training, ["cells"])["cells"]
    lesson = Lesson(inputs, cells, centroids, sizes, group_partitions(layout.partition_cells))
    schedule = make_schedule(lesson, options)

    def checkpoint(arrays: dict[str, np.ndarray]) -> None:
        older = paths.children(checkpoints)
        write_group(f"{checkpoints}/{arrays['step'][0]:012}-{uuid.uuid4().hex[:8]}", arrays)
        for name in older:
            paths.remove(f"{checkpoints}/{name}")

    router = training.train(
        lesson, schedule, seed, device, threads, _latest(checkpoints), checkpoint
    )
    save(folder, router)
    return Trained(folder, device)


def _latest(checkpoints: str) -> dict[str, np.ndarray] | None:
    for name in reversed(paths.children(checkpoints)):
        with contextlib.suppress(DamagedStoreError):  # it was being written when the job died
            group = Group(f"{checkpoints}/{name}")
            return {array: group.read(array) for array in group.arrays}
    return None
