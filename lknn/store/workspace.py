"""A workspace is a job's scratch space.

It holds a record, `STAGE/FINGERPRINT.json`, for each finished task, and the tasks' folders.
"""

from collections.abc import Set

from lknn import paths


def clear_workspace(workspace: str, keep: Set[str] = frozenset()) -> None:
    """Delete everything in the workspace except the folders in `keep`.

    Records go first, so that an interruption never leaves one whose folder is gone.
    """
    stages = [f"{workspace}/{stage}" for stage in paths.children(workspace)]
    contents = {stage: {f"{stage}/{name}" for name in paths.children(stage)} for stage in stages}
    records = {entry for stage in stages for entry in contents[stage] if entry.endswith(".json")}
    paths.remove_all(records)
    if not keep:
        paths.remove(workspace)
        return
    for stage, entries in contents.items():
        paths.remove_all(entries - records - keep if entries & keep else [stage])


def has_records(workspace: str) -> bool:
    """Return whether an interrupted job has left work to resume from."""
    stages = set(paths.children(workspace)) - {"start"}
    return any(n.endswith(".json") for s in stages for n in paths.children(f"{workspace}/{s}"))
