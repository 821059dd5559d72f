"""`classify_new_files`: answer each of a folder's files once, and report on all the runs."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lknn import paths
from lknn.config import PredictOptions
from lknn.errors import InputError
from lknn.formats import InputFile, files_in, has_settled, identity, is_unchanged, result_locations
from lknn.pipeline.answering import answer_files, output_root, question, reading_rules
from lknn.reports import history as reporting
from lknn.runtime.job import Hooks
from lknn.stages.ingest import NoReadableFileError
from lknn.stages.report import write_report
from lknn.store.codec import fingerprint
from lknn.store.history import Handled, History, read_history, write_history
from lknn.store.manifest import Manifest
from lknn.store.outputs import OutputFolder, writing_output
from lknn.store.versions import awaits_first_build, new_version, open_index, reading_index


@dataclass(frozen=True)
class Watched:
    """One run's outcome."""

    files: list[dict[str, Any]]  # the figures of those that it answered or refused
    waiting: list[str]  # still being written, or there is no index for them yet
    report: dict[str, Any] | None = None  # None if it answered nothing


def classify_new_files(
    index: str, folder: str, out: str, options: PredictOptions, settle_seconds: float, hooks: Hooks
) -> Watched:
    """A file must have been left alone for `settle_seconds`."""
    index, folder = paths.absolute(index), paths.absolute(folder)
    root = output_root(index, out)
    if f"{folder}/".startswith(f"{root}/"):
        raise InputError(
            f"{folder} is watched, so results cannot go in {root}. Choose another out."
        )
    with writing_output(root) as output:
        history, ready, waiting = _history_of(output, folder), [], []
        any_refused = any(known.refused_under for known in history.files.values())
        rules = _rules(open_index(index), options) if any_refused else None
        for file in files_in(folder, [root, index]):
            known = history.files.get(_below(folder, file))
            if known and known.stamp == file.stamp and known.refused_under in (None, rules):
                continue
            if has_settled(file, settle_seconds):
                ready.append(file)
            else:
                waiting.append(file.location)
        if not ready or awaits_first_build(index):
            return Watched([], waiting + [file.location for file in ready])

        results = _result_locations(history, ready, folder, root, options.format)
        name, created = new_version()
        with reading_index(index) as manifest:
            asked, refused = question(index, manifest, options), _in_the_way(output, results)
            report, reports = None, f"{root}/runs/{name}"
            if rest := [file for file in ready if file.location not in refused]:
                own = {file.location: results[file.location] for file in rest}
                try:
                    report = answer_files(asked, output, rest, own, reports, hooks)
                except NoReadableFileError as error:
                    refused |= error.failures
        figures = {entry["input"]: entry for entry in (report or {}).get("files", ())}
        figures |= {source: reporting.refusal(source, why) for source, why in refused.items()}

        handled = []
        for file in ready:
            entry = figures[file.location] | {"run": name, "index_version": manifest.version}
            if entry["error"] and not is_unchanged(file):
                waiting.append(file.location)
                continue
            handled.append(entry)
            result = results[file.location].removeprefix(f"{root}/")
            refused_under = _rules(manifest, options) if entry["error"] else None
            history.files[_below(folder, file)] = Handled(file.stamp, refused_under, result, entry)
        if handled:
            run = reporting.run_figures(name, created, manifest.version, handled, report)
            history.runs.append(run)
            entries = [known.figures for known in history.files.values()]
            overall = reporting.overall(folder, manifest.task, entries, history.runs)
            write_report(output, overall, root)
            write_history(output, history)
        return Watched(handled, waiting, report)


def _history_of(output: OutputFolder, folder: str) -> History:
    history = read_history(output)
    earlier, history.folder = history.folder, folder
    if earlier not in ("", folder) and paths.exists(folder):
        if paths.exists(earlier) and identity(earlier) != identity(folder):
            raise InputError(
                f"{output.root} holds the results of {earlier}. Give {folder} an out of its own."
            )
        write_history(output, history)
    return history


def _rules(manifest: Manifest, options: PredictOptions) -> str:
    """Under other rules, a refused file may be good."""
    return fingerprint(manifest.schema, reading_rules(manifest, options))


def _below(folder: str, file: InputFile) -> str:
    return file.location.removeprefix(f"{folder}/")


def _result_locations(
    history: History, files: Sequence[InputFile], folder: str, root: str, format: str | None
) -> dict[str, str]:
    """A changed input replaces its own result. A new one never takes another's."""
    taken = [known.result for known in history.files.values()]
    located, results = result_locations(files, root, format, folder, taken), {}
    for file, result in zip(files, located, strict=True):
        known = history.files.get(_below(folder, file))
        same_format = known and known.result.endswith(posixpath.splitext(result)[1])
        results[file.location] = f"{root}/{known.result}" if known and same_format else result
    return results


def _in_the_way(output: OutputFolder, results: dict[str, str]) -> dict[str, str]:
    """Inputs whose results would replace a user's file must not hold up the others."""
    obstacles = output.obstacles(list(results.values()))
    return {source: obstacles[result] for source, result in results.items() if result in obstacles}
