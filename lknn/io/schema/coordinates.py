"""This module recognises latitudes and longitudes, so that they get the haversine distance."""

import math
from collections.abc import Callable

from lknn.errors import InputError
from lknn.io.errors import shown
from lknn.io.readers.names import words_of
from lknn.io.records import Schema
from lknn.io.schema.profiles import Profile
from lknn.metrics import METRICS

_LATITUDE = {"lat", "latitude", "latitud"}
_LONGITUDE = {"lon", "long", "lng", "longitude", "longitud"}


def longitude_is_first(schema: Schema) -> bool:
    """Return whether the columns' names put the longitude first. By default the latitude is."""
    first, second = [set(words_of(column.name)) for column in schema.columns] or [set(), set()]
    return bool(first & _LONGITUDE or second & _LATITUDE) and not first & _LATITUDE


def default_metric(schema: Schema, profile: Profile, note: Callable[[str], None]) -> str:
    """Return haversine if the features are a latitude and a longitude, and otherwise euclidean.

    Both the names and the ranges must fit. Values so small that they may be radians are refused.
    """
    if [column.kind for column in schema.columns] != ["number"] * 2:
        return "euclidean"
    names = [column.name for column in schema.columns][:: -1 if longitude_is_first(schema) else 1]
    if not (_LATITUDE & set(words_of(names[0])) and _LONGITUDE & set(words_of(names[1]))):
        return "euclidean"
    largest = {c.name: max(abs(c.low or 0), abs(c.high or 0)) for c in profile.columns}
    both = " and ".join(map(shown, names))
    if largest[names[0]] <= math.pi / 2 and largest[names[1]] <= 2 * math.pi:
        raise InputError(
            f"Columns {both} are named like coordinates, but are so small that they may be in "
            "radians, or scaled. If they are in degrees, give --metric haversine. If not, convert "
            "them, or give --metric euclidean."
        )
    for name, limit in zip(names, METRICS["haversine"].limits, strict=True):
        if largest[name] > limit:
            note(
                f"Column {shown(name)} has values past {limit:g}, so the rows were not taken for "
                "places on the Earth. If those stand for missing values, name them in --na-values."
            )
            return "euclidean"
    note(f"Columns {both} are coordinates, so the distance is haversine, in kilometres.")
    return "haversine"
