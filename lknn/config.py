"""A job's options."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """How to read text files. None means: tell from the file."""

    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    decimal: str | None = None


@dataclass(frozen=True)
class Roles:
    """What each column of the training files is for."""

    label: str | None = None
    target: str | None = None
    id: str | None = None
    features: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
