"""A file's batches are checked here, and written as a dataset's blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from lknn.errors import InputError
from lknn.io import TEXT, Batch, Coded, Schema
from lknn.io.ids import hash_ids
from lknn.io.readers.carried import as_weights
from lknn.io.records import BATCH_VALUES, carried_array
from lknn.kernels.sparse_rows import SparseRows
from lknn.limits import MAX_MAGNITUDE, MAX_WEIGHT
from lknn.metrics import METRICS
from lknn.store.coded_text import coded_arrays
from lknn.store.numbers import InFile, write_block_group

_MOST_ROWS = 1 << 17


def block_rows(schema: Schema) -> int:
    """Say how many rows a block holds.

    That follows from the width alone, so that fitted statistics never depend on the cluster. A
    sparse block may end sooner, at its count of values.
    """
    width = 1 if schema.is_sparse else schema.width + len(schema.categories)
    return int(np.clip(BATCH_VALUES // width, 16, _MOST_ROWS))


@dataclass(frozen=True)
class Checked:
    """This is a batch from the file at `location`, with masks of its kept and imputed rows."""

    location: str
    batch: Batch
    kept: np.ndarray
    filled: np.ndarray
    place: InFile | None = None  # where its numbers can be read again, just as they are


def check_batch(
    batch: Batch,
    location: str,
    first_row: int,
    schema: Schema,
    missing: str,
    training: bool,
    limits: np.ndarray,
) -> Checked:
    """Refuse values that are too large, and apply `--missing` to the gaps in a batch.

    An infinite value counts as a missing one. `limits` holds the largest magnitude that each number
    column may have, or one for all the columns of sparse rows.
    """
    numbers, rows = batch.numbers, len(batch.numbers)

    def refuse(row: int, column: str, problem: str, remedy: str) -> InputError:
        where = f"{location}: data row {first_row + row} (counting from 0), {column}"
        return InputError(f"{where} {problem}.\n{remedy}")

    def number_column(position: int) -> str:
        return (
            f"column {schema.numbers[position].name!r}" if schema.columns else f"column {position}"
        )

    gaps: list[tuple[str, np.ndarray, str]] = []
    values = numbers.values if isinstance(numbers, SparseRows) else numbers
    # NaN fails the comparison too, so clean data costs two passes and no mask.
    if values.size and not max(-float(values.min()), float(values.max())) <= limits.min():
        absent = ~np.isfinite(values)
        if (huge := ~absent & (np.abs(values) > limits)).any():
            row, column, value = _first(numbers, huge)
            how = "" if abs(value) > MAX_MAGNITUDE else "which scaling could take "
            problem = f"is {value:g}, {how}past the limit of {MAX_MAGNITUDE:g}"
            if not schema.is_sparse and limits[column] in METRICS["haversine"].limits:
                problem = f"is {value:g}, which is past {limits[column]:g} degrees"
            raise refuse(row, number_column(column), problem, "Correct it, or rescale that column.")
        _, column, value = _first(numbers, absent)
        numbers, has_gap = _with_gaps(numbers, absent)
        problem = "is infinite" if np.isinf(value) else "is empty or NaN"
        gaps.append((number_column(column), has_gap, problem))
    for category, coded in zip(schema.categories, batch.categories, strict=True):
        gaps.append((f"column {category.name!r}", coded.codes < 0, "is empty or NA"))
    incomplete = np.any([np.zeros(rows, bool), *(mask for _, mask, _ in gaps)], axis=0)

    unlabelled, targets = np.zeros(rows, bool), batch.targets
    if targets is not None:
        targets = np.where(np.abs(targets) <= MAX_MAGNITUDE, targets, np.nan)
    if training and batch.labels is not None:
        unlabelled = batch.labels.codes < 0
        gaps.append((f"the label {schema.label!r}", unlabelled, "is empty"))
    if training and targets is not None:
        unlabelled = np.isnan(targets)
        problem = f"is empty, NaN, infinite or past {MAX_MAGNITUDE:g}"
        gaps.append((f"the target {schema.target!r}", unlabelled, problem))
    for name, lacking, problem in _carried_gaps(batch, schema) if training else ():
        unlabelled = unlabelled | lacking
        gaps.append((name, lacking, problem))

    if missing == "error" and (found := [gap for gap in gaps if gap[1].any()]):
        name, mask, problem = min(found, key=lambda gap: gap[1].argmax())
        leave = "leave such rows out" if training else "leave such rows unanswered"
        remedy = f"Use --missing impute to fill the gaps, or --missing drop to {leave}."
        if unlabelled[mask.argmax()]:
            remedy = f"Use --missing drop to {leave}."
        raise refuse(int(mask.argmax()), name, problem, remedy)
    kept = ~unlabelled & ~(incomplete & (missing == "drop"))
    cleaned = replace(batch, numbers=numbers, targets=targets)
    return Checked(location, cleaned, kept, incomplete & kept)


def _first(numbers: np.ndarray, mask: np.ndarray) -> tuple[int, int, float]:
    """Give the row, the column and the value of the first in a mask of the rows' stored values."""
    at = int(mask.argmax())
    if isinstance(numbers, SparseRows):
        return int(numbers.entry_rows[at]), int(numbers.columns[at]), float(numbers.values[at])
    row, column = divmod(at, numbers.shape[1])
    return row, column, float(numbers[row, column])


def _with_gaps(numbers: np.ndarray, absent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Put NaN for the values in a mask, or zero among sparse rows. Also mark the rows with any."""
    if isinstance(numbers, SparseRows):
        filled = numbers.keep(~absent)
        return filled, filled.counts < numbers.counts
    return np.where(absent, np.nan, numbers), np.asarray(absent.any(axis=1))


def _carried_gaps(batch: Batch, schema: Schema) -> Iterator[tuple[str, np.ndarray, str]]:
    """Mark the training rows that lack a group or a weight, and describe that."""
    columns = dict(zip(schema.carried, batch.carried, strict=True))
    if schema.group:
        lacking = columns[schema.group].is_null().to_numpy(zero_copy_only=False)
        yield f"the group {schema.group!r}", lacking, "is empty"
    if schema.row_weight:
        weights = as_weights(columns[schema.row_weight])
        lacking = ~((weights >= 0) & (weights <= MAX_WEIGHT))
        yield (
            f"the weight {schema.row_weight!r}",
            lacking,
            f"is not a number from 0 to {MAX_WEIGHT:g}",
        )


def write_block(location: str, checked: Sequence[Checked], training: bool) -> dict[str, np.ndarray]:
    """Write batches as one block, and return its arrays, which `store.dataset.Block` lists."""
    batches = [item.batch for item in checked]
    sizes = [len(batch.numbers) for batch in batches]
    kept, filled = (np.concatenate([getattr(c, n) for c in checked]) for n in ("kept", "filled"))
    arrays = {"numbers": _joined([batch.numbers for batch in batches], sizes, 0)}
    if not kept.all():
        arrays["kept"] = kept
    if filled.any():
        arrays["filled"] = filled
    if any(batch.targets is not None for batch in batches):
        arrays["targets"] = _joined([batch.targets for batch in batches], sizes, np.nan)
    if any(batch.ids is not None for batch in batches):
        ids = [None if b.ids is None else np.asarray(b.ids.fill_null("")) for b in batches]
        arrays["ids"] = _joined(ids, sizes, "").astype(TEXT)
        if training:
            arrays["id_hashes"] = np.concatenate([hash_ids(batch.ids) for batch in batches])
    for at, columns in enumerate(zip(*(batch.carried for batch in batches), strict=True)):
        arrays |= coded_arrays(carried_array(at), pa.concat_arrays(columns))
    coded = {
        f"categories.{i}": [b.categories[i] for b in batches]
        for i in range(len(batches[0].categories))
    }
    if any(batch.labels is not None for batch in batches):
        coded["labels"] = [b.labels or Coded(np.full(len(b.numbers), -1), ()) for b in batches]
    for name, parts in coded.items():
        arrays[name], arrays[f"{name}.names"] = _joined_codes(parts, kept)
    write_block_group(location, arrays, checked[0].place if len(checked) == 1 else None)
    return arrays


def _joined(columns: Sequence[np.ndarray | None], sizes: list[int], absent: object) -> np.ndarray:
    """Join one column of several batches, with `absent` for the rows of those that lack it."""
    whole = [np.full(n, absent) if c is None else c for c, n in zip(columns, sizes, strict=True)]
    return whole[0] if len(whole) == 1 else np.concatenate(whole)


def _joined_codes(columns: Sequence[Coded], kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join coded columns, and return their new codes and the sorted names that kept rows use."""
    offsets = np.cumsum([0, *(len(column.names) for column in columns)])
    codes = np.concatenate(
        [np.where(c.codes < 0, -1, c.codes + at) for c, at in zip(columns, offsets, strict=False)]
    )
    every = np.array([name for column in columns for name in column.names], TEXT)
    used = np.flatnonzero(np.bincount(codes[kept] + 1, minlength=len(every) + 1)[1:])
    names, positions = np.unique(every[used], return_inverse=True)
    recoded = np.full(len(every) + 1, -1, np.int32)
    recoded[used] = positions
    return recoded[codes], names
