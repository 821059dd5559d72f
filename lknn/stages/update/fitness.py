"""This module judges whether an index's encoder still suits its rows as they change."""

import functools
import operator
from dataclasses import replace
from typing import get_args

import numpy as np

from lknn.config import Preparation
from lknn.index.encoder import Encoder
from lknn.io.readers.parsing import FALSE_WORDS, TRUE_WORDS
from lknn.metrics import Narrow, make_metric
from lknn.preprocessing.moments import ColumnMoments
from lknn.runtime.job import Job
from lknn.stages.ingest.rows import Ingested
from lknn.stages.preprocess import choose_narrow, column_name, measure
from lknn.store.dataset import Vocabulary
from lknn.store.layout import Layout, Partition, load_encoder
from lknn.store.manifest import Manifest
from lknn.store.stored_rows import read_deleted, read_rows
from lknn.tasks import Task
from lknn.threads import chunks

# Drift is the share by which changes have moved a column's variance about its fitted mean or, under
# minmax, its range.
_MOST_DRIFT = 0.5
_FARTHEST = 10  # standard deviations; a value counts as no farther, so that one outlier adds little
_ROUNDING = 1e-5
_MEASURED_VALUES = 1 << 18


class RefitNeededError(Exception):
    """Changes cannot be applied to an index as it is. The message completes "because ..."."""


def with_categories(encoder: Encoder, vocabulary: Vocabulary) -> Encoder:
    """Return the encoder with a column for each of another vocabulary's categories."""
    if encoder.transform.mixes_columns:
        raise RefitNeededError(
            "the categories have changed, and PCA, whitening or the distance was fitted to them"
        )
    if encoder.metric.is_packed:
        raise RefitNeededError("the categories have changed, and the rows are kept as bits")
    for names in vocabulary.lists[1:]:
        if {name.lower() for name in names} <= {*TRUE_WORDS, *FALSE_WORDS}:
            raise RefitNeededError("a column of categories now holds only yes and no")
    counts = tuple(map(len, vocabulary.categories))
    return replace(encoder, transform=replace(encoder.transform, category_counts=counts))


def measure_drift(
    job: Job, manifest: Manifest, encoder: Encoder, added: Ingested, options: Preparation
) -> float:
    """Return the index's drift once it has these rows, or raise `RefitNeededError`."""
    transform, metric = encoder.transform, encoder.metric
    if metric.is_sparse:  # Nothing was fitted to such rows.
        return 0
    width = transform.width(added.dataset.width)
    rows, moments, drawn = measure(job, added.dataset, added.usable, width, options)
    narrow = choose_narrow(transform, moments, rows, options.missing, metric.is_discrete)
    kinds = get_args(Narrow)  # Each holds all that the ones before it do.
    # Rows that could be bits are kept as floats, unless the metric has a kernel for that case.
    is_wide = encoder.narrow == "bits" and make_metric(metric.name, metric.p).code == metric.code
    if kinds.index(narrow) > kinds.index(encoder.narrow) and not is_wide:
        raise RefitNeededError(
            f"the rows are kept as {encoder.narrow}, which the new values are not"
        )
    if len(woken := np.flatnonzero(_woken(encoder, moments))):
        raise RefitNeededError(
            f"column {column_name(manifest.schema, woken[0])} was constant, and now varies"
        )
    if transform.shift is None or transform.divisor is None or not len(transform.shift):
        return manifest.fit.drift
    is_scaled = (transform.shift != 0) | (transform.divisor != 1)
    scaled = np.nan_to_num((drawn["numbers"] - transform.shift) / transform.divisor) * is_scaled
    if manifest.scale == "minmax":
        growths = np.maximum(scaled.max(axis=0) - 1, 0) - np.minimum(scaled.min(axis=0), 0)
        drift = max(manifest.fit.drift, growths.max())
    else:
        growths = np.square(np.clip(scaled, -_FARTHEST, _FARTHEST)).mean(axis=0) - 1
        drift = manifest.fit.drift + max(growths.max(), 0) * rows / (rows + manifest.layout.rows)
    if drift > _MOST_DRIFT:
        column = column_name(manifest.schema, int(growths.argmax()))
        raise RefitNeededError(
            f"column {column} has drifted from the values that its scaling was fitted to"
        )
    return float(drift)


def measure_loss(job: Job, before: Layout, manifest: Manifest, missing: str) -> float:
    """Return the index's drift now that rows of `before` are deleted, or raise `RefitNeededError`.

    A wrong value, such as one in other units, may have decided its column's scaling. Correcting
    that row must mend the scaling too.
    """
    encoder = load_encoder(before.encoder)
    transform, metric = encoder.transform, encoder.metric
    is_fitted = transform.shift is not None or transform.mixes_columns or missing == "impute"
    if not is_fitted or metric.takes_raw_values or metric.is_sparse:
        return manifest.fit.drift
    now = {partition.location: partition for partition in manifest.layout.partitions}
    tasks = [Task(_moments, before.only(old), now.get(old.location)) for old in before.partitions]
    kept, gone = (functools.reduce(operator.add, own) for own in zip(*job.run(tasks), strict=True))
    is_range = manifest.scale == "minmax" and not transform.mixes_columns
    was, left = (m.high - m.low if is_range else m.squares / m.count for m in (kept + gone, kept))
    losses = 1 - np.divide(left, was, out=np.ones(len(was)), where=was > 0)
    if not transform.mixes_columns:  # Flags and categories are not scaled.
        schema = manifest.schema
        is_number = [c.kind == "number" for c in schema.numbers] or [True] * schema.width
        losses = losses[: len(is_number)] * is_number
    if (drift := manifest.fit.drift + float(losses.max(initial=0))) > _MOST_DRIFT:
        raise RefitNeededError("the deleted rows had a large part in the scaling")
    return drift


def _moments(
    folder: str, layout: Layout, now: Partition | None
) -> tuple[ColumnMoments, ColumnMoments]:
    """Measure the rows that a partition has `now`, and those that it has lost since `layout`."""
    (before,) = layout.partitions
    values = read_rows(layout, before, ["values"])["values"]
    is_kept = ~read_deleted(now) if now else np.zeros(before.rows, bool)
    runs = chunks(before.rows, _MEASURED_VALUES // values.shape[1])

    def measured(wanted: np.ndarray) -> ColumnMoments:
        parts = (ColumnMoments.of(values[run][wanted[run]]) for run in runs)
        return functools.reduce(operator.add, parts)

    return measured(is_kept), measured(~is_kept & ~read_deleted(before))


def _woken(encoder: Encoder, moments: ColumnMoments) -> np.ndarray:
    """Mark the columns that the transform ignores as constant, but which now have other values."""
    transform, ignored = encoder.transform, np.zeros(len(moments.low), bool)
    if transform.divisor is not None:
        ignored |= np.isinf(transform.divisor)
    if transform.matrix is not None:
        ignored |= ~transform.matrix[: len(ignored)].any(axis=1)
    elif transform.distance_map is not None:
        ignored |= np.isinf(transform.distance_map.inputs.spread[: len(ignored)])
    assert transform.fill is not None  # That is each column's mean.
    gaps = np.maximum(moments.high - transform.fill, transform.fill - moments.low)
    return ignored & (moments.count > 0) & (gaps > _ROUNDING * np.abs(transform.fill))
