"""This module keeps a flow's parameters within the size that a Prefect server stores."""

import json
from typing import Any

from prefect import Flow

from lknn.errors import InputError

_MOST_BYTES = 512 << 10  # a server's default limit
_ITEMS_SHOWN = 100


class AbridgedFlow(Flow[Any, Any]):
    """This flow may be called with more file names than the server would record.

    A flow that is called directly takes its arguments from the caller, and the server's copy is
    only for people to read. So that copy can leave out most of a long list.
    """

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        recorded = super().serialize_parameters(parameters)
        return recorded if _size(recorded) <= _MOST_BYTES else _abridged(recorded)


def require_storable(parameters: dict[str, Any], flow: str) -> None:
    """Refuse a deployment's parameters if they are too large for the server.

    They cannot be abridged, because a deployment's runs take their arguments from the server.
    """
    if (size := _size(parameters)) > _MOST_BYTES:
        raise InputError(
            f"[serve]: the parameters of {flow} take {size >> 10:,} KB, and Prefect stores at most "
            f"{_MOST_BYTES >> 10} KB. Name the files by their folder, or with a glob."
        )


def _size(parameters: dict[str, Any]) -> int:
    return len(json.dumps(parameters))


def _abridged(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _abridged(item) for name, item in value.items()}
    if isinstance(value, list) and len(value) > _ITEMS_SHOWN:
        return [*value[:_ITEMS_SHOWN], f"and {len(value) - _ITEMS_SHOWN:,} more"]
    return value
