"""An index built and searched in one process, from the pieces that the distributed stages use."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lknn.config import Training
from lknn.core.metrics import Metric
from lknn.core.nearest import Neighbors
from lknn.core.sketch import fit_sketch, sample_size
from lknn.errors import InputError
from lknn.gpu.cards import NO_CARD, Card, inspect_card, may_search, visible_gpus
from lknn.index.cells import arrange, default_cell_rows, keeps_plain_tree
from lknn.index.choosing import Chooser
from lknn.index.planner import (
    SURVEY_QUERIES,
    TRIAL_QUERIES,
    Costs,
    Planner,
    require_engine,
    require_k,
)
from lknn.index.probing import nearest_cells, probe_ranks
from lknn.index.shard import Search, Shard
from lknn.learned.calibration import (
    Calibration,
    calibrate,
    calibration_neighbors,
    check_size,
    checked_threshold,
    held_out_count,
)
from lknn.learned.router import Router, network_inputs
from lknn.learned.schedule import Lesson, label_neighbors, make_schedule, training_queries


@dataclass(frozen=True)
class Index:
    shard: Shard
    planner: Planner
    costs: Costs
    router: Router | None = None
    calibration: Calibration | None = None

    @classmethod
    def build(
        cls,
        rows: np.ndarray,
        metric: Metric,
        k: int = 5,
        engine: str = "auto",
        recall: float = 1.0,
        seed: int = 0,
        device: str = "cpu",
        threads: int = 1,
        cell_rows: int | None = None,
    ) -> "Index":
        require_engine(engine, metric)
        if device == "cuda":
            _card(device)
        rng, values = np.random.default_rng(seed), metric.encode_rows(rows)
        count, width = values.shape
        sketch = fit_sketch(metric, values[sample(rng, count, sample_size(width, metric))], rng)
        cell_rows = cell_rows or default_cell_rows(count, sketch.width)
        plain_tree = keeps_plain_tree(metric, width, engine)
        cells, _ = arrange(values, np.arange(count), metric, sketch, cell_rows, plain_tree, rng)
        shard, k = Shard(metric, sketch, cells), min(k, count)
        planner = Planner(metric, width, sketch.width, count, len(shard.span))
        trial = cells.values[sample(rng, count, TRIAL_QUERIES)]
        work = {name: shard.search(trial, Search(name, k))[1] for name in planner.trial_engines}
        costs = planner.costs({name: counts / len(trial) for name, counts in work.items()}, k)
        index = cls(shard, planner, costs)
        if count > 1 and recall < 1 and engine in ("learned", "auto"):
            return index._learn(k, engine, recall, seed, device, threads)
        return index

    def plan(
        self,
        queries: np.ndarray,
        k: int,
        engine: str = "auto",
        recall: float = 1.0,
        threads: int = 1,
        device: str = "cpu",
    ) -> Search:
        """Choose how to search encoded queries, and keep the recall promise on a sample of them."""
        require_k(k, self.planner.rows)
        gpu = may_search(device) and _card(device).searches
        exact = self._placed(self.costs.engine_for(len(queries), engine), k, gpu)
        routed = engine != exact.engine and recall < 1 and len(queries)
        if not (routed and self.router and self.calibration):
            return exact
        chooser = Chooser(
            self.planner, self.costs, self.router, self.calibration, engine, k, recall
        )
        if (stored := chooser.stored_threshold(len(queries), exact.on_gpu)) is None:
            return exact
        some = queries[sample(np.random.default_rng(0), len(queries), check_size(recall))]
        places = self.shard.search(some, exact, threads=threads)[0].places.reshape(-1, k)
        needed = self.router.needed(self.points(some), self.shard.cell_of(places))
        logit = checked_threshold(stored, needed, recall, whole_job=len(some) == len(queries))
        if logit == -math.inf or not chooser.keeps_router(logit):
            return exact
        return replace(self._placed("learned", k, gpu), logit=logit)

    def _placed(self, engine: str, k: int, gpu: bool) -> Search:
        return Search(engine, k).placed(self.shard.metric, gpu)

    def search(self, queries: np.ndarray, search: Search, threads: int = 1) -> Neighbors:
        require_engine(search.engine, self.shard.metric)
        return self.shard.search(queries, search, self.router, threads=threads)[0]

    def points(self, encoded: np.ndarray) -> np.ndarray:
        return self.shard.sketch.points(self.shard.metric, encoded)

    def learned_from(self, queries: np.ndarray, k: int, training: Training, seed: int) -> "Index":
        """With a router trained on encoded queries, as `--train-queries` does."""
        held = held_out_count(len(queries))
        lesson = self.lesson(queries[held:], label_neighbors(k, *self._size))
        found = self.search(queries[:held], Search(self.costs.engine, k))
        known = self.points(queries[:held]), self.shard.cell_of(found.places).reshape(-1, k)
        return self._trained(lesson, known, training, seed, False, 1)

    @property
    def _size(self) -> tuple[int, int]:
        return self.planner.rows, self.planner.cells

    def _held_out(
        self, places: np.ndarray, k: int, threads: int, gpu: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take stored rows as queries: their points, and the cells of the k nearest others."""
        cells = self.shard.cells
        queries, search = cells.values[places], self._placed(self.costs.engine, k + 1, gpu)
        found = self.search(queries, search, threads).without(cells.numbers[places], k)
        return self.points(queries), self.shard.cell_of(found.places).reshape(-1, k)

    def lesson(
        self,
        queries: np.ndarray,
        k: int,
        probes: int | None = None,
        threads: int = 1,
        gpu: bool = False,
    ) -> Lesson:
        cells, points = self.shard.cells, self.points(queries)
        listed = nearest_cells(cells.centroids, points, probes) if probes else None
        search = self._placed("scan" if probes else self.costs.engine, k, gpu)
        found, _ = self.shard.search(queries, search, probes=listed, threads=threads)
        whole = found.counts == k
        labels = self.shard.cell_of(found.places[np.repeat(whole, found.counts)]).reshape(-1, k)
        sizes = np.diff(cells.starts)
        one_group = np.array([0, len(sizes)])
        return Lesson(network_inputs(points[whole]), labels, cells.centroids, sizes, one_group)

    def _learn(
        self, k: int, engine: str, recall: float, seed: int, device: str, threads: int
    ) -> "Index":
        rows, cells, planner = self.planner.rows, self.shard.cells, self.planner
        shuffled, held = np.random.default_rng([seed, 1]).permutation(rows), held_out_count(rows)
        neighbors = label_neighbors(k, *self._size)
        surveyed = self._held_out(shuffled[:SURVEY_QUERIES], neighbors, threads)
        ranks = probe_ranks(cells.centroids, *surveyed)
        if engine == "auto" and not planner.router_pays(self.costs, ranks, recall, k):
            return self
        taught = cells.values[np.sort(shuffled[held:][: training_queries(planner.cells)])]
        card = _card(device)
        probes = planner.label_probes(self.costs, ranks, card.searches)
        lesson = self.lesson(taught, neighbors, probes, threads, card.searches)
        places, wanted = shuffled[:held], calibration_neighbors(k, rows)
        known = self._held_out(places, wanted, threads, card.searches)
        return self._trained(lesson, known, Training(), seed, card.trains, threads)

    def _trained(
        self,
        lesson: Lesson,
        known: tuple[np.ndarray, np.ndarray],
        training: Training,
        seed: int,
        gpu: bool,
        threads: int,
    ) -> "Index":
        from lknn.learned.training import train

        schedule = make_schedule(lesson, training)
        router = train(lesson, schedule, seed, "cuda" if gpu else "cpu", threads)
        return replace(self, router=router, calibration=calibrate(router, *known))


def _card(device: str) -> Card:
    if device == "cpu" or (device == "auto" and not visible_gpus()):
        return NO_CARD
    card = inspect_card(device)
    if device == "cuda" and card.problem:
        raise InputError(f"The device is cuda, but {card.problem}. Use auto or cpu.")
    return card


def sample(rng: np.random.Generator, population: int, most: int) -> np.ndarray:
    """Up to `most` distinct positions, in random order."""
    return rng.choice(population, min(most, population), replace=False)
