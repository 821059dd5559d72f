"""A segment is written from ingested rows, from an index's stored ones, or from both.

That adds rows to an index, merges its segments, and rewrites it whole. The transform is kept, so
stored rows need no training files, and keep their values to the last bit.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lknn.config import Preparation
from lknn.errors import InputError
from lknn.index import partitioning
from lknn.index.engines.inverted import PEAK_COPIES
from lknn.index.ranges import HOSTS, ROW_IDS, Range, count_rows, slice_ranges
from lknn.preprocessing.projection import fit_projection
from lknn.preprocessing.transform import Transform
from lknn.runtime import cache
from lknn.runtime.job import Job
from lknn.search.queries import stored_arrays
from lknn.search.sharded import grouped
from lknn.stages.partition import plan_partitions, require_few_partitions, spool_by_partition
from lknn.stages.trees import PartitionRows, build_trees
from lknn.store.dataset import Dataset
from lknn.store.groups import read_ranges, write_range
from lknn.store.layout import Layout, load_encoder, load_router
from lknn.store.row_ids import Numbering
from lknn.store.shuffle import Spool, bucket_ranges, spool
from lknn.store.stored_rows import read_deleted, read_live_rows
from lknn.tasks import Task
from lknn.threads import chunks, map_in_threads

_SAMPLED_VALUES = 1 << 23  # read by one task that samples them
_BUCKETS_IN_PARTITION = 8
_ROUTED_AT_ONCE = 1 << 14
_SPARSE_BYTES = 32 << 20  # of a partition, so that a later job with little memory can load one
_VALUE_BYTES, _ROW_BYTES = 12, 32  # of a sparse row's value with its column, and of all else
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class NewRows:
    """These are an ingested dataset's kept rows, whose row ids `numbering` gives."""

    dataset: Dataset
    numbering: Numbering

    def runs(self, rows: int) -> list["NewRows"]:
        return [replace(self, dataset=run) for run in self.dataset.runs(rows)]

    def sparse_runs(self) -> list[tuple["NewRows", int, int]]:
        """Cut sparse rows where they are stored apart. Each run has its rows and its bytes."""
        blocks = zip(self.dataset.by_block(), self.dataset.blocks, strict=True)
        return [
            (replace(self, dataset=own), len(own), _VALUE_BYTES * b.stored) for own, b in blocks
        ]

    def count(self) -> int:
        return int(self.dataset.kept().sum())

    def read(self, target: Layout) -> Arrays:
        dataset = replace(self.dataset, vocabulary=target.vocabulary)
        arrays = stored_arrays(dataset, load_encoder(target.encoder), target.payload)
        return arrays | {ROW_IDS: self.numbering.apply(arrays[ROW_IDS])}


@dataclass(frozen=True)
class OldRows:
    """These are the rows `start:stop` of a layout's one partition, but for the deleted ones."""

    layout: Layout
    start: int
    stop: int

    @classmethod
    def of(cls, layout: Layout, first_segment: int = 0) -> list["OldRows"]:
        """List the rows of the segments from one on."""
        wanted = (part for part in layout.partitions if part.segment >= first_segment)
        return [cls(layout.only(partition), 0, partition.rows) for partition in wanted]

    def runs(self, rows: int) -> list["OldRows"]:
        return [replace(self, start=own.start, stop=own.stop) for own in chunks(self.stop, rows)]

    def sparse_runs(self) -> list[tuple["OldRows", int, int]]:
        return [(self, self.stop, self.layout.partitions[0].bytes)]

    def count(self) -> int:
        return int((~read_deleted(self.layout.partitions[0])[self.start : self.stop]).sum())

    def read(self, target: Layout) -> Arrays:
        names, (partition,) = ("values", ROW_IDS, *target.payload), self.layout.partitions
        return read_live_rows(self.layout, partition, names, self.start, self.stop)


@dataclass(frozen=True)
class Gathered:
    """These rows are to become a segment of `target`, with hosts if that has a router."""

    sources: tuple[NewRows | OldRows, ...]
    target: Layout
    update: int  # how many came before this one

    def runs(self, rows: int) -> list["Gathered"]:
        """Cut the rows into runs, each of which a task can carry and read."""
        return [replace(self, sources=(run,)) for own in self.sources for run in own.runs(rows)]

    def read(self) -> Arrays:
        parts = [self._with_categories(source.read(self.target)) for source in self.sources]
        arrays = {
            name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])
        }
        if self.target.router:
            router, values = load_router(self.target.router), arrays["values"]
            project = load_encoder(self.target.encoder).project
            some = chunks(len(values), _ROUTED_AT_ONCE)
            hosts = map_in_threads(lambda own: router.best_cells(project(values[own])), some)
            arrays[HOSTS] = np.concatenate([np.zeros(0, np.int64), *hosts])
        return arrays

    def _with_categories(self, arrays: Arrays) -> Arrays:
        """Encode the categories afresh, since the vocabulary may have changed."""
        encoder = load_encoder(self.target.encoder)
        transform, metric = encoder.transform, encoder.metric
        if "categories" not in arrays or transform.mixes_columns or metric.is_packed:
            return arrays
        assert transform.fill is not None
        # Row ids change, so only with the update's number do they make a code that is unique.
        unique = arrays[ROW_IDS] + ((self.update + 1) << 36)
        codes = transform.with_own_gaps(list(arrays["categories"].T), unique)
        appending = Transform(category_counts=transform.category_counts, one_hot=transform.one_hot)
        values = appending.apply(arrays["values"][:, : len(transform.fill)], codes)
        return arrays | {"values": metric.encode_rows(values)}


def write_segment(
    job: Job,
    layout: Layout,
    sources: Sequence[NewRows | OldRows],
    rows: int,
    update: int,
    engine: str,
    options: Preparation,
) -> Layout:
    """Return the layout with the sources' `rows` as a further segment.

    If the layout has no partitions, the rows are the whole index, and get a new projection.
    """
    gathered = Gathered(tuple(sources), replace(layout, partitions=()), update)
    partitions: Sequence[PartitionRows]
    if load_encoder(layout.encoder).metric.is_sparse:
        partitions, rows = job.stage("partition", _partition_sparse, job, gathered, options)
    else:
        layout, partitions = job.stage(
            "partition", _partition, job, layout, gathered, rows, engine, options
        )
    return job.stage("trees", build_trees, job, partitions, layout, rows, engine, options)


def _partition(
    job: Job, layout: Layout, gathered: Gathered, rows: int, engine: str, options: Preparation
) -> tuple[Layout, Sequence[PartitionRows]]:
    encoder = load_encoder(layout.encoder)
    width = encoder.projection.row_width
    rate = partitioning.sample_rows(rows, width, options.partition_rows) / rows
    unrouted = replace(gathered, target=replace(gathered.target, router=None))
    runs = unrouted.runs(_SAMPLED_VALUES // width + 1)
    samples = job.run([Task(_sample, run, rate, options.seed) for run in runs])
    drawn = read_ranges(samples, ("values", ROW_IDS))
    sample, row_ids = drawn["values"], drawn[ROW_IDS]
    if not layout.partitions:
        encoder = replace(encoder, projection=fit_projection(encoder.metric, sample, options.seed))
        layout = replace(layout, encoder=job.keep(encoder))
        gathered = replace(gathered, target=layout)
    count, run_rows = plan_partitions(job, encoder, sample[0].nbytes, rows, layout.payload, options)
    if count == 1:
        return layout, [gathered]
    if not layout.router:
        splits = job.keep(partitioning.fit_partitions(encoder, sample, row_ids, count, engine))
        return layout, bucket_ranges(
            job.run([Task(_spool, run, splits) for run in gathered.runs(run_rows)])
        )
    # The rows are put roughly in their hosts' order and cut evenly, so few hosts have two cells.
    tasks = [
        Task(_spool_by_host, run, _BUCKETS_IN_PARTITION * count) for run in gathered.runs(run_rows)
    ]
    ranges = list(itertools.chain(*bucket_ranges(job.run(tasks))))
    cuts = chunks(count_rows(ranges), -(-rows // count))
    return layout, [slice_ranges(ranges, own.start, own.stop) for own in cuts]


def _partition_sparse(
    job: Job, gathered: Gathered, options: Preparation
) -> tuple[list[Gathered], int]:
    """Cut sparse rows, in their order, into partitions that fit a worker. Also count the rows.

    Every query meets them all, so it would gain nothing if similar ones were together.
    """
    stored = [run for source in gathered.sources for run in source.sparse_runs()]
    usual = max(_SPARSE_BYTES, sum(size for *_, size in stored) / partitioning.USUAL_PARTITIONS)
    most_bytes = min(usual, job.budget.task / 2 / PEAK_COPIES)
    most_rows = options.partition_rows or most_bytes / _ROW_BYTES
    runs: list[tuple[NewRows | OldRows, float]] = []  # each with its share of a partition
    for source, rows, size in stored:
        row_share = max((size / rows + _ROW_BYTES) / most_bytes, 1 / most_rows)
        step = max(round(1 / row_share), 1)
        sizes = (own.stop - own.start for own in chunks(rows, step))
        runs += zip(source.runs(step), (count * row_share for count in sizes), strict=True)
    groups = [tuple(run for run, _ in own) for own in grouped(runs, lambda own: own[1], 1)]
    require_few_partitions(len(groups))
    counts = job.run([Task(_count, group) for group in groups])
    if not sum(counts):
        raise InputError("A fold has no training rows. Use fewer folds, or more rows.")
    held = itertools.compress(groups, counts)
    return [replace(gathered, sources=group) for group in held], sum(counts)


def _count(folder: str, sources: Sequence[NewRows | OldRows]) -> int:
    return sum(source.count() for source in sources)


def _sample(folder: str, run: Gathered, rate: float, seed: int) -> Range:
    arrays = run.read()
    count = len(arrays[ROW_IDS])
    rng = np.random.default_rng([seed, *arrays[ROW_IDS][:1].tolist()])
    some = np.sort(rng.choice(count, min(int(np.ceil(rate * count)), count), replace=False))
    return write_range(folder, {name: arrays[name][some] for name in ("values", ROW_IDS)})


def _spool(folder: str, run: Gathered, stored_splits: str) -> Spool:
    cache.clear()
    return spool_by_partition(folder, run.read(), load_encoder(run.target.encoder), stored_splits)


def _spool_by_host(folder: str, run: Gathered, buckets: int) -> Spool:
    cache.clear()
    arrays, cells = run.read(), load_router(run.target.router).cells
    return spool(folder, arrays, arrays[HOSTS] * buckets // cells, buckets)
