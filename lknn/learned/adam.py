"""This is the optimiser that both of lknn's networks are trained with."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.optim.adam import adam


class Moments(NamedTuple):
    """This is what Adam keeps for one array of weights."""

    mean: torch.Tensor
    square: torch.Tensor
    step: torch.Tensor


class Adam:
    """This wraps torch's functional Adam. Its `rate` is a tensor, to be overwritten in place.

    torch's own class imports the whole of its compiler, which can take longer than a training.
    """

    def __init__(self, parameters: Iterable[torch.Tensor], device: str, decay: float = 0) -> None:
        self.rate, self._decay = torch.zeros((), device=device), decay
        self.moments = {
            weights: Moments(*map(torch.zeros_like, (weights, weights, self.rate)))
            for weights in parameters
        }

    @torch.no_grad()
    def step(self) -> None:
        """Move the weights that have a gradient, and then clear it."""
        gradients = {w: w.grad for w in self.moments if w.grad is not None}
        means, squares, steps = map(list, zip(*(self.moments[w] for w in gradients), strict=True))
        adam(
            *(list(gradients), list(gradients.values()), means, squares, [], steps),
            fused=True,
            capturable=self.rate.is_cuda,
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=self.rate,
            weight_decay=self._decay,
            eps=1e-8,
            maximize=False,
        )
        for weights in gradients:
            weights.grad = None
