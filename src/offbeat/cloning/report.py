"""What the report says about cloning runs: both losses, what was read, and where the clone errs."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from markupsafe import Markup

from offbeat import settings
from offbeat.errors import InputError
from offbeat.pages.markup import Finding, format_number, section, table, tag
from offbeat.reporting.groups import Run
from offbeat.reporting.method_report import MethodReport, describe_mean_return
from offbeat.reporting.return_findings import how_to_go_on
from offbeat.runs.result import Result

_LEAST_EXPLAINED = 0.5
_MOST_NAMES = 8


def findings_of(run: Run) -> Iterator[Finding]:
    fit, losses, steps = _fit(run), run.values("validation_loss"), run.values("steps")
    if fit is None or not steps.size:
        yield Finding("note", "Too short to judge.", "The run has saved nothing so far.")
        return
    if not losses.size:
        yield Finding("note", "Nothing was held out.", "The last weights are kept, and may fit only the rows seen.")
    else:
        yield _validation(run)
    explained = {column["name"]: _explained(column) for column in (*fit["errors"], *fit["confusions"])}
    if poor := [name for name, share in explained.items() if share < _LEAST_EXPLAINED]:
        names = ", ".join(poor[:_MOST_NAMES])
        names += f" and {len(poor) - _MOST_NAMES:,} more" if len(poor) > _MOST_NAMES else ""
        yield Finding(
            "problem",
            "The clone explains little of the actions.",
            f"On {fit['split']} rows it removes under half of a constant guess's error in {names}. "
            f"{_why_the_fit_is_poor(run, fit)}",
        )


def _validation(run: Run) -> Finding:
    steps, losses = run.curves["validation_loss"]
    best = int(losses.argmin())
    first, lowest, last = (format_number(loss) for loss in (losses[0], losses[best], losses[-1]))
    if len(losses) == 1:
        return Finding("note", "Too short to judge.", f"The validation loss was {first} after the only round so far.")
    if _is_still_falling(run) and lowest != first:
        detail = f"It went from {first} to {lowest}, in the last round. {how_to_go_on(run)}"
        return Finding("note", "The validation loss was still falling.", detail)
    kept = f"The weights of step {steps[best]:,.0f} are kept."
    if lowest == first:
        detail = f"It was {first} then, and {last} at the end. {kept}"
        return Finding("note", "The validation loss did not fall after the first round.", detail)
    ending = "" if last == lowest else f", and ended at {last}"
    return Finding("good", "The validation loss fell.", f"It went from {first} to {lowest}{ending}. {kept}")


def _is_still_falling(run: Run) -> bool:
    losses = run.values("validation_loss")
    return losses.size > 0 and losses.argmin() == len(losses) - 1 and not run.has_run_out_of_patience


def _why_the_fit_is_poor(run: Run, fit: dict[str, Any]) -> str:
    if _is_still_falling(run):
        return "It may only need more steps."
    causes = "The teacher may be noisy, or see more than the observation holds."
    # The account gives a mean return only for data with episodes and rewards, which that weighting needs.
    has_returns = any(", mean return " in str(line) for line in fit["account"])
    if has_returns and run.setting("weights") != "return":
        return f"{causes} If the episodes are of mixed quality, try --weights return."
    return causes


def _sections(run: Run, title_suffix: str) -> Iterator[Markup]:
    if (fit := _fit(run)) is None:
        return
    parts = [*filter(None, [_errors(fit["errors"])]), *map(_confusion, fit["confusions"])]
    if parts:
        yield section(f"The fit on {fit['split']} rows{title_suffix}", *parts)
    yield section(f"What was read{title_suffix}", *(tag("p", line) for line in fit["account"]))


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
    rows = [
        [own["name"], format_number(own["error"]), format_number(own["spread"]), f"{_explained(own):.1%}"]
        for own in errors
    ]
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


def _describe_result(result: Result) -> str:
    loss = result.details["validation_loss"]
    text = "nothing held out" if loss is None else f"validation loss {format_number(loss)}"
    return text if result.mean_return is None else f"{text}, {describe_mean_return(result)}"


REPORT = MethodReport(
    title="Cloning",
    findings=findings_of,
    return_chart=lambda run: None,
    sections=_sections,
    describe_result=_describe_result,
)
