"""Axes and marks, written straight to SVG: a chart costs milliseconds and the page needs no library."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from markupsafe import Markup, escape

_SHAPES = (
    "M-4,0a4,4 0 1,0 8,0a4,4 0 1,0 -8,0",
    "M-3.7,-3.7h7.4v7.4h-7.4z",
    "M0,-5.2L5.2,0L0,5.2L-5.2,0z",
    "M0,-5L4.8,3.8H-4.8z",
    "M0,5L4.8,-3.8H-4.8z",
)
_CROSS = "M-3.5,-3.5L3.5,3.5M-3.5,3.5L3.5,-3.5"
COLOURS = 10
"""How many series colours chart.css has."""
WIDE, NARROW = (620, 380), (336, 340)
"""The sizes of a chart. Shrinking the wide one to a phone would leave its text too small to read."""
_LETTER = 6.6  # the mean width of one
_BAND = 26
_FARTHEST = 1e30  # an axis ends here, so that its margin cannot overflow


@dataclass
class Scale:
    """Maps values to a share of an axis."""

    low: float
    high: float
    log: bool = False
    label: Callable[[float], str] = "{:,.10g}".format
    steps: Sequence[float] = (1, 2, 5, 10)
    unit: float | None = None
    """What `steps` are multiples of. None is the fitting power of ten."""

    @classmethod
    def around(cls, values: Iterable[float], log: bool = False, least: float = 0.0) -> "Scale":
        """Holds all the values with a margin, and spans at least `least`."""
        known = [min(max(value, -_FARTHEST), _FARTHEST) for value in values if math.isfinite(value)] or [1.0]
        if log and (positive := [value for value in known if value > 1 / _FARTHEST]):
            low, high = min(positive), max(positive)
            margin = max((high / low) ** 0.07, 1.15)
            return cls(low / margin, high * margin, True, "{:.3g}".format)
        low, high = min(known), max(known)
        margin = max((high - low) * 0.07, (least - (high - low)) / 2) or abs(high) * 0.05 or 1
        return cls(low - margin, high + margin)

    def share(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self, most: int) -> list[float]:
        if self.log and self.high / self.low > 8:
            decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            for leading in ((1, 2, 5), (1, 3), (1,)):
                found = [
                    v for power in decades for m in leading if self.low <= (v := m * 10.0**power) <= self.high
                ]
                if len(found) <= most + 1:
                    break
            return found[:: math.ceil(len(found) / (most + 1))]
        rough = (self.high - self.low) / most
        unit = self.unit or 10 ** math.floor(math.log10(rough))
        step = next((m * unit for m in self.steps if m * unit >= rough), rough)
        return [index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def tag(name: str, content: str = "", /, **attributes: object) -> Markup:
    """An element whose text and attributes are escaped. `class_` is class, `data_x` is data-x."""
    pairs = ""
    for key, value in attributes.items():
        if value is not None:
            text = f"{value:.1f}" if isinstance(value, float) else escape(value)
            pairs += f' {key.rstrip("_").replace("_", "-")}="{text}"'
    return Markup(f"<{name}{pairs}>{escape(content)}</{name}>")


def fitted(label: str, room: float) -> str:
    """Shortens a label to about this width."""
    most = int(room / _LETTER)
    return label if len(label) <= most else f"{label[: most - 1]}…"


def text_width(label: str) -> float:
    return _LETTER * len(label)


def mark(x: float, y: float, series: int | None, kind: str = "", **attributes: object) -> Markup:
    """A series' own shape and colour, or for None a cross."""
    shape, style = (
        (_CROSS, "cross")
        if series is None
        else (_SHAPES[(series + series // len(_SHAPES)) % len(_SHAPES)], f"mark s{series % COLOURS}")
    )
    return tag(
        "path",
        d=shape,
        transform=f"translate({x:.1f},{y:.1f})",
        class_=f"{style} {kind}".strip(),
        **attributes,
    )


class Plot:
    """A frame with two axes, under a legend."""

    def __init__(
        self,
        x: Scale,
        y: Scale,
        titles: tuple[str, str],
        size: tuple[int, int] = WIDE,
        legend: Sequence[tuple[str, int | None]] = (),
        band: Literal["above", "below"] | None = None,
    ) -> None:
        """`band` holds what must be seen but has no place on the y axis. It belongs at the axis's bad end."""
        self._x, self._y = x, y
        self.parts: list[Markup] = []
        self.width, self.height = size
        self.left, self.right = 62.0, self.width - 14.0
        ceiling, floor = self._legend(legend), self.height - (44.0 if titles[0] else 26.0)
        self.top = ceiling + (_BAND if band == "above" else 0)
        self.bottom = floor - (_BAND if band == "below" else 0)
        self.band = ceiling + 11 if band == "above" else floor - 11
        """The height of the band's middle."""
        if band:
            place = {"x": self.left, "y": self.band - 9, "width": self.right - self.left, "height": 18}
            self.parts.append(tag("rect", rx=4, class_="band", **place))
        for value in y.ticks(int((self.bottom - self.top) // 42)):
            self.line([(self.left, self.y(value)), (self.right, self.y(value))], "grid")
            self.text(self.left - 8, self.y(value) + 4, y.label(value), "tick", "end")
        for value in x.ticks(int((self.right - self.left) // 62)):
            self.line([(self.x(value), floor), (self.x(value), floor + 4)], "axis")
            self.text(self.x(value), floor + 17, x.label(value), "tick", "middle")
        self.line([(self.left, floor), (self.right, floor)], "axis")
        self.text((self.left + self.right) / 2, self.height - 6.0, titles[0], "title", "middle")
        turned = f"translate(12,{(self.top + self.bottom) / 2:.1f}) rotate(-90)"
        self.parts.append(tag("text", titles[1], class_="title", text_anchor="middle", transform=turned))

    def x(self, value: float) -> float:
        return self.left + self._x.share(value) * (self.right - self.left)

    def y(self, value: float) -> float:
        return self.bottom - self._y.share(value) * (self.bottom - self.top)

    def line(self, points: Iterable[tuple[float, float]], kind: str, **attributes: object) -> None:
        corners = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        self.parts.append(tag("polyline", points=corners, class_=kind, **attributes))

    def text(self, x: float, y: float, text: str, kind: str, anchor: str = "start") -> None:
        self.parts.append(tag("text", text, x=x, y=y, class_=kind, text_anchor=anchor))

    def svg(self, description: str, style: str = "") -> Markup:
        """With `style`, a file that stands alone."""
        alone = Markup().join([tag("style", style), tag("rect", width="100%", height="100%", class_="paper")])
        return tag(
            "svg",
            Markup().join([alone if style else Markup(), *self.parts]),
            xmlns="http://www.w3.org/2000/svg" if style else None,
            width=self.width if style else None,
            viewBox=f"0 0 {self.width} {self.height}",
            class_="chart" if style else f"chart {'wide' if self.width == WIDE[0] else 'narrow'}",
            role="img",
            aria_label=description,
        )

    def _legend(self, entries: Sequence[tuple[str, int | None]]) -> float:
        start = self.left + 5 if self.width == WIDE[0] else 8.0
        x, y = start, 12.0
        for name, series in entries:
            label = fitted(name, self.width - start - 16)
            width = 28 + text_width(label)
            if x + width > self.width + 12 and x > start:
                x, y = start, y + 18
            self.parts.append(mark(x, y, series))
            self.text(x + 10, y + 4, label, "legend")
            x += width
        return y + 18 if entries else 10.0
