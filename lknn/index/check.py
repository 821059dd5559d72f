"""The check chooses the engine for one job's queries, and plans their search."""

import math
from dataclasses import dataclass, replace

from lknn.errors import InputError
from lknn.index.choosing import Chooser
from lknn.index.engines import ENGINES
from lknn.index.planner import Costs
from lknn.index.queries import Queries, SearchParams
from lknn.index.searcher import Searcher
from lknn.index.thresholds import Plan, audit_sample, checked_plan
from lknn.learned.calibration import Calibration
from lknn.learned.router import to_logit
from lknn.metrics import Metric


@dataclass(frozen=True)
class Request:
    """A request is what a job asks of an index, with the index's defaults filled in."""

    k: int | None
    radius: float | None = None
    engine: str = "auto"
    recall: float | None = 1.0  # None where a threshold stands in its place
    threshold: float | None = None
    votes: bool = False  # whether the neighbours will vote on a class
    usual_recall: float = 1.0  # the index's own, which decides the code that a threshold goes with


def require_engine(engine: str, metric: Metric) -> None:
    """Raise `InputError` if the engine cannot search by this metric."""
    if engine != "auto":
        ENGINES[engine].require_suits(metric)


def require_possible(request: Request, metric: Metric) -> None:
    """Raise `InputError` if the request's settings conflict with each other or with the metric."""
    require_engine(request.engine, metric)
    metric.require_radius(request.radius or 0)
    if request.engine == "learned" and request.k is None:
        raise InputError("--radius is always exact. Use --engine auto, scan or kdtree, or add -k.")
    if request.threshold is not None and request.engine != "learned":
        raise InputError("--threshold is the learned engine's. Leave out --engine and --radius.")


def check(
    searcher: Searcher,
    costs: Costs,
    calibration: Calibration | None,
    queries: Queries,
    usable: int,
    request: Request,
) -> Plan:
    """Choose the engine for some queries and, if it is the learned one, their thresholds.

    `usable` counts the queries that can be answered. `calibration` is None if the index has no
    router, and the search is then exact.
    """
    k, recall = request.k, request.recall
    exact_engine = costs.engine_for(usable, request.engine)
    radius = math.inf if request.radius is None else request.radius
    exact = searcher.place(replace(costs.exact_search(k, exact_engine), radius=radius))
    if k is None or request.engine == exact_engine or not (usable and calibration):
        return Plan(exact)
    learned = searcher.place(SearchParams("learned", k, radius))
    if recall == 1:
        return Plan(exact if request.engine == "auto" else learned)
    assert searcher.router is not None
    known = searcher.planner, costs, searcher.router.multiplications, calibration, request.engine, k
    # A threshold that a job on the defaults reported must mean here what it did there.
    wanted = (request.usual_recall, False) if recall is None else (recall, learned.on_gpu)
    chooser = Chooser(*known, *wanted).under(searcher.selection)
    if chooser.routed_keys == ():
        return Plan(exact)
    if recall is None:
        assert request.threshold is not None
        short, logit = chooser.short if request.threshold else None, to_logit(request.threshold)
        params = replace(learned, logit=logit, short=short, routed_keys=chooser.routed_keys)
        return Plan(searcher.place(params), audit=audit_sample(searcher, queries))

    if not chooser.router_pays(usable):
        return Plan(exact)
    plan = checked_plan(searcher, chooser, queries, usable, exact, request.votes)
    if plan is None or not chooser.keeps_router(plan.params.logit):
        return Plan(
            exact, note="These queries need so wide a search that an exact one was quicker."
        )
    return plan
