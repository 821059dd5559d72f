"""An index's router is fitted from the survey's labels, or trained as a network on many more.

A query's label is the list of cells that hold its neighbours. Either router is then calibrated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lknn.errors import InputError
from lknn.index.choosing import Chooser
from lknn.index.probing import near_cells
from lknn.index.queries import Queries, SearchParams
from lknn.index.ranges import Range, count_rows, slice_ranges
from lknn.index.sampling import disjoint_samples, draw
from lknn.index.searcher import IndexView, SearchedBlock, Searcher, SearchTask
from lknn.index.survey import Survey
from lknn.learned import calibration, linear
from lknn.learned.calibration import Calibration
from lknn.learned.router import Router, network_inputs
from lknn.learned.schedule import TrainingSet, group_partitions, label_neighbors, training_queries
from lknn.tasks import Task

_FITTED_NEIGHBORS = 32


@dataclass(frozen=True)
class Labels:
    """This names the labelled queries, both those to train on and those to calibrate on.

    Each range has the arrays `points`, the projected queries, and `cells`, their labels.
    """

    training: tuple[Range, ...]
    held_out: tuple[Range, ...]


def wants_router(engine: str, survey: Survey, rows: int) -> bool:
    """Say whether a build should give its index a router, with or without a network."""
    return rows > 1 and (engine == "learned" or (engine == "auto" and survey.router_pays))


def fit_linear(index: IndexView, labelled: Sequence[Range]) -> Router:
    """Fit a router with no network, on an even sample of some labelled queries."""
    known, shapes = index.read(labelled, ("points", "cells")), index.cell_shapes()
    some = slice(None, None, -(-len(known["points"]) // linear.FITTED_QUERIES))
    points, count = known["points"][some], min(linear.NEAR_CELLS, len(shapes.sizes))
    nearest = near_cells(shapes.centroids, points, count)
    return linear.fit_linear(shapes, points, known["cells"][some, :_FITTED_NEIGHBORS], nearest)


@dataclass(frozen=True)
class Stopping:
    """A network that nobody asked for trains only while held-out queries show that this pays."""

    k: int
    recall: float
    step_price: float  # see `Planner.step_price`

    def goes_on(self, index: IndexView, labels: Labels, network: Router, steps: int) -> bool:
        """Decide on as many steps again, which can be expected to add half of the saving so far."""
        saved = network_saving(index, network, labels, self.k, self.recall)
        return saved / 2 > steps * self.step_price


def plan_network(
    searcher: Searcher, survey: Survey, router: Router, known: Calibration, k: int, recall: float
) -> Stopping | None:
    """Return None if a network would not repay its training, given the calibrated linear router."""
    planner = searcher.planner
    chooser = Chooser(planner, survey.costs, router.multiplications, known, "auto", k, recall)
    routed = chooser.cost(chooser.stored_logit)
    pays = planner.network_pays(survey.costs, routed)
    return Stopping(k, recall, planner.step_price(routed)) if pays else None


def find_labels(
    searcher: Searcher, survey: Survey, k: int, seed: int, given: Queries | None = None
) -> Labels:
    """Label the `given` queries, or else a sample of the rows, by finding their neighbours."""
    planner, source = searcher.planner, given or searcher.rows
    neighbors = label_neighbors(k, planner.rows, planner.cells)
    # The training queries must all fit the worker that trains, beside the network.
    fitting = searcher.memory // 2 // (4 * planner.projected_width + 8 * neighbors + 32)
    wanted = min(len(source) if given else training_queries(planner.cells), fitting)
    sizes = [calibration.held_out_count(len(source)), wanted]
    samples = disjoint_samples(len(source), sizes, seed, 2)
    held_out, training = draw(searcher, source, samples, (None, survey.label_probes))
    if not (len(held_out) and len(training)):
        raise InputError("--train-queries has too few usable rows to both train and calibrate on.")

    probes, exact = survey.label_probes, survey.costs.exact_search
    many = SearchParams("scan", neighbors) if probes else exact(neighbors)
    few = exact(calibration.calibration_neighbors(k, planner.rows))
    _weigh_gpu(searcher, survey, many, len(training), len(held_out))
    # A real query beside a row has it for a neighbour, so in training a row keeps itself.
    training, values = replace(training, own_rows=False), neighbors + (probes or 0) / 8
    tasks = [
        SearchTask(training, searcher.place(many), Task(_keep_labels), ("cells",), None, values),
        SearchTask(held_out, searcher.place(few), Task(_keep_labels), planner.label_columns),
    ]
    return Labels(*map(tuple, searcher.search_all(tasks)))


def _weigh_gpu(
    searcher: Searcher, survey: Survey, params: SearchParams, training: int, held_out: int
) -> None:
    """Move the search for labels to a GPU, if that is quicker. Held-out queries are exact."""
    planner, probes, k = searcher.planner, survey.label_probes, params.k or 1
    exact = held_out if probes else held_out + training
    on_cpu, on_gpu = exact * survey.costs.exact, planner.gpu.scan(k, exact)
    if probes:
        on_cpu += training * planner.probing(probes, k)
        on_gpu += training * planner.gpu.query(k, probes * planner.rows / planner.cells, probes, 0)
    searcher.weigh_gpu(params, on_cpu, on_gpu)


def _keep_labels(block: SearchedBlock) -> Range:
    known = {"points": block.points()} | block.tables()
    whole = known["cells"][:, -1] >= 0  # A query's probes can hold too few rows.
    return block.index.write({name: table[whole] for name, table in known.items()})


def _starting_router(index: IndexView, labels: Labels) -> Router:
    """Fit the linear router that a network starts from, and is later compared with."""
    return fit_linear(index, slice_ranges(labels.training, 0, 1 << 16))


def training_set(index: IndexView, labels: Labels) -> TrainingSet:
    """Load the training queries and their labels, in the form that the network takes."""
    start, at = _starting_router(index, labels), 0
    inputs = np.empty((count_rows(labels.training), start.cell_weights.shape[1]), np.float32)
    for part in (part for part in labels.training if part.stop):
        inputs[at : at + part.stop] = network_inputs(index.read([part], ["points"])["points"])
        at += part.stop
    cells = index.read(labels.training, ["cells"])["cells"]
    return TrainingSet(inputs, cells, start, group_partitions(index.partition_cells))


def calibrate(index: IndexView, router: Router, labelled: Sequence[Range]) -> Calibration:
    """Measure a router's recall and work at each threshold, on some labelled queries.

    A network's must be held out. A linear router has so few weights that it is measured on the
    sample that it was fitted to.
    """
    known = index.read(labelled, ("points", *calibration.LABEL_COLUMNS))
    return calibration.calibrate(router, known["points"], known)


def network_saving(
    index: IndexView, network: Router, labels: Labels, k: int, recall: float
) -> float:
    """Give the share of the linear router's scanning that a network saves, on held-out queries."""
    known = index.read(labels.held_out, ("points", "cells"))
    points, cells = known["points"], known["cells"][:, :k]

    def rows_scanned(router: Router) -> float:
        logit = calibration.safe_threshold(router.needed(points, cells), min(recall, 0.99), 0)
        return router.count_work(points, logit, 1)[0]

    return 1 - rows_scanned(network) / rows_scanned(_starting_router(index, labels))
