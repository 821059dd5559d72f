"""This part of the preprocess stage learns a distance, on a sample of the training rows."""

from dataclasses import dataclass, replace

import numpy as np

from lknn.gpu.devices import TRAINING
from lknn.index.distance_learning import hold_out, learn_distance, sample_rows
from lknn.index.encoder import MapTraining
from lknn.index.ranges import Range
from lknn.io import Schema
from lknn.preprocessing.transform import Transform
from lknn.runtime import cache
from lknn.runtime.job import Job
from lknn.stages.folds import group_hashes
from lknn.store.codec import load, save
from lknn.store.dataset import Dataset
from lknn.store.groups import read_ranges, write_range
from lknn.tasks import Task

_SHUFFLED_ROWS, _MOST_SHUFFLED = 500, 1000  # and columns, in measuring their influence


@dataclass(frozen=True)
class _Learned:
    transform: str
    training: MapTraining
    trained: str | None  # see `Dataset.trained`


def add_distance_map(
    job: Job, runs: list[Dataset], rows: int, schema: Schema, transform: Transform, seed: int
) -> tuple[Transform, MapTraining, str | None]:
    """Return the transform with any map, how that was chosen, and the rows that it trained on.

    `runs` are the parts of a dataset that has so many kept `rows`.
    """
    width = runs[0].width + sum(transform.category_counts)
    rate, group = sample_rows(width) / rows, schema.group and schema.array_of(schema.group)
    samples = job.run([Task(_sample, run, rate, group, seed) for run in runs])
    device = job.gpus.inspect(TRAINING).name
    place, has_names = (device, job.lone_task_threads), bool(schema.columns)
    task = Task(_learn, samples, job.keep(transform), has_names, seed, place=place)
    (learned,) = job.run([task], on_gpu=job.gpus.count > 0)
    job.ran_on(device)
    return load(learned.transform, Transform), learned.training, learned.trained


def _sample(folder: str, run: Dataset, rate: float, group: str | None, seed: int) -> Range:
    kept = run.kept()
    wanted = kept & (np.random.default_rng([seed, run.start, 1]).random(len(run)) < rate)
    records, rows = list(run.records(wanted=wanted)), run.start + np.flatnonzero(wanted)
    codes = [np.reshape(own.categories, (len(own.categories), len(own.numbers))) for own in records]
    arrays = {
        "rows": rows,
        "numbers": np.concatenate([own.numbers for own in records]),
        "categories": np.hstack(codes).T.astype(np.int32),
        "answers": run.payload("targets")[wanted[kept]],
        "groups": group_hashes(run, group)[wanted] if group else rows,
    }
    return write_range(folder, arrays)


def _learn(
    folder: str,
    samples: list[Range],
    stored: str,
    has_names: bool,
    seed: int,
    *,
    place: tuple[str, int],
) -> _Learned:
    cache.clear()
    transform = load(stored, Transform)
    sample = read_ranges(samples, ("rows", "numbers", "categories", "answers", "groups"))
    numbers, categories = sample["numbers"], sample["categories"]
    values, is_held = transform.apply(numbers, list(categories.T)), hold_out(sample["groups"], seed)
    count = values.shape[1] if transform.mixes_columns else numbers.shape[1]
    distance_map, training = learn_distance(values, sample["answers"], is_held, count, seed, *place)
    if distance_map is None:
        return _Learned(stored, training, None)
    transform = replace(transform, distance_map=distance_map)
    if has_names and numbers.shape[1] + categories.shape[1] <= _MOST_SHUFFLED:
        some = np.random.default_rng(seed).permutation(len(values))[:_SHUFFLED_ROWS]
        training = replace(
            training, influence=_influence(transform, numbers[some], categories[some])
        )
    trained = write_range(f"{folder}-rows", {"rows": sample["rows"][~is_held]}).location
    return _Learned(save(folder, transform), training, trained)


def _influence(transform: Transform, numbers: np.ndarray, categories: np.ndarray) -> list[float]:
    """Give each column's share of the squared distance that rows move as columns are swapped.

    A row takes the value of the one before it, so the rows must be in a random order.
    """
    before, moves = transform.apply(numbers, list(categories.T)), []
    for column in (*numbers.T, *categories.T):
        column[:] = np.roll(column, 1)
        moves.append(np.square(transform.apply(numbers, list(categories.T)) - before).sum())
        column[:] = np.roll(column, -1)
    return (np.array(moves, float) / (sum(moves) or 1)).tolist()
