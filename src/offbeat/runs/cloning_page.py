"""What the report says about cloning runs: both losses, what was read, and where the clone errs."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from markupsafe import Markup

from offbeat import settings
from offbeat.errors import InputError
from offbeat.pages.markup import Finding, readable, section, table, tag
from offbeat.runs.groups import Group, Run

KINDS = ("clone", "clone_language")
_LEAST_EXPLAINED = 0.5


def findings_of(run: Run) -> Iterator[Finding]:
    fit, losses, steps = _fit(run), run.values("validation_loss"), run.values("steps")
    if fit is None or not steps.size:
        yield Finding("note", "Too short to judge.", "The run has saved nothing so far.")
        return
    if not losses.size:
        yield Finding("note", "Nothing was held out.", "The last weights are kept, and may fit only the rows seen.")
    elif fit["best_step"] == steps[-1]:
        detail = "The last round was the best. `offbeat resume` with a larger --steps should fit better."
        yield Finding("note", "The validation loss was still falling.", detail)
    else:
        detail = f"It was lowest, {readable(losses.min())}, at step {fit['best_step']:,}. Those weights are kept."
        yield Finding("good", "The validation loss levelled off.", detail)
    explained = {own["name"]: _explained(own) for own in (*fit["errors"], *fit["confusions"])}
    if poor := [name for name, share in explained.items() if share < _LEAST_EXPLAINED]:
        yield Finding(
            "problem",
            "The observation explains little of the actions.",
            f"On {fit['split']} rows the clone removes under half of a constant guess's error in "
            f"{', '.join(poor[:8])}. The teacher may be noisy, or see more than these columns; if the episodes are "
            "of mixed quality, try --weights return.",
        )


def sections(groups: list[Group]) -> Iterator[Markup]:
    for group in groups:
        run = group.runs[0]
        if run.record["kind"] not in KINDS or (fit := _fit(run)) is None:
            continue
        whose = f", for {run.folder.path}" if len(groups) > 1 or len(group.runs) > 1 else ""
        parts = [*filter(None, [_errors(fit["errors"])]), *map(_confusion, fit["confusions"])]
        if parts:
            yield section(f"The fit on {fit['split']} rows{whose}", *parts)
        yield section(f"What was read{whose}", *(tag("p", line) for line in fit["account"]))


def _fit(run: Run) -> dict[str, Any] | None:
    if not run.folder.fit.exists():
        return None
    try:
        fit = json.loads(settings.read_text(run.folder.fit))
        return {key: fit[key] for key in ("account", "best_step", "split", "errors", "confusions")}
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{run.folder.fit} is damaged ({error}). Delete it; `offbeat resume` writes it again."
        ) from error


def _explained(column: dict[str, Any]) -> float:
    """The share of the best constant guess's error that the clone removes."""
    if "accuracy" in column:
        return 1 - (1 - column["accuracy"]) / (1 - column["commonest"]) if column["commonest"] < 1 else 1.0
    return 1 - (column["error"] / column["spread"]) ** 2 if column["spread"] > 1e-9 else 1.0


def _errors(errors: list[dict[str, Any]]) -> Markup | None:
    rows = [[own["name"], readable(own["error"]), readable(own["spread"]), f"{_explained(own):.1%}"] for own in errors]
    header = ["Action dimension", "RMS error", "Deviation of the demonstrations", "Variance explained"]
    return table(header, rows) if rows else None


def _confusion(own: dict[str, Any]) -> Markup:
    counts = np.array(own["counts"])
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))

    def cell(count: int, share: float) -> Markup:
        return tag("span", f"{count:,}", class_="shaded", style=f"background: rgb(47 126 216 / {0.6 * share:.0%})")

    rows = ([option, *map(cell, *row)] for option, *row in zip(own["options"], counts, shares, strict=True))
    caption = (
        f"Confusion matrix of {own['name']}: {own['accuracy']:.1%} right, where always taking the commonest "
        f"action gets {own['commonest']:.1%}."
    )
    return tag("p", caption) + table(["Shown ↓  Chosen →", *own["options"]], rows)
