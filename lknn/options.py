"""An option is declared once, as a field of a dataclass in `config`, and all else follows from it:
its flag and help, its checks, its line in the reference, and what a change to it rebuilds."""

import csv
import dataclasses
import difflib
import io
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from lknn.errors import InputError

T = TypeVar("T")
Rebuilds = Literal["rows", "changes", "router", "manifest"]
LIST = "A,B"  # the metavar of an option whose items are separated by commas


@dataclass(frozen=True)
class Option:
    panel: str  # its heading in the help
    metavar: str | None  # None for a flag, or for a choice among the field's literal values
    help: str
    if_absent: str = ""  # what a default of None means
    rule: tuple[Callable[[Any], bool], str] | None = None  # a test of its value, and that in words
    excludes: str | None = None
    replaces: str | None = None  # The two go together only if they are given in the same place.
    is_location: bool = False
    # The default is the safe one: an option that is forgotten here cannot leave an index stale.
    rebuilds: Rebuilds | None = "rows"


def option(*described: Any, default: Any = None, **details: Any) -> Any:
    """Make a dataclass's field, from its default and the arguments of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(*described, **details)})


def declared(kind: Any) -> dict[str, Option]:
    return {field.name: field.metadata["option"] for field in dataclasses.fields(kind)}


def narrow(options: Any, kind: type[T]) -> T:
    """Take the part of some options that belongs to one of their base classes."""
    return kind(**{name: getattr(options, name) for name in declared(kind)})


def changed_values(options: Any, rebuilds: Rebuilds) -> dict[str, Any]:
    """Give the options of that effect which are not at their defaults.

    Leaving the others out lets a later release add an option without making indexes stale.
    """
    values = {
        n: getattr(options, n) for n, o in declared(options).items() if o.rebuilds == rebuilds
    }
    return {name: value for name, value in values.items() if value != getattr(type(options), name)}


def parse_options(kind: type[T], given: Mapping[str, Any]) -> T:
    """Check options by name, type and range."""
    from pydantic import TypeAdapter, ValidationError

    values, known = dict(given), declared(kind)
    refuse_unknown(values, known, "")
    for name, value in values.items():
        if known[name].metavar == LIST and isinstance(value, str):
            values[name] = split_list(value)
        elif name == "na_values":  # The code for a missing value is often a number.
            values[name] = list(map(str, value if isinstance(value, Iterable) else [value]))
        elif isinstance(getattr(kind, name), tuple) and isinstance(value, str):
            values[name] = [value]
    try:
        options = TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        reasons = [problem["msg"] for problem in error.errors() if problem["loc"][0] == name]
        raise InputError(f"{flag(name)} {values[name]!r}: {'; or: '.join(reasons)}.") from None
    check_options(options)
    return options


def check_options(options: Any) -> None:
    given = {name: value for name, value in vars(options).items() if value not in (None, ())}
    for name, own in declared(options).items():
        if name in given and own.rule and not own.rule[0](given[name]):
            raise InputError(f"{flag(name)} is {given[name]}, but must be {own.rule[1]}.")
        if name in given and own.excludes and own.excludes in given:
            raise InputError(f"Give {flag(own.excludes)} or {flag(name)}, not both.")
    if given.get("p", 2) != 2 and "minkowski" not in options.metric:
        raise InputError("-p is the power of the Minkowski distance. Add --metric minkowski.")
    if given.get("latest") and "id" not in given:
        raise InputError("--latest goes by the rows' ids. Name them with --id.")
    if "floor" in given and not options.validate:
        raise InputError("--floor is a score on validation files. Name them with --validate.")
    for name in ("label", "target", "id", "row_weight", "group"):
        if name in given and not given[name].strip():
            raise InputError(f"{flag(name)} is empty. A first column with no name is 'Unnamed: 0'.")
    if getattr(options, "metric", None) == ():
        raise InputError("--metric names no distance.")


def flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"


def split_list(text: str) -> list[str]:
    """Give the items of `A,B`. One that holds a comma is put in double quotes, as in a CSV file."""
    parts = next(csv.reader([text], skipinitialspace=True), [])
    return [part.strip() for part in parts if part.strip()]


def join_list(items: Iterable[str]) -> str:
    csv.writer(line := io.StringIO()).writerow(items)
    return line.getvalue().rstrip("\r\n")


def refuse_unknown(values: Mapping[str, Any], known: Iterable[str], where: str) -> None:
    for name in values.keys() - set(known):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"{where}{name!r} is not an option of this job.{hint}")
