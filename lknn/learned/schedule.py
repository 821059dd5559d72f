"""This module decides what a router learns from, how large it is, and how long it trains."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lknn.config import Training
from lknn.kernels.blocks import padded
from lknn.learned.router import Router

_GROUP_CELLS = 4096
_QUERIES_PER_CELL = 48
_PASSES = 3
_BATCH = 256
_FEWEST_STEPS = 300
_WARM_UP = 0.05


@dataclass(frozen=True)
class TrainingSet:
    """This is what a router is trained on.

    `labels[i]` holds the cells of the neighbours, nearest first, of the query with `inputs[i]`.
    """

    inputs: np.ndarray  # from `network_inputs`
    labels: np.ndarray
    start: Router  # the linear one, from which training begins
    group_starts: np.ndarray


@dataclass(frozen=True)
class Schedule:
    """This gives the network's shape, and the number and size of its training steps."""

    layers: int  # hidden ones
    width: int
    code_width: int
    steps: int
    batch: int = _BATCH
    # Training may stop at these steps. The learning rate falls to zero at each, as at the end, so
    # that the network can be judged fairly there.
    stops: tuple[int, ...] = ()


def paces(steps: np.ndarray, edges: Sequence[int]) -> np.ndarray:
    """Give the share of the full learning rate at each step. It falls to zero at every edge."""
    rounds = np.searchsorted(edges, steps, "right") - 1
    done, total = steps - np.array(edges)[rounds], np.diff(edges)[rounds]
    return np.minimum((done + 1) / (_WARM_UP * total), 1 - done / total)


def group_partitions(partition_cells: np.ndarray) -> np.ndarray:
    """Group consecutive partitions, and return each group's first cell and then the cell count."""
    starts = [0]
    for first, last in itertools.pairwise(partition_cells[1:]):
        if last - starts[-1] > _GROUP_CELLS:
            starts.append(first)
    return np.array([*starts, partition_cells[-1]])


def label_neighbors(k: int, rows: int, cells: int) -> int:
    """Say how many neighbours label a training query.

    More than k give a smoother label, unless they overflow small cells.
    """
    return min(max(k, min(rows // cells, 30)), 100, rows - 1)


def training_queries(cells: int) -> int:
    """Say how many queries it takes to train a router for so many cells."""
    return max(_QUERIES_PER_CELL * cells, 20_000)


def make_schedule(examples: TrainingSet, asked: Training, may_stop: bool = False) -> Schedule:
    """Fill in whatever the user's options leave open.

    Gates must tell groups apart unaided by centroids, which takes a wider network and more steps.
    A network with gates is never stopped early: they repay it even if it spares the scan nothing.
    """
    gated = len(examples.group_starts) > 2
    passes = _PASSES * (2 if gated else 1)
    steps = asked.train_steps or max(_FEWEST_STEPS, passes * len(examples.inputs) // _BATCH)
    return Schedule(
        asked.router_layers or 2,
        asked.router_width or (128 if gated else 32),
        padded(examples.inputs.shape[1], 8) + 8,
        steps,
        stops=(steps // 4, steps // 2) if may_stop and not gated else (),
    )


def training_work(cells: int, width: int) -> tuple[int, float]:
    """Estimate the steps of a default training, and the multiplications in each."""
    gated = cells > _GROUP_CELLS
    steps = max(_FEWEST_STEPS, _PASSES * (1 + gated) * training_queries(cells) // _BATCH)
    return steps, 3 * _BATCH * (min(cells, _GROUP_CELLS) + 3 * width) * (width + 32)


def gated_share(cells: int) -> float:
    """Estimate the share of the cells that a network still scores for a query, given its gates."""
    return min(2 * _GROUP_CELLS / cells, 1)


def training_bytes(cells: int, width: int) -> int:
    """Estimate the memory that training takes.

    It counts the heads with their gradients and Adam's moments, and a few copies of a batch's
    scores.
    """
    return 20 * cells * (min(width, 128) + 16) + 16 * _BATCH * min(cells, 1 << 20)
