"""By default a job's one worker is a set of this process's threads.

They share one copy of the index, and need no Dask, which takes longer to import and start than a
small job takes to run.
"""

import collections
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from lknn.errors import LknnError
from lknn.fence import active_fence, fenced
from lknn.runtime.workers import RETRIES, Call, Worker, Workers


class LocalThreads(Workers):
    """This runs calls on threads that last for one batch of them."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def present(self) -> dict[str, Worker]:
        return {"local": self._worker}

    def run(
        self, name: str, calls: Sequence[Call], gpu: bool, on_done: Callable[[], None]
    ) -> list[Any]:
        waiting, fence = collections.deque(enumerate(calls)), active_fence.get()
        ended = queue.SimpleQueue[tuple[int, Any]]()
        outcomes: dict[int, Any] = {}
        failures: dict[int, BaseException] = {}

        def attempt(position: int, call: Call) -> None:
            with fenced(fence):
                ended.put((position, _outcome(call)))

        running = 0
        while running or (waiting and not failures):
            if waiting and not failures and running < self._worker.threads:
                # A daemon thread lets Ctrl-C end the process without waiting for a long task.
                threading.Thread(target=attempt, args=waiting.popleft(), daemon=True).start()
                running += 1
                continue
            position, outcome = ended.get()
            (failures if isinstance(outcome, BaseException) else outcomes)[position] = outcome
            running -= 1
            on_done()
        if failures:
            raise failures[min(failures)]
        return [outcomes[position] for position in range(len(calls))]


def _outcome(call: Call, retries: int = RETRIES) -> Any:
    """Return a call's result or its error. Any error but lknn's own may pass, so it is retried."""
    try:
        return call.function(*call.arguments)
    except BaseException as error:
        if not retries or isinstance(error, LknnError) or not isinstance(error, Exception):
            return error
    return _outcome(call, retries - 1)
