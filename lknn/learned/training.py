"""Training the router with torch. See `router.py` for the network."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from lknn.errors import InputError
from lknn.learned.router import Layer, Router
from lknn.learned.schedule import Lesson, Schedule

_LEARNING_RATE = 3e-3
_WARM_UP = 0.05
_SPAN = 40.0  # scores further below the best give subnormal gradients, which are slow
_CHECKPOINT_STEPS = 2000

Checkpoint = dict[str, np.ndarray]


def pick_device(wanted: str) -> str:
    """The device that `auto`, `cpu` or `cuda` means in this process."""
    if wanted != "cpu" and torch.cuda.is_available():
        return "cuda"
    if wanted == "cuda":
        raise InputError("The device is cuda, but torch sees no GPU. Use auto or cpu.")
    return "cpu"


def train(
    lesson: Lesson,
    schedule: Schedule,
    seed: int,
    device: str = "cpu",
    threads: int = 1,
    resume: Checkpoint | None = None,
    save: Callable[[Checkpoint], None] | None = None,
) -> Router:
    """Train from the start or from `resume`, and now and then `save` a checkpoint."""
    with _thread_count(threads), torch.enable_grad():
        trainer = _Trainer(lesson, schedule, seed, device)
        first = trainer.restore(resume) if resume else 0
        for step in range(first, schedule.steps):
            if save and step > first and step % _CHECKPOINT_STEPS == 0:
                save(trainer.checkpoint(step))
            trainer.step(step)
    return trainer.router()


@contextmanager
def _thread_count(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _Network(nn.Module):
    def __init__(self, width: int, group_cells: list[int], schedule: Schedule) -> None:
        super().__init__()
        sizes = [width] + [schedule.width] * schedule.layers
        self.hidden = nn.ModuleList(itertools.starmap(_linear, itertools.pairwise(sizes)))
        self.code = _linear(width + schedule.width, schedule.code_width)
        self.gates = _linear(width + schedule.width, len(group_cells))
        self.heads = nn.ModuleList(_linear(schedule.code_width, cells) for cells in group_cells)

    def features(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = inputs
        for layer in self.hidden:
            hidden = layer(hidden).relu()
        return torch.cat([inputs, hidden.to(inputs.dtype)], dim=1)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    # Weights are drawn from the trainer's own generator, never from the process's.
    return nn.utils.skip_init(nn.Linear, inputs, outputs)


class _Trainer:
    def __init__(self, lesson: Lesson, schedule: Schedule, seed: int, device: str) -> None:
        self.lesson, self.schedule, self.seed, self.device = lesson, schedule, seed, device
        self.starts = lesson.group_starts.tolist()
        inputs, counts = lesson.inputs, np.diff(lesson.group_starts)
        groups = np.repeat(np.arange(len(counts), dtype=np.int16), counts)[lesson.labels]
        members = [np.flatnonzero((groups == g).any(axis=1)) for g in range(len(counts))]
        self.turns = np.cumsum([len(queries) for queries in members])
        self.members = [self._tensor(queries) for queries in members]
        self.inputs, self.labels = self._tensor(inputs), self._tensor(lesson.labels)
        self.groups = self._tensor(groups)
        # Far neighbours smooth the label, but the near ones are those that a search must find.
        neighbors = lesson.labels.shape[1]
        shares = 1 / (np.arange(neighbors, dtype=np.float32) + neighbors / 6)
        self.rank_shares = self._tensor(shares / shares.sum())

        self.network = _Network(inputs.shape[1], counts.tolist(), schedule)
        self._start_from_centroids(inputs, max(members, key=len))
        self.network.to(device)
        self.generator = torch.Generator(device)
        self.optimiser = torch.optim.Adam(self.network.parameters(), betas=(0.9, 0.99), fused=True)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.require(array, requirements="W")).to(self.device)

    @torch.no_grad()
    def _start_from_centroids(self, inputs: np.ndarray, queries: np.ndarray) -> None:
        """Begin as routing by the nearest centroids, which training then improves on."""
        generator = torch.Generator().manual_seed(self.seed)
        for layer in self.network.modules():
            if isinstance(layer, nn.Linear):
                layer.weight.normal_(0, layer.in_features**-0.5, generator=generator)
                layer.bias.zero_()
        centroids, biases, width = self.lesson.centroids, np.zeros(self.starts[-1]), inputs.shape[1]
        if self.lesson.cell_sizes.max() == 1:
            # These centroids are the rows themselves: copied in, they would make the network a
            # full scan in disguise. It must learn where the rows are from its queries alone.
            centroids, biases = _label_means(inputs, self.lesson.labels[:, 0], len(centroids))
        weights = np.column_stack([centroids, -0.5 * (centroids**2).sum(axis=1)])
        some = queries[:: max(1, len(queries) * len(weights) >> 21)]
        weights *= _fit_sharpness(inputs[some] @ weights.T, biases, self.lesson.labels[some])
        code = self.network.code.weight
        code[:width] *= 0.1
        code[:, :width] = torch.eye(len(code), width)
        self.network.gates.weight.zero_()
        for head, (first, last) in zip(
            self.network.heads, itertools.pairwise(self.starts), strict=True
        ):
            assert isinstance(head, nn.Linear)
            head.weight.mul_(0.1)
            head.weight[:, :width] = torch.from_numpy(weights[first:last])
            head.bias[:] = torch.from_numpy(biases[first:last])

    def step(self, step: int) -> None:
        """Train one group's head, on queries with a neighbour there, and the gates on any."""
        # Seeded afresh, so that a resumed run draws the same batches.
        rng = np.random.default_rng([self.seed, step])
        self.generator.manual_seed(int(rng.integers(1 << 62)))
        group = int(np.searchsorted(self.turns, rng.integers(self.turns[-1]), side="right"))
        steps = self.schedule.steps
        pace = min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
        self.optimiser.param_groups[0]["lr"] = _LEARNING_RATE * pace
        self.optimiser.zero_grad()
        self._learn_cells(group, self.members[group][self._draw(len(self.members[group]))])
        if len(self.members) > 1:
            self._learn_gates(self._draw(len(self.inputs)))
        self.optimiser.step()

    def _draw(self, count: int) -> torch.Tensor:
        size = (self.schedule.batch,)
        return torch.randint(count, size, generator=self.generator, device=self.device)

    def _features(self, queries: torch.Tensor) -> torch.Tensor:
        # The hidden layers tolerate bfloat16. Scores do not: they are differences of large terms.
        with torch.autocast("cuda", torch.bfloat16, enabled=self.device == "cuda"):
            return self.network.features(self.inputs[queries])

    def _learn_cells(self, group: int, queries: torch.Tensor) -> None:
        scores = self.network.heads[group](self.network.code(self._features(queries)))
        inside = self.groups[queries] == group
        cells = (self.labels[queries].long() - self.starts[group]) * inside
        targets = inside * self.rank_shares
        with torch.no_grad():
            # The gradient of binary cross-entropy, written out: autograd takes thrice the passes.
            shares = scores.clamp_min(scores.amax(dim=1, keepdim=True) - _SPAN).softmax(dim=1)
            errors = shares * targets.sum(dim=1, keepdim=True)
            errors.div_(errors + 1).scatter_add_(1, cells, -targets)
            errors.addcmul_(shares, errors.sum(dim=1, keepdim=True), value=-1)
        scores.backward(errors)

    def _learn_gates(self, queries: torch.Tensor) -> None:
        logits, groups = self.network.gates(self._features(queries)), self.groups[queries].long()
        shares = self.rank_shares.expand(groups.shape)
        targets = torch.zeros_like(logits).scatter_add_(1, groups, shares)
        nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum").backward()

    def checkpoint(self, step: int) -> Checkpoint:
        saved = {"step": np.array([step])}
        for name, weights in self.network.named_parameters():
            saved[f"{name}.value"] = _array(weights)
            for key, value in self.optimiser.state.get(weights, {}).items():
                saved[f"{name}.{key}"] = np.atleast_1d(_array(value))
        return saved

    @torch.no_grad()
    def restore(self, saved: Checkpoint) -> int:
        for name, weights in self.network.named_parameters():
            weights.copy_(self._tensor(saved[f"{name}.value"]))
            if f"{name}.step" in saved:
                state = self.optimiser.state[weights]
                for key in ("exp_avg", "exp_avg_sq", "step"):
                    state[key] = self._tensor(saved[f"{name}.{key}"])
                state["step"] = state["step"][0]
        return int(saved["step"][0])

    def router(self) -> Router:
        def layer(linear: nn.Module) -> Layer:
            assert isinstance(linear, nn.Linear)
            return Layer(_array(linear.weight).T.copy(), _array(linear.bias))

        heads = [layer(head) for head in self.network.heads]
        return Router(
            tuple(map(layer, self.network.hidden)),
            layer(self.network.code),
            layer(self.network.gates) if len(heads) > 1 else None,
            np.ascontiguousarray(np.vstack([head.weights.T for head in heads])),
            np.concatenate([head.biases for head in heads]),
            self.lesson.cell_sizes.astype(np.int32),
            self.lesson.group_starts,
        )


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().copy()


def _label_means(
    inputs: np.ndarray, labels: np.ndarray, cells: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each cell's queries, drawn towards the origin, and the log of their count."""
    counts = np.bincount(labels, minlength=cells)
    sums = np.column_stack(
        [np.bincount(labels, column / inputs[:, -1], cells) for column in inputs.T[:-1]]
    )
    return (sums / (counts + 1)[:, None]).astype(np.float32), np.log(counts + 0.5)


def _fit_sharpness(scores: np.ndarray, biases: np.ndarray, labels: np.ndarray) -> float:
    """The factor under which a softmax of centroid scores best explains a sample's labels."""
    gaps = torch.from_numpy(scores - scores.max(axis=1, keepdims=True))
    labelled = np.take_along_axis(gaps.numpy(), labels.astype(np.int64), axis=1).mean()
    offsets = torch.from_numpy(biases.astype(np.float32))

    def loss(factor: float) -> float:
        logits = (factor * gaps).clamp_min(-_SPAN) + offsets
        return float(logits.logsumexp(dim=1).mean() - factor * labelled)

    return min((2.0 ** (power / 2) for power in range(-12, 24)), key=loss)
