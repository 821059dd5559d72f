"""This module tracks a Dask cluster's workers, and checks that they can run a job."""

import contextlib
import math
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from distributed import Client, Future

from lknn import paths
from lknn.errors import InputError, LknnError
from lknn.runtime import machine
from lknn.runtime.dispatch import REFRESH_SECONDS, Dispatch
from lknn.runtime.progress import log
from lknn.runtime.workers import Call, Worker, Workers
from lknn.version import VERSION

WAIT_FOR_WORKERS = 300


class DaskWorkers(Workers):
    """This is the driver's view of a cluster's workers, refreshed as they come and go."""

    def __init__(self, client: Client, may_grow: bool = False) -> None:
        self.client, self.may_grow = client, may_grow
        self.affinities: dict[str, Hashable] = {}  # the data that each worker loaded last
        self._needs: Sequence[str] = ()
        self._inspected = set[str]()
        self._seen: dict[str, Worker] = {}
        self._seen_at = -math.inf

    def present(self) -> dict[str, Worker]:
        """Describe the workers. If there are none, wait: a queueing system may be starting them."""
        if time.monotonic() > self._seen_at + REFRESH_SECONDS and not self._refresh():
            log.info("Waiting for a Dask worker.")
            deadline = time.monotonic() + WAIT_FOR_WORKERS
            while not self._refresh():
                if time.monotonic() > deadline and not self._are_on_their_way():
                    raise LknnError(
                        f"The Dask scheduler has had no worker for {WAIT_FOR_WORKERS} s."
                    )
                time.sleep(0.2)
        return self._seen

    def _are_on_their_way(self) -> bool:
        """Return whether the caller's cluster has requested workers, say from a batch queue."""
        return self.may_grow and bool(getattr(self.client.cluster, "requested", None))

    def _refresh(self) -> bool:
        listed = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        self._seen = {name: _described(worker) for name, worker in listed.items()}
        self._seen_at = time.monotonic()
        return bool(self._seen)

    def run(
        self, name: str, calls: Sequence[Call], gpu: bool, on_done: Callable[[], None]
    ) -> list[Any]:
        return Dispatch(self, name, calls, gpu).run(on_done)

    def wait_for_gpu(self) -> dict[str, int]:
        """Return each GPU worker's number of threads, once there is such a worker."""
        deadline = time.monotonic() + WAIT_FOR_WORKERS
        while not (threads := self.with_gpu()):
            if time.monotonic() > deadline:
                raise LknnError("The GPU worker is gone. Run the same command again to resume.")
            time.sleep(REFRESH_SECONDS)
        return threads

    def require(self, locations: Sequence[str]) -> None:
        """Require every worker, now and later, to have this lknn and to see these locations."""
        self._needs = locations
        if problems := self.problems_of(self.present()):
            raise InputError(problems)

    def problems_of(self, names: Iterable[str]) -> str:
        """Check any of these workers that are new, and describe what they lack, or return ""."""
        if not self._needs or not (newcomers := set(names) - self._inspected):
            return ""
        self._inspected |= newcomers

        def look(wanted: Sequence[str]) -> str | None:
            # A nested function is pickled by value, so it runs on a worker that has no lknn.
            try:
                import lknn.paths
                import lknn.version
            except ImportError:
                return "has no lknn installed"
            if expected != lknn.version.VERSION:
                return f"has lknn {lknn.version.VERSION}, and this job {expected}"
            unseen = [location for location in wanted if not lknn.paths.exists(location)]
            return f"cannot see {unseen[0]}" if unseen else None

        expected, visible = VERSION, list(filter(paths.exists, self._needs))
        futures = {
            name: self.client.submit(
                look, visible, workers=[name], allow_other_workers=True, pure=False
            )
            for name in sorted(newcomers)
        }
        answers = {name: self._answer(name, future) for name, future in futures.items()}
        problems = [f"Worker {name} {answer}." for name, answer in answers.items() if answer]
        remedy = "Every worker needs this lknn, and the same shared folder or S3 credentials."
        return "\n".join([*problems[:5], remedy]) if problems else ""

    def _answer(self, name: str, future: Future) -> Any:
        """Wait for the result or the error of a worker's check, or return None if it has gone."""
        while name in self.present():
            with contextlib.suppress(TimeoutError):
                return future.exception(REFRESH_SECONDS) or future.result(REFRESH_SECONDS)
        return None


def _described(worker: dict[str, Any]) -> Worker:
    has_gpu = worker["resources"].get("GPU", 0) >= 1
    return Worker(worker["nthreads"], worker["memory_limit"] or machine.memory(), has_gpu)
