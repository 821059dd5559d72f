"""Telling someone how far a job is."""

import logging

log = logging.getLogger("lknn")


class Progress:
    """Plain lines on the `lknn` logger. The command line draws bars instead, on a terminal."""

    def __init__(self) -> None:
        self.stage, self.done, self.total = "", 0, 0

    def begin(self, stage: str) -> None:
        self.stage, self.done, self.total = stage, 0, 0

    def expect(self, parts: int) -> None:
        self.total += parts

    def advance(self) -> None:
        self.done += 1
        tenths = 10 * self.done // self.total
        if self.total >= 20 and 10 * (self.done - 1) // self.total < tenths < 10:
            log.info("%s: %d of %d parts", self.stage, self.done, self.total)

    def end(self, seconds: float) -> None:
        log.info("%s: done in %.1f s", self.stage, seconds)
