"""`lknn predict` and `lknn neighbors`."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from lknn import paths
from lknn.config import NeighborsOptions, PredictOptions, ReadOptions, Training, narrow
from lknn.errors import InputError
from lknn.formats import InputFile, result_locations
from lknn.index.planner import require_k
from lknn.learned.router import to_threshold
from lknn.limits import MAX_PROBA_CLASSES
from lknn.pipeline.describing import heading, index_figures, metric_figures
from lknn.pipeline.inputs import InMemory, Inputs, locate, some_locations
from lknn.pipeline.steps import learn
from lknn.reports import summary
from lknn.reports.tally import FileTally
from lknn.runtime.job import Hooks, Job, start_job
from lknn.stages.audit import audit
from lknn.stages.check import Plan, Request, check, require_possible
from lknn.stages.ingest import ingest
from lknn.stages.queries import FileQueries, Queries
from lknn.stages.query import SELF_JOIN, Answered, Output, query, tallies_by_file, total_tally
from lknn.stages.report import write_report
from lknn.stages.self_join import rows_in_order
from lknn.stages.tables import RESERVED
from lknn.stages.write import write
from lknn.store.dataset import load_vocabulary
from lknn.store.manifest import Manifest
from lknn.store.outputs import OutputFolder, writing_output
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


def answer(
    index: str, inputs: Inputs | None, out: str, options: Options, hooks: Hooks
) -> dict[str, Any]:
    """With no `inputs`, the index is joined with itself. A bad file among good ones does not
    stop the job: its entry in the report has an `error`."""
    root = output_root(index := paths.absolute(index), out)
    with reading_index(index) as manifest:
        asked = question(index, manifest, options, self_join=inputs is None)
        with writing_output(root) as folder:
            files = [] if inputs is None else locate(inputs, folder.workspace, [root, index])
            results = {SELF_JOIN: f"{root}/neighbors.{options.format or 'parquet'}"}
            as_one = isinstance(inputs, InMemory)
            if named := files[:1] if as_one else files:
                located = result_locations(named, root, options.format)
                results = dict(zip((file.location for file in named), located, strict=True))
            folder.check(list(results.values()))
            return answer_files(asked, folder, files, results, root, hooks, as_one)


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
    files: Sequence[InputFile],
    results: Mapping[str, str],
    reports: str,
    hooks: Hooks,
    as_one: bool = False,
) -> dict[str, Any]:
    """`results` gives each input's result file, and `reports` the folder for the report.

    `as_one` takes the files for the partitions of one input, which goes by the name of the first.
    """
    manifest, request, output = asked.manifest, asked.request, asked.output
    started, needs = time.perf_counter(), [f"{manifest.layout.model}/zarr.json"]
    with start_job(asked.options, folder.workspace, needs + some_locations(files), hooks) as job:
        queries, usable, failures = _gather(job, manifest, files, asked.options, as_one)
        if request.engine == "learned" and not manifest.learned and manifest.layout.rows > 1:
            manifest = _with_router(job, manifest, request)
        plan = job.stage("check", check, job, manifest, queries, usable, request)
        answers = job.stage("query", query, job, manifest, queries, plan, output)
        recall = summary.Recall(request.recall, prediction_differs=0.0 if output.weights else None)
        if plan.audited:
            recall = job.stage("audit", audit, job, manifest, plan, request.recall, output.weights)
        written = {source: result for source, result in results.items() if source not in failures}
        folder.claim(list(written.values()))
        job.stage("write", write, job, answers, written, manifest.version)

        task = manifest.task if output.weights else "search"
        figures = _figures(job, answers, results, failures, task, output)
        report = heading("predict" if output.weights else "neighbors", task, job, started)
        report |= _settings(manifest, plan, request, output) | {"recall": asdict(recall)}
        report |= figures | {"index": index_figures(asked.index, manifest, request.k)}
        job.stage("report", write_report, folder, report, reports)
    return report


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
    job: Job, manifest: Manifest, files: Sequence[InputFile], options: Options, as_one: bool
) -> tuple[Queries, int, dict[str, str]]:
    """The queries, how many can be answered, and why any file failed."""
    if not files:
        return job.stage("ingest", rows_in_order, job, manifest), manifest.layout.rows, {}
    reading, missing = reading_rules(manifest, options)
    schema, layout = manifest.schema, manifest.layout
    ingested = job.stage("ingest", ingest, job, files, schema, reading, missing, layout)
    dataset = ingested.dataset
    if as_one:
        if ingested.failures:
            raise InputError(next(iter(ingested.failures.values())))
        whole = replace(dataset.sources[0], location=files[0].location, rows=len(dataset))
        dataset = replace(dataset, sources=(whole,))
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


def _settings(manifest: Manifest, plan: Plan, request: Request, output: Output) -> dict[str, Any]:
    engine, schema = plan.search.engine, manifest.schema
    text = ["prediction"] if schema.label and schema.label_type == "string" else []
    if schema.id and schema.id_type == "string":
        text += ["neighbor_id", f"input_{schema.id}" if schema.id in RESERVED else schema.id]
    return {
        "text_columns": text,
        "engine": engine,
        "k": request.k,
        "radius": request.radius,
        "weights": output.weights,
        **metric_figures(manifest),
        "threshold": to_threshold(plan.search.logit) if engine == "learned" else None,
    }


def _figures(
    job: Job,
    answers: Sequence[Answered],
    results: Mapping[str, str],
    failures: Mapping[str, str],
    task: str,
    output: Output,
) -> dict[str, Any]:
    by_file = tallies_by_file(answers)
    total, tally = sum(by_file.values(), FileTally()), total_tally(answers)
    if tally.left_to_cpu:
        job.note(
            f"{tally.left_to_cpu:,} searches were finished on CPUs: too many rows were nearly "
            "tied for the GPU to tell apart, or the route held under k."
        )
    figures = summary.row_figures(total, task) | {
        "scanned_per_query": tally.scanned / max(total.rows, 1),
        "files": [
            summary.file_figures(source, result, failures.get(source), by_file[source], task)
            | ({"far_share": None} if output.far_distance is None else {})
            for source, result in results.items()
        ],
    }
    if task == "regression":
        return figures | summary.number_figures(tally, total)
    if task == "search":
        return figures | {
            "neighbors": tally.neighbors,
            "without_neighbors": tally.without_neighbors,
        }
    trained = load_vocabulary(output.vocabulary).classes.tolist()
    known = {None, *trained}
    if unknown := sum(count for true, _, count in tally.pairs if true not in known):
        job.note(f"{unknown:,} rows have a label that no training row has, and count as wrong.")
    return figures | summary.class_figures(tally, trained)
