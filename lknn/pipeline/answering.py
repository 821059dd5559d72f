"""This module runs `lknn predict`, `lknn neighbors` and `lknn inspect`."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from lknn import paths
from lknn.config import InspectOptions, Training
from lknn.errors import InputError
from lknn.index.queries import Queries
from lknn.index.thresholds import Plan
from lknn.io import result_locations, top_folder
from lknn.io.materializing import IN_MEMORY
from lknn.pipeline import figures
from lknn.pipeline.info import heading, index_figures, timings
from lknn.pipeline.inputs import InMemory, Inputs, Located, locating, some_locations
from lknn.pipeline.resolving import Options, ResolvedQuery, query_rules, reading_rules, resolve
from lknn.pipeline.steps import check_and_query, learn
from lknn.pipeline.voting import prepare_vote
from lknn.reports import summary
from lknn.reports.history import refusal
from lknn.reports.tally import FileTally
from lknn.runtime.job import Hooks, Job, start_job
from lknn.search.cluster import JobSearcher
from lknn.search.queries import FileQueries
from lknn.stages.audit import audit
from lknn.stages.duplicates import join_duplicates
from lknn.stages.ingest.own_rows import rows_in_order
from lknn.stages.ingest.rows import NoReadableFileError, ingest, ingest_all
from lknn.stages.query import SELF_JOIN, total_tally
from lknn.stages.report import write_report
from lknn.stages.write import write
from lknn.store.ledger import Origin
from lknn.store.outputs import OutputFolder, report_files, writing_output
from lknn.store.versions import reading_index


def answer(
    index: str, inputs: Inputs | None, out: str, options: Options, hooks: Hooks
) -> dict[str, Any]:
    """Answer the queries in `inputs`, write the results in `out`, and return the report.

    With no `inputs`, the index is joined with itself. A bad file among good ones does not stop the
    job: its entry in the report has an `error`.
    """
    root = output_root(index := paths.absolute(index), out)
    with reading_index(index) as manifest:
        asked = resolve(index, manifest, options, self_join=inputs is None)
        input_format = reading_rules(manifest, options)[0].input_format
        with (
            writing_output(root) as folder,
            _reporting_failure(asked, folder),
            locating(inputs, folder.workspace, [root, index], input_format) as given,
        ):
            results = _result_locations(inputs, given, root, options, input_format)
            origins = _origins(asked, folder, results)
            if obstacles := folder.obstacles(list(results.values()), origins):
                raise _InTheWayError(next(iter(obstacles.values())))
            if given.in_memory and paths.exists(result := results[IN_MEMORY]):
                given = replace(given, notes=[f"{result} replaces that of earlier data in memory."])
            return answer_files(asked, folder, given, results, root, hooks)


class _InTheWayError(InputError):
    """A job that is refused for what its output folder holds leaves all of that as it is."""


@contextlib.contextmanager
def _reporting_failure(asked: ResolvedQuery, folder: OutputFolder) -> Iterator[None]:
    """Replace an earlier job's report if this job's inputs fail altogether.

    Otherwise the old report could pass for this job's.
    """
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
    """Return the location of each input's result file."""
    if inputs is None or isinstance(inputs, InMemory):
        own = "rows" if isinstance(options, InspectOptions) else "neighbors"
        source, name = (SELF_JOIN, own) if inputs is None else (IN_MEMORY, "data")
        return {source: f"{root}/{name}.{options.format or 'parquet'}"}
    top = top_folder(inputs, given.files)
    located = result_locations(given.files, top, root, options.format, input_format)
    return dict(zip((file.location for file in given.files), located, strict=True))


def _origins(
    asked: ResolvedQuery, folder: OutputFolder, results: Mapping[str, str]
) -> dict[str, Origin]:
    """Return for each result file the job and the input that it comes from."""
    return {
        result: Origin(asked.job, asked.index if source == SELF_JOIN else source, folder.root)
        for source, result in results.items()
    }


def output_root(index: str, out: str) -> str:
    """Make `out` absolute, and refuse it if it lies inside the index."""
    if f"{(root := paths.absolute(out))}/".startswith(f"{index}/"):
        raise InputError(f"--out {root} is inside the index. Choose a folder of its own.")
    return root


def answer_files(
    asked: ResolvedQuery,
    folder: OutputFolder,
    given: Located,
    results: Mapping[str, str],
    reports: str,
    hooks: Hooks,
) -> dict[str, Any]:
    """Run the stages of a query job in an output folder that is already locked.

    `results` gives each input's result file, and `reports` the folder for the report, which is also
    returned.
    """
    started = time.perf_counter()
    needs = [f"{asked.manifest.layout.encoder}/zarr.json", *some_locations(given.files)]
    with start_job(asked.options, folder.workspace, needs, hooks) as job:
        for note in given.notes:
            job.note(note)
        queries, usable, failures = _gather(job, asked, given)
        asked = prepare_vote(job, _with_router(job, asked))
        manifest = asked.manifest
        searcher, plan, answers = check_and_query(job, asked, queries, usable)
        recall, file_recalls = _recalls(searcher, asked, queries, plan)
        duplicates = {}
        if asked.job == "inspect":
            column = asked.prediction.answers if asked.prediction else None
            answers, duplicates["duplicates"] = job.stage(
                "duplicates", join_duplicates, job, answers, column
            )
        written = {source: result for source, result in results.items() if source not in failures}
        folder.claim(list(written.values()), _origins(asked, folder, written))
        # An interruption must not leave new results beside the report of the old ones.
        for location in report_files(reports):
            paths.remove(location)
        types = figures.column_types(asked, (tally := total_tally(answers)).texts)
        labels = dict.fromkeys(types["label_columns"], figures.prediction_type(manifest))
        job.stage("write", write, job, answers, written, manifest.version, labels)

        found = figures.answer_figures(job, answers, tally, results, failures, asked)
        for file in found["files"]:
            file["recall"] = asdict(own) if (own := file_recalls.get(file["input"])) else None
        report = heading(asked.job, asked.task) | timings(job, started)
        report |= figures.settings(asked, plan, searcher.selection) | {"recall": asdict(recall)}
        report |= found | {
            "index": index_figures(asked.index, manifest, asked.request.k, plan.params.short)
        }
        report |= duplicates | types
        # A watched folder's runs each have a folder for their report, and share the results'.
        others = folder.other_results(set(written.values())) if reports == folder.root else {}
        report["earlier_results"] = figures.earlier_results(others)
        job.stage("report", write_report, folder, report, reports)
    return report


def _recalls(
    searcher: JobSearcher, asked: ResolvedQuery, queries: Queries, plan: Plan
) -> tuple[summary.Recall, dict[str, summary.FileRecall]]:
    """Return the job's recall, and that of each input where it is known."""
    target, prediction, names = asked.request.recall, asked.prediction, [SELF_JOIN]
    if isinstance(queries, FileQueries):
        names = [source.location for source in queries.dataset.sources]
    if not plan.audit:
        exact = summary.Recall(target, prediction_differs=0.0 if prediction else None)
        return exact, dict.fromkeys(names, summary.FileRecall(target))
    job, costs = searcher.job, asked.manifest.survey.costs
    recall, by_file = job.stage("audit", audit, searcher, plan, costs, target, prediction)
    return recall, {names[file]: own for file, own in by_file.items()}


def _gather(job: Job, asked: ResolvedQuery, given: Located) -> tuple[Queries, int, dict[str, str]]:
    """Ingest the queries. Return them, how many can be answered, and why any file failed."""
    manifest, wanted = asked.manifest, asked.filter
    if not given.files:
        return job.stage("ingest", rows_in_order, job, manifest, wanted), manifest.layout.rows, {}
    rules = query_rules(manifest, *reading_rules(manifest, asked.options), wanted)
    rules = replace(rules, is_one_input=given.is_one_input, keep=getattr(asked.options, "keep", ()))
    read = ingest_all if given.in_memory else ingest
    ingested = job.stage("ingest", read, job, given.files, rules)
    dataset = ingested.dataset.as_one_input(IN_MEMORY) if given.in_memory else ingested.dataset
    return FileQueries(dataset, wanted), ingested.usable, ingested.failures


def _with_router(job: Job, asked: ResolvedQuery) -> ResolvedQuery:
    """Train a router if one is asked for and the index has none.

    It lasts for this job alone, since an index version never changes.
    """
    manifest = asked.manifest
    if asked.request.engine != "learned" or manifest.learned or manifest.layout.rows == 1:
        return asked
    job.note(
        "The index has no router, so one was trained for this job. "
        "Build with --engine learned to keep one."
    )
    k = asked.request.k or manifest.defaults.k
    return replace(asked, manifest=learn(job, manifest, k, 0, Training()))
