"""This module trains the router with torch. See `router.py` for the network."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import nn

from lknn.errors import LknnError
from lknn.kernels.dense import Layer
from lknn.learned.adam import Adam
from lknn.learned.linear import rank_shares
from lknn.learned.router import Router, network_inputs
from lknn.learned.schedule import Schedule, TrainingSet, paces

_LEARNING_RATE = 3e-3
_SPAN = 40.0  # scores further below the best give subnormal gradients, which are slow
_CHECKPOINT_STEPS = 2000
_MOST_JOINED = 4  # batches that a GPU takes as one
_FEWEST_UPDATES = 1000

Checkpoint = dict[str, np.ndarray]


def train(
    examples: TrainingSet,
    schedule: Schedule,
    seed: int,
    device: str = "cpu",
    threads: int = 1,
    resume: Checkpoint | None = None,
    save: Callable[[Checkpoint], None] | None = None,
    goes_on: Callable[[Router, int], bool] | None = None,
) -> Router:
    """Train from the start or from `resume`, and now and then `save` a checkpoint.

    At each of the schedule's stops, `goes_on` is given the network and the steps that it has had.
    """
    # A CUDA graph must be recorded from a stream of its own, and no search uses this priority.
    stream = (
        torch.cuda.stream(torch.cuda.Stream(priority=-1)) if device == "cuda" else nullcontext()
    )
    with training_on(threads), stream:
        trainer = _Trainer(examples, schedule, seed, device)
        first = trainer.restore(resume) if resume else 0
        edges = {*range(0, schedule.steps, _CHECKPOINT_STEPS), *schedule.stops, schedule.steps}
        for start, stop in itertools.pairwise(sorted(edge for edge in edges if edge >= first)):
            if goes_on and start in schedule.stops and not goes_on(trainer.router(), start):
                break
            if save and start > first:
                save(trainer.checkpoint(start))
            trainer.run(start, stop)
        return trainer.router()


@contextmanager
def training_on(threads: int) -> Iterator[None]:
    """Set torch up for one training, and explain a GPU that runs out of memory."""
    threads_before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        # Autograd's own thread for a GPU would start without a CUDA context, and warn of that.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            yield
    except torch.OutOfMemoryError:
        raise LknnError(
            "The GPU has too little free memory to train on. Free some, or use --device cpu; "
            "the job then resumes."
        ) from None
    finally:
        torch.set_num_threads(threads_before)


def rehearse(device: str = "cuda") -> None:
    """Train a tiny router for a few steps of every kind, which raises if the device cannot."""
    inputs = network_inputs(np.eye(4, dtype=np.float32))
    start = Router((), None, None, inputs, np.zeros(4), np.full(4, 2), np.array([0, 4]))
    examples = TrainingSet(inputs, np.arange(4)[:, None], start, np.array([0, 2, 4]))
    router = train(examples, Schedule(layers=1, width=8, code_width=8, steps=12), 0, device)
    np.asarray_chkfinite(router.cell_weights)


class _Network(nn.Module):
    """This is the trainable form of a `Router`, with one head for each group of cells."""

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
        return torch.cat([inputs, hidden.to(inputs.dtype)], dim=-1)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    # Weights are drawn from the trainer's own generator, never from the process's.
    return nn.utils.skip_init(nn.Linear, inputs, outputs)


class _Trainer:
    """A trainer holds the training set, the network and the optimiser on one device.

    Each step reads its queries from `batch` and its learning rate from the optimiser. They are
    overwritten in place, so that a CUDA graph can replay the step.
    """

    def __init__(self, examples: TrainingSet, schedule: Schedule, seed: int, device: str) -> None:
        self.examples, self.schedule, self.seed, self.device = examples, schedule, seed, device
        self.starts, counts = examples.group_starts.tolist(), np.diff(examples.group_starts)
        self.inputs, self.labels = self._tensor(examples.inputs), self._tensor(examples.labels)
        group_of = self._tensor(np.repeat(np.arange(len(counts), dtype=np.int16), counts))
        self.groups = group_of[self.labels]
        members = [torch.nonzero((self.groups == g).any(dim=1))[:, 0] for g in range(len(counts))]
        self.members = torch.cat(members)  # for each group, the queries with a neighbour there
        self.member_starts = np.cumsum([0, *map(len, members)])
        self.rank_shares = self._tensor(rank_shares(examples.labels.shape[1]))

        self.network = _Network(examples.inputs.shape[1], counts.tolist(), schedule)
        self._initialise(max(members, key=len))
        self.network.to(device)
        self.optimiser, on_gpu = Adam(self.network.parameters(), device), device == "cuda"
        # A small batch leaves a GPU idle, but a short schedule needs all of its updates.
        self.joined = min(max(schedule.steps // _FEWEST_UPDATES, 1), _MOST_JOINED) if on_gpu else 1
        self.batch = self.members.new_zeros((min(len(counts), 2), self.joined * schedule.batch))
        self.graphs: dict[int, torch.cuda.CUDAGraph | None] = {}

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.require(array, requirements="W")).to(self.device)

    @torch.no_grad()
    def _initialise(self, queries: torch.Tensor) -> None:
        """Initialise the network to route as the linear router does."""
        generator = torch.Generator().manual_seed(self.seed)
        for layer in self.network.modules():
            if isinstance(layer, nn.Linear):
                layer.weight.normal_(0, layer.in_features**-0.5, generator=generator)
                layer.bias.zero_()
        inputs, width = self.examples.inputs, self.examples.inputs.shape[1]
        weights, biases = self.examples.start.cell_weights, self.examples.start.cell_biases
        if self.examples.start.cell_sizes.max() == 1:
            # These centroids are the rows themselves: copied in, they would make the network a
            # full scan in disguise. It must learn where the rows are from its queries alone.
            centroids, biases = _label_means(inputs, self.examples.labels[:, 0], len(weights))
            weights = np.column_stack([centroids, -0.5 * (centroids**2).sum(axis=1)])
            some = queries[:: max(1, len(queries) * len(weights) >> 21)]
            scores = self.inputs[some] @ self._tensor(weights).T
            weights *= _fit_sharpness(scores, self._tensor(biases).float(), self.labels[some])
        code = self.network.code.weight
        code[:width] *= 0.1
        code[:, :width] = torch.eye(len(code), width)
        self.network.gates.weight.zero_()
        spans = itertools.pairwise(self.starts)
        for head, (first, last) in zip(self.network.heads, spans, strict=True):
            assert isinstance(head, nn.Linear)
            head.weight.mul_(0.1)
            head.weight[:, :width] = torch.from_numpy(weights[first:last])
            head.bias[:] = torch.from_numpy(biases[first:last])

    def run(self, start: int, stop: int) -> None:
        """Take steps `start` to `stop`, each on a group drawn in proportion to its queries."""
        # The generator is seeded afresh, so that a resumed run draws the same batches.
        rng, steps = np.random.default_rng([self.seed, start]), np.arange(start, stop, self.joined)
        starts, shape = self.member_starts, (len(steps), self.batch.shape[1])
        groups = np.searchsorted(starts, rng.integers(starts[-1], size=len(steps)), "right")
        picks = rng.integers(starts[groups - 1, None], starts[groups, None], shape)
        anyone = rng.integers(len(self.inputs), size=shape)
        batches = torch.stack([self.members[self._tensor(picks)], self._tensor(anyone)], dim=1)
        shares = paces(steps, [0, *self.schedule.stops, self.schedule.steps])
        rates = self._tensor((_LEARNING_RATE * self.joined**0.5 * shares).astype(np.float32))
        for group, batch, rate in zip(groups - 1, batches, rates, strict=True):
            self.batch.copy_(batch[: len(self.batch)])
            self.optimiser.rate.copy_(rate)
            (self._replay if self.device == "cuda" else self._update)(int(group))

    def _replay(self, group: int) -> None:
        """Run `_update` as a CUDA graph, which is recorded at the group's second step.

        Launching a step's hundred small kernels takes far longer than running them.
        """
        if group not in self.graphs:
            self.graphs[group] = None
            self._update(group)  # Libraries set themselves up here, which a recording forbids.
            return
        if (graph := self.graphs[group]) is None:
            others = filter(None, self.graphs.values())
            pool = next((other.pool() for other in others), None)
            graph = self.graphs[group] = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                self._update(group)
            finally:
                graph.capture_end()
        graph.replay()

    def _update(self, group: int) -> None:
        """Train one group's head, on queries with a neighbour there, and the gates on any."""
        # The hidden layers tolerate bfloat16. Scores do not: they are differences of large terms.
        with torch.autocast("cuda", torch.bfloat16, self.device == "cuda", cache_enabled=False):
            features = self.network.features(self.inputs[self.batch]).unbind()
        outputs = [self.network.heads[group](self.network.code(features[0]))]
        errors = [self._cell_errors(outputs[0].detach(), group, self.batch[0])]
        if len(features) > 1:
            outputs.append(self.network.gates(features[1]))
            errors.append(self._gate_errors(outputs[1].detach(), self.batch[1]))
        torch.autograd.backward(outputs, errors)
        self.optimiser.step()

    def _cell_errors(self, scores: torch.Tensor, group: int, queries: torch.Tensor) -> torch.Tensor:
        """Return the gradient of binary cross-entropy with respect to the cells' scores.

        It is written out, since autograd takes three times as many passes.
        """
        inside = self.groups[queries] == group
        cells = (self.labels[queries].long() - self.starts[group]) * inside
        targets = inside * self.rank_shares
        if self.device == "cpu":
            scores = scores.clamp_min(scores.amax(dim=1, keepdim=True) - _SPAN)
        shares = scores.softmax(dim=1)
        errors = shares * targets.sum(dim=1, keepdim=True)
        errors.div_(errors + 1).scatter_add_(1, cells, -targets)
        return errors.addcmul_(shares, errors.sum(dim=1, keepdim=True), value=-1)

    def _gate_errors(self, logits: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
        """Return the gradient of binary cross-entropy with respect to the gates' logits."""
        groups = self.groups[queries].long()
        return logits.sigmoid().scatter_add_(1, groups, -self.rank_shares.expand(groups.shape))

    def checkpoint(self, step: int) -> Checkpoint:
        """Copy out the weights and the optimiser's state as they are before `step`."""
        saved = {"step": np.array([step])}
        for name, weights in self.network.named_parameters():
            saved[f"{name}.value"] = as_array(weights)
            for key, value in self.optimiser.moments[weights]._asdict().items():
                saved[f"{name}.{key}"] = np.atleast_1d(as_array(value))
        return saved

    @torch.no_grad()
    def restore(self, saved: Checkpoint) -> int:
        """Load a checkpoint, and return the step from which to go on."""
        for name, weights in self.network.named_parameters():
            weights.copy_(self._tensor(saved[f"{name}.value"]))
            for key, value in self.optimiser.moments[weights]._asdict().items():
                value.copy_(self._tensor(saved[f"{name}.{key}"]).view_as(value))
        return int(saved["step"][0])

    def router(self) -> Router:
        """Copy the network out as a `Router`."""

        def layer(linear: nn.Module) -> Layer:
            assert isinstance(linear, nn.Linear)
            return Layer(as_array(linear.weight).T.copy(), as_array(linear.bias))

        heads = [layer(head) for head in self.network.heads]
        return Router(
            tuple(map(layer, self.network.hidden)),
            layer(self.network.code),
            layer(self.network.gates) if len(heads) > 1 else None,
            np.ascontiguousarray(np.vstack([head.weights.T for head in heads])),
            np.concatenate([head.biases for head in heads]),
            self.examples.start.cell_sizes.astype(np.int32),
            self.examples.group_starts,
        )


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().copy()


def _label_means(
    inputs: np.ndarray, labels: np.ndarray, cells: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of each cell's queries, shrunk towards zero, and the log of their count."""
    counts = np.bincount(labels, minlength=cells)
    sums = np.column_stack(
        [np.bincount(labels, column / inputs[:, -1], cells) for column in inputs.T[:-1]]
    )
    return (sums / (counts + 1)[:, None]).astype(np.float32), np.log(counts + 0.5)


def _fit_sharpness(scores: torch.Tensor, biases: torch.Tensor, labels: torch.Tensor) -> float:
    """Find the factor under which a softmax of centroid scores best explains a sample's labels."""
    gaps = scores - scores.amax(dim=1, keepdim=True)
    labelled = gaps.gather(1, labels.long()).mean()

    def loss(factor: float) -> float:
        logits = (factor * gaps).clamp_min(-_SPAN) + biases
        return float(logits.logsumexp(dim=1).mean() - factor * labelled)

    return min((2.0 ** (power / 2) for power in range(-12, 24)), key=loss)
