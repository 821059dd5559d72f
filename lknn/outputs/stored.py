"""A `StoredColumn` is one that an index keeps with its rows, and that a result can show."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lknn.io import Schema
from lknn.outputs.tables import typed
from lknn.search.filters import stored_columns
from lknn.store.dataset import load_vocabulary


@dataclass(frozen=True)
class StoredColumn:
    """This is the id, the label, the target or a carried column, which is kept in `array`."""

    name: str
    array: str
    value_type: str
    vocabulary: str | None = None  # for a label, whose values are codes of its classes

    @classmethod
    def all_of(cls, schema: Schema, vocabulary: str) -> list["StoredColumn"]:
        """List an index's stored columns, with the label or target first, and then the id."""
        types = {"ids": schema.id_type, "targets": schema.label_type if schema.label else "float64"}
        return [
            cls(name, array, types.get(array, "string"), vocabulary if is_label else None)
            for name, array in stored_columns(schema).items()
            for is_label in [array == "targets" and schema.label is not None]
        ]

    @property
    def kind(self) -> str:
        return "label" if self.vocabulary else "text" if self.value_type == "string" else "number"

    def values(self, stored: np.ndarray) -> pa.Array:
        """Turn stored values into those that the training files had."""
        if self.vocabulary:
            return typed(load_vocabulary(self.vocabulary).classes, self.value_type).take(stored)
        if self.array == "targets":
            return pa.array(stored, pa.float64())
        return typed(stored, self.value_type)

    def listed(self, stored: np.ndarray) -> list[Any]:
        """Give a few stored values for a report, where labels and ids are text."""
        names = load_vocabulary(self.vocabulary).classes[stored] if self.vocabulary else stored
        return list(names.tolist())


def unused_name(name: str, taken: Container[str]) -> str:
    """Name a result's column after one of the user's, which may be called like one of lknn's."""
    return unused_name(f"{name}_", taken) if name in taken else name
