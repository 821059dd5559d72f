"""A running job: its stages, and their resumable parts.

A part is a function of its arguments that writes into a fresh folder of its own, so a retry, or
a task left over from a killed job, can never touch what another wrote. It is done only once its
record exists, under the fingerprint of those arguments.
"""

import contextlib
import functools
import time
import typing
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from dask.system import CPU_COUNT

from lknn import paths
from lknn.config import RunOptions
from lknn.errors import InputError
from lknn.gpu.cards import NO_CARD, Card, inspect_card, may_search, weakest
from lknn.runtime.backlog import Backlog
from lknn.runtime.budget import Budget, parse_memory
from lknn.runtime.cluster import connect
from lknn.runtime.dispatch import Dispatch, Task
from lknn.runtime.progress import Progress, log
from lknn.runtime.workers import Workers
from lknn.store.codec import fingerprint, from_json, save, to_json
from lknn.version import VERSION

T = TypeVar("T")
P = ParamSpec("P")


@dataclass(frozen=True)
class Hooks:
    """How a caller watches a job. `run_stage` lets a Prefect flow make each stage a task."""

    progress: Progress = field(default_factory=Progress)
    run_stage: Callable[[str, Callable[[], Any]], Any] = lambda name, stage: stage()


@dataclass
class Job:
    workers: Workers
    budget: Budget
    workspace: str
    device: str
    hooks: Hooks
    embedded: bool
    stages: dict[str, float] = field(default_factory=dict)
    devices: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _stage: str = ""

    def threads(self, gpu: bool = False) -> int:
        return sum(self.workers.threads(gpu).values())

    @property
    def lone_task_threads(self) -> int:
        """For a task that runs alone: on an embedded cluster the whole machine is idle."""
        return CPU_COUNT if self.embedded else min(self.workers.threads(gpu=True).values())

    @functools.cached_property
    def card(self) -> Card:
        """What every GPU worker can do. They are asked only when a stage could use them."""
        if self.device == "cpu" or not self.workers.with_gpu():
            return NO_CARD
        one_each = [Task(inspect_card, (self.device,))] * len(self.workers.with_gpu())
        card = weakest(Dispatch(self.workers, "look", one_each, gpu=True).run(lambda: None))
        if card.problem:
            self.note(f"Work stayed on CPUs, since on the GPU worker {card.problem}.")
        return card

    @property
    def searches_on_gpu(self) -> bool:
        return may_search(self.device) and self.card.searches

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            log.info("%s", text)

    def ran_on(self, device: str) -> None:
        self.devices[self._stage] = device

    def stage(self, name: str, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        self._stage, started = name, time.perf_counter()
        self.devices.setdefault(name, "cpu")
        self.hooks.progress.begin(name)
        result: T = self.hooks.run_stage(name, lambda: function(*args, **kwargs))
        seconds = time.perf_counter() - started
        self.stages[name] = round(self.stages.get(name, 0) + seconds, 3)
        self.hooks.progress.end(seconds)
        return result

    def folder(self, *identity: Any) -> str:
        """A place in the workspace that the same job finds again after an interruption.

        Records hold absolute locations, so they count only under the name that they were made in.
        """
        return f"{self.workspace}/{self._stage}/{fingerprint(VERSION, self.workspace, *identity)}"

    def run(
        self,
        function: Callable[..., T],
        parts: Sequence[tuple[Any, ...]],
        affinities: Sequence[Hashable] | None = None,
        gpu: bool = False,
        returns: Any = None,
        supply: Callable[[list[int]], Sequence[tuple[Any, ...]]] | None = None,
    ) -> list[T]:
        """Call `function(folder, *part)` on the workers, for each part that has no record yet.

        `supply` is given the positions of those parts, and returns further arguments for each:
        ones that the result does not depend on.
        """
        returns = returns or typing.get_type_hints(function)["return"]
        stems = [self.folder(function, part) for part in parts]
        names = set(paths.children(f"{self.workspace}/{self._stage}"))
        results: dict[int, T] = {}
        for position, stem in enumerate(stems):
            if f"{stem.rsplit('/', 1)[1]}.json" in names:
                with contextlib.suppress(ValueError):  # a record cut short is no record
                    results[position] = from_json(paths.read_json(f"{stem}.json"), returns)
        pending = [position for position in range(len(parts)) if position not in results]
        extras = supply(pending) if supply and pending else [()] * len(pending)
        tasks = [
            Task(
                _run_part,
                (function, stems[i], parts[i] + extra),
                affinities[i] if affinities else None,
            )
            for i, extra in zip(pending, extras, strict=True)
        ]
        results.update(zip(pending, self.dispatch(tasks, gpu), strict=True))
        return [results[position] for position in range(len(parts))]

    def keep(self, value: Any) -> str:
        """Store a value that many tasks will need, and give its location."""
        stem = self.folder(_keep, value)
        with contextlib.suppress(FileNotFoundError, ValueError):  # a record cut short is no record
            return str(paths.read_json(f"{stem}.json"))
        return _run_part(_keep, stem, (value,))

    def dispatch(self, tasks: Sequence[Task], gpu: bool = False) -> list[Any]:
        """Run tasks that keep no record."""
        self.hooks.progress.expect(len(tasks))
        return Dispatch(self.workers, self._stage, tasks, gpu).run(self.hooks.progress.advance)


def _keep(folder: str, value: Any) -> str:
    save(folder, value)
    return folder


def _run_part(function: Callable[..., T], stem: str, part: tuple[Any, ...]) -> T:
    result = function(f"{stem}-{uuid.uuid4().hex[:8]}", *part)
    paths.write_json(f"{stem}.json", to_json(result), durable=False)
    return result


@contextlib.contextmanager
def start_job(
    options: RunOptions, workspace: str, needs: Sequence[str], hooks: Hooks
) -> Iterator[Job]:
    """`needs` are locations that every worker must be able to see."""
    memory = None if options.memory is None else parse_memory(options.memory)
    with connect(options) as (client, embedded), Backlog(client, "lknn") as backlog:
        workers = Workers(client, may_grow=not embedded)
        if not embedded:
            # This has an adaptive cluster start its first worker, and keep one between stages.
            backlog.show(1)
            # A fresh name, so that a worker's own folder of the same path cannot pass for it.
            paths.write_json(token := f"{workspace}/start/{uuid.uuid4().hex}.json", None)
            workers.require([token, *needs])
        if options.device == "cuda" and not workers.with_gpu():
            raise InputError(
                "--device cuda was given, but no Dask worker has a GPU resource. Start one with "
                "`dask worker --resources GPU=1`, or use auto or cpu."
            )
        job = Job(workers, workers.budget(memory), workspace, options.device, hooks, embedded)
        if options.device == "cuda" and job.card.problem:
            raise InputError(
                f"--device cuda was given, but on the GPU worker {job.card.problem}. "
                "Mend that, or use auto or cpu."
            )
        yield job
