"""This module does the work of `learned.router.Router.route` on the GPU."""

import itertools

import numpy as np
import torch

from lknn.gpu.section import Vectors
from lknn.gpu.streams import DEVICE, finish, upload
from lknn.kernels.dense import Layer
from lknn.kernels.routing import POINT_LEVELS
from lknn.learned.router import Router
from lknn.preprocessing.projection import CLAMP, Projection

# Thresholds are calibrated under the CPU's quick exponential, which is good to 0.2%.
_ALLOWANCE = 0.003


class GpuRouter:
    """This is a copy of a router and its projection on the GPU. `source` is the original."""

    def __init__(self, router: Router, projection: Projection) -> None:
        self.source, self._scale = router, projection.scale
        self._origin = upload(projection.origin)
        self._axes = None if projection.axes is None else upload(projection.axes)
        self._hidden = list(map(_Layer, router.hidden))
        self._code = router.code and _Layer(router.code)
        self._gates = router.gates and _Layer(router.gates)
        self._spans = list(itertools.starmap(slice, itertools.pairwise(router.group_starts)))
        self._heads = [
            _Layer(Layer(router.cell_weights[cells].T, router.cell_biases[cells]))
            for cells in self._spans
        ]
        self._sizes = upload(router.cell_sizes.astype(np.int64))
        self._handicaps = upload(router.handicaps)
        self._group_rows = upload(router.group_rows.astype(np.int64))
        finish()

    def route(
        self, queries: Vectors, thresholds: torch.Tensor, at_least: int, cells: range
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Route the queries to the groups that hold any of `cells`.

        Returns the query id and the cell of each visit, sorted by query id, and a mask of the
        queries whose home group has fewer than `at_least` rows. Every other query visits that many.
        """
        codes, gates = self._encode(queries)
        homes, thresholds = gates.argmax(dim=1), thresholds - _ALLOWANCE
        short = self._group_rows[homes] < at_least
        query_ids, visited = [homes[:0]], [homes[:0]]
        for group, (own, head) in enumerate(zip(self._spans, self._heads, strict=True)):
            if own.start >= cells.stop or own.stop <= cells.start:
                continue
            which = torch.nonzero((homes == group) | (gates[:, group] >= thresholds))[:, 0]
            at_home, logits = homes[which] == group, head(codes[which]).log_softmax(dim=1)
            best = logits.argmax(dim=1, keepdim=True)
            limits = (thresholds - gates[:, group])[which, None]
            chosen = logits.sub_(self._handicaps[own]) >= limits
            chosen.scatter_(1, best, chosen.gather(1, best) | at_home[:, None])
            turns, picks = torch.nonzero(chosen, as_tuple=True)
            covered = torch.zeros_like(which).index_add_(0, turns, self._sizes[own][picks])
            if len(few := torch.nonzero(at_home & (covered < at_least) & ~short[which])[:, 0]):
                chosen[few] |= _best_cells(logits[few], self._sizes[own], at_least)
                turns, picks = torch.nonzero(chosen, as_tuple=True)
            query_ids.append(which[turns])
            visited.append(picks + int(own.start))
        ordered, order = torch.cat(query_ids).sort()
        return ordered, torch.cat(visited)[order], short

    def _encode(self, queries: Vectors) -> tuple[torch.Tensor, torch.Tensor]:
        """Project the queries, and return each one's code and the logarithms of its gates."""
        points = queries.points().sub_(self._origin).mul_(self._scale).clamp_(-CLAMP, CLAMP).float()
        points = points if self._axes is None else points @ self._axes
        shrink = (2 / (1 + points.square().mean(dim=1, keepdim=True))).sqrt()
        hidden = inputs = torch.cat([points * shrink, shrink], dim=1)
        if not self._code:
            if columns := self.source.rounded_columns:
                leading = inputs[:, :columns]
                steps = leading.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30) / POINT_LEVELS
                leading.div_(steps).round_().mul_(steps)
            return inputs, torch.zeros((len(points), 1), device=DEVICE)
        for layer in self._hidden:
            hidden = layer(hidden).relu_()
        features = torch.cat([inputs, hidden], dim=1)
        if not self._gates:
            return self._code(features), torch.zeros((len(points), 1), device=DEVICE)
        return self._code(features), torch.nn.functional.logsigmoid(self._gates(features))


def _best_cells(logits: torch.Tensor, sizes: torch.Tensor, at_least: int) -> torch.Tensor:
    """Mark each query's best cells, as many as it takes to hold `at_least` rows.

    Those that nearly tie with the last are marked too, since the CPU's router, which sends a query
    to its shards, may have ranked them higher.
    """
    ranked, order = logits.sort(dim=1, descending=True)
    last = (sizes[order].cumsum(dim=1) < at_least).sum(dim=1, keepdim=True)
    return logits >= ranked.gather(1, last) - _ALLOWANCE


class _Layer:
    def __init__(self, layer: Layer) -> None:
        self._weights, self._biases = map(upload, layer)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.addmm(self._biases, inputs, self._weights)
