"""A plot draws marks between two axes, as SVG.

The report's few kinds of mark take less time to draw than a plotting library takes to import.
"""

import base64
import itertools
import struct
import zlib
from collections.abc import Sequence
from html import escape

import numpy as np
from numpy.typing import ArrayLike

from lknn.reports.axes import Axis

INK, MUTED, RULE, BLUE, ORANGE = "#1d2733", "#5b6776", "#e3e7ec", "#2563a8", "#c2570c"
_WIDTH, _TOP, _RIGHT = 330, 12, 20


class Plot:
    """Marks are given in the axes' units, and later ones cover earlier ones."""

    def __init__(
        self, x: Axis, y: Axis, height: int = 216, grid: bool = True, font_size: int = 9
    ) -> None:
        self._x, self._y, self._height, self._font_size = x, y, height, font_size
        x_ticks, x_labels = x.ticks(*sorted((x.start, x.end)))
        y_ticks, y_labels = y.ticks(*sorted((y.start, y.end)))
        longest = max(map(len, y_labels), default=0)
        self._left = max(0.62 * font_size * longest + 10, 40) + 14 * bool(y.label)
        self._bottom = height - font_size - (27 if x.label else 11)
        self._inner = _WIDTH - _RIGHT - self._left, self._bottom - _TOP

        left, bottom, self._marks = self._left, self._bottom, list[str]()
        across, up = self._places(x_ticks, y_ticks)
        rules = [f"M{at} {_TOP}V{bottom}" for at in across] if grid else []
        rules += [f"M{left} {at}H{_WIDTH - _RIGHT}" for at in up] if grid else []
        self._marks.append(f'<path d="{"".join(rules)}" stroke="{RULE}" stroke-width=".7"/>')
        frame = f"M{left} {_TOP}V{bottom}H{_WIDTH - _RIGHT}{'' if grid else f'V{_TOP}Z'}"
        self._marks.append(f'<path d="{frame}" stroke="#c5ccd5" stroke-width=".8" fill="none"/>')
        for at, label in zip(across, x_labels, strict=True):
            self._text(label, f"translate({at} {bottom + 5 + font_size})")
        for at, label in zip(up, y_labels, strict=True):
            self._text(label, f"translate({left - 5} {at + font_size / 3})", anchor="end")
        self._text(x.label, f"translate({left + self._inner[0] / 2} {height - 6})", INK)
        self._text(y.label, f"translate(11 {(_TOP + bottom) / 2})rotate(-90)", INK)

    def line(self, x: ArrayLike, y: ArrayLike, color: str = BLUE, width: float = 1.6) -> None:
        style = f'fill="none" stroke="{color}" stroke-width="{width}" stroke-linejoin="round"'
        self._marks.append(f'<polyline points="{self._points(x, y)}" {style}/>')

    def dashed_upright(self, x: float) -> None:
        points = self._points([x, x], [self._y.start, self._y.end])
        style = f'stroke="{ORANGE}" stroke-width=".9" stroke-dasharray="3.3 1.5"'
        self._marks.append(f'<polyline points="{points}" {style}/>')

    def area(self, x: ArrayLike, y: ArrayLike, opacity: float) -> None:
        """Fill the polygon that has these corners."""
        style = f'fill="{BLUE}" opacity="{opacity}"'
        self._marks.append(f'<polygon points="{self._points(x, y)}" {style}/>')

    def bars(self, edges: np.ndarray, counts: ArrayLike) -> None:
        self.area(np.repeat(edges, 2), np.r_[0, np.repeat(counts, 2), 0], 0.85)

    def dots(
        self,
        x: ArrayLike,
        y: ArrayLike,
        radius: float,
        color: str | Sequence[str] = BLUE,
        style: str = "",
    ) -> None:
        """Draw those dots that lie within the axes, in one colour or each in its own.

        `style` has further SVG attributes.
        """
        inside = np.maximum(abs(self._x.shares(x) - 0.5), abs(self._y.shares(y) - 0.5)) <= 0.5
        across, up = self._places(x, y)
        shared = f'fill="{color}"' if isinstance(color, str) else ""
        own = [""] * len(up) if shared else [f' fill="{each}"' for each in color]
        circles = (
            f'<circle cx="{at}" cy="{height}" r="{radius}"{fill}/>'
            for at, height, fill in itertools.compress(zip(across, up, own, strict=True), inside)
        )
        self._marks.append(f"<g {shared} {style}>{''.join(circles)}</g>")

    def image(self, colors: np.ndarray) -> None:
        """Cover the plot with (rows, columns, 3) colours from 0 to 255, the first row on top."""
        width, height = self._inner
        self._marks.insert(
            0,
            f'<image x="{self._left}" y="{_TOP}" width="{width}" height="{height}" '
            'preserveAspectRatio="none" style="image-rendering:pixelated" '
            f'href="{_data_uri("image/png", _png(colors))}"/>',
        )

    def data_uri(self) -> str:
        """Return the plot for an <img>, which keeps its styles to itself."""
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {self._height}" '
            f'width="{_WIDTH}pt" height="{self._height}pt" font-size="{self._font_size}" '
            f'font-family="system-ui,sans-serif">{"".join(self._marks)}</svg>'
        )
        return _data_uri("image/svg+xml", svg.encode())

    def _text(self, text: str, place: str, color: str = MUTED, anchor: str = "middle") -> None:
        style = f'transform="{place}" fill="{color}" text-anchor="{anchor}"'
        self._marks.append(f"<text {style}>{escape(text)}</text>")

    def _places(self, x: ArrayLike, y: ArrayLike) -> tuple[list[float], list[float]]:
        across = self._left + self._x.shares(x) * self._inner[0]
        up = self._bottom - self._y.shares(y) * self._inner[1]
        return across.round(1).tolist(), up.round(1).tolist()

    def _points(self, x: ArrayLike, y: ArrayLike) -> str:
        return " ".join(f"{at},{height}" for at, height in zip(*self._places(x, y), strict=True))


def rgb(colors: Sequence[str]) -> np.ndarray:
    """Turn colours such as #2563a8 into an array of their red, green and blue."""
    return np.array([list(bytes.fromhex(color[1:])) for color in colors], float)


def gradient(colors: Sequence[str], shares: np.ndarray) -> np.ndarray:
    """Give the red, green and blue at each share, from 0 to 1, of the way through some colours."""
    stops = np.linspace(0, 1, len(colors))
    return np.stack([np.interp(shares, stops, channel) for channel in rgb(colors).T], axis=-1)


def _png(colors: np.ndarray) -> bytes:
    def chunk(content: bytes) -> bytes:
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    height, width, _ = colors.shape
    # Each line starts with a zero, which says that it is not filtered.
    lines = np.pad(colors.round().astype(np.uint8).reshape(height, -1), ((0, 0), (1, 0)))
    header = b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)
    chunks = header, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
