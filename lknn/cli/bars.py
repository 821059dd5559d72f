"""Progress is shown on stderr, as bars on a terminal and as plain lines in a log."""

import contextlib
import logging
from collections.abc import Iterator

from rich import progress as rich
from rich.console import Console

from lknn.runtime.progress import Progress, log


class _Bars(Progress):
    """This draws one bar for each stage."""

    def __init__(self, display: rich.Progress) -> None:
        super().__init__()
        self._display = display
        self._bars: dict[str, rich.TaskID] = {}

    def begin(self, stage: str) -> None:
        super().begin(stage)
        if stage not in self._bars:
            self._bars[stage] = self._display.add_task(stage, total=None)
        self._display.reset(self._bars[stage])

    def expect(self, tasks: int) -> None:
        super().expect(tasks)
        # The extra step keeps the clock running until the stage really ends.
        self._display.update(self._bars[self.stage], total=self.total + 1)

    def advance(self) -> None:
        self._display.advance(self._bars[self.stage])

    def end(self, seconds: float) -> None:
        self._display.update(self._bars[self.stage], total=1, completed=1)


@contextlib.contextmanager
def watching() -> Iterator[Progress]:
    """Yield the kind of progress display that suits stderr."""
    console = Console(stderr=True)
    if console.is_terminal:
        name = rich.TextColumn("{task.description:<10}")
        columns = name, rich.BarColumn(), rich.TaskProgressColumn(), rich.TimeElapsedColumn()
        with rich.Progress(*columns, console=console) as display:
            yield _Bars(display)
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield Progress()
    finally:
        log.removeHandler(handler)
