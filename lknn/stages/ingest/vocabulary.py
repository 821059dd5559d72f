"""Ingest collects the labels and categories that it meets.

Those of the training files make the vocabulary, and those of queries are checked against it.
"""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lknn.errors import InputError
from lknn.io import TEXT, Schema
from lknn.io.errors import shown
from lknn.io.readers.names import likeness_note
from lknn.io.readers.parsing import MISSING_CATEGORY, common_spelling
from lknn.io.records import CARRIED
from lknn.limits import MAX_CATEGORIES, MAX_CLASSES, MAX_COLUMNS
from lknn.runtime.job import Job
from lknn.stages.ingest.blocks import Checked
from lknn.store.classes import as_trained, composed, has_two_spellings, one_spelling_each, styles
from lknn.store.dataset import Vocabulary, load_vocabulary, recode

_LABELS = "labels.names"


@dataclass
class Seen:
    """This holds the labels and categories in one task's blocks (see `store.dataset.Block`)."""

    names: dict[str, set[str]] = field(default_factory=dict)
    label_styles: dict[str, set[str]] = field(default_factory=dict)  # by file
    # A block adds an entry for each category column with values that no training row has. It
    # holds the column's position, how many rows have such a value, and an example.
    unknown: list[tuple[int, int, str]] = field(default_factory=list)

    def add_training(
        self, arrays: Mapping[str, np.ndarray], checked: Sequence[Checked], schema: Schema
    ) -> None:
        for name in arrays:
            if name.endswith(".names") and not name.startswith(CARRIED):
                self.names.setdefault(name, set()).update(arrays[name].tolist())
                _check_count(name, self.names[name], schema)
        for item in checked:
            if labels := item.batch.labels:
                self.label_styles.setdefault(item.location, set()).update(styles(labels.names))

    def add_queries(self, arrays: Mapping[str, np.ndarray], vocabulary: str) -> None:
        for at, known in enumerate(load_vocabulary(vocabulary).categories):
            codes, names = arrays[f"categories.{at}"], arrays[f"categories.{at}.names"]
            if len(strange := codes[(codes >= 0) & (recode(names, known)[codes] < 0)]):
                self.unknown.append((at, len(strange), str(names[strange[0]])))


def make_vocabulary(job: Job, seen: Sequence[Seen], schema: Schema) -> Vocabulary:
    """Join what the tasks saw into a vocabulary, and warn of values that look like mistakes."""

    def gathered(name: str) -> set[str]:
        values = set[str]().union(*(task.names.get(name, ()) for task in seen))
        _check_count(name, values, schema)
        return values

    categories = [gathered(f"categories.{at}.names") for at in range(len(schema.categories))]
    if categories and schema.width + sum(map(len, categories)) > MAX_COLUMNS:
        raise InputError(
            f"With a column for each category there would be more than {MAX_COLUMNS:,}. "
            "Use --ignore on the columns with the most values."
        )
    classes, by_file = gathered(_LABELS), collections.defaultdict[str, set[str]](set)
    for task in seen:
        for file, own in task.label_styles.items():
            by_file[file] |= own
    merges = len(by_file) > 1 and not any(map(has_two_spellings, by_file.values()))
    classes = one_spelling_each(classes, common_spelling if merges else composed)
    columns = [schema.label, *(column.name for column in schema.categories)]
    for column, values in zip(columns, [classes, *categories], strict=True):
        if note := likeness_note(column, values):
            job.note(note)
    for name in sorted(name for name in classes if name.lower() in MISSING_CATEGORY):
        job.note(
            f"The label {shown(name)} is a class like any other. If it stands for a missing "
            "label, name it in --na-values and use --missing drop."
        )
    return Vocabulary(_in_order(classes), tuple(map(_in_order, categories)))


def joined_vocabulary(job: Job, old: Vocabulary, new: Vocabulary, schema: Schema) -> Vocabulary:
    """Join an index's vocabulary with that of further rows, keeping the index's spellings."""
    names = {_LABELS: {*old.classes.tolist(), *as_trained(new.classes.tolist(), old.classes)}}
    for at, both in enumerate(zip(old.categories, new.categories, strict=True)):
        names[f"categories.{at}.names"] = set(np.concatenate(both).tolist())
    return make_vocabulary(job, [Seen(names)], schema)


def note_unknown_categories(job: Job, seen: Sequence[Seen], schema: Schema) -> None:
    """Tell the user of the queries' categories that no training row has."""
    for position, column in enumerate(schema.categories):
        if found := [entry for task in seen for entry in task.unknown if entry[0] == position]:
            job.note(
                f"{sum(rows for _, rows, _ in found):,} rows have a value of {shown(column.name)} "
                f"that no training row has, such as {shown(found[0][2])}. It matches none."
            )


def _check_count(name: str, values: set[str], schema: Schema) -> None:
    if name == _LABELS:
        if len(values) > MAX_CLASSES:
            raise InputError(
                f"The label {schema.label!r} has more than {MAX_CLASSES:,} different values. "
                "If it is a quantity, use --target."
            )
    elif len(values) > MAX_CATEGORIES:
        column = schema.categories[int(name.split(".")[1])].name
        raise InputError(
            f"Column {column!r} has more than {MAX_CATEGORIES:,} different values, too many for a "
            "category. Use --id if it names the rows, or --ignore it."
        )


def _in_order(names: Iterable[str]) -> np.ndarray:
    """Sort the names with numbers first, by value, so that 2 comes before 10."""

    def key(name: str) -> tuple[float, str]:
        try:
            return min(math.inf, float(name)), name
        except ValueError:
            return math.inf, name

    return np.array(sorted(names, key=key), TEXT)
