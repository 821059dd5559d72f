"""The description of one index version."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from lknn.config import Engine, Missing, ReadOptions, Weights
from lknn.formats.records import Schema
from lknn.index.planner import Costs
from lknn.store.dataset import Source
from lknn.store.layout import Layout


@dataclass(frozen=True)
class Defaults:
    """What later jobs use unless they are told otherwise."""

    k: int
    weights: Weights
    engine: Engine
    recall: float
    missing: Missing
    reading: ReadOptions


@dataclass(frozen=True)
class Survey:
    """What a sample of the rows, each left out of its own search, showed."""

    costs: Costs
    far_distance: float | None  # the 99th percentile of the distance to the nearest different row
    router_pays: bool
    label_probes: int | None  # None where labels are exact
    label_recall: float


@dataclass(frozen=True)
class Learned:
    """A trained router's record. The router itself is in the layout."""

    calibration: str
    device: str
    training_queries: int


@dataclass(frozen=True)
class Validation:
    scoring: Literal["accuracy", "r2"]
    score: float
    rows: int


@dataclass(frozen=True)
class Keys:
    """Fingerprints of the inputs and settings, so that a build redoes only what they change."""

    rows: str
    router: str
    whole: str


@dataclass(frozen=True)
class Manifest:
    version: str
    created: str
    lknn: str
    format: int
    keys: Keys
    schema: Schema
    sources: tuple[Source, ...]
    dropped: int
    imputed: int
    scale: str
    defaults: Defaults
    layout: Layout
    survey: Survey
    learned: Learned | None
    validation: Validation | None
    stages: dict[str, float]
    devices: dict[str, str]

    @property
    def task(self) -> str:
        if self.schema.label is not None:
            return "classification"
        return "search" if self.schema.target is None else "regression"

    @property
    def parts(self) -> list[str]:
        layout = self.layout
        optional = [layout.router, self.learned.calibration if self.learned else None]
        partitions = [partition.location for partition in layout.partitions]
        return [layout.vocabulary, layout.model, *partitions, *filter(None, optional)]

    def relocated(self, move: Callable[[str], str]) -> "Manifest":
        """Stored locations are relative to the index, so that it can be moved or copied."""
        old, learned = self.layout, self.learned
        partitions = tuple(replace(part, location=move(part.location)) for part in old.partitions)
        router = old.router and move(old.router)
        return replace(
            self,
            layout=Layout(move(old.vocabulary), move(old.model), partitions, router),
            learned=learned and replace(learned, calibration=move(learned.calibration)),
        )
