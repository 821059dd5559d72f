"""`classify_new_files` answers each of a folder's files once, and reports on all the runs."""

import contextlib
import posixpath
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from lknn import paths
from lknn.config import PredictOptions
from lknn.errors import InputError
from lknn.io import (
    FileFinder,
    InputFile,
    content_digest,
    has_settled,
    identity,
    is_unchanged,
    result_locations,
)
from lknn.pipeline.answering import answer_files, output_root
from lknn.pipeline.inputs import Located, passed_over_notes
from lknn.pipeline.resolving import ResolvedQuery, reading_rules, resolve
from lknn.reports import history as reporting
from lknn.runtime.job import Hooks
from lknn.stages.ingest.rows import NoReadableFileError
from lknn.stages.report import write_report
from lknn.store.codec import fingerprint
from lknn.store.history import Handled, History, read_history, write_history
from lknn.store.ledger import Origin, read_ledger
from lknn.store.manifest import Manifest
from lknn.store.outputs import OutputFolder, writing_output
from lknn.store.versions import awaits_first_build, new_version, open_index, reading_index


@dataclass(frozen=True)
class Watched:
    """This is the outcome of one run over a watched folder."""

    files: list[dict[str, Any]]  # the figures of those that it answered or refused
    waiting: list[str]  # still being written, empty, or with no index for them yet
    report: dict[str, Any] | None = None  # None if it answered nothing


def classify_new_files(
    index: str, folder: str, out: str, options: PredictOptions, settle_seconds: float, hooks: Hooks
) -> Watched:
    """Answer the folder's files that are new or changed, and add them to its history.

    A file waits for a later run until it has been left alone for `settle_seconds`.
    """
    index, folder = paths.absolute(index), paths.absolute(folder)
    root = output_root(index, out)
    if f"{folder}/".startswith(f"{root}/"):
        raise InputError(
            f"{folder} is watched, so results cannot go in {root}. Choose another out."
        )
    with writing_output(root) as output:
        input_format = _input_format(index, options)
        search = FileFinder([root, index], input_format)
        files = {_below(folder, file): file for file in search.files_in(folder)}
        history = _history_of(output, folder, files)
        _forget_withdrawn(history, files, output)
        _confirm_contents(history, files, output)
        due = _due(history, files, output, index, options)
        settled = {file: has_settled(file, settle_seconds) for file in due}
        ready = [file for file in due if settled[file]]
        if not ready or awaits_first_build(index):
            return Watched([], [file.location for file in due])
        waiting = [file.location for file in due if not settled[file]]

        results = _result_locations(history, ready, root, options.format, input_format)
        name, created = new_version()
        digests = dict(zip(ready, _digests(ready), strict=True))
        given = Located(ready, notes=passed_over_notes(search.passed_over))
        with reading_index(index) as manifest:
            asked = resolve(index, manifest, options)
            circumstances = _circumstances(output, history, manifest, options, results)
            figures, report = _answer(
                asked, output, history, given, results, f"{root}/runs/{name}", hooks
            )

        handled = []
        for file in ready:
            if not (own := figures.get(file.location)) or (own["error"] and not is_unchanged(file)):
                waiting.append(file.location)
                continue
            entry = own | {"run": name, "index_version": manifest.version}
            handled.append(entry)
            result = results[file.location].removeprefix(f"{root}/")
            refused_under = circumstances[file.location] if entry["error"] else None
            history.files[_below(folder, file)] = Handled(
                file.stamp, refused_under, result, entry, file.touched, digests[file]
            )
        if handled:
            run = reporting.run_figures(name, created, manifest.version, handled, report)
            history.runs.append(run)
            entries = [known.figures for known in history.files.values()]
            overall = reporting.overall(folder, manifest.task, entries, history.runs)
            write_report(output, overall, root)
            write_history(output, history)
        return Watched(handled, waiting, report)


def _input_format(index: str, options: PredictOptions) -> str | None:
    with contextlib.suppress(InputError):  # A run with nothing to answer needs no index yet.
        return reading_rules(open_index(index), options)[0].input_format
    return options.input_format


def _confirm_contents(
    history: History, files: Mapping[str, InputFile], output: OutputFolder
) -> None:
    """Record as unchanged the files that were touched, but whose content is the same.

    A copy, a move or a new owner touches a file and leaves its stamp. So does `cp -p` of another
    file over it, which only the content can tell apart. A file whose history has no digest, as in
    one that 0.1.0 wrote, counts as unchanged.
    """
    stamps = {(name, known.stamp): known.touched for name, known in history.files.items()}
    touched = [n for n, f in files.items() if stamps.get((n, f.stamp), f.touched) != f.touched]
    for name, digest in zip(touched, _digests([files[name] for name in touched]), strict=True):
        if (known := history.files[name]).digest in (None, digest) or digest is None:
            history.files[name] = replace(
                known, touched=files[name].touched, digest=digest or known.digest
            )
    if touched:
        write_history(output, history)


def _digests(files: Sequence[InputFile]) -> list[str | None]:
    """Hash each file's content.

    A file that cannot be read gives None. So does one on S3, where the stamp shows every change.
    """

    def digest(file: InputFile) -> str | None:
        with contextlib.suppress(OSError):
            return content_digest(file.location) if file.touched else None
        return None

    with ThreadPoolExecutor() as pool:
        return list(pool.map(digest, files))


def _due(
    history: History,
    files: Mapping[str, InputFile],
    output: OutputFolder,
    index: str,
    options: PredictOptions,
) -> list[InputFile]:
    """List the files that are new or changed, or whose reason for refusal may have gone."""
    failed = {
        files[name].location: f"{output.root}/{known.result}"
        for name, known in history.files.items()
        if known.refused_under and name in files
    }
    now = _circumstances(output, history, open_index(index), options, failed) if failed else {}
    done = {name: (k.stamp, k.touched, k.refused_under) for name, k in history.files.items()}
    return [f for n, f in files.items() if done.get(n) != (f.stamp, f.touched, now.get(f.location))]


def _answer(
    asked: ResolvedQuery,
    output: OutputFolder,
    history: History,
    given: Located,
    results: Mapping[str, str],
    reports: str,
    hooks: Hooks,
) -> tuple[dict[str, reporting.Figures], reporting.Figures | None]:
    """Answer the files, and return each one's figures and the report, if any was answered.

    No file holds up the others. An empty file borrows the columns of another's result, so until
    there is one it has no figures.
    """
    obstacles, report = _obstacles(output, history, results), None
    own = {source: result for source, result in results.items() if result not in obstacles}
    refused = {source: obstacles[results[source]] for source in results.keys() - own.keys()}
    if rest := [file for file in given.files if file.location in own]:
        try:
            report = answer_files(asked, output, replace(given, files=rest), own, reports, hooks)
        except NoReadableFileError as error:
            early = {source for source in error.empty if not paths.exists(own[source])}
            refused |= {
                source: why for source, why in error.failures.items() if source not in early
            }
    figures = {entry["input"]: entry for entry in (report or {}).get("files", ())}
    figures |= {source: reporting.refusal(source, why) for source, why in refused.items()}
    for source, result in own.items():
        if source in figures and figures[source]["error"] and paths.exists(result):
            figures[source]["error"] += f"\n{result} is left from an earlier version of it."
    return figures, report


def _obstacles(
    output: OutputFolder, history: History, results: Mapping[str, str]
) -> dict[str, str]:
    """Return the results that may not be written, each with the reason.

    The history knows which results are its own, even once the watched folder has moved.
    """
    ledger, known = read_ledger(output.root), history.files.values()
    # A refused file's result may be another input's, unless the ledger names no origin for it.
    unrecorded = {name for name, entry in ledger.items() if entry.origin is None}
    own = {
        f"{output.root}/{k.result}" for k in known if not k.refused_under or k.result in unrecorded
    }
    origins = {
        r: Origin("predict", source, output.root) for source, r in results.items() if r not in own
    }
    return output.obstacles(list(results.values()), origins)


def _history_of(output: OutputFolder, folder: str, files: Mapping[str, InputFile]) -> History:
    """Read the history, and refuse it if it is of another folder that has not just moved here."""
    history = read_history(output)
    earlier, history.folder = history.folder, folder
    if earlier not in ("", folder) and paths.exists(folder):
        stamps = {(name, known.stamp) for name, known in history.files.items()}
        came_along = any((name, file.stamp) in stamps for name, file in files.items())
        # An S3 prefix also vanishes when it is emptied, so only its files show that it has moved.
        moved = not paths.exists(earlier) and (came_along or not paths.is_remote(earlier))
        if not moved and identity(earlier) != identity(folder):
            raise InputError(
                f"{output.root} holds the results of {earlier}. Give {folder} an out of its own."
            )
        write_history(output, history)
    return history


def _forget_withdrawn(history: History, files: Collection[str], output: OutputFolder) -> None:
    """Clear the failures of bad files that have been deleted.

    A file that has an earlier result stays in the history, and so keeps that result's name.
    """
    for name, known in list(history.files.items()):
        if known.refused_under and name not in files:
            result = f"{output.root}/{known.result}"
            if not paths.exists(result) or output.obstacles([result]):
                del history.files[name]


def _circumstances(
    output: OutputFolder,
    history: History,
    manifest: Manifest,
    options: PredictOptions,
    results: Mapping[str, str],
) -> dict[str, str]:
    """Fingerprint, for each input, everything but its content that could get it refused."""
    rules = fingerprint(
        manifest.schema,
        reading_rules(manifest, options),
        options.same,
        options.different,
        options.keep,
    )
    obstacles = _obstacles(output, history, results)
    return {
        source: fingerprint(rules, result in obstacles, paths.is_readable(source))
        for source, result in results.items()
    }


def _below(folder: str, file: InputFile) -> str:
    """Return a file's path within the watched folder, which is its name in the history."""
    return file.location.removeprefix(f"{folder}/")


def _result_locations(
    history: History,
    files: Sequence[InputFile],
    root: str,
    format: str | None,
    input_format: str | None,
) -> dict[str, str]:
    """Name each file's result. A changed input keeps its own, and a new one takes no other's."""
    folder = history.folder
    taken = [known.result for known in history.files.values()]
    located, results = result_locations(files, folder, root, format, input_format, taken), {}
    for file, result in zip(files, located, strict=True):
        known = history.files.get(_below(folder, file))
        same_format = known and known.result.endswith(posixpath.splitext(result)[1])
        results[file.location] = f"{root}/{known.result}" if known and same_format else result
    return results
