"""The building blocks of a page. Anything that is not already `Markup` is shown as text, with secrets masked."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING, Any, Literal

from markupsafe import Markup

from offbeat.redaction import redacted

if TYPE_CHECKING:  # `offbeat --help` imports this module, and should not wait for NumPy
    import numpy as np


@dataclass(frozen=True)
class Finding:
    """One conclusion in a report: a short title, and the numbers behind it."""

    level: Literal["problem", "note", "good"]
    title: str
    detail: str


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """An HTML element, with its children and attributes escaped.

    In an attribute's name, a trailing underscore is dropped and others become dashes.
    """
    pairs = (Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), value) for key, value in attributes.items())
    content = (child if isinstance(child, Markup) else redacted(str(child)) for child in children)
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup().join(pairs), Markup().join(content))


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), class_="scrolls")


def finding_list(findings: Iterable[Finding]) -> Markup:
    items = (tag("li", tag("strong", item.title), " ", item.detail, class_=item.level) for item in findings)
    return tag("ul", *items, class_="findings")


def section(title: str, *children: Any) -> Markup:
    return tag("section", tag("h2", title), *children)


def grid(figures: Iterable[Markup]) -> Markup:
    return tag("div", *figures, class_="grid")


def document(title: str, subtitle: str, *sections: Markup) -> bytes:
    """A whole page in UTF-8. Its content security policy lets it run no script and fetch nothing."""
    style = Markup(resources.files(__package__).joinpath("style.css").read_text())
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">"
    )
    body = tag("body", tag("h1", title), tag("p", subtitle, class_="quiet"), *sections)
    page = tag("html", tag("head", head, tag("title", title), tag("style", style)), body, lang="en")
    return f"<!doctype html>\n{page}\n".encode(errors="replace")


def format_number(value: float | None) -> str:
    """Format to about four significant digits, with no exponent for ordinary sizes."""
    if value is None or value != value:
        return "n/a"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def format_interval(mean: float, ci95: Sequence[float] | None) -> str:
    """A mean, followed by its 95% interval if it has one."""
    text = format_number(mean)
    return text if ci95 is None else f"{text} (95% interval {format_number(ci95[0])} to {format_number(ci95[1])})"


def format_percent(fraction: float) -> str:
    """Format as a whole percentage, never rounding to 0% or to 100%."""
    if 0 < fraction < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"


def format_count(number: int, noun: str, plural: str | None = None) -> str:
    """A number with its noun, as in "1 step" and "2,000 steps"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def image_tag(pixels: "np.ndarray", description: str) -> Markup:
    """An <img> element that embeds a (height, width, 3) uint8 array as a PNG."""
    from PIL import Image  # few pages have an image

    png = io.BytesIO()
    Image.fromarray(pixels).save(png, format="PNG")
    encoded = base64.b64encode(png.getvalue()).decode()
    return Markup('<img alt="{}" src="data:image/png;base64,{}">').format(description, encoded)
