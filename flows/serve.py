"""Serve a config's deployments with changes of your own: `python flows/serve.py lknn.toml`.

It needs PREFECT_API_URL. `lknn serve` does the same unchanged, and can start a server too.
"""

import sys

from lknn.config_file import load_served
from lknn.flows.serving import deployments  # first: it turns Prefect's telemetry off

# isort: split
from prefect import serve

if __name__ == "__main__":
    served = deployments(load_served(sys.argv[1]))
    for deployment in served:
        deployment.tags = ["lknn"]  # or add triggers, or deployments of your own flows
    serve(*served)
