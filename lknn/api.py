"""These are the commands as Python functions. Options are the command line's, with underscores.

Data is a path, folder, glob or s3:// URL, a list of those, a NumPy or Dask array, a pandas or Dask
frame, or any table that has the Arrow stream interface. If the caller has a Dask client open, it is
used. Otherwise a cluster is started for the call.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from inspect import signature
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa

from lknn import paths, pipeline
from lknn.config import (
    BuildOptions,
    InspectOptions,
    NeighborsOptions,
    PredictOptions,
    RunOptions,
    TuneOptions,
)
from lknn.config_file import load_options
from lknn.errors import ColumnsError, InputError
from lknn.io import as_spelled, read_result, stamped, with_typed_labels
from lknn.io.in_memory import is_frame, is_lazy
from lknn.runtime.job import Hooks

if TYPE_CHECKING:
    import pandas

Location = str | os.PathLike[str]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_ROLES = "label", "target", "id", "row_weight", "group"
_COLUMNS = "data", *_ROLES  # the arguments that may be arrays
_NAMED_ARRAYS = "carry", "same", "different"  # and those that may map names to arrays


class Report(Mapping[str, Any]):
    """A report holds the contents of report.json. Its keys can also be read as attributes."""

    def __init__(
        self, figures: dict[str, Any], names_inputs: bool = False, labels: Any = None
    ) -> None:
        """Wrap a job's figures, and note the stamps of its result files.

        `names_inputs` makes `to_pandas` add a column of input files even if there is only one, as
        suits a job on a folder or a glob. `labels` is the pandas index of the job's queries.
        """
        self._figures, self._names_inputs, self._labels = figures, names_inputs, labels
        outputs = filter(None, (file.get("output") for file in figures["files"]))
        self._stamps = {location: _stamp(location) for location in outputs}
        self._frame: pandas.DataFrame | None = None

    def _in_memory(self) -> "Report":
        """Read the results, whose folder is about to be removed."""
        self._frame, self._stamps = self.to_pandas(), {}
        for file in (file for file in self["files"] if "output" in file):
            file["output"] = None
        return self

    def __getitem__(self, key: str) -> Any:
        return self._figures[key]

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._figures:
            raise AttributeError(key)
        return self._figures[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def __repr__(self) -> str:
        shown = ("job", "rows", "engine", "accuracy", "rmse", "best")
        return f"Report({', '.join(f'{key}={self[key]!r}' for key in shown if key in self)})"

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the rows of every result file in one frame or, for `tune`, the scores."""
        import pandas

        if self._frame is not None:
            return self._frame.copy()
        if "candidates" in self:
            return pandas.DataFrame(self["candidates"])
        for location, stamp in self._stamps.items():
            if _stamp(location) != stamp:
                raise InputError(
                    f"{location} has been replaced or removed since this job wrote it. "
                    "Give each job an `out` of its own."
                )
        nullable = {pa.int64(): pandas.Int64Dtype(), pa.uint64(): pandas.UInt64Dtype()}
        labels = dict.fromkeys(
            ["prediction", *self.get("label_columns", ())], self["prediction_type"]
        )
        schema = pa.schema([(name, pa.string()) for name in {*self["text_columns"], *labels}])
        tables = []
        for file in (file for file in self["files"] if file["output"]):
            table = read_result(file["output"], schema)
            table = as_spelled(table) if file["output"].endswith(".csv") else table
            table = with_typed_labels(table, labels) if self["prediction_type"] else table
            if self._names_inputs or len(self["files"]) > 1:
                name = "input_file" if "input" in table.column_names else "input"
                table = table.append_column(name, pa.repeat(file["input"], len(table)))
            tables.append(table)
        # With gaps, plain integers would become floats, which round long ids.
        has_gaps = len({table.num_columns for table in tables}) > 1 or any(
            column.null_count for table in tables for column in table.columns
        )
        frames = [t.to_pandas(types_mapper=nullable.get if has_gaps else None) for t in tables]
        # A CSV of no rows has no types, and would cost the others theirs.
        whole = pandas.concat(
            [frame for frame in frames if len(frame)] or frames, ignore_index=True
        )
        return whole if self._labels is None else whole.set_axis(self._labels.take(whole["row"]))


def _stamp(location: str) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return stamped(location).stamp
    return None


class FilesFailedError(InputError):
    """Some query files were bad. The others' results, and the report, were written."""

    def __init__(self, report: Report) -> None:
        super().__init__(failure_message(report))
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return FilesFailedError, (self.report,)


def failure_message(report: Mapping[str, Any]) -> str:
    """Describe the files that failed in a report, or return "" if none did."""
    errors = [file["error"] for file in report["files"] if file.get("error")]
    others = "; the others were answered" if len(errors) < len(report["files"]) else ""
    heading = f"{len(errors)} of {len(report['files'])} files failed{others}."
    more = ["The report lists the rest."] if len(errors) > 3 else []
    return "\n".join([heading, *errors[:3], *more]) if errors else ""


def _with_keywords(kind: Any) -> Callable[[_Function], _Function]:
    """Spell `**options` out in the signature, with types and defaults, for `help` and notebooks."""

    def decorate(function: Any) -> Any:
        written, fields = signature(function), signature(kind).parameters
        keywords = [field.replace(kind=field.KEYWORD_ONLY) for field in fields.values()]
        own = list(written.parameters.values())[:-1]
        function.__signature__ = written.replace(parameters=own + keywords)
        return function

    return decorate


@_with_keywords(BuildOptions)
def build(
    data: Any, index: Location, *, config: Location | None = None, **options: Any
) -> dict[str, Any]:
    """Build an index, and return its description as `info` does, with `changed` added.

    With data in memory, `label`, `target`, `id`, `row_weight` and `group` may be arrays in place of
    names, and `carry` may map names to arrays.
    """
    with _correcting("build", data, index, options | {"config": config}):
        inputs = _inputs(data, options)
        parsed = load_options(BuildOptions, options, config)
        return pipeline.build(inputs, os.fspath(index), parsed, Hooks())


@_with_keywords(PredictOptions)
def predict(
    index: Location,
    data: Any,
    out: Location | None = None,
    *,
    config: Location | None = None,
    **options: Any,
) -> Report:
    """Classify or regress each row, write the results into `out`, and return the report.

    With data in memory, `out` may be left out, `label`, `target` and `id` may give arrays, and
    `same` and `different` may map carried columns' names to arrays.
    """
    inputs = _query_inputs(index, data, options)
    return _answer(index, inputs, out, load_options(PredictOptions, options, config))


@_with_keywords(NeighborsOptions)
def neighbors(
    index: Location,
    data: Any = None,
    out: Location | None = None,
    *,
    config: Location | None = None,
    **options: Any,
) -> Report:
    """Find each query's nearest rows. With no data, the queries are the index's own rows."""
    if out is None and data is None:
        raise InputError("neighbors() needs `out`, the folder for its results.")
    inputs = None if data is None else _query_inputs(index, data, options)
    return _answer(index, inputs, out, load_options(NeighborsOptions, options, config))


@_with_keywords(TuneOptions)
def tune(
    data: Any, out: Location | None = None, *, config: Location | None = None, **options: Any
) -> Report:
    """Score k, weights and metrics by cross-validation. The winner is the report's `best`."""
    with _correcting("tune", data, out, options | {"config": config}):
        inputs = _inputs(data, options)
        parsed = load_options(TuneOptions, options, config)
        with _folder(out, inputs) as folder:
            return Report(pipeline.tune(inputs, folder, parsed, Hooks()))


@_with_keywords(InspectOptions)
def inspect(
    index: Location, out: Location | None = None, *, config: Location | None = None, **options: Any
) -> Report:
    """Judge each training row by the others, to find wrong labels, outliers and duplicates."""
    return _answer(index, None, out, load_options(InspectOptions, options, config))


@_with_keywords(RunOptions)
def compact(index: Location, *, config: Location | None = None, **options: Any) -> dict[str, Any]:
    """Rewrite an index without its deleted rows, remove its older versions, and describe it."""
    return pipeline.compact(os.fspath(index), load_options(RunOptions, options, config), Hooks())


def info(index: Location) -> dict[str, Any]:
    """Describe an index, as `lknn info --json` does."""
    return pipeline.describe(os.fspath(index))


def verify(index: Location) -> None:
    """Read the whole index, and raise `DamagedStoreError` if any of it is missing or changed."""
    pipeline.verify(os.fspath(index))


def _answer(
    index: Location,
    inputs: pipeline.Inputs | None,
    out: Location | None,
    options: PredictOptions | NeighborsOptions | InspectOptions,
) -> Report:
    with _folder(out, inputs) as folder:
        figures = pipeline.answer(os.fspath(index), inputs, folder, options, Hooks())
        if failure_message(figures):
            raise FilesFailedError(Report(figures))
        data: Any = inputs.data if isinstance(inputs, pipeline.InMemory) else None
        names_inputs = isinstance(inputs, list) and figures["files"][0]["input"] not in inputs
        report = Report(
            figures, names_inputs, data.index if is_frame(data) and not is_lazy(data) else None
        )
        return report._in_memory() if out is None else report


@contextlib.contextmanager
def _folder(out: Location | None, inputs: pipeline.Inputs | None) -> Iterator[str]:
    """Yield the output folder, or a temporary one if there is none and no input is a file."""
    if out is not None:
        yield os.fspath(out)
    elif isinstance(inputs, list):
        raise InputError("A job on files needs `out`, the folder for its results.")
    else:
        with tempfile.TemporaryDirectory(prefix="lknn-") as folder:
            yield folder


@contextlib.contextmanager
def _correcting(
    function: str, data: Any, place: Location | None, options: Mapping[str, Any]
) -> Iterator[None]:
    """Make a `ColumnsError` raised in this block end with the whole corrected call."""

    def written(name: str, value: Any) -> str:
        """Return a value as Python source, or just its name if it is data such as an array."""
        if isinstance(value, list | tuple) and (name not in _COLUMNS or _as_locations(value)):
            return f"[{', '.join(written(name, item) for item in value)}]"
        plain = os.fspath(value) if isinstance(value, os.PathLike) else value
        return repr(plain) if isinstance(plain, str | int | float) else name

    try:
        yield
    except ColumnsError as error:
        given = {
            name: value for name, value in {**options, **error.fixes}.items() if value is not None
        }
        keywords = [f"{name}={written(name, value)}" for name, value in given.items()]
        arguments = [written("data", data), *([written("", place)] if place else []), *keywords]
        error.corrected = f"lknn.{function}({', '.join(arguments)})"
        raise


def _as_locations(data: Any) -> list[str] | None:
    """Return absolute locations if `data` is a path or a list of paths, and otherwise None."""
    items = data if isinstance(data, list | tuple) else [data]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        return [paths.absolute(item) for item in items]
    return None


def _inputs(
    data: Any, options: dict[str, Any], names: Mapping[str, str] | None = None
) -> pipeline.Inputs:
    """Turn `data` into a job's inputs, and update `options` in place to match.

    An array given for one of the `_ROLES` becomes a column of the data, and the option becomes
    that column's name, which is taken from `names` if it is there.
    """
    for name in ("train_queries", "validate", "exclude"):
        if options.get(name) is not None:
            if (given := _as_locations(options[name])) is None:
                raise InputError(f"{name} must name files. Save the data first.")
            options[name] = given
    columns = {}
    for role in _ROLES:
        if not isinstance(values := options.get(role), str | None):
            options[role] = (names or {}).get(role) or str(getattr(values, "name", None) or role)
            columns[options[role]] = values
    for option in _NAMED_ARRAYS:
        if isinstance(arrays := options.get(option), Mapping):
            options[option], columns = list(arrays), columns | dict(arrays)
    if (locations := _as_locations(data)) is None:
        return pipeline.InMemory(data, columns)
    if columns:
        raise InputError("With files, label, target, id and the like must be the names of columns.")
    return locations


def _query_inputs(index: Location, data: Any, options: dict[str, Any]) -> pipeline.Inputs:
    """Turn query data into inputs, moving any arrays in `options` to the index's columns."""
    given: dict[str, Any] = {
        role: options.pop(role) for role in ("label", "target", "id") if role in options
    }
    names = info(index) if given else {}
    for role, values in given.items():
        if names[role] is None or isinstance(values, str):
            raise InputError(
                f"{role} can only give an array of values here, for an index that was built with "
                "one. Columns are found by the names that the build was given."
            )
    filters = {option: options[option] for option in _NAMED_ARRAYS if option in options}
    inputs = _inputs(data, given := given | filters, names)
    options |= {option: given[option] for option in filters}
    return inputs
