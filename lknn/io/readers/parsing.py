"""This module knows how people write numbers, flags and missing values in text."""

import re
import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

from lknn.errors import InputError
from lknn.io.errors import shown

# In a category column "none" or "-" is more likely to be a category.
MISSING_CATEGORY = ("", "na", "n/a", "nan", "null", "?", "#n/a", "<na>", "\\n")
_SPREADSHEET_ERRORS = ("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
MISSING_NUMBER = (*MISSING_CATEGORY, "none", "-", ".", *_SPREADSHEET_ERRORS)
INFINITE = r"^[+-]?inf(inity)?$"
TRUE_WORDS = ("true", "yes")
FALSE_WORDS = ("false", "no")
OTHER_MARK = {".": ",", ",": "."}


def number_pattern(mark: str) -> str:
    """Return a regex for a lower-case number with this decimal mark, grouped or not."""
    fraction = f"(?:[{mark}][0-9]*)?"
    grouped = f"[1-9][0-9]{{0,2}}(?:[{OTHER_MARK[mark]} '][0-9]{{3}})+{fraction}"
    ungrouped = f"(?:[0-9]+{fraction}|[{mark}][0-9]+)(?:e[+-]?[0-9]+)?"
    return f"^[+-]?(?:{ungrouped}|{grouped}|inf|infinity|nan)$"


ANY_NUMBER = f"{number_pattern('.')}|{number_pattern(',')}"
_any_number = re.compile(ANY_NUMBER)


def is_number(cell: str) -> bool:
    """Return whether a cell is a number under either decimal mark."""
    return _any_number.match(cell.lower().replace("\N{MINUS SIGN}", "-")) is not None


def is_integer(cell: str) -> bool:
    return re.fullmatch(r"[+-]?[0-9]+", cell) is not None


def is_word(cell: str) -> bool:
    """Return whether a cell is neither a number nor a way to write a missing one."""
    return cell.lower() not in MISSING_NUMBER and not is_number(cell)


def common_spelling(name: str) -> str:
    """Return the spelling of a label or category that is the same whichever program saved it."""
    if name.lower() in ("true", "false"):
        return name.lower()
    # pandas writes 3 as 3.0 once the column has a missing value.
    whole = name.removesuffix(".0")
    return whole if whole.lstrip("-").isdigit() else unicodedata.normalize("NFC", name)


def null_where(mask: pa.Array, values: pa.Array) -> pa.Array:
    return pc.if_else(mask, pa.scalar(None, values.type), values)


def plain(text: pa.Array) -> pa.Array:
    """Trim and lower-case text, and make its digits, signs and spaces ASCII.

    Each word in `MISSING_NUMBER` becomes a null.
    """
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\N{MINUS SIGN}", "-")
    text = pc.ascii_lower(pc.ascii_trim_whitespace(text))
    return null_where(pc.is_in(text, pa.array(MISSING_NUMBER)), text)


class DecimalMark:
    """This holds one file's decimal mark, given or settled by the first numbers that show it."""

    def __init__(self, location: str, given: str | None, presume_point: bool = True) -> None:
        if given not in (None, *OTHER_MARK):
            raise InputError(f"--decimal must be '.' or ',', not {shown(given)}.")
        self.mark = given
        # If this is set, 1.234 is a fraction when no other value settles the mark.
        self.presume_point = presume_point
        self._location = location

    def settle(self, columns: dict[str, pa.Array]) -> None:
        """Settle the mark, if it is still open, by a vote among these text columns' values.

        A value such as 1,234 fits both marks. If only such values have a mark, the file is refused,
        unless `presume_point` is set and they all have a point.
        """
        if self.mark is not None:
            return
        votes = dict.fromkeys(OTHER_MARK, 0)
        doubt, presumed = None, False
        for name, text in columns.items():
            marked = plain(text.filter(pc.match_substring_regex(text, "[.,]")))
            point, comma = (pc.match_substring_regex(marked, number_pattern(m)) for m in ".,")
            votes["."] += pc.sum(pc.and_not(point, comma), min_count=0).as_py()
            votes[","] += pc.sum(pc.and_not(comma, point), min_count=0).as_py()
            either = marked.filter(pc.and_(point, comma))
            if self.presume_point:
                presumed = presumed or len(either) > 0
                either = either.filter(pc.match_substring(either, ","))
            if len(either) and doubt is None:
                doubt = f"{shown(either[0])} in column {shown(name)}"
        if any(votes.values()):
            self.mark = max(votes, key=votes.__getitem__)
        elif doubt:
            raise InputError(
                f"{self._location}: {doubt} may be a fraction or a number of thousands.\n"
                "Give the decimal mark: --decimal '.' or --decimal ','."
            )
        elif presumed:
            self.mark = "."
