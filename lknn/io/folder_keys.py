"""In Hive partitioning, a folder named `region=north` gives every row below it that column."""

import re
from urllib.parse import unquote

_KEY = re.compile(r"([^=]+)=(.*)", re.DOTALL)
# Data from memory is written below the index or the output folder, whose names say nothing of it.
MATERIALIZED_FOLDER = "given"
_MATERIALIZED = re.compile(rf"/parts/{MATERIALIZED_FOLDER}/[0-9a-f]{{32}}/[^/]+$")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def folder_keys(location: str) -> dict[str, str | None]:
    """Return the keys of all the folders above a file. A nearer folder overrides a farther one."""
    if _MATERIALIZED.search(location):
        return {}
    matches = filter(None, map(_KEY.fullmatch, location.split("/")[:-1]))
    return {unquote(key[1]): None if key[2] == _NULL else unquote(key[2]) for key in matches}
