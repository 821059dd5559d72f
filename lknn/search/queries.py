"""The rows of users' files become queries, or rows of an index, by passing through its encoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lknn.index.encoder import Encoder
from lknn.index.queries import QueryBatch
from lknn.index.ranges import ROW_IDS
from lknn.index.searcher import IndexView, SearchedBlock
from lknn.store.dataset import Dataset


@dataclass(frozen=True)
class FileQueries:
    """These are `index.queries.Queries` that are read from an ingested dataset."""

    dataset: Dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def slice(self, start: int, stop: int) -> "FileQueries":
        return FileQueries(self.dataset.slice(start, stop))

    def kept(self) -> np.ndarray:
        return self.dataset.kept()

    def load(self, index: IndexView) -> QueryBatch:
        return QueryBatch(encode_dataset(self.dataset, index.encoder))

    @property
    def file_starts(self) -> np.ndarray:
        return np.maximum([source.first - self.dataset.start for source in self.dataset.sources], 0)


def dataset_of(block: SearchedBlock) -> Dataset:
    """Return the ingested rows of a block whose queries came from files."""
    assert isinstance(block.task.queries, FileQueries)
    return block.task.queries.dataset


def encode_dataset(dataset: Dataset, encoder: Encoder, as_rows: bool = False) -> np.ndarray:
    """Encode a dataset's kept rows as queries, or as an index's own rows."""
    transform, metric, count = encoder.transform, encoder.metric, int(dataset.kept().sum())
    encoded, at = None, 0
    for records in dataset.records(dataset.width + sum(transform.category_counts)):
        categories = records.categories
        if as_rows and not transform.one_hot:
            # A missing category matches none, so each gets a code of its own.
            categories = tuple(np.where(c < 0, -2 - records.row_numbers, c) for c in categories)
        values = transform.apply(records.numbers, categories)
        values = metric.encode_rows(values) if as_rows else metric.encode_queries(values)
        if len(values) == count:
            return values
        if encoded is None:
            encoded = np.empty((count, values.shape[1]), values.dtype)
        elif not np.can_cast(values.dtype, encoded.dtype):  # Files may differ in precision.
            encoded[at:] = 0
            encoded = encoded.astype(values.dtype)
        encoded[at : at + len(values)], at = values, at + len(values)
    assert encoded is not None
    return encoded


def stored_arrays(
    dataset: Dataset, encoder: Encoder, payload: Sequence[str]
) -> dict[str, np.ndarray]:
    """Give a dataset's kept rows as an index stores them, with their row ids and payload."""
    values = encode_dataset(dataset, encoder, as_rows=True)
    row_ids = dataset.start + np.flatnonzero(dataset.kept())
    return {"values": values, ROW_IDS: row_ids} | {name: dataset.payload(name) for name in payload}
