"""This module defines the manifest of an index's version. `disk_format` says how it is stored."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from lknn.config import Engine, Missing, ReadOptions, Weights
from lknn.index.survey import Survey
from lknn.io.records import Schema
from lknn.learned.calibration import Calibration
from lknn.store.codec import from_json, load, to_json
from lknn.store.dataset import Source
from lknn.store.disk_format import FORMAT, checked_part
from lknn.store.layout import Layout


@dataclass(frozen=True)
class Defaults:
    """These are the options that later jobs use unless they are told otherwise."""

    k: int
    weights: Weights
    engine: Engine
    recall: float
    missing: Missing
    reading: ReadOptions


@dataclass(frozen=True)
class Learned:
    """This records how the router was trained and calibrated. The layout locates the router."""

    calibration: str
    device: str
    training_queries: int  # none for a linear router
    saved: float | None = None  # the share of a linear router's scanning that its network saves


@dataclass(frozen=True)
class Validation:
    """This is the index's score on the `--validate` files."""

    scoring: Literal["accuracy", "r2"]
    score: float
    rows: int


@dataclass(frozen=True)
class Keys:
    """Keys are fingerprints of the inputs and options, so a build redoes only what has changed.

    `rows` covers the stored rows, `router` covers the router too, and `whole` covers everything.
    """

    rows: str
    router: str
    whole: str


@dataclass(frozen=True)
class Manifest:
    """A manifest holds the settings, the statistics and the parts' locations of one version."""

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
        """List the location of every Zarr group that this version uses."""
        layout = self.layout
        optional = [layout.router, self.learned.calibration if self.learned else None]
        partitions = [partition.location for partition in layout.partitions]
        return [layout.vocabulary, layout.encoder, *partitions, *filter(None, optional)]

    def load_calibration(self) -> Calibration | None:
        return load(self.learned.calibration, Calibration) if self.learned else None

    def relocated(self, move: Callable[[str], str]) -> "Manifest":
        """Return a copy with `move` applied to the location of each part.

        Locations are stored relative to the index, so that it can be moved or copied.
        """
        old, learned = self.layout, self.learned
        partitions = tuple(replace(part, location=move(part.location)) for part in old.partitions)
        router = old.router and move(old.router)
        layout = Layout(move(old.vocabulary), move(old.encoder), old.payload, partitions, router)
        learned = learned and replace(learned, calibration=move(learned.calibration))
        return replace(self, layout=layout, learned=learned)

    def to_stored(self, location: str) -> dict[str, Any]:
        """Return the checked JSON form in format 2. `location` is only for error messages."""
        stored = to_json(self)
        del stored["format"]
        layout = stored["layout"]
        segment = {"sources": stored.pop("sources"), "partitions": layout.pop("partitions")}
        layout["segments"] = [segment | {"deleted": None}]
        layout |= {"learned_distance": None, "storage": "dense"}
        return dict(checked_part(Manifest, stored, location))

    @classmethod
    def from_stored(cls, stored: dict[str, Any], location: str) -> "Manifest":
        """Check and read a manifest in format 2. `location` is only for error messages."""
        layout = checked_part(cls, stored, location)["layout"]
        (segment,) = layout["segments"]
        rows = {"sources": segment["sources"], "layout": layout | segment}
        return from_json(stored | rows | {"format": FORMAT}, cls)
