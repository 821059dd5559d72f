"""Find the neighbours of the router's training queries, and of some held out from them."""

from dataclasses import dataclass, replace

import numpy as np

from lknn.errors import InputError
from lknn.index.shard import Search
from lknn.learned.calibration import calibration_neighbors, held_out_count
from lknn.learned.schedule import label_neighbors, training_queries
from lknn.runtime.job import Job
from lknn.stages.errands import Errand, Matches
from lknn.stages.queries import FileQueries, Queries, StoredQueries, disjoint_samples, draw
from lknn.stages.searching import in_blocks, placed, run_errands
from lknn.store.groups import Range, write_group
from lknn.store.layout import Layout, load_model
from lknn.store.manifest import Survey


@dataclass(frozen=True)
class Labels:
    """Ranges of groups with the arrays `points` and `cells`."""

    training: tuple[Range, ...]
    held_out: tuple[Range, ...]

    @property
    def count(self) -> int:
        return sum(part.stop for part in self.training)


def label(
    job: Job, layout: Layout, survey: Survey, k: int, seed: int, given: FileQueries | None
) -> Labels:
    """The queries are the `given` ones, or else a sample of the rows."""
    planner, source = layout.planner, given or StoredQueries(layout.ranges)
    neighbors = label_neighbors(k, planner.rows, planner.cells)
    # They must all fit the worker that trains, beside the network.
    fitting = int(0.5 * job.budget.worker) // (4 * planner.sketch_width + 8 * neighbors + 32)
    wanted = min(len(source) if given else training_queries(planner.cells), fitting)
    samples = disjoint_samples(len(source), [held_out_count(len(source)), wanted], seed, 2)
    held_out, training = draw(job, layout, source, samples, (None, survey.label_probes))
    if not (len(held_out) and len(training)):
        raise InputError("--train-queries has too few usable rows to both train and calibrate on.")

    def errands(queries: Queries, search: Search, pairs: float = 0) -> list[Errand[Range]]:
        search = placed(job, layout, search)
        errand = Errand(queries, search, ("cells",), _write_labels, (layout.model, search.k))
        return in_blocks(job, layout, errand, pairs)

    exact = survey.costs.engine
    holding = errands(held_out, Search(exact, calibration_neighbors(k, planner.rows)))
    wide = Search("scan" if survey.label_probes else exact, neighbors)
    # A real query beside a row has it for a neighbour, so in training a row keeps itself.
    training = replace(training, own_row_counts=True)
    teaching = errands(training, wide, neighbors + (survey.label_probes or 0) / 8)
    ranges = run_errands(job, layout, holding + teaching)
    return Labels(tuple(ranges[len(holding) :]), tuple(ranges[: len(holding)]))


def _write_labels(folder: str, queries: Queries, matches: Matches, stored: str, k: int) -> Range:
    model, found = load_model(stored), matches.neighbors
    whole = found.counts == k  # the cells of a wide search can hold too few rows
    points = model.sketch.points(model.metric, queries.ask(model).values[whole])
    cells = matches.columns["cells"][np.repeat(whole, found.counts)].reshape(-1, k)
    write_group(folder, {"points": points, "cells": cells})
    return Range(folder, 0, len(points))
