"""The survey tries the engines on a sample of the rows, to plan the build and later searches."""

import math
from dataclasses import dataclass

import numpy as np

from lknn.index.planner import TRIAL_QUERIES, Costs
from lknn.index.probing import probe_ranks
from lknn.index.ranges import Range
from lknn.index.sampling import disjoint_samples, draw
from lknn.index.searcher import SearchedBlock, Searcher, SearchTask
from lknn.learned.calibration import calibration_neighbors, check_size
from lknn.learned.schedule import label_neighbors
from lknn.metrics import Metric
from lknn.tasks import Task

_SURVEY_VALUES = 3 * 10**10  # compared in all: about a sixth of a second
_SURVEY_QUERIES = (1024, 4000)  # the fewest and the most


@dataclass(frozen=True)
class Survey:
    """A survey records what was found by searching for a sample of the index's own rows."""

    costs: Costs
    far_distance: float | None = None  # the 99th percentile of nearest nonzero distances
    router_pays: bool = False
    label_probes: int | None = None  # the cells to scan for a training label; None for all
    label_recall: float = 1.0


UNSURVEYED = Survey(Costs(math.inf, None))  # New cells have this until they are surveyed.


def survey(
    searcher: Searcher, k: int, recall: float, seed: int, only_costs: bool = False
) -> tuple[Survey, tuple[Range, ...]]:
    """Count the exact engines' work on a sample of the rows, each left out of its own search.

    Unless `only_costs` is set, also search a larger sample to see what a router could save. That
    one's `points` and neighbours' labels are kept, and their ranges returned, to calibrate on.
    """
    # A larger sample lets later jobs ask for a higher recall, so a small index gets one.
    planner = searcher.planner
    size = max(check_size(recall), _SURVEY_VALUES // (planner.rows * planner.width))
    size = int(np.clip(size if recall < 1 else 0, *_SURVEY_QUERIES))
    sizes = TRIAL_QUERIES, 0 if only_costs else size
    samples = [disjoint_samples(planner.rows, [size], seed, 1)[0] for size in sizes]
    trial, surveyed = draw(searcher, searcher.rows, samples)
    trials = planner.trials(k, only_costs)
    tasks = [SearchTask(trial, params, Task(_count_work)) for params in trials]
    work = [np.sum(blocks, axis=0) / len(trial) for blocks in searcher.search_all(tasks)]
    costs = planner.costs(dict(zip(trials, work, strict=True)), k)
    if only_costs or planner.rows == 1:
        return Survey(costs), ()

    params = costs.exact_search(calibration_neighbors(k, planner.rows))
    if planner.metric.is_sparse:  # Such rows have no cells for a router to choose among.
        nearest = np.concatenate(searcher.search(SearchTask(surveyed, params, Task(_nearest))))
        return Survey(costs, _far_distance(planner.metric, nearest)), ()
    stride = max(size // _SURVEY_QUERIES[0], 1)  # The fewest are enough to rank centroids on.
    blocks = searcher.search(
        SearchTask(surveyed, params, Task(_look, stride), planner.label_columns)
    )
    kept, *measured = zip(*blocks, strict=True)
    nearest, ranks = map(np.concatenate, measured)
    ranks = ranks[:, : max(label_neighbors(k, planner.rows, planner.cells), 1)]
    probes = planner.label_probes(costs, ranks, gpu=searcher.device.is_gpu)
    label_recall = float((ranks <= probes).mean()) if probes else 1.0
    far, pays = _far_distance(planner.metric, nearest), planner.router_pays(costs, ranks, recall, k)
    return Survey(costs, far, pays, probes, label_recall), kept


def _far_distance(metric: Metric, nearest: np.ndarray) -> float | None:
    return None if metric.is_signed else float(np.quantile(nearest, 0.99))


def _count_work(block: SearchedBlock) -> np.ndarray:
    return block.result.work


def _look(block: SearchedBlock, stride: int) -> tuple[Range, np.ndarray, np.ndarray]:
    """Keep the labels, and measure each query's nearest distance and its neighbours' probes."""
    points, known = block.points(), block.tables()
    centroids = block.index.cell_shapes().centroids
    ranked = (block.task.first + np.arange(len(points))) % stride == 0
    ranks = probe_ranks(centroids, points[ranked], known["cells"][ranked])
    return block.index.write({"points": points} | known), _nearest(block), ranks.astype(np.float32)


def _nearest(block: SearchedBlock) -> np.ndarray:
    """Give each query's nearest distance above zero: a copy says nothing of where new rows lie."""
    distances = block.table("distances")
    return distances[np.arange(len(distances)), (distances > 0).argmax(axis=1)]
