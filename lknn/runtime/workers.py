"""Knowing a cluster's workers."""

import time
from collections.abc import Hashable, Sequence
from typing import Any

from distributed import Client
from distributed.system import MEMORY_LIMIT

from lknn.errors import InputError, LknnError
from lknn.runtime.budget import Budget, beside_cuda
from lknn.version import VERSION

WAIT_FOR_WORKERS = 300
REFRESH_SECONDS = 1.0


class Workers:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.affinities: dict[str, Hashable] = {}  # of the data that each one loaded last
        self._seen: dict[str, Any] = {}
        self._seen_at = 0.0

    def present(self) -> dict[str, Any]:
        """Waits a while for the first: a queueing system may still be starting them."""
        deadline = time.monotonic() + WAIT_FOR_WORKERS
        while not self._seen or time.monotonic() > self._seen_at + REFRESH_SECONDS:
            self._seen = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
            self._seen_at = time.monotonic()
            if not self._seen:
                if self._seen_at > deadline:
                    raise LknnError(
                        f"The Dask scheduler has had no worker for {WAIT_FOR_WORKERS} s."
                    )
                time.sleep(0.2)
        return self._seen

    def with_gpu(self) -> dict[str, int]:
        """The threads of each worker that has a GPU."""
        everyone = self.present().items()
        return {name: w["nthreads"] for name, w in everyone if w["resources"].get("GPU", 0) >= 1}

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
