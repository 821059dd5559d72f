"""Files are shared among tasks. Small ones go together, and large ones are cut if possible."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lknn.errors import InputError
from lknn.io import InputFile
from lknn.io.readers.text import Section
from lknn.runtime.job import Job
from lknn.tasks import Task

PART_BYTES = 32 << 20
_PART_FILES = 100


@dataclass(frozen=True)
class FileSpan:
    """A span is a whole file, a range of its rows, or one of its sections."""

    file: InputFile
    start: int = 0
    stop: int | None = None
    section: Section | None = None

    @property
    def is_whole(self) -> bool:
        return self.stop is None and self.section is None


@dataclass
class PartRecord:
    """Every task that reads files reports this, beside what it found in them."""

    failures: dict[str, str] = field(default_factory=dict)
    decimal_mark: str | None = None  # of a section


Record = TypeVar("Record", bound=PartRecord)
Cut = Callable[[InputFile], list[FileSpan]]


def read_in_parts(
    job: Job, function: Callable[..., Record], files: Sequence[InputFile], cut: Cut, *rules: Any
) -> list[Record]:
    """Call `function(folder, spans, *rules)` on the workers, for spans that cover the files.

    A file whose sections fail or disagree is read again in order. The cut may have been the
    cause, and only such a reading knows the line of a real fault.
    """
    plan = list(_plan(files, cut))
    records = job.run([Task(function, spans, *rules) for spans in plan])
    marks, doubtful = dict[InputFile, str](), set[InputFile]()
    for (span, *_), record in zip(plan, records, strict=True):
        mark = record.decimal_mark
        if span.section and (
            record.failures or (mark and marks.setdefault(span.file, mark) != mark)
        ):
            doubtful.add(span.file)
    if not doubtful:
        return records
    plan = [(FileSpan(p[0].file),) if p[0].file in doubtful else p for p in plan]
    return job.run([Task(function, spans, *rules) for spans in dict.fromkeys(plan)])


def in_sections(file: InputFile, sections: Sequence[Section]) -> list[FileSpan]:
    """Make a span of each section, or one of the whole file if it has no more than one."""
    return [FileSpan(file, section=s) for s in sections] if len(sections) > 1 else [FileSpan(file)]


def _plan(files: Sequence[InputFile], cut: Cut) -> Iterator[tuple[FileSpan, ...]]:
    """Yield each task's spans, in the order of the files."""
    small: list[FileSpan] = []
    for file in files:
        size = sum(span.file.size for span in small) + file.size
        if small and (size > PART_BYTES or len(small) == _PART_FILES):
            yield tuple(small)
            small = []
        if file.size <= PART_BYTES:
            small.append(FileSpan(file))
            continue
        try:
            spans = cut(file)
        except InputError:
            spans = [FileSpan(file)]  # Its task will report the fault in the usual way.
        yield from ((span,) for span in spans)
    if small:
        yield tuple(small)
