"""An axis says what range a chart shows in one direction, and where its ticks are."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
from numpy.typing import ArrayLike

Ticks = tuple[list[float], list[str]]  # positions, and their labels
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_TIME_STEPS = [
    *(_MINUTE * count for count in (1, 2, 5, 10, 15, 30)),
    *(_HOUR * count for count in (1, 2, 3, 6, 12)),
    *(_DAY * count for count in (1, 2, 4, 7, 14, 30, 61, 91, 182, 365)),
]


def number_ticks(low: float, high: float, most: int = 6, least_step: float = 0) -> Ticks:
    """Place ticks at round numbers, with labels that need no offset or multiplier."""
    power = math.floor(math.log10(wanted := max((high - low) / most, least_step)))
    step = next(n * 10.0**power for n in (1, 2, 5, 10) if n * 10.0**power >= wanted)
    turns = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    ticks = [round(turn * step, 1 - power) + 0.0 for turn in turns]
    plain = [np.format_float_positional(tick, trim="-") for tick in ticks]
    powers = [np.format_float_scientific(tick, trim="-", exp_digits=1) for tick in ticks]
    return ticks, min(plain, powers, key=lambda labels: max(7, *map(len, labels), 0))


def percent_ticks(low: float, high: float) -> Ticks:
    ticks, labels = number_ticks(100 * low, 100 * high)
    return [tick / 100 for tick in ticks], [f"{label}%" for label in labels]


def count_ticks(low: float, high: float) -> Ticks:
    """Place ticks at whole numbers, and shorten their thousands and millions."""

    def label(count: float) -> str:
        units = ((1e9, "B"), (1e6, "M"), (1e3, "k"))
        return next((f"{count / n:g}{unit}" for n, unit in units if count >= n), f"{count:g}")

    ticks = number_ticks(low, high, 5, least_step=1)[0]
    return ticks, list(map(label, ticks))


def time_ticks(low: float, high: float) -> Ticks:
    """Place ticks at round times in UTC, on an axis of seconds since 1970."""
    step = next(
        (step for step in _TIME_STEPS if high - low <= 5 * step), math.ceil((high - low) / 5)
    )
    ticks = np.arange(math.ceil(low / step) * step, high, step).tolist()

    def label(tick: float) -> str:
        form = "%H:%M" if step < _DAY and tick % _DAY else "%d %b" if step < 60 * _DAY else "%b %Y"
        return datetime.fromtimestamp(tick, UTC).strftime(form)

    return ticks, list(map(label, ticks))


@dataclass(frozen=True)
class Axis:
    """An axis runs from `start` at the chart's left or bottom to `end`, which may be lower."""

    label: str
    start: float
    end: float
    ticks: Callable[[float, float], Ticks] = number_ticks

    @classmethod
    def around(
        cls,
        label: str,
        values: ArrayLike,
        ticks: Callable[[float, float], Ticks] = number_ticks,
        margin: float = 0.05,
    ) -> "Axis":
        """Make an axis that shows all the values, with a share of their range at each end."""
        low, high = float(np.min(values)), float(np.max(values))
        # Values that differ only by rounding are shown as the constant that they are.
        is_constant = math.isclose(low, high, rel_tol=1e-15, abs_tol=1e-300)
        room = max(abs(low), 1e-2) / 20 if is_constant else margin * (high - low)
        return cls(label, low - room, high + room, ticks)

    @classmethod
    def from_zero(cls, label: str, counts: Sequence[float] | np.ndarray) -> "Axis":
        return cls(label, 0, 1.05 * max(*counts, 1), count_ticks)

    def shares(self, values: ArrayLike) -> np.ndarray:
        """Say how far along the axis each value lies, from 0 at its start to 1 at its end."""
        return (np.asarray(values, float) - self.start) / (self.end - self.start)
