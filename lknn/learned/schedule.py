"""What a router learns from, how large it is, and how long it trains."""

import itertools
from dataclasses import dataclass

import numpy as np

from lknn.config import Training
from lknn.kernels.blocks import padded

_GROUP_CELLS = 4096
_QUERIES_PER_CELL = 48
_PASSES = 3
_BATCH = 256
_FEWEST_STEPS = 300


@dataclass(frozen=True)
class TrainingSet:
    """`labels[i]` holds the cells of the neighbours of the query with `inputs[i]`."""

    inputs: np.ndarray  # from `network_inputs`
    labels: np.ndarray
    centroids: np.ndarray
    cell_sizes: np.ndarray
    group_starts: np.ndarray


@dataclass(frozen=True)
class Schedule:
    layers: int  # hidden ones
    width: int
    code_width: int
    steps: int
    batch: int = _BATCH


def group_partitions(partition_cells: np.ndarray) -> np.ndarray:
    """The first cell of each group of consecutive partitions, then the number of cells."""
    starts = [0]
    for first, last in itertools.pairwise(partition_cells[1:]):
        if last - starts[-1] > _GROUP_CELLS:
            starts.append(first)
    return np.array([*starts, partition_cells[-1]])


def label_neighbors(k: int, rows: int, cells: int) -> int:
    """More neighbours than k give a smoother label, unless they overflow small cells."""
    return min(max(k, min(rows // cells, 30)), 100, rows - 1)


def training_queries(cells: int) -> int:
    return max(_QUERIES_PER_CELL * cells, 20_000)


def make_schedule(examples: TrainingSet, asked: Training) -> Schedule:
    """Gates must tell groups apart unaided by centroids, which takes a wider network."""
    gated = len(examples.group_starts) > 2
    passes = _PASSES * (2 if gated else 1)
    return Schedule(
        asked.router_layers or 2,
        asked.router_width or (128 if gated else 32),
        padded(examples.inputs.shape[1], 8) + 8,
        asked.train_steps or max(_FEWEST_STEPS, passes * len(examples.inputs) // _BATCH),
    )


def training_bytes(cells: int, width: int) -> int:
    """The heads with their gradients and Adam's moments, and a batch's scores in a few copies."""
    return 20 * cells * (min(width, 256) + 16) + 16 * _BATCH * min(cells, 1 << 20)
