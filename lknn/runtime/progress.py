"""This module tells the user how far a job has got."""

import logging

log = logging.getLogger("lknn")


class Progress:
    """Progress goes to the `lknn` logger as plain lines. A subclass draws bars on a terminal."""

    def __init__(self) -> None:
        self.stage, self.done, self.total = "", 0, 0

    def begin(self, stage: str) -> None:
        self.stage, self.done, self.total = stage, 0, 0

    def expect(self, tasks: int) -> None:
        """Add to the number of tasks that the current stage will run."""
        self.total += tasks

    def advance(self) -> None:
        """Count one finished task, and log each tenth of a stage that has many."""
        self.done += 1
        tenths = 10 * self.done // self.total
        if self.total >= 20 and 10 * (self.done - 1) // self.total < tenths < 10:
            log.info("%s: %d of %d tasks", self.stage, self.done, self.total)

    def end(self, seconds: float) -> None:
        log.info("%s: done in %.1f s", self.stage, seconds)
