"""This module tracks a cluster's workers, and checks that they can run a job."""

import contextlib
import math
import time
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from distributed import Client, Future
from distributed.system import MEMORY_LIMIT

from lknn import paths
from lknn.errors import InputError, LknnError
from lknn.runtime.budget import Budget, beside_cuda
from lknn.runtime.progress import log
from lknn.version import VERSION

WAIT_FOR_WORKERS = 300
REFRESH_SECONDS = 1.0


class Workers:
    """This is the driver's view of a cluster's workers, refreshed as they come and go.

    `may_grow` is true for any cluster that lknn did not start, since Dask does not tell whether a
    cluster is adaptive.
    """

    def __init__(self, client: Client, may_grow: bool = False) -> None:
        self.client, self.may_grow = client, may_grow
        self.affinities: dict[str, Hashable] = {}  # the data that each worker loaded last
        self._needs: Sequence[str] = ()
        self._inspected = set[str]()
        self._seen: dict[str, Any] = {}
        self._seen_at = -math.inf

    def present(self) -> dict[str, Any]:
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
        self._seen = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        self._seen_at = time.monotonic()
        return bool(self._seen)

    def with_gpu(self) -> dict[str, int]:
        """Return the number of threads of each worker that has a GPU."""
        everyone = self.present().items()
        return {name: w["nthreads"] for name, w in everyone if w["resources"].get("GPU", 0) >= 1}

    def threads(self, gpu: bool = False) -> dict[str, int]:
        """Return the number of threads of each worker that has a GPU, or of each that has none.

        If there is no worker of the wanted kind, every worker is included.
        """
        with_gpu = self.with_gpu()
        everyone = {name: worker["nthreads"] for name, worker in self.present().items()}
        return {name: n for name, n in everyone.items() if (name in with_gpu) == gpu} or everyone

    def budget(self, memory: int | None) -> Budget:
        """Return the budget of the worker with the least memory for each thread.

        `memory`, if it is given, replaces every worker's own limit.
        """
        budgets, with_gpu = [], self.with_gpu()
        for name, worker in self.present().items():
            limit = worker["memory_limit"] or MEMORY_LIMIT
            limit = beside_cuda(limit) if name in with_gpu else limit
            budgets.append(Budget(memory or limit, worker["nthreads"]))
        return min(budgets, key=lambda budget: budget.task)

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
