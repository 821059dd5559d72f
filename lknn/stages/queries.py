"""The places that queries come from, and drawing samples of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lknn.index.probing import nearest_cells
from lknn.runtime.job import Job
from lknn.store.dataset import Dataset
from lknn.store.groups import Range, read_ranges, slice_ranges, write_group
from lknn.store.layout import Layout, Model, load_cell_summaries, load_model

_DRAW_VALUES = 1 << 23


@dataclass(frozen=True)
class Asked:
    """Encoded queries. Rows of the index bring their `numbers`, to be left out of their own
    answers; training queries may bring the cells to search; those of a parcel, their positions in
    their block; and any may bring thresholds of their own, in place of the search's."""

    values: np.ndarray
    numbers: np.ndarray | None = None
    probes: np.ndarray | None = None
    owners: np.ndarray | None = None
    logits: np.ndarray | None = None


@dataclass(frozen=True)
class Strata:
    """Each query's stratum (see `learned.drift`), from its stored novelty."""

    novelty: tuple[Range, ...]
    edges: tuple[float, ...]

    def slice(self, start: int, stop: int) -> "Strata":
        return replace(self, novelty=slice_ranges(self.novelty, start, stop))

    def read(self) -> np.ndarray:
        """A query that was not measured has NaN, and is in the first."""
        novelty = read_ranges(self.novelty, ["novelty"])["novelty"]
        return np.sum([novelty > edge for edge in self.edges], axis=0)


@dataclass(frozen=True)
class FileQueries:
    """Its length counts the rows that cannot be answered too."""

    dataset: Dataset
    strata: Strata | None = None
    logits: np.ndarray | None = (
        None  # a threshold for each stratum of each of the dataset's sources
    )

    def __len__(self) -> int:
        return len(self.dataset)

    def slice(self, start: int, stop: int) -> "FileQueries":
        dataset = self.dataset.slice(start, stop)
        if self.logits is None:
            return FileQueries(dataset)
        first = self.dataset.sources.index(dataset.sources[0])
        logits = self.logits[first : first + len(dataset.sources)]
        return FileQueries(dataset, self.strata and self.strata.slice(start, stop), logits)

    def kept(self) -> np.ndarray:
        return self.dataset.kept()

    def ask(self, model: Model) -> Asked:
        dataset, logits = self.dataset, None
        if self.logits is not None:
            rows = np.arange(dataset.start, dataset.stop)
            files = np.searchsorted([source.first for source in dataset.sources], rows, "right") - 1
            logits = self.logits[files, self.strata.read() if self.strata else 0][self.kept()]
        return Asked(encode_dataset(dataset, model), logits=logits)


@dataclass(frozen=True)
class StoredQueries:
    """An index's own rows, or a sample drawn earlier."""

    ranges: tuple[Range, ...]
    own_row_counts: bool = False
    probed: bool = False
    logits: np.ndarray | None = None  # each one's threshold

    def __len__(self) -> int:
        return sum(stop - start for _, start, stop in self.ranges)

    def slice(self, start: int, stop: int) -> "StoredQueries":
        logits = None if self.logits is None else self.logits[start:stop]
        return replace(self, ranges=slice_ranges(self.ranges, start, stop), logits=logits)

    def kept(self) -> np.ndarray:
        return np.ones(len(self), bool)

    def ask(self, model: Model) -> Asked:
        names = ["values", "probes", "owners", "logits"] + ["numbers"] * (not self.own_row_counts)
        asked = Asked(**read_ranges(self.ranges, names))
        return asked if self.logits is None else replace(asked, logits=self.logits)


Queries = FileQueries | StoredQueries


def runs(queries: Queries, rows: int) -> list[Queries]:
    return [queries.slice(start, start + rows) for start in range(0, len(queries), rows)]


def encode_dataset(dataset: Dataset, model: Model, as_rows: bool = False) -> np.ndarray:
    """As queries, or as an index's own rows."""
    transform, metric, blocks = model.transform, model.metric, []
    for records in dataset.records(dataset.width + sum(transform.category_counts)):
        categories = records.categories
        if as_rows and not transform.one_hot:
            # A missing category matches none, so each gets a code of its own.
            categories = tuple(np.where(c < 0, -2 - records.row_numbers, c) for c in categories)
        values = transform.apply(records.numbers, categories)
        blocks.append(metric.encode_rows(values) if as_rows else metric.encode_queries(values))
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def disjoint_samples(population: int, sizes: Sequence[int], *seed: int) -> list[np.ndarray]:
    """Earlier samples are filled first when there is too little for all."""
    drawn = np.random.default_rng(seed).choice(population, min(sum(sizes), population), False)
    return [np.sort(sample) for sample in np.split(drawn, np.cumsum(sizes)[:-1])]


def draw_step(layout: Layout) -> int:
    """How many queries a task takes that only looks at them."""
    return max(_DRAW_VALUES // len(load_model(layout.model).sketch.origin), 1)


def draw(
    job: Job,
    layout: Layout,
    queries: Queries,
    samples: Sequence[np.ndarray],
    probes: Sequence[int | None] = (),
) -> list[StoredQueries]:
    """Store the queries at each sample's sorted positions, in one pass over them.

    A sample with a count of `probes` also gets its queries' nearest cells.
    """
    step = draw_step(layout)
    parts, wanted = [], tuple(probes) or (None,) * len(samples)
    for start in range(0, len(queries), step):
        inside = [s[slice(*np.searchsorted(s, [start, start + step]))] - start for s in samples]
        if any(map(len, inside)):
            parts.append((layout, queries.slice(start, start + step), inside, wanted))
    drawn = job.run(_draw_part, parts)
    return [
        StoredQueries(tuple(part[at] for part in drawn if part[at].stop), probed=bool(count))
        for at, count in enumerate(wanted)
    ]


def _draw_part(
    folder: str,
    layout: Layout,
    queries: Queries,
    samples: Sequence[np.ndarray],
    probes: Sequence[int | None],
) -> list[Range]:
    model, kept = load_model(layout.model), queries.kept()
    asked, among_kept, ranges = queries.ask(model), np.cumsum(kept) - 1, []
    for number, (positions, count) in enumerate(zip(samples, probes, strict=True)):
        chosen = among_kept[positions[kept[positions]]]
        arrays = {"values": asked.values[chosen]}
        if asked.numbers is not None:
            arrays["numbers"] = asked.numbers[chosen]
        if count and len(chosen):
            points = model.sketch.points(model.metric, arrays["values"])
            arrays["probes"] = nearest_cells(
                load_cell_summaries(layout.partitions)[0], points, count
            )
        write_group(f"{folder}/{number}", arrays)
        ranges.append(Range(f"{folder}/{number}", 0, len(chosen)))
    return ranges
