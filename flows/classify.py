"""Rebuild an index if its training files have changed, then classify a folder with it.

Edit the settings, then run this once with `python flows/classify.py TRAINING QUERIES OUT`.
Add `--cron "0 2 * * *"` to serve it as a deployment of the configured Prefect server.
"""

import argparse

from lknn import flows, paths  # first: it turns Prefect's telemetry off
from lknn.config import BuildOptions, PredictOptions

# isort: split
from prefect import flow

BUILD = BuildOptions(label="label", k=5, recall=0.99)
PREDICT = PredictOptions(proba=False)


@flow(name="lknn-classify")
def classify(training: str, queries: str, out: str) -> None:
    flows.build([training], f"{out}/index", BUILD)
    flows.predict(f"{out}/index", [queries], f"{out}/results", PREDICT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for place in ("training", "queries", "out"):
        parser.add_argument(place, type=paths.absolute)
    parser.add_argument("--cron")
    places = vars(parser.parse_args())
    if cron := places.pop("cron"):
        classify.serve(name="scheduled", cron=cron, parameters=places, limit=1)
    else:
        classify(**places)
