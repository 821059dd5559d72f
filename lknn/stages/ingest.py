"""Stream users' files into a dataset of Zarr blocks."""

import collections
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lknn.config import ReadOptions
from lknn.core.transform import Transform
from lknn.errors import InputError
from lknn.formats import EmptyPartError, InputFile, Schema, is_unchanged, open_source
from lknn.runtime.job import Job
from lknn.stages.blocks import Checked, block_rows, check_batch, write_block
from lknn.stages.vocabulary import Seen, make_vocabulary, note_unknown_categories
from lknn.store.dataset import Block, Dataset, Source
from lknn.store.layout import Layout, load_model

_PART_BYTES = 32 << 20
_PART_FILES = 100
_PART_BLOCKS = 8


class NoReadableFileError(InputError):
    """`failures` says why of each file. Those that are `empty` would pass beside a good one."""

    def __init__(
        self, message: str, failures: dict[str, str] | None = None, empty: Collection[str] = ()
    ) -> None:
        super().__init__(message)
        self.failures, self.empty = failures or {}, empty


@dataclass(frozen=True)
class Ingested:
    dataset: Dataset
    dropped: int
    imputed: int
    failures: dict[str, str]  # why each bad query file was left out


@dataclass(frozen=True)
class _Rules:
    schema: Schema
    reading: ReadOptions
    missing: str
    vocabulary: str | None = None
    model: str | None = None

    @property
    def training(self) -> bool:
        return self.vocabulary is None


@dataclass(frozen=True)
class _Piece:
    file: InputFile
    start: int = 0
    stop: int | None = None
    section: tuple[int, int] | None = None  # of a text file's bytes

    @property
    def is_whole(self) -> bool:
        return self.stop is None and self.section is None


@dataclass(frozen=True)
class _Written:
    location: str
    file_rows: list[tuple[str, int]]
    dropped: int
    imputed: int


@dataclass
class _Record:
    blocks: list[_Written] = field(default_factory=list)
    seen: Seen = field(default_factory=Seen)
    id_types: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    empty: dict[str, str] = field(default_factory=dict)  # failures, if no other file has rows
    decimal_mark: str | None = None  # of a section


def ingest(
    job: Job,
    files: Sequence[InputFile],
    schema: Schema,
    reading: ReadOptions,
    missing: str,
    index: Layout | None = None,
) -> Ingested:
    """With no `index` to ask, these are training files: none may be bad."""
    rules = _Rules(schema, reading, missing)
    if index:
        rules = replace(rules, vocabulary=index.vocabulary, model=index.model)
    records = _read_all(job, files, rules)
    failures = {file: why for record in records[::-1] for file, why in record.failures.items()}
    empty = {file: why for record in records for file, why in record.empty.items()}
    if len(unread := failures | empty) == len(files):
        reasons = failures or empty
        first = next(reasons[file.location] for file in files if file.location in reasons)
        others = f"\nThe other {len(reasons) - 1} files failed too." if len(reasons) > 1 else ""
        raise NoReadableFileError(first + others, unread, list(empty))
    # A block holds several files only when each was read whole, so a bad file takes no others.
    written = [b for record in records for b in record.blocks if b.file_rows[0][0] not in failures]
    blocks, file_rows, total = [], collections.Counter[str](), 0
    for block in written:
        blocks.append(Block(block.location, total, sum(rows for _, rows in block.file_rows)))
        file_rows.update(dict(block.file_rows))
        total += blocks[-1].rows
    id_types = {file: kind for record in records for file, kind in record.id_types.items()}
    firsts = np.cumsum([0, *file_rows.values()]).tolist()
    sources = [
        Source(f, at, n, id_types.get(f))
        for (f, n), at in zip(file_rows.items(), firsts, strict=False)
    ]

    dropped, seen = sum(block.dropped for block in written), [record.seen for record in records]
    if index is None:
        if dropped == total:
            raise InputError(
                f"Every row of {files[0].location} has a missing value or label, so none is left. "
                "Use --missing impute, or --ignore the empty column."
            )
        vocabulary = job.keep(make_vocabulary(job, seen, schema))
    else:
        vocabulary = index.vocabulary
        note_unknown_categories(job, seen, schema)
    dataset = Dataset(tuple(blocks), tuple(sources), vocabulary, schema.width, 0, total)
    return Ingested(dataset, dropped, sum(block.imputed for block in written), failures)


def _read_all(job: Job, files: Sequence[InputFile], rules: _Rules) -> list[_Record]:
    """A text file whose sections fail or disagree is read again in order. The cut may have been
    the cause, and only such a reading knows the line of a real fault."""
    plan = list(_plan(files, rules))
    records = job.run(_ingest_part, [(pieces, rules) for pieces in plan])
    marks, doubtful = dict[InputFile, str](), set[InputFile]()
    for (piece, *_), record in zip(plan, records, strict=True):
        mark = record.decimal_mark
        if piece.section and (
            record.failures or (mark and marks.setdefault(piece.file, mark) != mark)
        ):
            doubtful.add(piece.file)
    if not doubtful:
        return records
    plan = [(_Piece(p[0].file),) if p[0].file in doubtful else p for p in plan]
    return job.run(_ingest_part, [(pieces, rules) for pieces in dict.fromkeys(plan)])


def _plan(files: Sequence[InputFile], rules: _Rules) -> Iterator[tuple[_Piece, ...]]:
    """Small files share a part; a large one is cut into several if its format allows."""
    small: list[_Piece] = []
    for file in files:
        size = sum(piece.file.size for piece in small) + file.size
        if small and (size > _PART_BYTES or len(small) == _PART_FILES):
            yield tuple(small)
            small = []
        if file.size <= _PART_BYTES:
            small.append(_Piece(file))
        else:
            yield from ((piece,) for piece in _cut(file, rules))
    if small:
        yield tuple(small)


def _cut(file: InputFile, rules: _Rules) -> list[_Piece]:
    try:
        source = open_source(file.location, rules.schema, rules.reading, training=rules.training)
    except InputError:
        return [_Piece(file)]  # its part reports the fault, in the one way
    if not source.splittable:
        sections = source.sections(_PART_BYTES)
        return [_Piece(file, section=s) for s in sections] if len(sections) > 1 else [_Piece(file)]
    return [_Piece(file, *span) for span in source.split(_PART_BLOCKS * block_rows(rules.schema))]


def _ingest_part(folder: str, pieces: Sequence[_Piece], rules: _Rules) -> _Record:
    record, size = _Record(), block_rows(rules.schema)
    transform = load_model(rules.model).transform if rules.model else Transform()
    limits = transform.largest_values(rules.schema.width)
    waiting: list[Checked] = []

    def flush() -> None:
        if waiting:
            _write(f"{folder}/{len(record.blocks)}", waiting, record, rules)
            waiting.clear()

    for piece in pieces:
        batches = _read(piece, rules, limits, record)
        try:
            for count, checked in enumerate(batches):
                rows = len(checked.kept)
                whole_file = count == 0 and rows < size and piece.is_whole
                if whole_file:
                    collections.deque(batches, 0)  # a fault at its very end must surface first
                if not whole_file or sum(len(c.kept) for c in waiting) + rows > size:
                    flush()
                waiting.append(checked)
                if not whole_file:
                    flush()
        except EmptyPartError as error:
            record.empty[piece.file.location] = str(error)
        except InputError as error:
            if rules.training and not piece.section:
                raise
            record.failures[piece.file.location] = str(error)
    flush()
    return record


def _read(piece: _Piece, rules: _Rules, limits: np.ndarray, record: _Record) -> Iterator[Checked]:
    location, row = piece.file.location, piece.start
    source = open_source(
        location, rules.schema, rules.reading, training=rules.training, section=piece.section
    )
    for batch in source.batches(block_rows(rules.schema), piece.start, piece.stop):
        if batch.ids is not None:
            record.id_types[location] = source.id_type
        yield check_batch(batch, location, row, rules.schema, rules.missing, rules.training, limits)
        row += len(batch.numbers)
    record.decimal_mark = source.decimal_mark
    # Listing a Zarr folder can take long, so only the last of a file's pieces looks again.
    if piece.stop in (None, source.rows) and not is_unchanged(piece.file):
        raise InputError(f"{location} changed while it was being read. Run the job again.")


def _write(location: str, checked: Sequence[Checked], record: _Record, rules: _Rules) -> None:
    arrays = write_block(location, checked)
    file_rows = [(item.location, len(item.kept)) for item in checked]
    dropped = sum(int((~item.kept).sum()) for item in checked)
    imputed = sum(int(item.filled.sum()) for item in checked)
    record.blocks.append(_Written(location, file_rows, dropped, imputed))
    if rules.vocabulary is None:
        record.seen.add_training(arrays, checked, rules.schema)
    else:
        record.seen.add_queries(arrays, rules.vocabulary)
