"""Choose a job's engine, and plan its search."""

from dataclasses import dataclass, replace

from lknn.errors import InputError
from lknn.index.choosing import Chooser
from lknn.index.planner import TRIAL_QUERIES, require_engine
from lknn.index.shard import Search
from lknn.learned.calibration import (
    Calibration,
)
from lknn.learned.router import to_logit
from lknn.runtime.job import Job
from lknn.stages.errands import Errand, Matches
from lknn.stages.queries import Queries, disjoint_samples, draw
from lknn.stages.searching import in_blocks, placed, run_errands
from lknn.stages.thresholds import Plan, audit_sample, checked_plan
from lknn.store.codec import load
from lknn.store.layout import load_model, load_router
from lknn.store.manifest import Manifest


@dataclass(frozen=True)
class Request:
    """What a job asks of an index, with the index's defaults filled in."""

    k: int | None
    radius: float | None
    engine: str
    recall: float | None  # None where a threshold stands in its place
    threshold: float | None
    votes: bool  # whether the neighbours will vote on a class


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
    exact = Plan(placed(job, layout, Search(exact_engine, k)), queries)
    if request.engine == exact_engine or not (usable and manifest.learned and layout.router):
        return exact
    learned = placed(job, layout, Search("learned", k))
    if recall == 1:
        return exact if request.engine == "auto" else Plan(learned, queries)
    if recall is None:
        assert request.threshold is not None
        search = replace(learned, logit=to_logit(request.threshold))
        return Plan(search, queries, audit_sample(job, layout, queries))

    router = load_router(layout.router)
    calibration = load(manifest.learned.calibration, Calibration)
    chooser = Chooser(layout.planner, costs, router, calibration, request.engine, k, recall)
    if (stored := chooser.stored_threshold(usable, exact.search.on_gpu)) is None:
        return exact
    plan = checked_plan(job, layout, chooser, stored, exact, learned, usable, request.votes)
    if plan is None or not chooser.keeps_router(plan.search.logit):
        job.note("These queries need so wide a search that an exact one was quicker.")
        return exact
    return plan


def _plan_radius(job: Job, manifest: Manifest, queries: Queries, search: Search) -> Plan:
    """Blocks must be cut to the size of their results, which only a trial can tell."""
    layout = manifest.layout
    trial = draw(job, layout, queries, disjoint_samples(len(queries), [TRIAL_QUERIES], 3))[0]
    errands = in_blocks(job, layout, Errand(trial, search, (), _count), min(layout.rows, 100_000))
    return Plan(
        search,
        queries,
        neighbors_per_query=2 * sum(run_errands(job, layout, errands)) / max(len(trial), 1),
    )


def _count(folder: str, queries: Queries, matches: Matches) -> int:
    return len(matches.neighbors.numbers)
