"""The survey tries the engines on a sample of the rows, to plan the build and later searches."""

from dataclasses import dataclass

import numpy as np

from lknn.index.planner import TRIAL_QUERIES, Costs
from lknn.index.probing import probe_ranks
from lknn.index.queries import SearchParams
from lknn.index.sampling import disjoint_samples, draw
from lknn.index.searcher import SearchedBlock, Searcher, SearchTask
from lknn.learned.schedule import label_neighbors
from lknn.tasks import Task

_SURVEY_QUERIES = 1024


@dataclass(frozen=True)
class Survey:
    """A survey records what was found by searching for a sample of the index's own rows."""

    costs: Costs
    far_distance: float | None = None  # the 99th percentile of nearest nonzero distances
    router_pays: bool = False
    label_probes: int | None = None  # the cells to scan for a training label; None for all
    label_recall: float = 1.0


def survey(
    searcher: Searcher, k: int, recall: float, seed: int, only_costs: bool = False
) -> Survey:
    """Count the exact engines' work on a sample of the rows, each left out of its own search.

    Unless `only_costs` is set, also search a larger sample to see what a router could save.
    """
    planner, sizes = searcher.planner, (TRIAL_QUERIES, 0 if only_costs else _SURVEY_QUERIES)
    samples = [disjoint_samples(planner.rows, [size], seed, 1)[0] for size in sizes]
    trial, surveyed = draw(searcher, searcher.rows, samples)
    engines = planner.trial_engines
    tasks = [SearchTask(trial, SearchParams(name, k), Task(_count_work)) for name in engines]
    work = [np.sum(blocks, axis=0) / len(trial) for blocks in searcher.search_all(tasks)]
    costs = planner.costs(dict(zip(engines, work, strict=True)), k)
    if only_costs or planner.rows == 1:
        return Survey(costs)

    params = SearchParams(costs.engine, label_neighbors(k, planner.rows, planner.cells))
    blocks = searcher.search(SearchTask(surveyed, params, Task(_look), ("cells",)))
    nearest, ranks = map(np.concatenate, zip(*blocks, strict=True))
    probes = planner.label_probes(costs, ranks, gpu=searcher.searches_on_gpu)
    label_recall = float((ranks <= probes).mean()) if probes else 1.0
    far = None if planner.metric.is_signed else float(np.quantile(nearest, 0.99))
    return Survey(costs, far, planner.router_pays(costs, ranks, recall, k), probes, label_recall)


def _count_work(block: SearchedBlock) -> np.ndarray:
    return block.result.work


def _look(block: SearchedBlock) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's nearest distance, and how many probes each of its neighbours needs."""
    ranks = probe_ranks(block.index.cell_summaries()[0], block.points(), block.table("cells"))
    # A row's exact copy says nothing of how far new rows will lie, so zeros are skipped.
    distances = block.table("distances")
    nearest = distances[np.arange(len(distances)), (distances > 0).argmax(axis=1)]
    return nearest, ranks.astype(np.float32)
