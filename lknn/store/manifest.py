"""This module defines the manifest of an index's version. `disk_format` says how it is stored."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lknn.config import ClassWeight, Engine, Missing, ReadOptions, Weights
from lknn.index.survey import Survey
from lknn.io.records import Schema
from lknn.learned.calibration import Calibration
from lknn.store.codec import from_json, load, to_json
from lknn.store.dataset import Source
from lknn.store.disk_format import FORMAT, checked_part
from lknn.store.layout import Layout
from lknn.store.row_ids import UNCHANGED, Numbering


@dataclass(frozen=True)
class Defaults:
    """These are the options that later jobs use unless they are told otherwise."""

    k: int
    weights: Weights
    engine: Engine
    recall: float
    missing: Missing
    reading: ReadOptions
    class_weight: ClassWeight = "none"


@dataclass(frozen=True)
class Learned:
    """This records how the router was trained and calibrated. The layout locates the router."""

    calibration: str
    device: str
    training_queries: int  # none for a linear router
    saved: float | None = None  # the share of a linear router's scanning that its network saves
    had_train_queries: bool = False


@dataclass(frozen=True)
class Validation:
    """This is the index's score on the `--validate` files."""

    scoring: Literal["accuracy", "r2"]
    score: float
    rows: int


@dataclass(frozen=True)
class Keys:
    """Keys are fingerprints of the inputs and options, so a build redoes only what has changed.

    `rows` covers the options that shape the stored rows, and `router` the router's too. `files`
    covers what decides which rows there are, and `whole` covers everything.
    """

    rows: str
    router: str
    whole: str
    files: str = ""  # In format 1, `rows` covers that.


@dataclass(frozen=True)
class Fit:
    """This records the build that fitted the transform, and how far the rows have moved since."""

    version: str
    rows: int
    updates: int = 0
    changed_rows: int = 0  # added or deleted
    drift: float = 0.0  # see `stages.update.fitness`


@dataclass(frozen=True)
class Change:
    """This says how a version came from the one before it, and why if that took extra work."""

    kind: Literal["full", "update", "merge", "rewrite", "settings"] = "full"
    reason: str | None = None
    files_read: int = 0
    added: int = 0
    deleted: int = 0


@dataclass(frozen=True)
class IdTable:
    """This locates the hashes of some training rows' ids, with the rows' ids at that time."""

    location: str
    rows: int
    numbering: Numbering = UNCHANGED


@dataclass(frozen=True)
class Ids:
    """This records the ids of all the training files' rows, and the rows that they leave out."""

    tables: tuple[IdTable, ...]
    left_out: str | None = None  # a `RowSet` of row ids
    # A row whose id a later one has too is repeated or, if it is left out for that, superseded.
    repeated: int = 0
    superseded: int = 0
    excluded: int = 0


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
    scale: str
    defaults: Defaults
    layout: Layout
    survey: Survey
    learned: Learned | None
    validation: Validation | None
    stages: dict[str, float]
    devices: dict[str, str]
    fit: Fit
    change: Change = field(default_factory=Change)
    ids: Ids | None = None  # None if the rows have no ids, and in format 1
    shaping: dict[str, int] = field(default_factory=dict)  # the options that `compact` must keep

    @property
    def task(self) -> str:
        if self.schema.label is not None:
            return "classification"
        return "search" if self.schema.target is None else "regression"

    @property
    def parts(self) -> list[str]:
        """List the location of every Zarr group that this version uses."""
        locations: list[str] = []

        def listed(location: str) -> str:
            locations.append(location)
            return location

        self.relocated(listed)
        return list(dict.fromkeys(locations))

    def load_calibration(self) -> Calibration | None:
        return load(self.learned.calibration, Calibration) if self.learned else None

    def relocated(self, move: Callable[[str], str]) -> "Manifest":
        """Return a copy with `move` applied to the location of each part.

        Locations are stored relative to the index, so that it can be moved or copied.
        """

        def moved(record: Any, *names: str, **others: Any) -> Any:
            locations = {n: move(location) for n in names if (location := getattr(record, n))}
            return replace(record, **locations, **others)

        old, ids = self.layout, self.ids
        partitions = tuple(moved(p, "location", "deleted", "vocabulary") for p in old.partitions)
        return replace(
            self,
            layout=moved(old, "vocabulary", "encoder", "router", partitions=partitions),
            learned=self.learned and moved(self.learned, "calibration"),
            ids=ids
            and moved(ids, "left_out", tables=tuple(moved(t, "location") for t in ids.tables)),
        )

    def to_stored(self, location: str) -> dict[str, Any]:
        """Return the checked JSON form in format 2. `location` is only for error messages."""
        stored = to_json(self)
        del stored["format"]
        for partition in stored["layout"]["partitions"]:
            del partition["tags"]
        return dict(checked_part(Manifest, stored, location))

    @classmethod
    def from_stored(cls, stored: dict[str, Any], location: str) -> "Manifest":
        """Check and read a manifest in format 2. `location` is only for error messages."""
        return from_json(checked_part(cls, stored, location) | {"format": FORMAT}, cls)
