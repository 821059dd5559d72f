"""These functions read format 1, which lknn 0.1.0 wrote, without rewriting it.

The fields that format 2 adds have defaults that mean what format 1 did. The encoder's two renamed
fields are handled by `disk_format.checked_part`, and everything else is handled here.
"""

import contextlib
import datetime
from collections.abc import Sequence
from typing import Any

from lknn import paths
from lknn.config import BuildOptions
from lknn.io import InputFile, Schema
from lknn.io.materializing import IN_MEMORY
from lknn.io.stamps import last_touched
from lknn.io.suffixes import split_name
from lknn.store.codec import fingerprint, from_json
from lknn.store.manifest import Keys, Manifest

_RELEASE = "0.1.0"
_TYPED_SUFFIXES = (".parquet", ".pq")
_ROW_OPTIONS = (
    ("label", "target", "id", "features", "ignore", "categories"),
    ("encoding", "delimiter", "header", "decimal"),
    ("p", "scale", "pca", "missing", "partition_rows", "cell_rows", "seed"),
)
_ROUTER_OPTIONS = ("train_queries", "router_layers", "router_width", "train_steps")
_LATER_OPTIONS: tuple[str, ...] = (
    "numbers",
    "input_format",
    "na_values",
    "allow_absent_chunks",
    "carry",
    "row_weight",
    "group",
    "class_weight",
    "scoring",
)


def manifest_from_format_1(stored: dict[str, Any]) -> Manifest:
    schema, layout = stored["schema"], stored["layout"]
    # Format 1 did not record whether the labels came from text, but its first file shows it.
    suffix = split_name(stored["sources"][0]["location"])[1]
    untyped = bool(schema["label"] and schema["layout"]) and suffix not in _TYPED_SUFFIXES
    payload = [name for name in from_json(schema, Schema).payload if name != "categories"]
    layout = layout | {"encoder": layout["model"], "payload": payload}
    changed = {"format": 1, "schema": schema | {"untyped_labels": untyped}, "layout": layout}
    # It counted the dropped and imputed rows of all the files together.
    first, *others = stored["sources"]
    changed["sources"] = [first | {name: stored[name] for name in ("dropped", "imputed")}, *others]
    rows = sum(partition["rows"] for partition in layout["partitions"])
    changed["fit"] = {"version": stored["version"], "rows": rows}
    return from_json(stored | changed, Manifest)


def keys_in_format_1(
    manifest: Manifest, files: Sequence[Sequence[InputFile]], options: BuildOptions
) -> Keys | None:
    """Return the keys that 0.1.0 would give this build, so an upgrade alone rebuilds nothing.

    `files` holds the training files, the `--train-queries` files and the validation files. Return
    None if the manifest is not in format 1, or cannot have come from these files and options.
    """
    if manifest.format != 1 or any(getattr(options, n) not in (None, ()) for n in _LATER_OPTIONS):
        return None
    # Format 1's stamps miss a file that was replaced by one of the same size and time of writing.
    built = datetime.datetime.fromisoformat(manifest.created).timestamp() + 1
    local = (file for some in files for file in some if not paths.is_remote(file.location))
    if any(last_touched(file) > built for file in local):
        return None
    return released_keys(files, options)


def released_keys(files: Sequence[Sequence[InputFile]], options: BuildOptions) -> Keys:
    """Compute the fingerprints exactly as 0.1.0 did."""

    def values(names: Sequence[str]) -> dict[str, Any]:
        return {name: getattr(options, name) for name in names}

    training, teaching, validation = (
        [{"location": f.location, "size": f.size, "stamp": f.stamp} for f in some] for some in files
    )
    order = options.engine if options.engine in ("kdtree", "learned") else None
    tuned = (options.weights,) if options.k == "auto" else None
    parts = list(map(values, _ROW_OPTIONS))
    metrics = ["euclidean" if name == "auto" else name for name in options.metric]
    rows = fingerprint(_RELEASE, training, parts, metrics, order, tuned)
    router = fingerprint(rows, teaching, values(_ROUTER_OPTIONS), options.k)
    rest = options.weights, options.engine, options.recall, validation, options.floor
    return Keys(rows, router, fingerprint(router, *rest))


def ledger_from_format_1(sizes: dict[str, int | None], root: str) -> dict[str, dict[str, Any]]:
    """Convert a ledger that holds only sizes, taking origins from the last job's report."""
    entries: dict[str, dict[str, Any]] = {name: {"size": size} for name, size in sizes.items()}
    with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        report = paths.read_json(f"{root}/report.json")
        inputs = {file["output"]: file["input"] for file in report["files"] if file.get("output")}
        # The folder may have been moved since, so its old root is worked out from a result's path.
        first = min(inputs)
        roots = (first.removesuffix(f"/{name}") for name in sizes if first.endswith(f"/{name}"))
        then = root if first.startswith(f"{root}/") else min(roots, key=len)
        job = "neighbors" if report["job"] == "neighbors" else "predict"
        for output, source in inputs.items():
            if source.startswith(f"{then}/.lknn/"):
                source = IN_MEMORY
            elif "/" not in source:  # a self-join
                source = report["index"]["path"]
            origin = {"job": job, "input": source, "root": then}
            entries[output.removeprefix(f"{then}/")]["origin"] = origin
    return entries
