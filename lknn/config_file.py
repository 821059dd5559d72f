"""A config file gives options in TOML.

Top-level keys apply to every job that has such an option, and a job's own table overrides them.
Paths are relative to the file.
"""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lknn.config import JOB_OPTIONS, BuildOptions, PredictOptions, ServeOptions
from lknn.errors import InputError
from lknn.options import T, declared, parse_options, refuse_unknown

_TABLES = JOB_OPTIONS | {"serve": ServeOptions}
_EVERY = {name: own for kind in _TABLES.values() for name, own in declared(kind).items()}


@dataclass(frozen=True)
class Served:
    """These are the options of `lknn serve`, and of the two jobs that it schedules."""

    serve: ServeOptions
    build: BuildOptions
    predict: PredictOptions


def load_options(kind: type[T], given: Mapping[str, Any], path: str | os.PathLike[str] | None) -> T:
    """Parse the given options, taking any that are absent or None from the file at `path`."""
    values = {name: value for name, value in given.items() if value is not None}
    if path is not None:
        values = _overridden(kind, _read(os.fspath(path), kind), values)
    return parse_options(kind, values)


def load_served(path: str) -> Served:
    """Read the options for `lknn serve`, and check that they give it something to do."""
    try:
        own = load_options(ServeOptions, {}, path)
    except InputError as error:
        raise InputError(
            str(error).replace("--", "[serve] ", str(error).startswith("--"))
        ) from None
    if not own.index or not (own.training or own.watch) or bool(own.watch) != bool(own.out):
        raise InputError(
            f"{path}: its [serve] table needs `index`, with `training` to build it, or `watch` and "
            "`out` to classify with it, or all four."
        )
    return Served(own, load_options(BuildOptions, {}, path), load_options(PredictOptions, {}, path))


def _overridden(kind: Any, values: Mapping[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    """Merge `others` over `values`, dropping any value that one of `others` rules out."""
    pairs = [(name, own.excludes or own.replaces) for name, own in declared(kind).items()]
    excluded = {b for pair in pairs for a, b in (pair, pair[::-1]) if a in others}
    return {name: values[name] for name in values.keys() - excluded} | others


def _read(path: str, kind: Any) -> dict[str, Any]:
    """Return the file's options for the job whose options have the type `kind`."""
    try:
        with open(whole := os.path.abspath(os.path.expanduser(path)), encoding="utf-8-sig") as file:
            document = tomllib.loads(file.read())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read this config file: {error}") from None

    def beside(value: Any) -> Any:
        """Resolve a path, or a list of paths, against the config file's folder."""
        if isinstance(value, list):
            return list(map(beside, value))
        if not isinstance(value, str) or not value or "://" in value:
            return value
        return os.path.normpath(os.path.join(os.path.dirname(whole), os.path.expanduser(value)))

    def options(table: Mapping[str, Any]) -> dict[str, Any]:
        named = {key.replace("-", "_"): value for key, value in table.items()}
        if len(named) < len(table):
            raise InputError(f"{path} gives an option twice, with a hyphen and with an underscore.")
        return named | {n: beside(named[n]) for n in named if n in _EVERY and _EVERY[n].is_location}

    tables = {job: document.pop(job) for job in _TABLES if isinstance(document.get(job), dict)}
    own = options(next((tables.get(job, {}) for job in _TABLES if _TABLES[job] is kind), {}))
    shared, known = options(document), declared(kind)
    refuse_unknown(shared, _EVERY, f"{path}: ")
    refuse_unknown(own, known, f"{path}: ")
    return _overridden(kind, {name: shared[name] for name in shared.keys() & known}, own)
