"""These functions format numbers and users' text for the page, the artifact and the commands."""

from collections.abc import Mapping
from typing import Any

UNKNOWN = "\N{EN DASH}"


def count(value: int | None) -> str:
    return UNKNOWN if value is None else f"{value:,}"


def counted(value: int, noun: str) -> str:
    """Format a count with its noun, as in "1 file" or "2,000 files"."""
    return f"{value:,} {noun}{'' if value == 1 else 's'}"


def percent(share: float | None, decimals: int | None = None) -> str:
    """Format a share as a percentage, so that one mistake in a million does not read as 100%."""
    if share is None:
        return UNKNOWN
    if 0 < share < 0.0001:
        return "<0.01%"
    if 0.9999 < share < 1:
        return ">99.99%"
    if decimals is None:
        decimals = 0 if share in (0, 1) else 1 if 0.001 <= share <= 0.999 else 2
    return f"{share:.{decimals}%}"


def up_to_one(score: float) -> str:
    """Format an R2 or a recall, never rounding it up to a perfect 1."""
    if 0.9999 < score < 1:
        return ">0.9999"
    return f"{score:.4f}" if score > -1 else number(score)


def number(value: float | None, digits: int = 4) -> str:
    """Format a value to `digits` significant digits, or whole from a thousand to a billion."""
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:.{digits}g}"


def answer(value: str | float) -> str:
    """Format a label, which is text, or a target."""
    return value if isinstance(value, str) else number(value)


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def clip(value: object, length: int = 120) -> str:
    """Shorten users' text by cutting out the middle, since paths tend to differ at their ends."""
    # A file name that is not UTF-8 arrives with surrogates, which could not be written.
    text = str(value).encode(errors="backslashreplace").decode()
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-(length // 2) :]}"


def change_in_words(change: Mapping[str, Any]) -> str:
    """Say how a version of an index came from the one before it."""
    how = {
        "full": "built afresh",
        "merge": "merged the last segments",
        "rewrite": "rewrote the stored rows",
        "settings": "no row changed",
    }.get(change["kind"])
    parts = [f"{how}, because {change['reason']}" if change["reason"] else how]
    if change["kind"] == "update" or (
        change["kind"] != "full" and change["added"] + change["deleted"]
    ):
        counts = f"added {counted(change['added'], 'row')} and deleted {count(change['deleted'])}"
        parts.insert(0, f"read {counted(change['files_read'], 'file')}, {counts}")
    return "; ".join(filter(None, parts))


def vote_in_words(vote: Mapping[str, Any]) -> str:
    """Describe the weights of a candidate, a report or an index."""
    classes = ", balanced classes" if vote.get("class_weight") == "balanced" else ""
    return f"{vote['weights']} weights{classes}"


def filter_in_words(wanted: Mapping[str, Any]) -> str:
    compared = [f"{how} {name}" for how in ("same", "different") for name in wanted[how]]
    return ", ".join([*compared, *wanted["where"]])
