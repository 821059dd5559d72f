"""A learned distance is chosen here, among no map, a linear one and a network.

Each is judged on held-out rows that it never trained on, by searching for them among the others.
Jobs and estimators both call this, on a bounded sample of their rows.
"""

from typing import NamedTuple

import numpy as np

from lknn.index.encoder import MapTraining
from lknn.index.memory import Index
from lknn.index.queries import QueryBatch
from lknn.index.thresholds import Plan
from lknn.kernels.votes import neighbor_weights, share_of, shares_by_rank, weighted_mean
from lknn.metrics import make_metric
from lknn.preprocessing.distance_map import DistanceMap, Inputs

_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES = 60_000, 2000, 1 << 24  # of the sample
_HELD_OUT, _MOST_HELD_OUT, _FEWEST_HELD_OUT = 0.15, 5000, 15
_MOST_RANKED = 128  # Wider rows are embeddings or pixels, whose columns mean little one by one.
_KS = (5, 15, 50, 150)
_SURE = 2.0  # standard errors, by which a map must beat the plain distance


def sample_rows(width: int) -> int:
    """Say how many rows a map is trained and judged on at most."""
    return int(np.clip(_MOST_VALUES // width, _FEWEST_ROWS, _MOST_ROWS))


def hold_out(groups: np.ndarray, seed: int) -> np.ndarray:
    """Mark the rows of a sample to hold out. Rows that share a number in `groups` go together."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.random.default_rng([seed, 2]).permutation(len(sizes))
    wanted = min(_HELD_OUT * len(groups), _MOST_HELD_OUT)
    count = min(np.cumsum(sizes[order]).searchsorted(wanted) + 1, len(sizes) - 1)
    return np.isin(group_of, order[:count])


def learn_distance(
    values: np.ndarray,
    answers: np.ndarray,
    is_held: np.ndarray,
    numbers: int,
    seed: int,
    device: str,
    threads: int,
) -> tuple[DistanceMap | None, MapTraining]:
    """Return the best map of some transformed rows, or None if the plain distance is as good.

    `answers` has integers for classes, or floats for targets. The first `numbers` columns are
    numbers, and the rest stand for categories.
    """
    rows, held = int((~is_held).sum()), int(is_held.sum())
    if min(rows, held) < _FEWEST_HELD_OUT or not np.ptp(answers[~is_held]):
        return None, MapTraining(rows, held, {})
    from lknn.learned import map_training  # Importing torch takes seconds.

    if answers.dtype.kind == "f":
        answers = ((answers - answers.mean()) / answers.std()).astype(np.float32)
    judge, own = _Judge(values, answers, is_held, threads), values[~is_held]
    for recipe in map_training.RECIPES:
        inputs = Inputs.fit(own, numbers, bool(recipe.hidden) and numbers <= _MOST_RANKED)
        settings = inputs, recipe, seed, device, threads
        map_training.train_map(own, answers[~is_held], *settings, judge)
    plain, best = judge.losses(values), min(judge.best.values(), key=lambda one: one.losses.mean())
    gains = plain - best.losses
    is_better = gains.mean() > _SURE * gains.std() / len(gains) ** 0.5
    losses = {"none": plain} | {kind: one.losses for kind, one in judge.best.items()}
    training = MapTraining(rows, held, {kind: float(own.mean()) for kind, own in losses.items()})
    return best.distance_map if is_better else None, training


class _Judged(NamedTuple):
    distance_map: DistanceMap
    losses: np.ndarray


class _Judge:
    """A judge keeps the best map of each kind that it has been shown."""

    def __init__(
        self, values: np.ndarray, answers: np.ndarray, is_held: np.ndarray, threads: int
    ) -> None:
        self._values, self._is_held, self._threads = values, is_held, threads
        self._known, self._truth = answers[~is_held], answers[is_held]
        self.best: dict[str, _Judged] = {}

    def __call__(self, distance_map: DistanceMap) -> None:
        shown = _Judged(distance_map, self.losses(distance_map.apply(self._values)))
        best = self.best.get(distance_map.kind)
        if best is None or shown.losses.mean() <= best.losses.mean():
            self.best[distance_map.kind] = shown

    def losses(self, vectors: np.ndarray) -> np.ndarray:
        """Return each held-out row's squared error, in its target or its classes' shares.

        That varies far less from one sample to the next than accuracy does. It is taken at the
        best of a few k.
        """
        rows, queries = vectors[~self._is_held], QueryBatch(vectors[self._is_held])
        depth = min(_KS[-1], len(rows))
        index = Index.build(rows, make_metric("euclidean"), depth, threads=self._threads)
        plan = Plan(index.survey.costs.exact_search(depth))
        found = index.search(queries, plan, self._threads).neighbors
        distances, answers = found.distances.reshape(-1, depth), self._known[found.row_ids]
        each = (self._errors(distances[:, :k], answers.reshape(-1, depth)[:, :k]) for k in _KS)
        return min(each, key=np.mean)

    def _errors(self, distances: np.ndarray, answers: np.ndarray) -> np.ndarray:
        weights = neighbor_weights(distances, "smooth")
        if answers.dtype.kind == "f":
            return (weighted_mean(answers, weights) - self._truth) ** 2
        squares = np.square(shares_by_rank(answers, weights)).sum(axis=1)
        return 1 - 2 * share_of(self._truth, answers, weights) + squares
