"""`lknn predict` and `lknn neighbors`."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from lknn import paths
from lknn.config import NeighborsOptions, PredictOptions, ReadOptions, Training, narrow
from lknn.errors import InputError
from lknn.formats import result_locations, top_folder
from lknn.formats.spilling import IN_MEMORY
from lknn.index.planner import require_k
from lknn.limits import MAX_PROBA_CLASSES
from lknn.pipeline import figures
from lknn.pipeline.describing import heading, index_figures, timings
from lknn.pipeline.inputs import InMemory, Inputs, Located, locating, some_locations
from lknn.pipeline.steps import learn
from lknn.reports import summary
from lknn.reports.history import refusal
from lknn.reports.tally import FileTally
from lknn.runtime.job import Hooks, Job, start_job
from lknn.stages.audit import audit
from lknn.stages.check import Request, check, require_possible
from lknn.stages.ingest import NoReadableFileError, ingest, ingest_all
from lknn.stages.queries import FileQueries, Queries
from lknn.stages.query import SELF_JOIN, Output, query
from lknn.stages.report import write_report
from lknn.stages.self_join import rows_in_order
from lknn.stages.thresholds import Plan
from lknn.stages.write import write
from lknn.store.dataset import load_vocabulary
from lknn.store.ledger import Origin
from lknn.store.manifest import Manifest
from lknn.store.outputs import OutputFolder, report_files, writing_output
from lknn.store.versions import reading_index

Options = PredictOptions | NeighborsOptions


@dataclass(frozen=True)
class Question:
    """A job's options, checked against one version of an index."""

    index: str
    manifest: Manifest
    options: Options
    request: Request
    output: Output

    @property
    def job(self) -> str:
        return "predict" if self.output.weights else "neighbors"

    @property
    def task(self) -> str:
        return self.manifest.task if self.output.weights else "search"


def answer(
    index: str, inputs: Inputs | None, out: str, options: Options, hooks: Hooks
) -> dict[str, Any]:
    """With no `inputs`, the index is joined with itself. A bad file among good ones does not
    stop the job: its entry in the report has an `error`."""
    root = output_root(index := paths.absolute(index), out)
    with reading_index(index) as manifest:
        asked = question(index, manifest, options, self_join=inputs is None)
        input_format = reading_rules(manifest, options)[0].input_format
        with (
            writing_output(root) as folder,
            _reporting_failure(asked, folder),
            locating(inputs, folder.workspace, [root, index], input_format) as given,
        ):
            results = _result_locations(inputs, given, root, options, input_format)
            if obstacles := folder.obstacles(
                list(results.values()), _origins(asked, folder, results)
            ):
                raise _InTheWayError(next(iter(obstacles.values())))
            if given.in_memory and paths.exists(result := results[IN_MEMORY]):
                given = replace(given, notes=[f"{result} replaces that of earlier data in memory."])
            return answer_files(asked, folder, given, results, root, hooks)


class _InTheWayError(InputError):
    """A job that is refused for what its output folder holds leaves all of that as it is."""


@contextlib.contextmanager
def _reporting_failure(asked: Question, folder: OutputFolder) -> Iterator[None]:
    """Where a job's inputs fail altogether, an earlier job's report must not pass for its own."""
    try:
        yield
    except InputError as error:
        if not isinstance(error, _InTheWayError) and paths.exists(report_files(folder.root)[0]):
            failures = error.failures if isinstance(error, NoReadableFileError) else {}
            report = heading(asked.job, asked.task) | summary.row_figures(FileTally(), asked.task)
            report["error"] = str(error)
            report["files"] = [refusal(source, why) for source, why in failures.items()]
            report["earlier_results"] = figures.earlier_results(folder.other_results(()))
            write_report(folder, report, folder.root)
            folder.settle()
        raise


def _result_locations(
    inputs: Inputs | None, given: Located, root: str, options: Options, input_format: str | None
) -> dict[str, str]:
    if inputs is None or isinstance(inputs, InMemory):
        source, name = (SELF_JOIN, "neighbors") if inputs is None else (IN_MEMORY, "data")
        return {source: f"{root}/{name}.{options.format or 'parquet'}"}
    top = top_folder(inputs, given.files)
    located = result_locations(given.files, top, root, options.format, input_format)
    return dict(zip((file.location for file in given.files), located, strict=True))


def _origins(
    asked: Question, folder: OutputFolder, results: Mapping[str, str]
) -> dict[str, Origin]:
    return {
        result: Origin(asked.job, asked.index if source == SELF_JOIN else source, folder.root)
        for source, result in results.items()
    }


def output_root(index: str, out: str) -> str:
    if f"{(root := paths.absolute(out))}/".startswith(f"{index}/"):
        raise InputError(f"--out {root} is inside the index. Choose a folder of its own.")
    return root


def question(index: str, manifest: Manifest, options: Options, self_join: bool = False) -> Question:
    request = _request(manifest, options, self_join)
    return Question(index, manifest, options, request, _output(index, manifest, request, options))


def answer_files(
    asked: Question,
    folder: OutputFolder,
    given: Located,
    results: Mapping[str, str],
    reports: str,
    hooks: Hooks,
) -> dict[str, Any]:
    """`results` gives each input's result file, and `reports` the folder for the report."""
    manifest, request, output = asked.manifest, asked.request, asked.output
    started = time.perf_counter()
    needs = [f"{manifest.layout.model}/zarr.json", *some_locations(given.files)]
    with start_job(asked.options, folder.workspace, needs, hooks) as job:
        for note in given.notes:
            job.note(note)
        queries, usable, failures = _gather(job, manifest, given, asked.options)
        if request.engine == "learned" and not manifest.learned and manifest.layout.rows > 1:
            manifest = _with_router(job, manifest, request)
        plan = job.stage("check", check, job, manifest, queries, usable, request)
        answers = job.stage("query", query, job, manifest, plan, output)
        recall, file_recalls = _recalls(job, manifest, plan, asked)
        written = {source: result for source, result in results.items() if source not in failures}
        folder.claim(list(written.values()), _origins(asked, folder, written))
        # An interruption must not leave new results beside the report of the old ones.
        for location in report_files(reports):
            paths.remove(location)
        label_type = figures.prediction_type(manifest)
        job.stage("write", write, job, answers, written, manifest.version, label_type)

        found = figures.answer_figures(job, answers, results, failures, asked.task, output)
        for file in found["files"]:
            file["recall"] = asdict(own) if (own := file_recalls.get(file["input"])) else None
        report = heading(asked.job, asked.task) | timings(job, started)
        report |= figures.settings(manifest, plan, request, output) | {"recall": asdict(recall)}
        report |= found | {"index": index_figures(asked.index, manifest, request.k)}
        report["prediction_type"] = label_type if output.weights else None
        report["text_columns"] = figures.text_columns(manifest, _id_type(queries, manifest))
        # A watched folder's runs each have a folder for their report, and share the results'.
        others = folder.other_results(set(written.values())) if reports == folder.root else {}
        report["earlier_results"] = figures.earlier_results(others)
        job.stage("report", write_report, folder, report, reports)
    return report


def _recalls(
    job: Job, manifest: Manifest, plan: Plan, asked: Question
) -> tuple[summary.Recall, dict[str, summary.FileRecall]]:
    """The job's, and that of each input where it is known."""
    target, weights, names = asked.request.recall, asked.output.weights, [SELF_JOIN]
    if isinstance(plan.queries, FileQueries):
        names = [source.location for source in plan.queries.dataset.sources]
    if not plan.audited:
        exact = summary.Recall(target, prediction_differs=0.0 if weights else None)
        return exact, dict.fromkeys(names, summary.FileRecall(target))
    recall, by_file = job.stage("audit", audit, job, manifest, plan, target, weights)
    return recall, {names[file]: own for file, own in by_file.items()}


def _id_type(queries: Queries, manifest: Manifest) -> str | None:
    if isinstance(queries, FileQueries):
        return queries.dataset.as_one_input("").sources[0].id_type
    return manifest.schema.id_type


def _request(manifest: Manifest, options: Options, self_join: bool) -> Request:
    defaults = manifest.defaults
    radius = options.radius if isinstance(options, NeighborsOptions) else None
    engine = options.engine or defaults.engine
    if options.engine is None and radius is not None:
        engine = "auto" if engine == "learned" else engine
    elif options.engine in (None, "auto") and options.threshold is not None:
        engine = "learned"
    k = None if radius is not None else options.k or defaults.k
    recall = None if options.threshold is not None else options.recall or defaults.recall
    if options.engine is None and engine == "learned" and recall == 1:
        engine = "auto"
    votes = isinstance(options, PredictOptions) and manifest.task == "classification"
    request = Request(k, radius, engine, recall, options.threshold, votes)
    require_possible(request, manifest)
    if k:
        require_k(k, manifest.layout.rows, self_join)
    return request


def _output(index: str, manifest: Manifest, request: Request, options: Options) -> Output:
    weights, proba, vocabulary = None, False, manifest.layout.vocabulary
    if isinstance(options, PredictOptions):
        weights, proba = options.weights or manifest.defaults.weights, options.proba
        classes = len(load_vocabulary(vocabulary).classes)
        if manifest.task == "search":
            raise InputError(
                f"{index} was built with no --label or --target, so there is nothing to predict. "
                "Use `lknn neighbors`, or build it again with one."
            )
        if proba and not 0 < classes <= MAX_PROBA_CLASSES:
            raise InputError(
                f"--proba needs a classifier of at most {MAX_PROBA_CLASSES:,} classes; {index} has "
                f"{classes:,}. Leave it out."
            )
    with_status = reading_rules(manifest, options)[1] == "drop"
    far = manifest.survey.far_distance
    if request.radius is not None and far is not None and request.radius < far:
        far = None  # a query with no row in so small a radius may or may not be far
    return Output(manifest.schema, vocabulary, far, request.k, weights, proba, with_status)


def reading_rules(manifest: Manifest, options: Options) -> tuple[ReadOptions, str]:
    """How query files are read, and what a missing value does: as asked, or else as built."""
    given = {name: v for name, v in vars(narrow(options, ReadOptions)).items() if v is not None}
    return replace(manifest.defaults.reading, **given), options.missing or manifest.defaults.missing


def _gather(
    job: Job, manifest: Manifest, given: Located, options: Options
) -> tuple[Queries, int, dict[str, str]]:
    """The queries, how many can be answered, and why any file failed."""
    if not given.files:
        return job.stage("ingest", rows_in_order, job, manifest), manifest.layout.rows, {}
    rules = manifest.schema, *reading_rules(manifest, options), manifest.layout
    ingested = job.stage(
        "ingest", (ingest_all if given.in_memory else ingest), job, given.files, *rules
    )
    dataset = ingested.dataset.as_one_input(IN_MEMORY) if given.in_memory else ingested.dataset
    return FileQueries(dataset), len(dataset) - ingested.dropped, ingested.failures


def _with_router(job: Job, manifest: Manifest, request: Request) -> Manifest:
    """An index version never changes, so this router lives and dies with the job."""
    job.note(
        "The index has no router, so one was trained for this job. "
        "Build with --engine learned to keep one."
    )
    k = request.k or manifest.defaults.k
    layout, learned = learn(job, manifest.layout, manifest.survey, k, 0, Training())
    return replace(manifest, layout=layout, learned=learned)
