"""The write stage joins each input's pieces into its result file."""

import itertools
from collections.abc import Mapping, Sequence

from lknn.io import with_typed_labels, write_result
from lknn.runtime.job import Job
from lknn.runtime.workers import Call
from lknn.stages.query import Answered
from lknn.store.arrow_files import read_table
from lknn.threads import using_threads

_FILES_PER_TASK = 100
Labels = Mapping[str, str]


def write(
    job: Job, answers: Sequence[Answered], results: Mapping[str, str], version: str, labels: Labels
) -> None:
    """Write every result file. A resumed job writes them all again.

    `results` gives the result file of each input. `labels` gives each column of labels the type
    for which labels that were read as text stand.
    """
    pieces: dict[str, list[str]] = {result: [] for result in results.values()}
    for answer in answers:
        for piece in answer.pieces:
            pieces.setdefault(results[piece.source], []).append(piece.location)
    # An input with no rows gets the columns of another's result.
    template = answers[0].pieces[0].location
    files = [(result, own[0] if own else template, own) for result, own in pieces.items()]
    step = min(-(-len(files) // job.threads()), _FILES_PER_TASK)
    batches = [files[at : at + step] for at in range(0, len(files), step)]
    threads = min(job.workers.threads().values())
    calls = [Call(_write_files, (batch, version, labels, threads)) for batch in batches]
    if guarded := sum(job.dispatch(calls)):
        job.note(
            f"{guarded:,} cell(s) of the CSV results got a leading ' so that no spreadsheet runs "
            "them as formulas. to_pandas() takes it off. Parquet needs none: use --format parquet."
        )


def _write_files(
    files: Sequence[tuple[str, str, Sequence[str]]], version: str, labels: Labels, threads: int
) -> int:
    """Write some results, and return how many CSV cells were guarded against being formulas.

    Each comes as its location, a piece that has its columns, and all its own pieces.
    """
    guarded = 0
    for result, template, pieces in files:
        # A CSV result has no types, and keeps each label as the training files spelled it.
        kind = {} if result.endswith(".csv") else labels
        # The first table is handed over by `pop`, so that it is not held while the others are read.
        first = [with_typed_labels(read_table(template), kind)]
        rest = (with_typed_labels(read_table(piece), kind) for piece in pieces[1:])
        schema, tables = first[0].schema, itertools.chain((first.pop() for _ in pieces[:1]), rest)
        with using_threads(threads):
            guarded += write_result(
                result, schema.with_metadata({"index_version": version}), tables
            )
    return guarded
