"""A running job runs its stages in order, and their tasks on the workers.

A task writes into a fresh folder of its own, so a retry, or a task left over from a killed job,
can never touch what another wrote. It is done only once its record exists, under the fingerprint
of its function and its arguments. That is how an interrupted job resumes.
"""

import contextlib
import functools
import time
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec

from lknn import paths
from lknn.config import RunOptions
from lknn.errors import InputError
from lknn.gpu.devices import SEARCHING
from lknn.runtime import machine
from lknn.runtime.budget import Budget, parse_memory
from lknn.runtime.gpu_workers import GpuWorkers
from lknn.runtime.placement import start_workers
from lknn.runtime.progress import Progress, log
from lknn.runtime.workers import Call, Workers
from lknn.store.codec import fingerprint, from_json, save, to_json
from lknn.tasks import T, Task
from lknn.threads import using_threads
from lknn.version import VERSION

P = ParamSpec("P")


@dataclass(frozen=True)
class Hooks:
    """Hooks let a caller watch a job. `run_stage` lets a Prefect flow make each stage a task."""

    progress: Progress = field(default_factory=Progress)
    run_stage: Callable[[str, Callable[[], Any]], Any] = lambda name, stage: stage()


@dataclass
class Job:
    """A job runs tasks on its workers, and records each stage's seconds, device and notes."""

    workers: Workers
    budget: Budget
    workspace: str
    device: str
    hooks: Hooks
    stages: dict[str, float] = field(default_factory=dict)
    devices: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    _stage: str = ""

    def threads(self, gpu: bool = False) -> int:
        """Count the threads of the workers that take GPU work, or of those that take the rest."""
        return sum(self.workers.threads(gpu).values())

    @property
    def lone_task_threads(self) -> int:
        """Return how many threads a task may use if it runs alone.

        On workers that lknn started that is every core, since the rest of the machine is idle.
        """
        shared = self.workers.may_grow
        return min(self.workers.threads(gpu=True).values()) if shared else machine.cores()

    @functools.cached_property
    def gpus(self) -> GpuWorkers:
        return GpuWorkers(self.device, self.workers, self.note)

    def note(self, text: str) -> None:
        """Log a remark and keep it for the report, unless it has been made already."""
        if text not in self.notes:
            self.notes.append(text)
            log.info("%s", text)

    def ran_on(self, device: str) -> None:
        """Record the device that the current stage used."""
        self.devices[self._stage] = device

    def stage(self, name: str, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function` as the stage `name`, showing its progress and timing it."""
        self._stage, started = name, time.perf_counter()
        self.devices.setdefault(name, "cpu")
        self.hooks.progress.begin(name)
        result: T = self.hooks.run_stage(name, lambda: function(*args, **kwargs))
        seconds = time.perf_counter() - started
        self.stages[name] = round(self.stages.get(name, 0) + seconds, 3)
        self.hooks.progress.end(seconds)
        return result

    def folder(self, *identity: Any) -> str:
        """Return a location in the workspace that the same job finds again when it resumes.

        The workspace's own path is part of the fingerprint, because records hold absolute locations
        and are void once the folder has moved.
        """
        return f"{self.workspace}/{self._stage}/{fingerprint(VERSION, self.workspace, *identity)}"

    def record(self, task: Task[str, Any]) -> str:
        """Return the location of the file that holds a task's result once it is done."""
        return f"{self.folder(task.function, task.args)}.json"

    def finished(self, tasks: Sequence[Task[str, T]]) -> dict[int, T]:
        """Return, by position, the results of the tasks that an earlier run completed."""
        names, results = set(paths.children(f"{self.workspace}/{self._stage}")), {}
        for position, task in enumerate(tasks if names else ()):
            if (record := self.record(task)).rsplit("/", 1)[1] in names:
                with contextlib.suppress(ValueError):  # A record that was cut short is no record.
                    results[position] = from_json(paths.read_json(record), task.result_type)
        return results

    def run(
        self,
        tasks: Sequence[Task[str, T]],
        on_gpu: bool = False,
        affinities: Sequence[Hashable] | None = None,
    ) -> list[T]:
        """Run the unfinished tasks on the workers, giving each a folder, and return all results.

        Tasks that share an affinity need the same data loaded, and so go to the same worker.
        """
        results = self.finished(tasks)
        # A task may share its loops among its worker's threads, which keeps them all busy.
        threads = min(self.workers.threads(on_gpu).values())
        calls = {
            position: Call(
                _run_task, (task, self.record(task), threads), affinities and affinities[position]
            )
            for position, task in enumerate(tasks)
            if position not in results
        }
        results.update(zip(calls, self.dispatch(list(calls.values()), on_gpu), strict=True))
        return [results[position] for position in range(len(tasks))]

    def keep(self, value: Any) -> str:
        """Store a value that many tasks will need, and return its location."""
        task = Task(save, value)
        return self.finished([task]).get(0) or _run_task(task, self.record(task))

    def dispatch(self, calls: Sequence[Call], on_gpu: bool = False) -> list[Any]:
        """Make calls that keep no record, and which a resumed job therefore makes again."""
        self.hooks.progress.expect(len(calls))
        return self.workers.run(self._stage, calls, on_gpu, self.hooks.progress.advance)


def _run_task(task: Task[str, T], record: str, threads: int = 1) -> T:
    """Run a task in a fresh folder, and then write the record that marks it as done."""
    with using_threads(threads):
        result = task.run(f"{record.removesuffix('.json')}-{uuid.uuid4().hex[:8]}")
    paths.write_json(record, to_json(result), durable=False)
    return result


@contextlib.contextmanager
def start_job(
    options: RunOptions, workspace: str, needs: Sequence[str], hooks: Hooks
) -> Iterator[Job]:
    """Start or join the workers, check them, and yield a job that runs on them.

    `needs` lists the locations that every worker must be able to see.
    """
    memory = None if options.memory is None else parse_memory(options.memory)
    with start_workers(options, workspace, needs) as workers:
        if options.device == "cuda" and not workers.with_gpu():
            raise InputError(
                "--device cuda was given, but no Dask worker has a GPU resource. Start one with "
                "`dask worker --resources GPU=1`, or use auto or cpu."
            )
        job = Job(workers, workers.budget(memory), workspace, options.device, hooks)
        if options.device == "cuda":
            job.gpus.inspect(SEARCHING)  # A GPU that cannot be used is refused before any work.
        yield job
