"""A dispatch hands tasks to a cluster's workers, and collects their results.

Dask runs each task, retries it, and moves it if its worker dies. The driver chooses the worker,
and holds a task back until one has a thread free, in order to do what Dask cannot:

- Keep file work off GPU workers. Dask can require a resource, but not the lack of one, and it
  lets any idle worker steal a task that only prefers certain workers.
- Send a shard's tasks to the worker that has it loaded. Dask knows nothing of that cache.
- Give a worker that joins no work until it has shown that it has this lknn and sees the files.
- After a failure, start no more tasks but wait for those that run. A task that Dask cancels keeps
  running unseen, and would write into a folder that the job has cleared.
"""

import collections
import threading
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from distributed import Future, KilledWorker

from lknn.errors import LknnError
from lknn.fence import Fence, active_fence, fenced
from lknn.runtime.backlog import Backlog
from lknn.runtime.workers import RETRIES, Call

if TYPE_CHECKING:
    from lknn.runtime.dask_workers import DaskWorkers

REFRESH_SECONDS = 1.0
_FETCH_SECONDS = 60
_NOT_FETCHED = object()
_GPU_SHARE = 1 / 64  # small, so that all of a worker's threads can share its GPU


class Dispatch:
    """A dispatch runs one batch of tasks, either on the GPU workers or on the others."""

    def __init__(self, workers: "DaskWorkers", name: str, tasks: Sequence[Call], gpu: bool) -> None:
        self.name, self.tasks = name, tasks
        self._workers, self._client, self._gpu = workers, workers.client, gpu
        self._queues = collections.defaultdict[Hashable, collections.deque[int]](collections.deque)
        for position, task in enumerate(tasks):
            self._queues[task.affinity].append(position)
        self._running: dict[Future, tuple[int, str]] = {}
        self._any_done = threading.Event()
        self._losses = collections.Counter[int]()
        self._failures: dict[int, BaseException] = {}

    def run(self, on_done: Callable[[], None]) -> list[Any]:
        """Return each task's result, or raise the error of the first task in order that failed.

        `on_done` is called each time a task ends.
        """
        with Backlog(self._client, self.name) as backlog:
            results = self._run(backlog, on_done)
        if self._failures:
            raise self._failures[min(self._failures)]
        return results

    def _run(self, backlog: Backlog, on_done: Callable[[], None]) -> list[Any]:
        results: list[Any] = [None] * len(self.tasks)
        while self._running or (self._queues and not self._failures):
            idle = self._idle_threads()
            if problems := self._workers.problems_of(idle):
                # An InputError here would throw away the work done so far.
                self._failures[-1] = LknnError(f"{problems} Run the job again to resume.")
            for worker in idle:
                if self._queues and not self._failures:
                    self._submit(self._take(worker), worker)
            if self._workers.may_grow:
                backlog.show(0 if self._failures else sum(map(len, self._queues.values())))
            # `distributed.wait` needs a current client, which would be the whole process's.
            self._any_done.wait(REFRESH_SECONDS)
            self._any_done.clear()
            for future in [future for future in self._running if future.done()]:
                if (outcome := self._outcome(future)) is not _NOT_FETCHED:
                    position, _ = self._running.pop(future)
                    results[position] = outcome
                    if isinstance(outcome, BaseException):
                        self._failures[position] = outcome
                    on_done()
            self._take_back_from_the_lost()
        return results

    def _idle_threads(self) -> list[str]:
        """List the worker of each idle thread, round robin, with the least busy workers first."""
        threads = self._gpu_threads() if self._gpu else self._workers.threads()
        busy = collections.Counter(worker for _, worker in self._running.values())
        turns = [(turn, name) for name, n in threads.items() for turn in range(busy[name], n)]
        return [name for _, name in sorted(turns)]

    def _gpu_threads(self) -> dict[str, int]:
        """Return each GPU worker's number of threads, waiting for a worker if nothing runs."""
        return self._workers.with_gpu() if self._running else self._workers.wait_for_gpu()

    def _take(self, worker: str) -> int:
        """Remove the next task for a worker from its queue, and return the task's position."""
        key = None if None in self._queues else self._affinity_for(worker)
        position = self._queues[key].popleft()
        if not self._queues[key]:
            del self._queues[key]
        return position

    def _affinity_for(self, worker: str) -> Hashable:
        """Choose the queue from which a worker takes its next task.

        Prefer the queue for the data that it has loaded, then one whose data no worker has, and
        then the longest.
        """
        queues, held = self._queues, self._workers.affinities
        if held.get(worker) not in queues:
            taken = set(held.values())
            free = (key for key in queues if key not in taken)
            held[worker] = next(free, max(queues, key=lambda key: len(queues[key])))
        return held[worker]

    def _submit(self, position: int, worker: str) -> None:
        future = self._client.submit(
            _attempt,
            self.tasks[position],
            active_fence.get(),
            key=f"{self.name}-{uuid.uuid4().hex}",
            workers=[worker],
            # When Dask moves such a task it disregards resources, and its scheduler then fails.
            allow_other_workers=not self._gpu,
            resources={"GPU": _GPU_SHARE} if self._gpu else None,
            retries=RETRIES,
        )
        future.add_done_callback(lambda _: self._any_done.set())
        self._running[future] = position, worker

    def _take_back_from_the_lost(self) -> None:
        """Queue again the tasks that are stuck on a worker that has gone.

        Dask moves a lost worker's tasks only at the moment of the loss, and only if another worker
        may have them. It holds the rest for ever, for an address that never comes back.
        """
        present = self._workers.present()
        if not (lost := [f for f, (_, worker) in self._running.items() if worker not in present]):
            return
        moved = {key for keys in self._client.processing().values() for key in keys}
        for future in lost:
            if future.key in moved or future.done():
                continue
            position, _ = self._running.pop(future)
            future.cancel()
            self._losses[position] += 1
            if self._losses[position] > RETRIES:
                self._failures[position] = self._dying()
            else:
                self._queues[self.tasks[position].affinity].appendleft(position)

    def _outcome(self, future: Future) -> Any:
        """Return a finished task's result or error, or `_NOT_FETCHED` if the result was lost."""
        try:
            return future.result(_FETCH_SECONDS)
        except KilledWorker:
            return self._dying()
        except Exception as error:
            # A worker that dies holding a result takes it along, and the task must run again.
            lost = isinstance(error, TimeoutError) and future.status != "error"
            return _NOT_FETCHED if lost else error

    def _dying(self) -> LknnError:
        return LknnError(
            f"Workers kept dying in the {self.name} stage, most likely out of memory. Raise "
            "--memory; the job then resumes from the tasks that this does not change."
        )


def _attempt(task: Call, fence: Fence | None) -> Any:
    """Run a call on a worker, under the job's fence.

    lknn's own errors are returned instead of raised, since Dask would log them and try again.
    """
    try:
        with fenced(fence):
            return task.function(*task.arguments)
    except LknnError as error:
        return error
