"""Choose a job's engine, and keep the recall promise on a sample of the job's own queries."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lknn.errors import InputError
from lknn.index.choosing import Chooser
from lknn.index.planner import TRIAL_QUERIES, require_engine
from lknn.index.shard import Search
from lknn.learned.calibration import Calibration, check_size, checked_threshold
from lknn.learned.router import to_logit
from lknn.runtime.job import Job
from lknn.stages.errands import Errand, Matches
from lknn.stages.queries import Queries, StoredQueries, disjoint_samples, draw
from lknn.stages.searching import in_blocks, placed, run_errands
from lknn.store.codec import load
from lknn.store.layout import load_model, load_router
from lknn.store.manifest import Manifest

AUDIT_QUERIES = 1000
_RANKS_CHECKED = 128  # of a larger k, evenly spaced


@dataclass(frozen=True)
class Request:
    """What a job asks of an index, with the index's defaults filled in."""

    k: int | None
    radius: float | None
    engine: str
    recall: float | None  # None where a threshold stands in its place
    threshold: float | None
    votes: bool  # whether the neighbours will vote on a class


@dataclass(frozen=True)
class Plan:
    search: Search
    audited: StoredQueries | None = None
    widened: bool = False
    neighbors_per_query: float = 0  # for a radius, as a sample suggests


def require_possible(request: Request, manifest: Manifest) -> None:
    require_engine(request.engine, load_model(manifest.layout.model).metric)
    if request.engine == "learned" and request.radius is not None:
        raise InputError("--radius is always exact. Use --engine auto, scan or kdtree.")
    if request.threshold is not None and request.engine != "learned":
        raise InputError("--threshold is the learned engine's. Leave out --engine and --radius.")


def check(job: Job, manifest: Manifest, queries: Queries, usable: int, request: Request) -> Plan:
    """`usable` counts the queries that can be answered."""
    layout, costs, k, recall = manifest.layout, manifest.survey.costs, request.k, request.recall
    exact_engine = costs.engine_for(usable, request.engine)
    if k is None:
        assert request.radius is not None
        within = placed(job, layout, Search(exact_engine, radius=request.radius))
        return _plan_radius(job, manifest, queries, within)
    exact = Plan(placed(job, layout, Search(exact_engine, k)))
    if request.engine == exact_engine or not (usable and manifest.learned and layout.router):
        return exact
    learned = placed(job, layout, Search("learned", k))
    if recall == 1:
        return exact if request.engine == "auto" else Plan(learned)

    def sample_of(size: int) -> int:
        return math.ceil(size * len(queries) / usable)

    if recall is None:
        assert request.threshold is not None
        positions = disjoint_samples(len(queries), [sample_of(AUDIT_QUERIES)], 3)
        search = replace(learned, logit=to_logit(request.threshold))
        return Plan(search, draw(job, layout, queries, positions)[0])

    router = load_router(layout.router)
    calibration = load(manifest.learned.calibration, Calibration)
    chooser = Chooser(layout.planner, costs, router, calibration, request.engine, k, recall)
    if (stored := chooser.stored_threshold(usable, exact.search.on_gpu)) is None:
        return exact
    sizes = [sample_of(check_size(recall)), sample_of(AUDIT_QUERIES)]
    if whole_job := sum(sizes) >= len(queries):
        # Too few for two samples: every query is checked and audited, with no sampling error.
        checked = audited = draw(job, layout, queries, [np.arange(len(queries))])[0]
    else:
        checked, audited = draw(job, layout, queries, disjoint_samples(len(queries), sizes, 3))
    columns = ("cells", "targets") if request.votes else ("cells",)
    errand = Errand(checked, exact.search, columns, _needed, (layout.model, layout.router))
    parts = run_errands(job, layout, in_blocks(job, layout, errand))
    needed, contested = map(np.concatenate, zip(*parts, strict=True))
    logit = checked_threshold(stored, needed, recall, whole_job, contested)
    if not chooser.keeps_router(logit):
        job.note("These queries need so wide a search that an exact one was quicker.")
        return exact
    return Plan(replace(learned, logit=logit), audited, widened=logit < stored)


def _needed(
    folder: str, queries: Queries, matches: Matches, stored: str, router: str
) -> tuple[np.ndarray, np.ndarray]:
    """See `learned.calibration`. Also says whose neighbours disagree on the class."""
    model = load_model(stored)
    points = model.sketch.points(model.metric, queries.ask(model).values)
    cells = matches.columns["cells"].reshape(len(points), -1)
    classes = matches.columns.get("targets", np.zeros(len(points))).reshape(len(points), -1)
    # Counted from the farthest, which are the hardest to find.
    some = cells[:, :: -math.ceil(cells.shape[1] / _RANKS_CHECKED)]
    return load_router(router).needed(points, some), (classes != classes[:, :1]).any(axis=1)


def _plan_radius(job: Job, manifest: Manifest, queries: Queries, search: Search) -> Plan:
    """Blocks must be cut to the size of their results, which only a trial can tell."""
    layout = manifest.layout
    trial = draw(job, layout, queries, disjoint_samples(len(queries), [TRIAL_QUERIES], 3))[0]
    errands = in_blocks(job, layout, Errand(trial, search, (), _count), min(layout.rows, 100_000))
    return Plan(
        search, neighbors_per_query=2 * sum(run_errands(job, layout, errands)) / max(len(trial), 1)
    )


def _count(folder: str, queries: Queries, matches: Matches) -> int:
    return len(matches.neighbors.numbers)
