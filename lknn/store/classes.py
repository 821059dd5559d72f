"""These functions match the spellings that programs give one class, such as 1 and 1.0."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal

import numpy as np

from lknn.io.readers.parsing import common_spelling


def styles(names: Collection[str]) -> set[str]:
    """Return a few examples that show how these labels spell whole numbers and booleans.

    "0" stands for any label such as 7, and "0.0" for any such as 7.0. A boolean stands for itself.
    """
    numbers = (re.fullmatch(r"-?\d+(\.0)?", name) for name in names)
    flags = {name for name in names if name.lower() in ("true", "false")}
    return flags | {f"0{number[1] or ''}" for number in numbers if number}


def spelled_type(names: Collection[str]) -> str:
    """Return the type that pandas would read these labels as.

    The type is "string" if reading would merge two labels, or drop leading zeros as in 007.
    """
    readings: list[tuple[str, str, Callable[[str], object]]] = [
        ("int64", r"[+-]?(0|[1-9]\d{0,17})", int),
        ("float64", r"[+-]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?", float),
        ("bool", r"[Tt]rue|TRUE|[Ff]alse|FALSE", str.lower),
    ]
    for kind, pattern, value in readings:
        if all(re.fullmatch(pattern, name, re.ASCII) for name in names):
            return kind if len(set(map(value, names))) == len(names) else "string"
    return "string"


def has_two_spellings(names: Collection[str]) -> bool:
    """Return whether two of the names are spellings of the same class."""
    return len(set(map(common_spelling, names))) < len(names)


def one_spelling_each(names: Collection[str], key: Callable[[str], str]) -> set[str]:
    """Keep the shortest of the names that share a `key`, since that is the one people type."""
    longest_first = sorted(names, key=lambda name: (len(name), name), reverse=True)
    return set({key(name): name for name in longest_first}.values())


def composed(name: str) -> str:
    """Join each accent to its letter. macOS stores them apart, and both forms look the same."""
    return unicodedata.normalize("NFC", name)


def as_trained(names: Sequence[str], classes: np.ndarray) -> list[str]:
    """Respell each label as it is spelled in `classes`, the training vocabulary.

    Spellings that the vocabulary holds as separate classes are not merged.
    """
    known = set(classes.tolist())
    if not known.issuperset(names):
        for key in (_meaning, common_spelling, composed):
            if len(spelled := {key(name): name for name in known}) == len(known):
                return [spelled.get(key(name), name) for name in names]
    return list(names)


def _meaning(name: str) -> str:
    """Return the common spelling, also taking 1.00 and NumPy's 1.000e+00 to mean 1."""
    if re.fullmatch(r"-?\d+\.\d+(e[+-]\d\d)?", name) and (value := Decimal(name)) == int(value):
        return str(int(value))
    return common_spelling(name)
