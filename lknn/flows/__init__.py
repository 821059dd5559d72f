"""These are the Prefect flows. Each stage is one Prefect task, and Dask does the work inside it."""

import os

# Prefect reports to outside hosts unless told not to, and reads these when it is imported.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    # A temporary server's first start creates its database, which outlasts the default limit.
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
}.items():
    os.environ.setdefault(_name, _value)

from lknn.flows.jobs import (  # noqa: E402
    build,
    classify_new_files,
    compact,
    experiment,
    inspect,
    neighbors,
    predict,
    tune,
    watched_by,
)
from lknn.flows.passwords import use_a_password  # noqa: E402

use_a_password()

__all__ = [
    "build",
    "classify_new_files",
    "compact",
    "experiment",
    "inspect",
    "neighbors",
    "predict",
    "tune",
    "watched_by",
]
