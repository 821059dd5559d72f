"""What the runs that watch a folder have done so far. It lives with their results."""

from dataclasses import dataclass, field
from typing import Any

from lknn import paths
from lknn.store.codec import from_json, to_json
from lknn.store.disk_format import FORMAT
from lknn.store.outputs import OutputFolder
from lknn.store.versions import read_document


@dataclass(frozen=True)
class Handled:
    """One input, as it was when it was last answered or refused."""

    stamp: str
    refused_under: str | None  # a fingerprint of the circumstances, if it was refused
    result: str  # below the output folder; it stays this input's, even after a failure
    figures: dict[str, Any]
    # A file whose `touched` has changed but not its stamp is new only if its content's digest is.
    touched: str | None = None
    digest: str | None = None


@dataclass
class History:
    """`files` are by their paths below `folder`, so that it can be moved."""

    folder: str = ""
    files: dict[str, Handled] = field(default_factory=dict)
    runs: list[dict[str, Any]] = field(default_factory=list)


def read_history(folder: OutputFolder) -> History:
    if not paths.exists(location := f"{folder.private}/history.json"):
        return History()
    return from_json(read_document(location, "history")["history"], History)


def write_history(folder: OutputFolder, history: History) -> None:
    """In one step, so that an interrupted run counts either wholly or not at all."""
    location = f"{folder.private}/history.json"
    paths.remove_drafts([location])
    paths.write_json(location, {"format": FORMAT, "history": to_json(history)})
