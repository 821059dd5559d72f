"""Knowing a cluster's workers, and handing them tasks."""

import collections
import contextlib
import time
import uuid
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import distributed
from distributed import Client, Future, KilledWorker
from distributed.system import MEMORY_LIMIT

from lknn.errors import InputError, LknnError
from lknn.runtime.budget import Budget, beside_cuda
from lknn.version import VERSION

_WAIT_FOR_WORKERS = 300
_REFRESH_SECONDS = 1.0
_RETRIES = 2
_GPU_SHARE = 1 / 64  # a worker's threads share its card


@dataclass(frozen=True)
class Task:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    affinity: Hashable = None  # tasks that need the same data loaded share one


class Workers:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._affinities: dict[str, Hashable] = {}
        self._seen: dict[str, Any] = {}
        self._seen_at = 0.0

    def present(self) -> dict[str, Any]:
        """Waits a while for the first: a queueing system may still be starting them."""
        deadline = time.monotonic() + _WAIT_FOR_WORKERS
        while not self._seen or time.monotonic() > self._seen_at + _REFRESH_SECONDS:
            self._seen = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
            self._seen_at = time.monotonic()
            if not self._seen:
                if self._seen_at > deadline:
                    raise LknnError(
                        f"The Dask scheduler has had no worker for {_WAIT_FOR_WORKERS} s."
                    )
                time.sleep(0.2)
        return self._seen

    def with_gpu(self) -> list[str]:
        return [name for name, w in self.present().items() if w["resources"].get("GPU", 0) >= 1]

    def threads(self, gpu: bool = False) -> dict[str, int]:
        """The workers for a kind of work. The other kind does it only if there are none."""
        with_gpu = self.with_gpu()
        everyone = {name: worker["nthreads"] for name, worker in self.present().items()}
        return {name: n for name, n in everyone.items() if (name in with_gpu) == gpu} or everyone

    def budget(self, memory: int | None) -> Budget:
        """That of the worker with the least memory for each thread."""
        budgets, with_gpu = [], self.with_gpu()
        for name, worker in self.present().items():
            limit = worker["memory_limit"] or MEMORY_LIMIT
            limit = beside_cuda(limit) if name in with_gpu else limit
            budgets.append(Budget(memory or limit, worker["nthreads"]))
        return min(budgets, key=lambda budget: budget.task)

    def check(self, locations: Sequence[str]) -> None:
        """Name any worker that has another lknn, or cannot see what the driver sees."""
        self.present()

        def look(wanted: Sequence[str]) -> str | None:
            # Defined here so that it travels whole, to a worker that may have no lknn.
            try:
                import lknn.paths
                import lknn.version
            except ImportError:
                return "has no lknn installed"
            if expected != lknn.version.VERSION:
                return f"has lknn {lknn.version.VERSION}, and this job {expected}"
            unseen = [location for location in wanted if not lknn.paths.exists(location)]
            return f"cannot see {unseen[0]}" if unseen else None

        expected = VERSION
        futures = {
            name: self.client.submit(
                look, locations, workers=[name], allow_other_workers=True, pure=False
            )
            for name in self.present()
        }
        answers = {name: future.exception() or future.result() for name, future in futures.items()}
        if problems := [f"Worker {name} {answer}." for name, answer in answers.items() if answer]:
            remedy = "Every worker needs this lknn, and the same shared folder or S3 credentials."
            raise InputError("\n".join([*problems[:5], remedy]))

    def run(
        self, name: str, tasks: Sequence[Task], on_done: Callable[[], None], gpu: bool = False
    ) -> list[Any]:
        """Give each free thread a task, one whose data its worker holds if there is any.

        After a failure the running tasks are left to end, so that none outlives the job.
        """
        queues: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
        for position, task in enumerate(tasks):
            queues[task.affinity].append(position)
        running: dict[Future, tuple[int, str]] = {}
        results: list[Any] = [None] * len(tasks)
        failures: dict[int, BaseException] = {}
        gpu_seen = time.monotonic()
        while running or (queues and not failures):
            if gpu and self.with_gpu():
                gpu_seen = time.monotonic()
            elif gpu and time.monotonic() > gpu_seen + _WAIT_FOR_WORKERS:
                # Dask would wait for ever on a resource that no worker has.
                self.client.cancel(list(running))
                raise LknnError("The GPU worker is gone. Run the same command again to resume.")
            busy = collections.Counter(worker for _, worker in running.values())
            for worker, threads in self.threads(gpu).items():
                while queues and not failures and busy[worker] < threads:
                    position, busy[worker] = self._take(queues, worker), busy[worker] + 1
                    running[self._submit(name, tasks[position], worker, gpu)] = position, worker
            with contextlib.suppress(TimeoutError), self.client.as_current():
                distributed.wait(list(running), _REFRESH_SECONDS, "FIRST_COMPLETED")
            for future in [future for future in running if future.done()]:
                position, _ = running.pop(future)
                results[position] = _outcome(name, future)
                if isinstance(results[position], BaseException):
                    failures[position] = results[position]
                on_done()
        if failures:
            raise failures[min(failures)]
        return results

    def _take(self, queues: dict[Hashable, collections.deque[int]], worker: str) -> int:
        affinity = self._affinities.get(worker)
        if affinity not in queues:
            taken = set(self._affinities.values())
            free = (key for key in queues if key not in taken)
            affinity = next(free, max(queues, key=lambda key: len(queues[key])))
            self._affinities[worker] = affinity
        position = queues[affinity].popleft()
        if not queues[affinity]:
            del queues[affinity]
        return position

    def _submit(self, name: str, task: Task, worker: str, gpu: bool) -> Future:
        return self.client.submit(
            _attempt,
            task,
            key=f"{name}-{uuid.uuid4().hex}",
            workers=[worker],
            allow_other_workers=True,
            resources={"GPU": _GPU_SHARE} if gpu and worker in self.with_gpu() else None,
            retries=_RETRIES,
        )


def _attempt(task: Task) -> Any:
    """lknn's own errors are returned, not raised: Dask would log them and try again."""
    try:
        return task.function(*task.arguments)
    except LknnError as error:
        return error


def _outcome(name: str, future: Future) -> Any:
    try:
        return future.result()
    except KilledWorker:
        return LknnError(
            f"Workers kept dying in the {name} stage, most likely out of memory. Raise --memory; "
            "the job then resumes from the parts that this does not change."
        )
    except Exception as error:
        return error
