"""The rows of users' files become queries, or rows of an index, by passing through its encoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lknn.index.encoder import Encoder
from lknn.index.queries import QueryBatch
from lknn.index.ranges import ROW_IDS
from lknn.index.searcher import IndexView, SearchedBlock
from lknn.search.filters import Filter
from lknn.store.dataset import Dataset, Records
from lknn.threads import map_in_threads


@dataclass(frozen=True)
class FileQueries:
    """These are `index.queries.Queries` that are read from an ingested dataset."""

    dataset: Dataset
    filter: Filter | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def slice(self, start: int, stop: int) -> "FileQueries":
        return FileQueries(self.dataset.slice(start, stop), self.filter)

    def kept(self) -> np.ndarray:
        return self.dataset.kept()

    def load(self, index: IndexView, positions: np.ndarray | None = None) -> QueryBatch:
        wanted = self.kept()
        if positions is not None:
            wanted &= np.bincount(positions, minlength=len(wanted)) > 0
        tags = (
            self.filter.query_tags(self.dataset)[wanted]
            if self.filter and self.filter.compared
            else None
        )
        return QueryBatch(_encode(self.dataset, wanted, index.encoder), tags=tags)

    @property
    def file_starts(self) -> np.ndarray:
        return np.maximum([source.first - self.dataset.start for source in self.dataset.sources], 0)


def dataset_of(block: SearchedBlock) -> Dataset:
    """Return the ingested rows of a block whose queries came from files."""
    assert isinstance(block.task.queries, FileQueries)
    return block.task.queries.dataset


def _encode(
    dataset: Dataset, wanted: np.ndarray, encoder: Encoder, as_rows: bool = False
) -> np.ndarray:
    """Encode the rows in the mask `wanted` as queries, or as an index's own rows."""
    transform, metric = encoder.transform, encoder.metric
    if metric.is_sparse:  # Such rows are compared as they were read.
        return np.concatenate([records.numbers for records in dataset.records(wanted=wanted)])
    width, before = dataset.width + sum(transform.category_counts), np.r_[0, np.cumsum(wanted)]

    def encoded(records: Records) -> np.ndarray:
        categories = records.categories
        if as_rows:
            categories = transform.with_own_gaps(categories, records.row_numbers)
        values = transform.apply(records.numbers, categories)
        return metric.encode_rows(values) if as_rows else metric.encode_queries(values)

    def fill(block: Dataset) -> np.dtype:
        """Write a block's rows to `out`, and return the type that they all need."""
        first, needed = block.start - dataset.start, out.dtype
        at = before[first]
        for values in map(encoded, block.records(width, wanted[first:][: len(block)])):
            if (needed := np.promote_types(needed, values.dtype)) == out.dtype:
                out[at : (at := at + len(values))] = values
        return needed

    blocks = dataset.by_block()
    sample = encoded(next(blocks[0].slice(0, 1).records(width, wanted[:1])))
    out = np.empty((before[-1], sample.shape[1]), sample.dtype)
    # Files may differ in precision, and then all the rows are encoded again in the wider type.
    while (needed := np.result_type(*set(map_in_threads(fill, blocks)))) != out.dtype:
        out = np.empty(out.shape, needed)
    return out


def stored_arrays(
    dataset: Dataset, encoder: Encoder, payload: Sequence[str]
) -> dict[str, np.ndarray]:
    """Give a dataset's kept rows as an index stores them, with their row ids and payload."""
    values = _encode(dataset, kept := dataset.kept(), encoder, as_rows=True)
    row_ids = dataset.start + np.flatnonzero(kept)
    return {"values": values, ROW_IDS: row_ids} | {name: dataset.payload(name) for name in payload}
