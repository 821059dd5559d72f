"""A report lists a few rows beside their neighbours. Each block offers its worst."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lknn.index.queries import RangeQueries
from lknn.index.ranges import ROW_IDS
from lknn.index.searcher import SearchedBlock
from lknn.outputs.ballots import own_column
from lknn.outputs.stored import StoredColumn
from lknn.reports.tally import EXAMPLES, Example
from lknn.search.queries import dataset_of

_NEIGHBORS = 5


def worst(ranks: Sequence[np.ndarray], among: np.ndarray) -> np.ndarray:
    """Return the queries in a mask that come first by `ranks`, of which the first counts most."""
    which = np.flatnonzero(among)
    if len(which) > EXAMPLES:
        limit = np.partition(ranks[0][which], EXAMPLES)[EXAMPLES]
        which = which[ranks[0][which] <= limit]
    return which[np.lexsort([rank[which] for rank in reversed(ranks)])[:EXAMPLES]]


def describe(
    block: SearchedBlock,
    which: np.ndarray,
    ranks: Sequence[np.ndarray],
    facts: Mapping[str, Sequence[Any]],
    answers: StoredColumn | None,
) -> list[Example]:
    """Make examples of the queries `which`, that have these `facts` in turn.

    A neighbour is given with its value of `answers`, which is the label or the target.
    """
    (found, fetched, _), examples = block.result, []
    positions = np.flatnonzero(block.task.queries.kept())[block.among][which]
    for turn, place in enumerate(_places(block, which, positions) if len(which) else ()):
        query = which[turn]
        own = slice(
            found.starts[query], min(found.starts[query + 1], found.starts[query] + _NEIGHBORS)
        )
        columns = {"row": found.row_ids[own].tolist(), "distance": found.distances[own].tolist()}
        columns |= {"value": answers.listed(fetched["targets"][own])} if answers else {}
        neighbors = [
            dict(zip(columns, each, strict=True)) for each in zip(*columns.values(), strict=True)
        ]
        rank = *(float(rank[query]) for rank in ranks), float(block.task.first + positions[turn])
        known = {name: values[turn] for name, values in facts.items()}
        examples.append(Example(rank, place | known | {"neighbors": neighbors}))
    return examples


def _places(block: SearchedBlock, which: np.ndarray, positions: np.ndarray) -> list[dict[str, Any]]:
    """Say where some queries came from: the input, the row there, and any id."""
    ids = own_column(block, "ids")
    named = [None] * len(which) if ids is None else [own or None for own in ids[which].tolist()]
    places: list[tuple[str | None, int]]
    if isinstance(block.task.queries, RangeQueries):
        rows = own_column(block, ROW_IDS)
        assert rows is not None
        places = [(None, row) for row in rows[which].tolist()]
    else:
        dataset = dataset_of(block)
        sources = (dataset.slice(at, at + 1).sources[0] for at in positions.tolist())
        pairs = zip(sources, (dataset.start + positions).tolist(), strict=True)
        places = [(source.location, row - source.first) for source, row in pairs]
    return [{"input": i, "row": row, "id": n} for (i, row), n in zip(places, named, strict=True)]
