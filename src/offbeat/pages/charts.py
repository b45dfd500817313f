"""Line charts as inline SVG.

They are drawn by hand because every run ends with a dozen of them, and importing matplotlib alone
would add a third to the time that CartPole takes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from offbeat.pages.markup import tag
from offbeat.redaction import redacted

# Chosen to stay apart for colour-blind readers, on light and dark pages.
_COLOURS = ("#2f7ed8", "#e6820e", "#1b9e77", "#d1453b", "#9467d8", "#c971a8", "#56b4e9", "#a08c2a", "#7f8792")
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 12, 6, 34
_MOST_DOTS = 16


@dataclass(frozen=True)
class Line:
    label: str
    x: ArrayLike
    y: ArrayLike
    margin: ArrayLike = math.nan
    """Half the height of a band around the line."""
    colour: int | None = None
    """By default, its place among the chart's lines."""
    is_faint: bool = False
    """For one of the samples behind a mean. It gets no key."""


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    is_log: bool
    pixels: tuple[float, float]

    def place(self, values: ArrayLike) -> np.ndarray:
        return np.interp(_scaled(values, self.is_log), (self.low, self.high), self.pixels)

    def ticks(self) -> list[float]:
        """At most one for each 45 pixels, on round numbers."""
        rough = (self.high - self.low) / min(8, abs(self.pixels[1] - self.pixels[0]) / 45 + 1)
        power = 10.0 ** math.floor(math.log10(rough))
        step = math.ceil(rough) if self.is_log else next(power * m for m in (1, 2, 5, 10) if power * m >= rough)
        ticks = [step * index for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return [10.0**tick for tick in ticks] if self.is_log else ticks


def line_chart(
    title: str,
    note: str,
    lines: Sequence[Line],
    x_label: str,
    *,
    wide: bool = False,
    keyed: bool = False,
    log_x: bool = False,
    log_y: bool = False,
    y_range: tuple[float, float] | None = None,
) -> Markup:
    """A figure. Points that are not finite, or not positive on a log axis, are left out. Bands are cut to the axes."""
    width, height = (1040, 320) if wide else (340, 200)
    drawn = [_plottable(line, log_x, log_y) for line in lines]
    x_axis = _axis([x for x, _, _ in drawn], log_x, (_LEFT, width - _RIGHT), padding=0.0)
    y_axis = _axis([y for _, y, _ in drawn], log_y, (height - _BOTTOM, _TOP), padding=0.08)
    if y_range is not None:
        y_axis = replace(y_axis, low=y_range[0], high=y_range[1])

    parts = [tag("text", x_label, x=(_LEFT + width - _RIGHT) / 2, y=height - 3, text_anchor="middle")]
    for tick, label in _labelled(y_axis):
        y = round(float(y_axis.place(tick)), 1)
        parts.append(tag("line", x1=_LEFT, x2=width - _RIGHT, y1=y, y2=y))
        parts.append(tag("text", label, x=_LEFT - 6, y=y + 4, text_anchor="end"))
    for tick, label in _labelled(x_axis):
        parts.append(tag("text", label, x=round(float(x_axis.place(tick)), 1), y=height - 19, text_anchor="middle"))

    keys = []
    for index, (line, (xs, ys, margins)) in enumerate(zip(lines, drawn, strict=True)):
        colour = index if line.colour is None else line.colour
        shapes, weight = _shapes(x_axis, y_axis, xs, ys, margins), "faint" if line.is_faint else "plain"
        parts.append(tag("g", tag("title", line.label), *shapes, style=_ink(colour), class_=weight))
        if not line.is_faint:
            keys.append(legend_entry(line.label, colour))
    caption = tag("figcaption", tag("strong", title), tag("span", note), *(keys if keyed else ()))
    return tag(
        "figure", caption, tag("svg", *parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=redacted(title))
    )


def legend_entry(label: str, colour: int) -> Markup:
    return tag("b", tag("i", style=_ink(colour)), label, class_="key") + " "


def _ink(colour: int) -> str:
    return f"color: {_COLOURS[colour % len(_COLOURS)]}"


def _scaled(values: ArrayLike, is_log: bool) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.log10(np.maximum(values, 0)) if is_log else np.asarray(values, float)


def _plottable(line: Line, log_x: bool, log_y: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x, y, margin = np.broadcast_arrays(*(np.asarray(values, float) for values in (line.x, line.y, line.margin)))
    kept = np.isfinite(_scaled(x, log_x)) & np.isfinite(_scaled(y, log_y))
    return x[kept], y[kept], margin[kept]


def _axis(values: list[np.ndarray], is_log: bool, pixels: tuple[float, float], padding: float) -> _Axis:
    scaled = _scaled(np.concatenate([[], *values]), is_log)
    low, high = (float(scaled.min()), float(scaled.max())) if scaled.size else (0.0, 1.0)
    if is_log:
        low, high = (low, high) if high - low >= 2 else (math.floor(low), math.floor(high) + 1)
    elif high - low <= 1e-9 * max(abs(low), abs(high), 1e-200):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    return _Axis(low - padding * (high - low), high + padding * (high - low), is_log, pixels)


def _labelled(axis: _Axis) -> list[tuple[float, str]]:
    ticks = axis.ticks()
    largest = max(map(abs, ticks), default=0)
    units = () if axis.is_log or largest >= 1e12 else ((1e9, "G"), (1e6, "M"), (1e3, "k"))
    size, suffix = next((unit for unit in units if largest >= 2 * unit[0]), (1, ""))
    return [(tick, f"{tick / size:g}{suffix}".replace("e-0", "e-") if tick else "0") for tick in ticks]


def _shapes(x_axis: _Axis, y_axis: _Axis, xs: np.ndarray, ys: np.ndarray, margins: np.ndarray) -> list[Markup]:
    def points(x: np.ndarray, y: np.ndarray) -> list[str]:
        return [f"{left:.1f},{top:.1f}" for left, top in zip(x_axis.place(x), y_axis.place(y), strict=True)]

    shapes = [tag("polyline", points=" ".join(points(xs, ys)))]
    if (banded := np.isfinite(margins)).any():
        outline = points(xs[banded], (ys + margins)[banded]) + points(xs[banded], (ys - margins)[banded])[::-1]
        shapes.append(tag("polygon", points=" ".join(outline)))
    for point in points(xs, ys) if len(xs) <= _MOST_DOTS else ():
        shapes.append(tag("circle", cx=point.split(",")[0], cy=point.split(",")[1], r=2.5))
    return shapes
