"""The second pass of ingest streams users' files into a dataset of Zarr blocks."""

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from lknn.config import ReadOptions
from lknn.errors import InputError
from lknn.io import EmptyPartError, InputFile, Schema, open_source
from lknn.io.records import BATCH_STORED
from lknn.io.stamps import require_unchanged
from lknn.metrics import METRICS
from lknn.preprocessing.transform import Transform
from lknn.runtime.job import Job
from lknn.stages.ingest import file_parts
from lknn.stages.ingest.blocks import Checked, block_rows, check_batch, write_block
from lknn.stages.ingest.file_parts import FileSpan, PartRecord, in_sections, read_in_parts
from lknn.stages.ingest.vocabulary import Seen, make_vocabulary, note_unknown_categories
from lknn.store.dataset import Block, Dataset, Source, stamp_of
from lknn.store.kept_columns import write_kept
from lknn.store.layout import load_encoder
from lknn.store.numbers import InFile

_PART_BLOCKS = 8


class NoReadableFileError(InputError):
    """None of the files could be read, and `failures` gives the reason for each.

    Those that are only `empty` would have passed beside a good one.
    """

    def __init__(
        self, message: str, failures: dict[str, str] | None = None, empty: Collection[str] = ()
    ) -> None:
        super().__init__(message)
        self.failures, self.empty = failures or {}, empty


@dataclass(frozen=True)
class Ingested:
    """This is the stored dataset, and what could not be used of its files."""

    dataset: Dataset
    usable: int  # the rows that were not dropped or left out
    failures: dict[str, str]  # why each bad query file was left out


@dataclass(frozen=True)
class Rules:
    """These say how to read files. An index lends its encoder, and to queries its vocabulary."""

    schema: Schema
    reading: ReadOptions
    missing: str
    vocabulary: str | None = None
    encoder: str | None = None
    # Query files are usually copied, so that a change to one of them can fail no other.
    is_one_input: bool = False
    keep: tuple[str, ...] = ()

    @property
    def training(self) -> bool:
        return self.vocabulary is None


@dataclass(frozen=True)
class _Written:
    location: str
    file_rows: list[tuple[str, int, int, int]]  # each file's rows, and its dropped and imputed ones
    stored: int


@dataclass
class _Record(PartRecord):
    blocks: list[_Written] = field(default_factory=list)
    seen: Seen = field(default_factory=Seen)
    id_types: dict[str, set[str]] = field(default_factory=dict)
    empty: dict[str, str] = field(default_factory=dict)  # failures, if no other file has rows
    with_empty_rows: list[str] = field(default_factory=list)
    with_miscounts: list[str] = field(default_factory=list)


def ingest(job: Job, files: Sequence[InputFile], rules: Rules) -> Ingested:
    """Store the files' rows as a dataset.

    A bad training file stops the job. A bad query file is left out and listed in the result's
    `failures`, unless no file is good.
    """
    records = read_in_parts(job, _ingest_part, files, partial(_cut, rules), rules)
    failures = {file: why for record in records[::-1] for file, why in record.failures.items()}
    empty = {file: why for record in records for file, why in record.empty.items()}
    if len(unread := failures | empty) == len(files):
        reasons = failures or empty
        first = next(reasons[file.location] for file in files if file.location in reasons)
        others = f"\nThe other {len(reasons) - 1} files failed too." if len(reasons) > 1 else ""
        raise NoReadableFileError(first + others, unread, list(empty))
    # A block holds several files only when each was read whole, so a bad file takes no others.
    written = [b for record in records for b in record.blocks if b.file_rows[0][0] not in failures]
    blocks, counts, total = [], dict[str, np.ndarray](), 0
    for block in written:
        blocks.append(
            Block(block.location, total, sum(own[1] for own in block.file_rows), block.stored)
        )
        total += blocks[-1].rows
        for location, *own in block.file_rows:
            counts[location] = np.add(counts.get(location, 0), own)
    id_types, stamps = _id_types(records), {file.location: stamp_of(file) for file in files}
    sources, at = [], 0
    for name, (rows, *others) in ((name, own.tolist()) for name, own in counts.items()):
        sources.append(Source(name, at, rows, id_types.get(name), stamps[name], *others))
        at += rows

    if skipping := next((file for record in records for file in record.with_empty_rows), None):
        job.note(
            f"{skipping} has rows of empty cells among its others. They are not counted as rows, "
            "though pandas counts them. Write NA in them to keep their places."
        )
    if wider := next((file for record in records for file in record.with_miscounts), None):
        job.note(
            f"{wider} has rows with indices past {rules.schema.width - 2:,}, the highest in the "
            "training files. This distance counts all those of a row as one column."
        )
    dropped, seen = sum(source.dropped for source in sources), [record.seen for record in records]
    if rules.vocabulary is None:
        if dropped == total and rules.encoder is None:  # Otherwise an index has rows already.
            raise InputError(
                f"Every row of {files[0].location} has a missing value or label, so none is left. "
                "Use --missing impute, or --ignore the empty column."
            )
        vocabulary = job.keep(make_vocabulary(job, seen, rules.schema))
    else:
        vocabulary = rules.vocabulary
        note_unknown_categories(job, seen, rules.schema)
    dataset = Dataset(tuple(blocks), tuple(sources), vocabulary, rules.schema.width, 0, total)
    return Ingested(dataset, total - dropped, failures)


def ingest_all(job: Job, files: Sequence[InputFile], rules: Rules) -> Ingested:
    """Store query files as `ingest` does, but raise `InputError` if any of them is bad."""
    try:
        ingested = ingest(job, files, rules)
        failures = ingested.failures
    except NoReadableFileError as error:
        failures = {file: why for file, why in error.failures.items() if file not in error.empty}
        failures = failures or error.failures
    if failures:
        raise InputError(next(failures[f.location] for f in files if f.location in failures))
    return ingested


def _cut(rules: Rules, file: InputFile) -> list[FileSpan]:
    source = open_source(
        file.location, rules.schema, rules.reading, training=rules.training, keep=rules.keep
    )
    if not source.splittable:
        return in_sections(file, source.sections(file_parts.PART_BYTES))
    return [FileSpan(file, *span) for span in source.split(_PART_BLOCKS * block_rows(rules.schema))]


def _id_types(records: Sequence[_Record]) -> dict[str, str]:
    """Return the type of each file's ids, which is text where its spans disagree."""
    seen = collections.defaultdict[str, set[str]](set)
    for record in records:
        for file, kinds in record.id_types.items():
            seen[file] |= kinds
    return {file: min(kinds) if len(kinds) == 1 else "string" for file, kinds in seen.items()}


def _ingest_part(folder: str, spans: Sequence[FileSpan], rules: Rules) -> _Record:
    """Read one task's spans and write their blocks. Small whole files share a block."""
    record, size = _Record(), block_rows(rules.schema)
    encoder = load_encoder(rules.encoder) if rules.encoder else Transform()
    limits = encoder.largest_values(1 if rules.schema.is_sparse else rules.schema.width)
    waiting: list[Checked] = []

    def flush() -> None:
        if waiting:
            _write(f"{folder}/{len(record.blocks)}", waiting, record, rules)
            waiting.clear()

    for span in spans:
        batches = _read(span, rules, limits, record)
        try:
            for count, checked in enumerate(batches):
                rows = len(checked.kept)
                is_full = rows == size or checked.batch.stored >= BATCH_STORED
                whole_file = count == 0 and not is_full and span.is_whole
                if whole_file:
                    collections.deque(batches, 0)  # A fault at its very end must surface first.
                if not whole_file or sum(len(c.kept) for c in waiting) + rows > size:
                    flush()
                waiting.append(checked)
                if not whole_file:
                    flush()
        except EmptyPartError as error:
            record.empty[span.file.location] = str(error)
        except InputError as error:
            if rules.training and not span.section:
                raise
            record.failures[span.file.location] = str(error)
    flush()
    return record


def _read(span: FileSpan, rules: Rules, limits: np.ndarray, record: _Record) -> Iterator[Checked]:
    """Yield a span's checked batches, and then add what the reader learned to the record."""
    location, row = span.file.location, span.start
    source = open_source(
        location,
        rules.schema,
        rules.reading,
        training=rules.training,
        section=span.section,
        keep=rules.keep,
    )
    metric = load_encoder(rules.encoder).metric if rules.encoder else METRICS["euclidean"]
    source.norm = metric.p
    for batch in source.batches(block_rows(rules.schema), span.start, span.stop):
        checked = check_batch(
            batch, location, row, rules.schema, rules.missing, rules.training, limits
        )
        may_stay = (rules.training or rules.is_one_input) and checked.batch.numbers is batch.numbers
        if may_stay and (offset := source.offset_of(row)) is not None:
            checked = replace(checked, place=InFile(span.file, offset))
        yield checked
        row += len(batch.numbers)
    record.decimal_mark = source.decimal_mark
    if source.skipped_inner_row:
        record.with_empty_rows.append(location)
    if source.has_folded and metric.is_discrete:
        record.with_miscounts.append(location)
    if source.id_types:
        record.id_types[location] = set(source.id_types)
    # Listing a Zarr folder can take long, so only the last of a file's spans looks again.
    if span.stop in (None, source.rows):
        require_unchanged(span.file)


def _write(location: str, checked: Sequence[Checked], record: _Record, rules: Rules) -> None:
    arrays = write_block(location, checked, rules.training)
    if rules.keep:
        firsts = itertools.accumulate((len(c.kept) for c in checked), initial=0)
        for own, first in zip(checked, firsts, strict=False):
            write_kept(location, first, pa.table(own.batch.kept))
    file_rows = [
        (c.location, len(c.kept), int((~c.kept).sum()), int(c.filled.sum())) for c in checked
    ]
    record.blocks.append(_Written(location, file_rows, sum(c.batch.stored for c in checked)))
    if rules.vocabulary is None:
        record.seen.add_training(arrays, checked, rules.schema)
    else:
        record.seen.add_queries(arrays, rules.vocabulary)
