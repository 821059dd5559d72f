"""Try the engines on a sample of the rows, to plan this build and later jobs."""

from dataclasses import dataclass

import numpy as np

from lknn.index.planner import SURVEY_QUERIES, TRIAL_QUERIES
from lknn.index.probing import probe_ranks
from lknn.index.shard import Search
from lknn.learned.schedule import label_neighbors
from lknn.runtime.job import Job
from lknn.stages.errands import Errand, Matches
from lknn.stages.queries import Queries, StoredQueries, disjoint_samples, draw
from lknn.stages.searching import in_blocks, run_errands
from lknn.store.layout import Layout, load_cell_summaries, load_model
from lknn.store.manifest import Survey


@dataclass(frozen=True)
class _Seen:
    nearest: np.ndarray
    ranks: np.ndarray


def survey(job: Job, layout: Layout, k: int, recall: float, seed: int) -> Survey:
    planner, rows = layout.planner, layout.rows
    samples = [
        disjoint_samples(rows, [size], seed, 1)[0] for size in (TRIAL_QUERIES, SURVEY_QUERIES)
    ]
    trial, surveyed = draw(job, layout, StoredQueries(layout.ranges), samples)
    errands = [Errand(trial, Search(name, k), (), _count_work) for name in planner.trial_engines]
    work = dict(zip(planner.trial_engines, run_errands(job, layout, errands), strict=True))
    costs = planner.costs(work, k)
    if rows == 1:
        return Survey(costs, None, router_pays=False, label_probes=None, label_recall=1.0)

    search = Search(costs.engine, label_neighbors(k, rows, planner.cells))
    errand = Errand(surveyed, search, ("cells",), _look, (layout,))
    seen = run_errands(job, layout, in_blocks(job, layout, errand))
    ranks = np.concatenate([part.ranks for part in seen])
    far = float(np.quantile(np.concatenate([part.nearest for part in seen]), 0.99))
    probes = planner.label_probes(costs, ranks, gpu=job.searches_on_gpu)
    label_recall = float((ranks <= probes).mean()) if probes else 1.0
    return Survey(costs, far, planner.router_pays(costs, ranks, recall, k), probes, label_recall)


def _count_work(folder: str, queries: Queries, matches: Matches) -> np.ndarray:
    return matches.work / len(queries)


def _look(folder: str, queries: Queries, matches: Matches, layout: Layout) -> _Seen:
    model, found = load_model(layout.model), matches.neighbors
    points = model.sketch.points(model.metric, queries.ask(model).values)
    cells = matches.columns["cells"].reshape(len(points), -1)
    ranks = probe_ranks(load_cell_summaries(layout.partitions)[0], points, cells)
    # A row that is in the index twice says nothing by its copy of how far new rows will lie.
    distances = found.distances.reshape(len(points), -1)
    nearest = distances[np.arange(len(points)), (distances > 0).argmax(axis=1)]
    return _Seen(nearest, ranks.astype(np.float32))
