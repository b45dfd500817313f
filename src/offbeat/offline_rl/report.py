"""An offline run's part of the report: how its policy compares with the logger, and the other candidates."""

import json
from collections.abc import Iterator
from typing import Any

from markupsafe import Markup

from offbeat import settings
from offbeat.errors import InputError
from offbeat.estimation.report import conclusion, describe_method, estimate_sections
from offbeat.estimation.results import Estimate
from offbeat.pages.markup import Finding, format_interval, section, table, tag
from offbeat.reporting.groups import Run
from offbeat.reporting.method_report import ChartText, MethodReport, describe_mean_return
from offbeat.reporting.return_findings import resume_advice
from offbeat.runs.result import Result

_NOTHING_HELD_OUT = Finding(
    "problem",
    "The policy was not compared with the logger.",
    "No whole episode was held out, so it is the candidate that is nearest to the logger. It takes about 10 episodes.",
)
_CHARTS = {
    "q_value": ChartText("Q-value", "The mean over logged transitions, as a discounted return."),
    "critic_loss": ChartText("Critic loss", "Cross-entropy with the target distribution of the return."),
    "td_loss": ChartText("TD loss", "Half the squared error of the Q-values, in scaled rewards."),
    "deviation": ChartText("Deviation", "From the logger's mean action, in the logger's standard deviations."),
    "learning_rate": ChartText("Learning rate", "It decays to 0 in each stage."),
}


def _read_fit(run: Run) -> tuple[dict[str, Any], list[Estimate]]:
    """The run's fit.json, which is empty until it is written, and each candidate's estimate."""
    if not run.folder.fit.exists():
        return {}, []
    try:
        fit = json.loads(settings.read_text(run.folder.fit))
        fit = {key: fit[key] for key in ("account", "candidates", "selection")}
        return fit, list(map(Estimate.from_json, fit["selection"]["estimates"] if fit["selection"] else ()))
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{run.folder.fit} is damaged ({error}). Delete it; `offbeat resume` writes it again."
        ) from error


def _findings(run: Run) -> Iterator[Finding]:
    fit, estimates = _read_fit(run)
    if not fit.get("selection"):
        yield Finding("note", "No candidate has been chosen yet.", resume_advice(run))
    else:
        yield conclusion(estimates[fit["selection"]["index"]]) if estimates else _NOTHING_HELD_OUT


def _sections(run: Run, title_suffix: str) -> Iterator[Markup]:
    fit, estimates = _read_fit(run)
    if estimates:
        chosen = fit["selection"]["index"]
        rows = [
            [
                f"{candidate['steps']:,}" + ", chosen" * (index == chosen),
                f"{candidate['constraint']:g}",
                estimate.reason if estimate.value is None else format_interval(estimate.value, estimate.ci95),
            ]
            for index, (candidate, estimate) in enumerate(zip(fit["candidates"], estimates, strict=False))
        ]
        header = ["Step", "Deviation" if "deviation" in run.curves else "Threshold", "Estimated return"]
        note = tag("p", "The intervals are widened to allow for choosing the best.")
        yield section(f"Candidates{title_suffix}", note, table(header, rows))
        yield from estimate_sections(estimates[chosen], title_suffix)
    if fit:
        yield section(f"What was read{title_suffix}", *(tag("p", line) for line in fit["account"]))


def _describe_result(result: Result) -> str:
    stored, counts = result.details["estimate"], result.details
    text = f"on {counts['rows']:,} rows" + ("" if result.mean_return is None else f", {describe_mean_return(result)}")
    if stored is None:
        return f"{text}\n{_NOTHING_HELD_OUT.title}"
    finding = conclusion(estimate := Estimate.from_json(stored))
    return f"{text}\n{finding.title} {finding.detail}\n{describe_method(estimate)}"


REPORT = MethodReport(
    title="Offline RL",
    findings=_findings,
    return_chart=lambda run: None,
    charts=_CHARTS,
    sections=_sections,
    describe_result=_describe_result,
)
