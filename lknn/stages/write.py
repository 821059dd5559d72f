"""Join each input's pieces into its result file."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from lknn import paths
from lknn.formats import write_result
from lknn.runtime.dispatch import Task
from lknn.runtime.job import Job
from lknn.stages.query import Answered

_FILES_PER_TASK = 100


def write(job: Job, answers: Sequence[Answered], results: Mapping[str, str], version: str) -> None:
    """`results` gives the result file of each input. A resumed job writes them all again."""
    pieces: dict[str, list[str]] = {result: [] for result in results.values()}
    for answer in answers:
        for piece in answer.pieces:
            pieces.setdefault(results[piece.source], []).append(piece.location)
    # An input with no rows gets the columns of another's result.
    model = answers[0].pieces[0].location
    files = [(result, own[0] if own else model, own) for result, own in pieces.items()]
    step = min(-(-len(files) // job.threads()), _FILES_PER_TASK)
    job.dispatch(
        [Task(_write_files, (files[at : at + step], version)) for at in range(0, len(files), step)]
    )


def _write_files(files: Sequence[tuple[str, str, Sequence[str]]], version: str) -> None:
    for result, model, pieces in files:
        with paths.filesystem(model).open(model) as stream:
            schema = pa.ipc.open_stream(stream).schema
        write_result(result, schema.with_metadata({"index_version": version}), _tables(pieces))


def _tables(pieces: Sequence[str]) -> Iterator[pa.Table]:
    for location in pieces:
        with paths.filesystem(location).open(location) as stream:
            yield pa.ipc.open_stream(stream).read_all()
