"""The preprocess stage fits the encoder: imputation, scaling, encodings, PCA and projection."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lknn.config import BuildOptions, Preparation, TuneOptions
from lknn.errors import InputError
from lknn.index.check import require_engine
from lknn.index.encoder import Encoder
from lknn.index.partitioning import sample_rows
from lknn.index.ranges import TRAINED, Range
from lknn.io import Schema
from lknn.io.errors import shown
from lknn.io.schema.coordinates import longitude_is_first
from lknn.metrics import METRICS, Narrow, make_metric, narrowest
from lknn.preprocessing.moments import ColumnMoments, Scatter
from lknn.preprocessing.outliers import fences_round, is_outside
from lknn.preprocessing.projection import fit_projection, no_projection
from lknn.preprocessing.transform import Transform
from lknn.reports.scores import NUMBER_SCORES
from lknn.runtime.job import Job
from lknn.stages.distance import add_distance_map
from lknn.store.codec import load, save
from lknn.store.dataset import Dataset, load_vocabulary
from lknn.store.groups import read_ranges, write_range
from lknn.tasks import Task

_RUN_VALUES = 1 << 24  # fixed, so that the order of merging never depends on the cluster
_SCATTER_COPIES = 6
_WIDEST_DENSIFIED = 4096  # of sparse rows that would be searched more quickly as they are


@dataclass(frozen=True)
class Prepared:
    """This holds a dataset, its stored encoder, and a sample of encoded rows to fit cuts on."""

    dataset: Dataset
    schema: Schema
    encoder: str
    rows: int
    sample: np.ndarray
    row_ids: np.ndarray  # of the sample

    @property
    def payload(self) -> tuple[str, ...]:
        return self.schema.payload + (TRAINED,) * bool(self.dataset.trained)


@dataclass(frozen=True)
class _Measured:
    rows: int
    moments: ColumnMoments
    sample: Range


def require_meaningful(options: BuildOptions | TuneOptions, engine: str = "auto") -> None:
    """Refuse options that cannot go with the task, or with one of the metrics."""
    if options.class_weight == "balanced" and not options.label:
        raise InputError("--class-weight weighs the classes of a --label, and none was given.")
    if options.row_weight and not (options.label or options.target):
        raise InputError("--row-weight weighs the votes for a --label or --target. Give one.")
    if options.scoring and (options.scoring in NUMBER_SCORES) != bool(options.target):
        role = "--target" if options.scoring in NUMBER_SCORES else "--label"
        raise InputError(f"--scoring {options.scoring} scores the predictions of a {role}.")
    # Either of the metrics that `auto` can stand for suits whatever options it is chosen with.
    for metric in (make_metric(name, options.p) for name in options.metric if name != "auto"):
        metric.require_weights(options.weights)
        require_engine(engine, metric)
        if metric.is_learned and not (options.label or options.target):
            raise InputError("--metric learned needs --label or --target to learn from.")
        if metric.takes_raw_values and options.rescales:
            raise InputError(
                f"The {metric.name} distance compares values as they are. "
                "Leave out --scale and --pca."
            )


def choose_scale(schema: Schema, metric: str, options: Preparation) -> str:
    """Return the scaling to use, with `auto` resolved.

    Z-scores move the origin, which would turn some metrics into another distance.
    """
    if options.scale != "auto":
        return options.scale
    as_given = METRICS[metric].takes_raw_values or METRICS[metric].keeps_origin
    return "zscore" if schema.columns and not as_given else "none"


def allows_offsets(schema: Schema, metric: str, options: Preparation) -> bool:
    """Say whether taking a constant off a column leaves the distances as they are."""
    moved_anyway = options.pca or choose_scale(schema, metric, options) != "none"
    return bool(moved_anyway) or not METRICS[metric].keeps_origin


def densifying_option(
    schema: Schema, metrics: Sequence[str], options: BuildOptions | TuneOptions
) -> str | None:
    """Name an option for which sparse rows must be made dense, and refuse it if they are wide."""
    if not schema.is_sparse:
        return None
    asked = [f"--metric {name}" for name in metrics if not METRICS[name].suits_sparse]
    asked += ["--pca" if options.pca else "--scale"] * options.rescales
    if isinstance(options, BuildOptions):
        asked += [f"--engine {options.engine}"] * (options.engine in ("kdtree", "learned"))
        asked += ["--train-queries"] * bool(options.train_queries)
    if asked and schema.width > _WIDEST_DENSIFIED:
        suited = ", ".join(name for name, metric in METRICS.items() if metric.suits_sparse)
        raise InputError(
            f"{asked[0]} needs dense rows, and these are sparse and {schema.width:,} columns wide, "
            f"past the {_WIDEST_DENSIFIED:,} that lknn makes dense. Leave it out. Sparse rows are "
            f"searched exactly and as they are, under one of: {suited}."
        )
    return next(iter(asked), None)


def sparse_encoder(dataset: Dataset, metric_name: str, options: Preparation) -> Encoder:
    """Make the encoder of sparse rows, to which nothing is fitted."""
    stored = sum(block.stored for block in dataset.blocks) / len(dataset)
    return Encoder.of(make_metric(metric_name, options.p, "sparse"), no_projection(stored))


def preprocess(
    job: Job, dataset: Dataset, usable: int, schema: Schema, metric_name: str, options: Preparation
) -> Prepared:
    """Fit and store the encoder for a dataset, of whose rows about `usable` are kept."""
    counts = tuple(map(len, load_vocabulary(dataset.vocabulary).categories))
    transform = Transform(category_counts=counts, one_hot=METRICS[metric_name].one_hot)
    width = transform.width(dataset.width)
    runs = _runs(dataset, width)
    rows, moments, drawn = measure(job, dataset, usable, width, options)
    if not rows:
        raise InputError("A fold has no training rows. Use fewer folds, or more rows.")

    if (empty := np.flatnonzero(moments.count == 0)).size:
        name = column_name(schema, int(empty[0]))
        raise InputError(f"Column {name} has no value in any row. Leave it out with --ignore.")
    symbolic, whiten = METRICS[metric_name].is_discrete, METRICS[metric_name].whitens
    scale = choose_scale(schema, metric_name, options)
    fences, usual = None, moments
    if scale != "none" or whiten or options.pca or (options.missing == "impute" and not symbolic):
        fences = _fences(job, schema, drawn["numbers"], moments, options.scale == "auto")
    if fences is not None:
        within = job.run([Task(_measure_within, run, fences) for run in runs])
        usual = functools.reduce(operator.add, within)
    fill = _commonest(drawn["numbers"], moments) if symbolic else usual.mean
    scalable = np.array(
        [column.kind == "number" for column in schema.numbers] or [True] * schema.width, bool
    )
    transform = replace(transform, fill=fill).scaled(usual, rows, scale, scalable)
    if (scale != "none" or whiten) and (noise := usual.only_rounding).any():
        name = column_name(schema, int(noise.argmax()))
        job.note(
            f"{noise.sum():,} column(s), such as {name}, vary only by rounding, and add nothing."
        )
        if scale == "none":  # Whitening would enlarge the rounding, as scaling would.
            transform = transform.scaled(usual, rows, "zscore", noise)
    if options.pca or whiten:
        scatter = _fit_scatter(job, runs, transform, width, fences)
        transform = transform.projected(scatter, options.pca, whiten)

    training = None
    if METRICS[metric_name].is_learned:
        transform, training, trained = add_distance_map(
            job, runs, rows, schema, transform, options.seed
        )
        dataset = replace(dataset, trained=trained)
    if limits := METRICS[metric_name].limits:
        transform = _latitude_first(transform, schema, moments, limits)
    narrow = choose_narrow(transform, moments, rows, options.missing, symbolic)
    metric = make_metric(metric_name, options.p, narrow)
    values = metric.encode_rows(transform.apply(drawn["numbers"], list(drawn["categories"].T)))
    projection = fit_projection(metric, values, options.seed)
    encoder = Encoder(transform, metric_name, options.p, narrow, projection, training)
    return Prepared(dataset, schema, job.keep(encoder), rows, values, drawn["rows"])


def measure(
    job: Job, dataset: Dataset, usable: int, width: int, options: Preparation
) -> tuple[int, ColumnMoments, dict[str, np.ndarray]]:
    """Count the kept rows, take their columns' moments, and draw a sample of them.

    `width` is their width once they are encoded.
    """
    rate = sample_rows(usable, width, options.partition_rows) / usable
    measured = job.run([Task(_measure, run, rate, options.seed) for run in _runs(dataset, width)])
    moments = functools.reduce(operator.add, (part.moments for part in measured))
    drawn = read_ranges([part.sample for part in measured], ("numbers", "categories", "rows"))
    return sum(part.rows for part in measured), moments, drawn


def _runs(dataset: Dataset, width: int) -> list[Dataset]:
    return dataset.runs(max(_RUN_VALUES // width, 1))


def _measure(folder: str, run: Dataset, rate: float, seed: int) -> _Measured:
    """Take the column moments of some rows, and store a share `rate` of them as a sample."""
    rng, rows = np.random.default_rng([seed, run.start]), 0
    moments, samples = [], []
    for records in run.records():
        count = len(records.numbers)
        rows += count
        moments.append(ColumnMoments.of(records.numbers))
        some = np.sort(rng.choice(count, min(int(np.ceil(rate * count)), count), replace=False))
        codes = np.array([column[some] for column in records.categories], np.int32)
        codes = codes.reshape(len(records.categories), len(some)).T
        samples.append((records.numbers[some], codes, records.row_numbers[some]))
    numbers, codes, row_numbers = map(np.concatenate, zip(*samples, strict=True))
    sample = write_range(folder, {"numbers": numbers, "categories": codes, "rows": row_numbers})
    return _Measured(rows, functools.reduce(operator.add, moments), sample)


def column_name(schema: Schema, position: int) -> str:
    return shown(schema.numbers[position].name) if schema.columns else str(position)


def _fences(
    job: Job, schema: Schema, drawn: np.ndarray, moments: ColumnMoments, may_exclude: bool
) -> np.ndarray | None:
    """Return the bounds outside which values are left out of the fit, or None if none are.

    The user is told of such values even where they may not be excluded.
    """
    fences = fences_round(drawn, moments)
    if not (wild := np.isfinite(fences[0])).any():
        return None
    at = int(wild.argmax())
    value = max(moments.low[at], moments.high[at], key=abs)
    effect = "were left out of" if may_exclude else "outweigh all the others in"
    job.note(
        f"{wild.sum():,} column(s) hold values far beyond their others, such as {value:g} in "
        f"column {column_name(schema, at)}. These {effect} the means and spreads. If they stand "
        "for missing values, name them in --na-values."
    )
    return fences if may_exclude else None


def _latitude_first(
    transform: Transform, schema: Schema, moments: ColumnMoments, limits: tuple[float, ...]
) -> Transform:
    """Check that the rows are places, and swap their columns if the longitude is the first."""
    if schema.width != 2 or schema.categories:
        raise InputError(
            "The haversine distance takes two columns of numbers, latitude and longitude, and "
            f"these rows have {len(schema.columns) or schema.width}. Choose them with --features."
        )
    order = [1, 0] if longitude_is_first(schema) else [0, 1]
    for at, meaning, limit in zip(order, ("latitude", "longitude"), limits, strict=True):
        if abs(value := max(moments.low[at], moments.high[at], key=abs)) > limit:
            raise InputError(
                f"Column {column_name(schema, at)} is the {meaning}, but has the value {value:g}, "
                f"which is past {limit:g} degrees. The latitude must come first, or be named so."
            )
    return replace(transform, centre=np.zeros(2), matrix=np.eye(2)[order])


def _measure_within(folder: str, run: Dataset, fences: np.ndarray) -> ColumnMoments:
    """Take the column moments of the values that lie within the fences."""
    blocks = (records.numbers for records in run.records())
    usual = (np.where(is_outside(numbers, fences), np.nan, numbers) for numbers in blocks)
    return functools.reduce(operator.add, map(ColumnMoments.of, usual))


def choose_narrow(
    transform: Transform, moments: ColumnMoments, rows: int, missing: str, symbolic: bool
) -> Narrow:
    """Choose the narrowest storage that holds every transformed value exactly."""
    counts = transform.category_counts
    filled_with_means = (moments.count < rows).any() and not symbolic
    if transform.shift is not None or transform.mixes_columns or filled_with_means:
        return "floats"
    low, high = moments.low.min(initial=0), moments.high.max(initial=1)
    if counts and not transform.one_hot:
        low, high = min(low, -1 if missing == "impute" else 0), max(high, max(counts) - 1)
    halves = moments.halves and not counts
    return narrowest(
        low, high, bool(moments.whole.all()), halves, transform.width(len(moments.low))
    )


def _commonest(numbers: np.ndarray, moments: ColumnMoments) -> np.ndarray:
    """Return each column's commonest value in the sample, to fill its gaps with.

    A mean would be a value that no row has, which a discrete distance could never match.
    """
    modes = []
    for column, low in zip(numbers.T, moments.low, strict=True):
        values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
        modes.append(values[counts.argmax()] if len(values) else low)
    return np.array(modes, np.float64)


def _fit_scatter(
    job: Job, runs: list[Dataset], transform: Transform, width: int, fences: np.ndarray | None
) -> Scatter:
    """Compute the mean and the scatter matrix of the transformed rows, for PCA or whitening."""
    if _SCATTER_COPIES * 8 * width**2 > job.budget.task:
        raise InputError(
            f"A covariance matrix of {width:,} columns does not fit a worker. Raise --memory, "
            "or do without --pca and mahalanobis."
        )
    stored = job.keep(transform)
    locations = filter(None, job.run([Task(_scatter, run, stored, fences) for run in runs]))
    return functools.reduce(operator.add, (load(location, Scatter) for location in locations))


def _scatter(folder: str, run: Dataset, stored: str, fences: np.ndarray | None) -> str | None:
    transform, total = load(stored, Transform), None
    for records in run.records(transform.width(run.width)):
        values = transform.apply(records.numbers, records.categories)
        if fences is not None:
            values = values[~is_outside(records.numbers, fences).any(axis=1)]
        if len(values):
            scatter = Scatter.of(values)
            total = scatter if total is None else total + scatter
    return None if total is None else save(folder, total)
