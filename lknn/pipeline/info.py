"""This module runs `lknn info` and `lknn verify`, and gives reports their common entries."""

import datetime
import time
from dataclasses import asdict
from typing import Any

from lknn import paths
from lknn.errors import DamagedStoreError
from lknn.index.choosing import Chooser
from lknn.index.planner import Planner
from lknn.io import Schema
from lknn.learned.calibration import ShortScan
from lknn.learned.router import to_threshold
from lknn.runtime.job import Job
from lknn.store.dataset import load_vocabulary
from lknn.store.layout import Layout, load_encoder, load_router
from lknn.store.manifest import Ids, Manifest
from lknn.store.versions import find_damage, open_index
from lknn.version import VERSION

_FAULTS_SHOWN = 10


def describe(index: str, manifest: Manifest | None = None) -> dict[str, Any]:
    """Return what `lknn info` shows of a version, by default the current one."""
    root = paths.absolute(index)
    manifest = manifest or open_index(root)
    schema, layout, defaults = manifest.schema, manifest.layout, manifest.defaults
    router, short, ids = None, None, manifest.ids or Ids(())
    if (learned := manifest.learned) and (chooser := default_chooser(manifest)):
        calibration = chooser.calibration
        short, logit = chooser.short, chooser.stored_logit
        router = {
            "threshold": to_threshold(logit),
            "scanned_per_query": calibration.work(logit, short)[0]
            if to_threshold(logit)
            else layout.rows,
            "training_queries": learned.training_queries,
            "network": bool(learned.training_queries),
            "network_saved": learned.saved,
            "label_recall": manifest.survey.label_recall,
            "device": learned.device,
        }
    exact = manifest.survey.costs.engine
    automatic = "learned" if router and defaults.recall < 1 else exact
    return index_figures(root, manifest, defaults.k, short) | {
        "format": manifest.format,
        "created": manifest.created,
        "lknn": manifest.lknn,
        "task": manifest.task,
        "label": schema.label,
        "target": schema.target,
        "id": schema.id,
        "features": [asdict(column) for column in schema.columns],
        "classes": len(load_vocabulary(layout.vocabulary).classes),
        "carried": list(schema.carried),
        "dropped": sum(source.dropped for source in manifest.sources),
        "imputed": sum(source.imputed for source in manifest.sources),
        "excluded": ids.excluded,
        "superseded": ids.superseded,
        "repeated_ids": ids.repeated,
        "segments": layout.segments,
        "deleted": layout.deleted_rows,
        "fitted_version": manifest.fit.version,
        "change": asdict(manifest.change),
        "bytes": sum(partition.bytes for partition in layout.partitions),
        **metric_figures(manifest),
        "scale": manifest.scale,
        "k": defaults.k,
        "weights": defaults.weights,
        "class_weight": defaults.class_weight,
        "row_weight": schema.row_weight,
        "group": schema.group,
        "recall": defaults.recall,
        "missing": defaults.missing,
        "engine": automatic if defaults.engine == "auto" or schema.is_sparse else defaults.engine,
        "exact_engine": exact,
        "router": router,
        "validation": manifest.validation and asdict(manifest.validation),
        "files": [
            {"input": s.location, "first_row": s.first, "rows": s.rows} for s in manifest.sources
        ],
        "stages": manifest.stages,
        "devices": manifest.devices,
    }


def planner_of(layout: Layout) -> Planner:
    return Planner.of(load_encoder(layout.encoder), layout.rows, int(layout.partition_cells[-1]))


def default_chooser(manifest: Manifest) -> Chooser | None:
    """Return the chooser of a large job on the index's defaults, or None if it has no router."""
    layout, defaults = manifest.layout, manifest.defaults
    if not (layout.router and (calibration := manifest.load_calibration())):
        return None
    known = planner_of(layout), manifest.survey.costs, load_router(layout.router).multiplications
    return Chooser(*known, calibration, defaults.engine, defaults.k, defaults.recall)


def verify(index: str) -> int:
    """Read every chunk of the current version, and return the number of parts checked."""
    manifest = open_index(paths.absolute(index))
    if faults := find_damage(manifest):
        more = [f"And {len(faults) - _FAULTS_SHOWN} more."] if len(faults) > _FAULTS_SHOWN else []
        remedy = "Restore the index from a copy, or run its `lknn build` again."
        raise DamagedStoreError("\n".join([*faults[:_FAULTS_SHOWN], *more, remedy]))
    return len(manifest.parts)


def metric_figures(manifest: Manifest) -> dict[str, Any]:
    encoder = load_encoder(manifest.layout.encoder)
    return {
        "metric": encoder.metric_name,
        "p": encoder.p if encoder.metric_name == "minkowski" else None,
    }


def index_figures(
    root: str, manifest: Manifest, k: int | None, short: ShortScan | None
) -> dict[str, Any]:
    """Return the index's size and, if it has a router, its recall curve for such a search."""
    layout, schema, curve = manifest.layout, manifest.schema, None
    shares = load_encoder(layout.encoder).transform.variance_shares
    if k and (calibration := manifest.load_calibration()):
        curve = {
            "threshold": [to_threshold(logit) for logit in calibration.logits],
            "recall": calibration.recalls(k, short).tolist(),
            "scanned": [calibration.work(logit, short)[0] for logit in calibration.logits],
        }
    return {
        "path": root,
        "version": manifest.version,
        "rows": layout.rows,
        "columns": len(schema.columns) or schema.width - schema.is_libsvm,
        "partitions": len(layout.partitions),
        "cells": int(layout.partition_cells[-1]),
        "pca_variance": None if shares is None else shares.tolist(),
        "curve": curve,
        "distance": distance_figures(layout, schema),
    }


def distance_figures(layout: Layout, schema: Schema) -> dict[str, Any] | None:
    """Say how a learned distance was chosen, and which columns matter, or return None."""
    encoder = load_encoder(layout.encoder)
    if not (training := encoder.training):
        return None
    names = [column.name for column in (*schema.numbers, *schema.categories)]
    ranked = sorted(zip(training.influence or (), names, strict=False), key=lambda own: -own[0])
    return asdict(training) | {
        "map": own.kind if (own := encoder.transform.distance_map) else "none",
        "influence": [{"column": name, "share": share} for share, name in ranked],
    }


def heading(name: str, task: str) -> dict[str, Any]:
    """Return the entries that every report starts with."""
    created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"job": name, "task": task, "lknn": VERSION, "created": created, "notes": []}


def timings(job: Job, started: float) -> dict[str, Any]:
    """Return the time that a job took, each stage's time and device, and the job's notes."""
    return {
        "seconds": round(time.perf_counter() - started, 3),
        "stages": dict(job.stages),
        "devices": dict(job.devices),
        "notes": job.notes,
    }
