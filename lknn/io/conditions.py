"""This module reads the conditions of `--where`, and tests a column's values against them.

A condition is a column, an operator and some values. It is never evaluated as code.
"""

import operator
import re
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lknn.errors import InputError
from lknn.io.errors import shown
from lknn.io.readers.carried import as_carried
from lknn.io.readers.parsing import MISSING_NUMBER, null_where
from lknn.options import split_list

_CONDITION = re.compile(r"\s*(.+?)\s*(!=|<>|<=|>=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)
_SYNONYMS = {"<>": "!=", "==": "="}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?$"
_DATE = r"^[0-9]{4}-([0-9]{2}|[QW][0-9])"  # Such dates and times sort as their text does.


@dataclass(frozen=True)
class Condition:
    """The `values` are spelled as `as_carried` spells a column's. A missing value meets nothing."""

    column: str
    operator: str
    values: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Condition":
        def refuse(problem: str) -> InputError:
            return InputError(f"--where {shown(text)} {problem}")

        if not (parts := _CONDITION.fullmatch(text)):
            raise refuse("is not a condition such as year>=2020, size!=0 or country=FR,DE.")
        column, sign, rest = parts.groups()
        if not (listed := split_list(re.sub(r"(^|,\s*)'([^'\"]*)'(?=\s*(,|$))", r'\1"\2"', rest))):
            raise refuse("has no value. A row whose value is missing meets no condition.")
        if re.search(r"[<>=]", re.sub(r"\"[^\"]*\"|'[^']*'", "", rest)):
            raise refuse(
                "has two operators. Give --where once for each condition, or put the value in "
                "double quotes."
            )
        values = tuple(as_carried(pa.array(listed)).to_pylist())
        is_ordered = len(values) == 1 and re.match(f"{_NUMBER}|{_DATE}", values[0])
        if sign in _ORDERS and not is_ordered:
            raise refuse("must compare with one number, or with a date such as 2020-03-01.")
        return cls(column.strip('"`'), _SYNONYMS.get(sign, sign), values)

    def __str__(self) -> str:
        return f"{self.column}{self.operator}{','.join(self.values)}"

    def passes(self, names: pa.Array) -> np.ndarray:
        """Mark the values that meet the condition. None of them is null."""
        if self.operator not in _ORDERS:
            listed = pc.is_in(names, pa.array(self.values)).to_numpy(zero_copy_only=False)
            return listed == (self.operator == "=")
        (limit,), compare = self.values, _ORDERS[self.operator]
        is_number = re.match(_NUMBER, limit)
        names = null_where(
            pc.is_in(pc.utf8_lower(names), pa.array([*MISSING_NUMBER, "nat"])), names
        )
        fits = pc.match_substring_regex(names, _NUMBER if is_number else _DATE)
        if (odd := pc.index(fits, False).as_py()) >= 0:
            kind = "a number" if is_number else "a date such as 2020-03-01"
            raise InputError(
                f"--where {shown(self)}: the column holds {shown(names[odd])}, which is not {kind}."
                "\nCompare with a value like the column's own, or list the values after =."
            )
        if not is_number:
            later, earlier = pc.greater(names, limit), pc.less(names, limit)
            signs = pc.subtract(later.cast(pa.float64()), earlier.cast(pa.float64()))
            return compare(signs.to_numpy(zero_copy_only=False), 0)
        numbers = names.cast(pa.float64()).to_numpy(zero_copy_only=False)
        passes: np.ndarray = compare(numbers, float(limit))
        # Long integers, such as times in nanoseconds, may differ though their floats are equal.
        for at in np.flatnonzero(numbers == float(limit)).tolist():
            passes[at] = compare(Decimal(names[at].as_py()), Decimal(limit))
        return passes

    def absent(self, names: pa.Array) -> set[str]:
        """Return the listed values that are not among `names`, which may be misspelt."""
        if self.operator in _ORDERS:
            return set()
        return set(self.values) - set(
            names.filter(pc.is_in(names, pa.array(self.values))).to_pylist()
        )
