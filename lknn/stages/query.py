"""The query stage answers every query, and leaves tables and counts for each input file."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lknn import paths
from lknn.index.planner import TRIAL_QUERIES
from lknn.index.queries import Queries, RangeQueries, SearchParams
from lknn.index.ranges import ROW_IDS
from lknn.index.sampling import disjoint_samples, draw
from lknn.index.searcher import SearchedBlock, SearchTask
from lknn.index.thresholds import Plan
from lknn.io import Schema
from lknn.io.readers.cells import is_bytes
from lknn.kernels.topk import LEFT_TO_CPU, ROWS_COMPARED
from lknn.outputs import tables
from lknn.outputs.base import Output, nearest_distances
from lknn.reports.tally import FileTally, Tally, count_rows
from lknn.search.cluster import JobSearcher
from lknn.search.queries import dataset_of
from lknn.search.view import StoredView
from lknn.store.arrow_files import write_table
from lknn.store.codec import from_json, to_json
from lknn.store.dataset import Source
from lknn.tasks import Task

SELF_JOIN = "the index's own rows"


@dataclass(frozen=True)
class ResultSpec:
    """This says what a job's result files hold. The first output decides their lines."""

    outputs: tuple[Output, ...]
    schema: Schema
    far_distance: float | None  # a query with no row this near is counted as far
    with_status: bool
    marks_alone: bool = False  # A query with no neighbour then is unanswered, and has a line.


@dataclass(frozen=True)
class Piece:
    """A piece is some consecutive lines of one input's result, in an Arrow file."""

    source: str
    location: str
    tally: FileTally


@dataclass(frozen=True)
class Answered:
    """This is the record of one answered block, with a piece for each input that it touches."""

    pieces: list[Piece]
    tally: str  # a location, since the driver could not hold every block's tally


def tallies_by_file(answers: Sequence[Answered]) -> dict[str, FileTally]:
    """Add up the blocks' counts for each input."""
    by_file = collections.defaultdict[str, FileTally](FileTally)
    for answer in answers:
        for piece in answer.pieces:
            by_file[piece.source] += piece.tally
    return by_file


def total_tally(answers: Sequence[Answered]) -> Tally:
    """Read the counts that the blocks stored for the whole job, and add them up."""
    return sum((from_json(paths.read_json(answer.tally), Tally) for answer in answers), Tally())


def query(searcher: JobSearcher, queries: Queries, plan: Plan, spec: ResultSpec) -> list[Answered]:
    """Search as the plan says, and return a record for each block of queries, in order."""
    columns = tuple(dict.fromkeys(name for output in spec.outputs for name in output.payload))
    values = plan.params.k or _estimate_neighbors(searcher, queries, plan.params)
    values += sum(output.values_per_query for output in spec.outputs)
    task = SearchTask(queries, plan.params, Task(_answer, spec), columns, plan.thresholds, values)
    return searcher.search(task)


def _estimate_neighbors(searcher: JobSearcher, queries: Queries, params: SearchParams) -> float:
    """Estimate, generously, how many rows lie within the radius of a query.

    Blocks must be cut to the size of their results, which for a radius only a trial can tell.
    """
    (trial,) = draw(searcher, queries, disjoint_samples(len(queries), [TRIAL_QUERIES], 3))
    task = SearchTask(trial, params, Task(_count), values_per_query=min(len(searcher.rows), 10**5))
    return 2 * sum(searcher.search(task)) / max(len(trial), 1)


def _count(block: SearchedBlock) -> int:
    return len(block.result.neighbors.row_ids)


def _answer(block: SearchedBlock, spec: ResultSpec) -> Answered:
    """Compute a block's outputs, and store each input's lines as a piece."""
    index = block.index
    assert isinstance(index, StoredView)
    searched, alone = block.task.queries.kept(), int((block.result.neighbors.counts == 0).sum())
    kept = searched.copy()
    if spec.marks_alone and alone:
        block = block.with_neighbors()
        kept[searched] = block.among
    schema = spec.schema
    nearest = nearest_distances(block)
    far = nearest > (np.inf if spec.far_distance is None else spec.far_distance)
    computed = [output.compute(block) for output in spec.outputs]
    columns = {name: column for part in computed for name, column in part.columns.items()}
    main, folder = computed[0], index.folder
    losses, withheld = (np.broadcast_to(own, len(far)) for own in (main.losses, main.withheld))
    verdicts = withheld * (tables.STATUSES.index("unsure") + far) if spec.with_status else None
    table, query_ids = tables.spread(columns, kept, searched, main.lines, verdicts)

    pieces, texts = list[Piece](), set[str]()
    # A span counts all of an input's queries. `query_ids` gives the query of each line of the
    # table, and `before` turns a span into one among the answered queries, as `far` has them.
    before = np.r_[0, np.cumsum(kept)]
    for source, span, rows, ids, filled in _sources(block, schema):
        first, last = np.searchsorted(query_ids, [span.start, span.stop])
        own = query_ids[first:last] - span.start
        given = (
            {schema.id: tables.typed(ids, source.id_type)} if schema.id and source.id_type else {}
        )
        for output in spec.outputs if source.location != SELF_JOIN else ():
            given = given | output.of_input(dataset_of(block).slice(span.start, span.stop)) | given
        if not np.array_equal(own, np.arange(len(rows))):
            given = {name: column.take(own) for name, column in given.items()}
        location = f"{folder}/{len(pieces)}.arrow"
        write_table(location, lines := tables.with_inputs(table[first:last], rows[own], given))
        copied = list(lines.schema)[1 : 1 + len(given)]
        texts |= {f.name for f in copied if f.type == pa.string() or is_bytes(f.type)}
        answered = slice(before[span.start], before[span.stop])
        each = (array[answered] for array in (far, nearest, losses, withheld))
        tally = count_rows(kept[span], filled, *each)
        pieces.append(Piece(source.location, location, tally))
    scanned, left = block.result.work[[ROWS_COMPARED, LEFT_TO_CPU]].tolist()
    work = Tally(scanned, left, without_neighbors=alone, texts=texts)
    total = sum((part.tally for part in computed), work)
    paths.write_json(location := f"{folder}/tally.json", to_json(total))
    return Answered(pieces, location)


def _sources(
    block: SearchedBlock, schema: Schema
) -> Iterator[tuple[Source, slice, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each input with its span of the block, its row numbers, ids and imputed mask."""
    none = np.zeros(0)
    if isinstance(queries := block.task.queries, RangeQueries):
        arrays, count = block.index.read(queries.ranges, (ROW_IDS, "ids")), len(queries)
        source = Source(SELF_JOIN, 0, count, schema.id and schema.id_type)
        yield source, slice(0, count), arrays[ROW_IDS], arrays.get("ids", none), none
        return
    dataset = dataset_of(block)
    ids, filled = dataset.column("ids", "") if schema.id else none, dataset.column("filled", False)
    for source in dataset.sources:
        start = max(source.first, dataset.start)
        stop = min(source.first + source.rows, dataset.stop)
        span = slice(start - dataset.start, stop - dataset.start)
        yield source, span, np.arange(start, stop) - source.first, ids[span], filled[span]
