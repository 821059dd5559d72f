"""One class under the several spellings that programs give it: 1 and 1.0, True and true."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal

import numpy as np

from lknn.io.readers.parsing import common_spelling


def styles(names: Collection[str]) -> set[str]:
    """The few that stand for all the labels which have other spellings: 0.0 for any such as 7.0."""
    numbers = (re.fullmatch(r"-?\d+(\.0)?", name) for name in names)
    flags = {name for name in names if name.lower() in ("true", "false")}
    return flags | {f"0{number[1] or ''}" for number in numbers if number}


def spelled_type(names: Collection[str]) -> str:
    """The type that pandas reads these labels as, if it keeps them apart; but 007 stays text."""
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
    return len(set(map(common_spelling, names))) < len(names)


def one_spelling_each(names: Collection[str], key: Callable[[str], str]) -> set[str]:
    """Of the names with one `key`, the shortest, which is the one that people type."""
    longest_first = sorted(names, key=lambda name: (len(name), name), reverse=True)
    return set({key(name): name for name in longest_first}.values())


def composed(name: str) -> str:
    """With each accent joined to its letter. macOS stores them apart, and both look the same."""
    return unicodedata.normalize("NFC", name)


def as_trained(names: Sequence[str], classes: np.ndarray) -> list[str]:
    """Each label as the vocabulary spells it, unless that itself tells such spellings apart."""
    known = set(classes.tolist())
    if not known.issuperset(names):
        for key in (_meaning, common_spelling, composed):
            if len(spelled := {key(name): name for name in known}) == len(known):
                return [spelled.get(key(name), name) for name in names]
    return list(names)


def _meaning(name: str) -> str:
    """Also takes 1.00, and 1.000e+00 as NumPy saves it, for 1."""
    if re.fullmatch(r"-?\d+\.\d+(e[+-]\d\d)?", name) and (value := Decimal(name)) == int(value):
        return str(int(value))
    return common_spelling(name)
