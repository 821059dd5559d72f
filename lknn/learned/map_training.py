"""This module trains a `DistanceMap` with torch, by neighbourhood components analysis.

Each row of a batch predicts its answer from the other rows, weighed by a softmax of minus their
distances. The map is trained to make those predictions right.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from lknn.kernels.dense import Layer
from lknn.learned.adam import Adam
from lknn.learned.schedule import paces
from lknn.learned.training import as_array, training_on
from lknn.preprocessing.distance_map import DistanceMap, Inputs, hat_peaks, hats

_OUTPUTS = 32
_ALL_WAVES, _ALL_HATS = 320, 1024  # of all the columns together
_DECAY = 0.05
_AVERAGED = 0.005  # A step's share in the running mean of the weights, which is what is kept.
_SPAN = 40.0  # Weights further below the nearest row's are subnormal, which is slow.
_CHECKS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)  # shares of the steps


class Recipe(NamedTuple):
    steps: int
    rate: float
    hidden: tuple[int, ...] = ()
    waves: int = 0  # of one column, at most
    dropout: float = 0.0
    hats: int = 0  # of one column, at most
    batch: int = 1024


# The first network suits answers that change smoothly. The second suits those that turn on a
# column's particular values; it is brief, since it soon starts to learn the rows by heart.
RECIPES = (
    Recipe(300, 3e-2),
    Recipe(800, 4e-3, (256, 128), 8, 0.15),
    Recipe(300, 4e-3, (256, 128), 8, 0.3, hats=128, batch=512),
)


def train_map(
    values: np.ndarray,
    answers: np.ndarray,
    inputs: Inputs,
    recipe: Recipe,
    seed: int,
    device: str,
    threads: int,
    judge: Callable[[DistanceMap], None],
) -> None:
    """Train a map, and show it to `judge` at a few points, since a small table is soon overfitted.

    `answers` has integers for classes, or floats for targets of unit variance.
    """
    with training_on(threads):
        rows, rng = inputs.apply(values), np.random.default_rng(seed)
        network = _Network(inputs, rows, recipe, seed, device)
        optimiser = Adam(network.parameters, device, _DECAY)
        checks = {round(share * recipe.steps) for share in _CHECKS}
        for step, pace in enumerate(paces(np.arange(recipe.steps), [0, recipe.steps]), 1):
            batch = rng.choice(len(rows), min(recipe.batch, len(rows)), False)
            vectors, truth = network(rows[batch]), torch.tensor(answers[batch], device=device)
            vectors.backward(_gradient(vectors.detach(), truth))
            optimiser.rate.fill_(recipe.rate * pace)
            optimiser.step()
            network.average(max(_AVERAGED, 4 / (step + 3)))
            if step in checks:
                judge(network.as_map())


class _Network:
    """This is the trainable form of a `DistanceMap`. It starts out close to the plain distance."""

    def __init__(
        self, inputs: Inputs, rows: np.ndarray, recipe: Recipe, seed: int, device: str
    ) -> None:
        rng, width, ranked = np.random.default_rng([seed, 1]), len(inputs.centre), len(inputs.knots)
        self._inputs, self._generator = inputs, torch.Generator(device).manual_seed(seed)
        self._dropout = recipe.dropout

        def parameter(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array, dtype=torch.float32, device=device, requires_grad=True)

        outputs = _OUTPUTS if recipe.hidden else min(width, _OUTPUTS)
        turn = np.linalg.qr(rng.standard_normal((max(width, outputs), min(width, outputs))))[0]
        self._linear = parameter(turn if width >= outputs else turn.T)
        waves = min(_ALL_WAVES // max(ranked, 1), recipe.waves)
        self._frequencies = parameter(rng.standard_normal((ranked, waves)))
        most = min(_ALL_HATS // max(ranked, 1), recipe.hats)
        self._peaks = tuple(hat_peaks(column, most) for column in rows.T[: ranked if most else 0])
        features = width + 2 * ranked * waves + sum(map(len, self._peaks))
        sizes = [features, *recipe.hidden, outputs] if recipe.hidden else []
        self._layers = [
            (parameter(rng.uniform(-1, 1, shape) / shape[0] ** 0.5), parameter(np.zeros(shape[1])))
            for shape in itertools.pairwise(sizes)
        ]
        self.parameters = [self._linear, self._frequencies, *itertools.chain(*self._layers)]
        self._means = [weights.detach().clone() for weights in self.parameters]

    def __call__(self, rows: np.ndarray) -> torch.Tensor:
        device = self._linear.device
        inputs, heights = (torch.tensor(a, device=device) for a in (rows, hats(rows, self._peaks)))
        vectors = inputs @ self._linear
        if not self._layers:
            return vectors
        phases = (inputs[:, : len(self._frequencies), None] * self._frequencies).flatten(1)
        hidden = torch.cat([inputs, phases.sin(), phases.cos(), heights], dim=1)
        for depth, (weights, biases) in enumerate(self._layers):
            hidden = torch.addmm(biases, hidden.relu() if depth else hidden, weights)
            if not depth:  # torch's own dropout would draw from the whole process's generator.
                draws = torch.rand(hidden.shape, generator=self._generator, device=device)
                hidden = hidden * draws.ge_(self._dropout).div_(1 - self._dropout)
        return vectors + hidden

    def average(self, share: float) -> None:
        for mean, weights in zip(self._means, self.parameters, strict=True):
            mean.lerp_(weights.detach(), share)

    def as_map(self) -> DistanceMap:
        linear, frequencies, *others = map(as_array, self._means)
        layers = tuple(map(Layer, others[::2], others[1::2]))
        return DistanceMap(self._inputs, linear, frequencies, self._peaks, layers)


def _gradient(vectors: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """Return the gradient, by the vectors, of the log loss or the squared error of a batch.

    It is written out, since autograd takes three times as many passes over the pairs.
    """
    squares = vectors.square().sum(dim=1)
    distances = torch.addmm(squares, vectors, vectors.T, alpha=-2).add_(squares[:, None])
    distances.clamp_(min=1e-4).sqrt_().fill_diagonal_(1e9)
    shares = (distances.amin(dim=1, keepdim=True) - distances).clamp_(min=-_SPAN).exp_()
    shares /= shares.sum(dim=1, keepdim=True)
    if truth.is_floating_point():
        predicted = (shares @ truth)[:, None]
        pushes = (truth - predicted).mul_(2 * (predicted - truth[:, None])).mul_(shares)
    else:
        right = shares * (truth[:, None] == truth)
        total = right.sum(dim=1, keepdim=True)
        # The small term spares a row that has no other of its class in the batch.
        pushes = shares.mul_(total).sub_(right).div_(total + 1e-4)
    pushes /= distances
    own = (pushes.sum(dim=1) + pushes.sum(dim=0))[:, None] * vectors
    return (pushes @ vectors + pushes.T @ vectors - own) / len(vectors)
