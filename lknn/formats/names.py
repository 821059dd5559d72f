"""Matching the names that users type to the columns and arrays of a file."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from lknn.errors import InputError
from lknn.formats.problems import shown

# What pandas and Dask call an index that had no name.
UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")
SUGGESTIONS = 5


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_unnamed(name: str) -> bool:
    return UNNAMED.fullmatch(name) is not None


class Names:
    """A file's names. An exact match wins; else letter case and spaces are forgiven."""

    def __init__(self, location: str, names: Sequence[str], noun: str = "column") -> None:
        self._location = location
        self._names = names
        self._noun = noun
        self._by_fold: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(names):
            self._by_fold[fold(name)].append(position)

    def find(self, wanted: str) -> int | None:
        close = self._by_fold.get(fold(wanted), [])
        matches = [position for position in close if self._names[position] == wanted] or close
        if len(matches) > 1:
            raise InputError(
                f"{self._location}: {self._noun}s {matches[0] + 1} and {matches[1] + 1} of the "
                f"header are both named {shown(wanted)}. Rename one of them."
            )
        return matches[0] if matches else None

    def require(self, wanted: str, purpose: str) -> int:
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
        if wanted is None:
            return None
        return self.require(wanted, option) if required else self.find(wanted)
