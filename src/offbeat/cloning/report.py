"""A cloning run's part of the report: findings on its validation loss, its errors by action, and its data."""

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
from offbeat.reporting.return_findings import resume_advice
from offbeat.runs.result import Result

MIN_EXPLAINED_FRACTION = 0.5
MAX_NAMES_LISTED = 8


def _findings(run: Run) -> Iterator[Finding]:
    fit = _read_fit(run)
    if fit is None or not run.values("steps").size:
        yield Finding("note", "Too short to judge.", "The run has saved nothing so far.")
        return

    if run.values("validation_loss").size:
        yield _validation_loss_finding(run)
    else:
        yield Finding("note", "Nothing was held out.", "The last weights are kept, and may overfit the training data.")

    actions = [*fit["errors"], *fit["confusions"]]
    explained = {action["name"]: _explained_fraction(action) for action in actions}
    if poorly_fitted := [name for name, fraction in explained.items() if fraction < MIN_EXPLAINED_FRACTION]:
        names = ", ".join(poorly_fitted[:MAX_NAMES_LISTED])
        if len(poorly_fitted) > MAX_NAMES_LISTED:
            names += f" and {len(poorly_fitted) - MAX_NAMES_LISTED:,} more"
        yield Finding(
            "problem",
            "The clone explains little of the actions.",
            f"On the {fit['split']} data it removes under half of a constant prediction's error in {names}. "
            f"{_explain_poor_fit(run, fit)}",
        )


def _validation_loss_finding(run: Run) -> Finding:
    steps, losses = run.curves["validation_loss"]
    best = int(losses.argmin())
    # Compared as text, so that a change too small to show counts as none.
    first, lowest, last = format_number(losses[0]), format_number(losses[best]), format_number(losses[-1])
    if len(losses) == 1:
        return Finding("note", "Too short to judge.", f"The only validation loss so far is {first}.")
    if _is_still_falling(run) and lowest != first:
        detail = f"It went from {first} to {lowest}, at the last validation. {resume_advice(run)}"
        return Finding("note", "The validation loss was still falling.", detail)

    kept = f"The weights of step {steps[best]:,.0f} are kept."
    if lowest == first:
        detail = f"It was {first} then, and {last} at the end. {kept}"
        return Finding("note", "The validation loss did not fall after the first validation.", detail)
    ending = "" if last == lowest else f", and ended at {last}"
    return Finding("good", "The validation loss fell.", f"It went from {first} to {lowest}{ending}. {kept}")


def _is_still_falling(run: Run) -> bool:
    losses = run.values("validation_loss")
    return losses.size > 0 and losses.argmin() == len(losses) - 1 and not run.has_stopped_early


def _explain_poor_fit(run: Run, fit: dict[str, Any]) -> str:
    if _is_still_falling(run):
        return "It may only need more steps."
    causes = "The demonstrator may be noisy, or know more than the observation holds."
    # The data's summary gives a mean return only if it has episodes and rewards, which that weighting needs.
    has_returns = any(", mean return " in str(line) for line in fit["account"])
    if has_returns and run.setting("weights") != "return":
        return f"{causes} If the episodes are of mixed quality, try --weights return."
    return causes


def _sections(run: Run, title_suffix: str) -> Iterator[Markup]:
    fit = _read_fit(run)
    if fit is None:
        return
    tables = [_error_table(fit["errors"])] if fit["errors"] else []
    tables += [_confusion_table(matrix) for matrix in fit["confusions"]]
    if tables:
        yield section(f"The fit on the {fit['split']} data{title_suffix}", *tables)
    yield section(f"What was read{title_suffix}", *(tag("p", line) for line in fit["account"]))


def _read_fit(run: Run) -> dict[str, Any] | None:
    """The content of the run's fit.json, or None if it has not been written yet."""
    if not run.folder.fit.exists():
        return None
    try:
        fit = json.loads(settings.read_text(run.folder.fit))
        return {key: fit[key] for key in ("account", "best_step", "split", "errors", "confusions")}
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{run.folder.fit} is damaged ({error}). Delete it; `offbeat resume` writes it again."
        ) from error


def _explained_fraction(action: dict[str, Any]) -> float:
    """1 - error / the best constant prediction's error: in error rate if discrete, and in squared error (R²) if not."""
    if "accuracy" in action:
        return 1 - (1 - action["accuracy"]) / (1 - action["commonest"]) if action["commonest"] < 1 else 1.0
    return 1 - (action["error"] / action["spread"]) ** 2 if action["spread"] > 1e-9 else 1.0


def _error_table(actions: list[dict[str, Any]]) -> Markup:
    header = ["Action dimension", "RMS error", "Standard deviation of the demonstrations", "Variance explained"]
    rows = [
        [
            action["name"],
            format_number(action["error"]),
            format_number(action["spread"]),
            f"{_explained_fraction(action):.1%}",
        ]
        for action in actions
    ]
    return table(header, rows)


def _confusion_table(matrix: dict[str, Any]) -> Markup:
    """A captioned confusion matrix, with each cell shaded by its fraction of its row."""
    rows = []
    for option, counts in zip(matrix["options"], np.array(matrix["counts"]), strict=True):
        total = max(1, counts.sum())
        rows.append([option, *(_shaded_cell(count, count / total) for count in counts)])
    caption = (
        f"Confusion matrix of {matrix['name']}: {matrix['accuracy']:.1%} accuracy, where always predicting the most "
        f"frequent action gets {matrix['commonest']:.1%}."
    )
    return tag("p", caption) + table(["Demonstrated ↓  Predicted →", *matrix["options"]], rows)


def _shaded_cell(count: int, fraction: float) -> Markup:
    return tag("span", f"{count:,}", class_="shaded", style=f"background: rgb(47 126 216 / {0.6 * fraction:.0%})")


def _describe_result(result: Result) -> str:
    loss = result.details["validation_loss"]
    text = "nothing held out" if loss is None else f"validation loss {format_number(loss)}"
    return text if result.mean_return is None else f"{text}, {describe_mean_return(result)}"


REPORT = MethodReport(
    title="Cloning",
    findings=_findings,
    return_chart=lambda run: None,
    sections=_sections,
    describe_result=_describe_result,
)
