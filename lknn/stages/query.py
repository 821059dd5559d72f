"""Answer every query: route, scan, merge and vote, leaving tables and counts for each file."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lknn import paths
from lknn.core.nearest import LEFT_TO_CPU, ROWS_COMPARED
from lknn.formats import TEXT, Schema
from lknn.reports.tally import FileTally, Tally, count_classes, count_numbers, count_rows
from lknn.runtime.job import Job
from lknn.stages import tables
from lknn.stages.errands import Errand, Matches
from lknn.stages.queries import FileQueries, Queries
from lknn.stages.searching import in_blocks, run_errands
from lknn.stages.thresholds import Plan
from lknn.store.classes import as_trained
from lknn.store.codec import from_json, to_json
from lknn.store.dataset import Dataset, Source, load_vocabulary, recode
from lknn.store.groups import read_ranges
from lknn.store.manifest import Manifest

SELF_JOIN = "the index's own rows"


@dataclass(frozen=True)
class Output:
    """What to make of the neighbours. With no `weights`, they are the result themselves."""

    schema: Schema
    vocabulary: str
    far_distance: float | None
    k: int | None
    weights: str | None
    proba: bool
    with_status: bool


@dataclass(frozen=True)
class Piece:
    """Some consecutive lines of one input's result, in an Arrow file."""

    source: str
    location: str
    tally: FileTally


@dataclass(frozen=True)
class Answered:
    pieces: list[Piece]
    tally: str  # where it is: the driver could not hold those of every block


def tallies_by_file(answers: Sequence[Answered]) -> dict[str, FileTally]:
    by_file = collections.defaultdict[str, FileTally](FileTally)
    for answer in answers:
        for piece in answer.pieces:
            by_file[piece.source] += piece.tally
    return by_file


def total_tally(answers: Sequence[Answered]) -> Tally:
    return sum((from_json(paths.read_json(answer.tally), Tally) for answer in answers), Tally())


def query(job: Job, manifest: Manifest, plan: Plan, output: Output) -> list[Answered]:
    layout, classes = manifest.layout, len(load_vocabulary(output.vocabulary).classes)
    errand = Errand(
        plan.queries, plan.search, ("targets" if output.weights else "ids",), _answer, (output,)
    )
    pairs = max(plan.neighbors_per_query, (output.k or 0) + (classes / 6 if output.proba else 0))
    return run_errands(job, layout, in_blocks(job, layout, errand, pairs))


def _answer(folder: str, queries: Queries, matches: Matches, output: Output) -> Answered:
    schema, kept, found = output.schema, queries.kept(), matches.neighbors
    nearest = np.full(len(found.counts), np.inf)
    nearest[found.counts > 0] = found.distances[found.starts[:-1][found.counts > 0]]
    far = nearest > (np.inf if output.far_distance is None else output.far_distance)
    losses, tally = np.full(len(far), np.nan), Tally()
    if output.weights is None:
        columns, lines = (
            tables.neighbor_columns(matches, schema.id and schema.id_type),
            found.counts,
        )
    else:
        assert isinstance(queries, FileQueries) and output.k is not None
        classes = load_vocabulary(output.vocabulary).classes
        predicted = tables.predict_block(
            matches, output.k, output.weights, len(classes), output.proba
        )
        columns = tables.prediction_columns(predicted, classes, schema.label_type)
        tally, losses = _score(queries.dataset, kept, predicted, classes)
        lines = np.ones(len(far), np.int64)
    table, owners = tables.spread(columns, kept, lines, output.with_status)

    pieces: list[Piece] = []
    before = np.r_[0, np.cumsum(kept)]
    for source, span, rows, ids, filled in _sources(queries, schema):
        first, last = np.searchsorted(owners, [span.start, span.stop])
        own = owners[first:last] - span.start
        typed_ids = tables.typed(ids, source.id_type).take(own) if source.id_type else None
        location = f"{folder}/{len(pieces)}.arrow"
        _write(location, tables.with_row_and_id(table[first:last], rows[own], schema.id, typed_ids))
        answered = slice(before[span.start], before[span.stop])
        pieces.append(
            Piece(
                source.location,
                location,
                count_rows(kept[span], filled, far[answered], losses[answered]),
            )
        )
    scanned, left_to_cpu = matches.work[[ROWS_COMPARED, LEFT_TO_CPU]].tolist()
    work = Tally(scanned, left_to_cpu, len(found.numbers), int((found.counts == 0).sum()))
    paths.write_json(location := f"{folder}/tally.json", to_json(tally + work))
    return Answered(pieces, location)


def _sources(
    queries: Queries, schema: Schema
) -> Iterator[tuple[Source, slice, np.ndarray, np.ndarray, np.ndarray]]:
    """Each input's span of the block, with its rows' numbers, ids and imputed mask."""
    if not isinstance(queries, FileQueries):
        arrays, count = read_ranges(queries.ranges, ("numbers", "ids")), len(queries)
        source = Source(SELF_JOIN, 0, count, schema.id and schema.id_type)
        yield (
            source,
            slice(0, count),
            arrays["numbers"],
            arrays.get("ids", np.zeros(0)),
            np.zeros(0),
        )
        return
    dataset = queries.dataset
    ids = dataset.column("ids", "") if schema.id else np.zeros(0)
    filled = dataset.column("filled", False)
    for source in dataset.sources:
        start, stop = (
            max(source.first, dataset.start),
            min(source.first + source.rows, dataset.stop),
        )
        span = slice(start - dataset.start, stop - dataset.start)
        yield source, span, np.arange(start, stop) - source.first, ids[span], filled[span]


def _score(
    dataset: Dataset, kept: np.ndarray, predicted: tables.Predicted, classes: np.ndarray
) -> tuple[Tally, np.ndarray]:
    """The block's counts, and each answered row's loss: NaN where the truth is not given."""
    if predicted.confidence is None:
        truth = dataset.column("targets", np.nan)[kept]
        return count_numbers(predicted.values, truth, dataset.start), (
            predicted.values - truth
        ) ** 2
    codes, spelled = dataset.labels()
    names = as_trained(spelled.tolist(), classes)
    every = np.concatenate([classes, np.array(sorted(set(names) - set(classes.tolist())), TEXT)])
    truth = recode(names, every)[codes[kept]]
    losses = np.where(truth < 0, np.nan, truth != predicted.values)
    return count_classes(predicted.values, predicted.confidence, truth, every), losses


def _write(location: str, table: pa.Table) -> None:
    with (
        paths.filesystem(location).open(location, "wb") as stream,
        pa.ipc.new_stream(stream, table.schema) as writer,
    ):
        writer.write_table(table)
