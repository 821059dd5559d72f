"""This module matches the names that users type to the columns and arrays of a file."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from lknn.errors import InputError
from lknn.io.errors import shown

# pandas and Dask give these names to an index that had none.
UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")
SUGGESTIONS = 5
# A name is split into words at punctuation, at digits and at the capitals of CamelCase.
_WORDS = re.compile(r"[A-Z]+(?![^\W\dA-Z_])|[A-Z]?[^\W\dA-Z_]+|[#№]")
_ID_WORDS = {"id", "uid", "uuid", "guid", "identifier"}
_ROW_NUMBER = re.compile(r"#|index|idx|level_\d|row[ _.]?(id|n[or]|num|number|index|names?)?")
_JOINED_ID = re.compile(r"(?!.*(paid|acid|quid|fluid|valid|grid|brid|lipid|solid|humid|bid)$).+id")
_NUMBERING_WORDS = {"no", "nr", "num", "number", "key", "pk", "serial", "idx", "#", "№"}


def fold(name: str) -> str:
    """Normalise a name's letter case, spaces and Unicode form, so that near matches are equal."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def likeness_note(column: str | None, values: Iterable[str]) -> str | None:
    """Return a warning if two of a column's values differ only in their spelling, as in case.

    They are never merged, since Aa and AA can be two genotypes.
    """
    seen: dict[str, str] = {}
    for value in sorted(values):
        if (first := seen.setdefault(fold(value).rstrip("."), value)) != value:
            return (
                f"Column {shown(column)} has both {shown(first)} and {shown(value)}, which count "
                "as different values. If they are one, spell them alike."
            )
    return None


def is_unnamed(name: str) -> bool:
    return UNNAMED.fullmatch(name) is not None


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


def names_an_id(name: str) -> bool:
    """Return whether a name begins or ends with a word for an id, as PassengerId does."""
    words = words_of(name)
    return bool(words) and (words[0] in _ID_WORDS or words[-1] in _ID_WORDS)


def names_the_rows(name: str) -> bool:
    """Return whether pandas, R or a database gives this name to a column of row numbers."""
    return _ROW_NUMBER.fullmatch(fold(name)) is not None


def may_name_an_id(name: str) -> bool:
    """Return whether a name hints at an id, as customerid and Serial No. do.

    The column's values must bear the hint out.
    """
    words = words_of(name)
    return bool(words) and (words[-1] in _NUMBERING_WORDS or bool(_JOINED_ID.fullmatch(words[-1])))


class Names:
    """This looks up a file's columns or arrays by name.

    An exact match wins. Failing that, differences in letter case and spacing are forgiven.
    """

    def __init__(self, location: str, names: Sequence[str], noun: str = "column") -> None:
        self._location = location
        self._names = names
        self._noun = noun
        self._by_fold: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(names):
            self._by_fold[fold(name)].append(position)

    def find(self, wanted: str) -> int | None:
        """Return the position of a name, or None if it is absent. An ambiguous name is refused."""
        close = self._by_fold.get(fold(wanted), [])
        matches = [position for position in close if self._names[position] == wanted] or close
        if len(matches) > 1:
            raise InputError(
                f"{self._location}: {self._noun}s {matches[0] + 1} and {matches[1] + 1} of the "
                f"header are both named {shown(wanted)}. Rename one of them."
            )
        return matches[0] if matches else None

    def require(self, wanted: str, purpose: str) -> int:
        """Return the position of a name, or raise an error that suggests the closest ones."""
        position = self.find(wanted)
        if position is not None:
            return position
        closest = difflib.get_close_matches(fold(wanted), self._by_fold, SUGGESTIONS, cutoff=0)
        listed = ", ".join(shown(self._names[self._by_fold[name][0]]) for name in closest)
        raise InputError(
            f"{self._location} has no {self._noun} named {shown(wanted)} ({purpose}).\n"
            f"The closest names in it: {listed or 'none'}."
        )

    def find_role(self, wanted: str | None, option: str, required: bool) -> int | None:
        """Return the position of the label, target or id that `option` names, if it names one."""
        if wanted is None:
            return None
        return self.require(wanted, option) if required else self.find(wanted)
