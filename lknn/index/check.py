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
    if metric.is_sparse and engine in ("kdtree", "learned"):
        raise InputError(
            f"The engine {engine} cannot search wide sparse rows, which have an exact engine of "
            "their own. Use the engine auto."
        )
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
    radius = math.inf if request.radius is None else request.radius
    exact = replace(costs.exact_search(k, costs.engine_for(usable, request.engine)), radius=radius)
    learned, chooser = SearchParams("learned", k, radius), None
    may_route = bool(k and request.engine != exact.engine and usable and calibration)
    if k and calibration and may_route and recall != 1:
        assert searcher.router is not None
        known = searcher.planner, costs, searcher.router.multiplications, calibration
        # A threshold that a job on the defaults reported must mean here what it did there.
        wanted = request.usual_recall if recall is None else recall
        chooser = Chooser(*known, request.engine, k, wanted).under(searcher.selection)
    if _gpu_scan_wins(searcher, costs, chooser, exact, usable, request):
        return Plan(searcher.place(replace(costs.exact_search(k, "scan"), radius=radius)))
    exact = searcher.place(exact)
    if chooser is None:
        return Plan(searcher.place(learned) if may_route and request.engine == "learned" else exact)
    if chooser.routed_keys == ():
        return Plan(exact)
    if recall is None:
        assert request.threshold is not None
        short, logit = chooser.short if request.threshold else None, to_logit(request.threshold)
        params = replace(learned, logit=logit, short=short, routed_keys=chooser.routed_keys)
        return Plan(searcher.place(params), audit=audit_sample(searcher, queries))

    if searcher.place(learned).on_gpu:
        chooser = replace(chooser, on_gpu=True)
    if not chooser.router_pays(usable):
        return Plan(exact)
    plan = checked_plan(searcher, chooser, queries, usable, exact, request.votes)
    if plan is None or not chooser.keeps_router(plan.params.logit):
        return Plan(
            exact, note="These queries need so wide a search that an exact one was quicker."
        )
    return plan


def _gpu_scan_wins(
    searcher: Searcher,
    costs: Costs,
    chooser: Chooser | None,
    exact: SearchParams,
    queries: int,
    request: Request,
) -> bool:
    """Weigh a GPU's quickest way against the CPUs', and say if its full scan beats all the rest.

    `chooser` is None for a search that must be exact, as it then is under `exact` on CPUs.
    """
    if request.k is None or request.engine == "kdtree" or not searcher.gpus.count:
        return False
    scan = SearchParams("scan", request.k)
    on_cpu, on_gpu = costs.of(exact.engine, queries), {}
    if chooser and request.engine == "learned":
        on_cpu = math.inf
    else:
        on_gpu[scan] = searcher.planner.gpu.scan(request.k, queries)
    if chooser:
        logit = None if request.threshold is None else to_logit(request.threshold)
        learned = SearchParams(
            "learned", request.k, short=chooser.short if request.threshold else None
        )
        on_cpu = min(on_cpu, chooser.routed_job(queries, logit))
        if not searcher.gpu_lacks(learned):
            on_gpu[learned] = replace(chooser, on_gpu=True).routed_job(queries, logit)
    best = min(on_gpu, key=on_gpu.__getitem__, default=None)
    wins = best is not None and searcher.weigh_gpu(best, on_cpu, on_gpu[best])
    return wins and best == scan and request.engine != "learned"
