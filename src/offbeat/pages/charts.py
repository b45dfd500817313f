"""Line charts as inline SVG.

They are drawn without a plotting library because every run ends with a dozen of them, and importing matplotlib alone
would add a third to the time that CartPole takes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from offbeat.pages.markup import tag
from offbeat.redaction import redacted

# Distinguishable by colour-blind readers, on light and dark pages.
_COLOURS = ("#2f7ed8", "#e6820e", "#1b9e77", "#d1453b", "#9467d8", "#c971a8", "#56b4e9", "#a08c2a", "#7f8792")
_MARGIN_LEFT, _MARGIN_RIGHT, _MARGIN_TOP, _MARGIN_BOTTOM = 48, 12, 6, 34
_PIXELS_PER_TICK = 45
_MAX_MARKERS = 16
_SI_PREFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))


@dataclass(frozen=True)
class Line:
    """One series of a chart."""

    label: str
    x: ArrayLike
    y: ArrayLike
    margin: ArrayLike = math.nan
    """The half-width of a confidence band around the line."""
    colour: int | None = None
    """An index into the palette. By default, the line's index in the chart."""
    is_faint: bool = False
    """Whether to draw it thin and leave it out of the legend, as for one of the samples behind a mean."""


class _Points(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    margin: np.ndarray


@dataclass(frozen=True)
class _Axis:
    """Maps values from `low` to `high` onto a range of pixels. On a log axis, the limits are log10 values."""

    low: float
    high: float
    is_log: bool
    pixels: tuple[float, float]

    def to_pixels(self, values: ArrayLike) -> np.ndarray:
        return np.interp(_scale(values, self.is_log), (self.low, self.high), self.pixels)

    def ticks(self) -> list[float]:
        """Evenly spaced round numbers."""
        max_ticks = min(8, abs(self.pixels[1] - self.pixels[0]) / _PIXELS_PER_TICK + 1)
        min_step = (self.high - self.low) / max_ticks
        if self.is_log:
            step = float(math.ceil(min_step))
        else:
            decade = 10.0 ** math.floor(math.log10(min_step))
            step = next(decade * multiple for multiple in (1, 2, 5, 10) if decade * multiple >= min_step)
        ticks = [step * index for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return [10.0**tick for tick in ticks] if self.is_log else ticks

    def tick_labels(self) -> list[tuple[float, str]]:
        """Each tick's pixel and its text, such as "20k"."""
        ticks = self.ticks()
        largest = max(map(abs, ticks), default=0)
        prefixes = () if self.is_log or largest >= 1e12 else _SI_PREFIXES
        unit, prefix = next(((unit, prefix) for unit, prefix in prefixes if largest >= 2 * unit), (1, ""))
        labels = []
        for tick in ticks:
            text = f"{tick / unit:g}{prefix}".replace("e-0", "e-") if tick else "0"
            labels.append((round(float(self.to_pixels(tick)), 1), text))
        return labels


def line_chart(
    title: str,
    note: str,
    lines: Sequence[Line],
    x_label: str,
    *,
    wide: bool = False,
    legend: bool = False,
    log_x: bool = False,
    log_y: bool = False,
    y_range: tuple[float, float] | None = None,
) -> Markup:
    """A <figure> with a caption and a chart, and with a legend if `legend`.

    Points that are not finite, or not positive on a log axis, are left out. Bands are clipped to the axes.
    """
    width, height = (1040, 320) if wide else (340, 200)
    series = [_plottable_points(line, log_x, log_y) for line in lines]
    x_axis = _fit_axis([points.x for points in series], log_x, (_MARGIN_LEFT, width - _MARGIN_RIGHT), padding=0.0)
    y_axis = _fit_axis([points.y for points in series], log_y, (height - _MARGIN_BOTTOM, _MARGIN_TOP), padding=0.08)
    if y_range is not None:
        y_axis = replace(y_axis, low=y_range[0], high=y_range[1])

    elements = _draw_axes(x_axis, y_axis, x_label, height)
    legend_entries = []
    for index, (line, points) in enumerate(zip(lines, series, strict=True)):
        colour = index if line.colour is None else line.colour
        shapes = _draw_series(x_axis, y_axis, points)
        css_class = "faint" if line.is_faint else "plain"
        elements.append(tag("g", tag("title", line.label), *shapes, style=_colour_style(colour), class_=css_class))
        if legend and not line.is_faint:
            legend_entries.append(legend_entry(line.label, colour))

    caption = tag("figcaption", tag("strong", title), tag("span", note), *legend_entries)
    svg = tag("svg", *elements, viewBox=f"0 0 {width} {height}", role="img", aria_label=redacted(title))
    return tag("figure", caption, svg)


def legend_entry(label: str, colour: int) -> Markup:
    """A label after a swatch of the palette's colour at that index."""
    return tag("b", tag("i", style=_colour_style(colour)), label, class_="key") + " "


def _colour_style(colour: int) -> str:
    return f"color: {_COLOURS[colour % len(_COLOURS)]}"


def _scale(values: ArrayLike, is_log: bool) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.log10(np.maximum(values, 0)) if is_log else np.asarray(values, float)


def _plottable_points(line: Line, log_x: bool, log_y: bool) -> _Points:
    x, y, margin = np.broadcast_arrays(*(np.asarray(values, float) for values in (line.x, line.y, line.margin)))
    is_finite = np.isfinite(_scale(x, log_x)) & np.isfinite(_scale(y, log_y))
    return _Points(x[is_finite], y[is_finite], margin[is_finite])


def _fit_axis(values: list[np.ndarray], is_log: bool, pixels: tuple[float, float], padding: float) -> _Axis:
    """An axis that covers all the values, with `padding` of their range to spare at each end."""
    scaled = _scale(np.concatenate([[], *values]), is_log)
    low, high = (float(scaled.min()), float(scaled.max())) if scaled.size else (0.0, 1.0)
    if is_log:
        if high - low < 2:  # whole decades, so that there are ticks
            low, high = math.floor(low), math.floor(high) + 1
    elif high - low <= 1e-9 * max(abs(low), abs(high), 1e-200):  # a constant
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    return _Axis(low - padding * (high - low), high + padding * (high - low), is_log, pixels)


def _draw_axes(x_axis: _Axis, y_axis: _Axis, x_label: str, height: int) -> list[Markup]:
    left, right = x_axis.pixels
    elements = [tag("text", x_label, x=(left + right) / 2, y=height - 3, text_anchor="middle")]
    for y, label in y_axis.tick_labels():
        elements.append(tag("line", x1=left, x2=right, y1=y, y2=y))
        elements.append(tag("text", label, x=left - 6, y=y + 4, text_anchor="end"))
    for x, label in x_axis.tick_labels():
        elements.append(tag("text", label, x=x, y=height - 19, text_anchor="middle"))
    return elements


def _draw_series(x_axis: _Axis, y_axis: _Axis, points: _Points) -> list[Markup]:
    """The line, its confidence band if it has one, and markers if it has few points."""

    def coordinates(x: np.ndarray, y: np.ndarray) -> list[str]:
        return [f"{left:.1f},{top:.1f}" for left, top in zip(x_axis.to_pixels(x), y_axis.to_pixels(y), strict=True)]

    vertices = coordinates(points.x, points.y)
    shapes = [tag("polyline", points=" ".join(vertices))]

    has_band = np.isfinite(points.margin)
    if has_band.any():
        x, y, margin = (values[has_band] for values in points)
        outline = coordinates(x, y + margin) + coordinates(x, y - margin)[::-1]
        shapes.append(tag("polygon", points=" ".join(outline)))

    if len(vertices) <= _MAX_MARKERS:
        for vertex in vertices:
            left, top = vertex.split(",")
            shapes.append(tag("circle", cx=left, cy=top, r=2.5))
    return shapes
