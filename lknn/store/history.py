"""The history records what the runs that watch a folder have done. It lives with the results."""

from dataclasses import dataclass, field
from typing import Any

from lknn import paths
from lknn.store.codec import from_json, to_json
from lknn.store.disk_format import FORMAT
from lknn.store.outputs import OutputFolder
from lknn.store.versions import read_document


@dataclass(frozen=True)
class Handled:
    """This is the state of one input file when it was last answered or refused."""

    stamp: str
    refused_under: str | None  # a fingerprint of the circumstances, if it was refused
    result: str  # a path below the output folder, reserved for this input even if it fails
    figures: dict[str, Any]
    # If `touched` changes but the stamp does not, the digest decides whether the file is new.
    touched: str | None = None
    digest: str | None = None


@dataclass
class History:
    """A history lists the handled files and the runs of one watched folder.

    `files` is keyed by the path below `folder`, so that the folder can be moved.
    """

    folder: str = ""
    files: dict[str, Handled] = field(default_factory=dict)
    runs: list[dict[str, Any]] = field(default_factory=list)


def read_history(folder: OutputFolder) -> History:
    """Read an output folder's history, which is empty before the first run."""
    if not paths.exists(location := f"{folder.private}/history.json"):
        return History()
    return from_json(read_document(location, "history")["history"], History)


def write_history(folder: OutputFolder, history: History) -> None:
    """Replace the history in one step, so that an interrupted run counts wholly or not at all."""
    location = f"{folder.private}/history.json"
    paths.remove_drafts([location])
    paths.write_json(location, {"format": FORMAT, "history": to_json(history)})
