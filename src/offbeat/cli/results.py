"""Each kind of result, as the fields of --json and as text."""

import json
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offbeat import registry
from offbeat.pages.markup import format_count, format_interval, format_number, format_percent
from offbeat.pages.terminal import escape_controls, terminal_table

if TYPE_CHECKING:
    from offbeat.auditing.report import Audit
    from offbeat.commands.exporting import Export
    from offbeat.commands.recording import Recording
    from offbeat.mismatch.calculator import BiasResult
    from offbeat.runs.result import Result
    from offbeat.sampling.evaluation import Evaluation
    from offbeat.sweeping.results import SweepResult

Description = tuple[dict[str, Any], str]
"""The fields of --json, and the text for a terminal."""
_PAIRED_FIELDS = ("against", "difference", "difference_ci95")


def training(result: "Result") -> Description:
    report = result.run / "report.html"
    fields = {
        "run": str(result.run),
        "steps": result.steps,
        "mean_return": result.mean_return,
        "ci95": result.ci95,
        "report": str(report),
        **result.details,
    }
    if result.runs:
        fields["runs"] = [training(run)[0] for run in result.runs]
    runs = result.runs or [result]
    lines = [*filter(None, map(_unmet_limit_line, runs)), *map(_training_line, runs)]
    if result.runs and result.mean_return is not None:
        lines.append(f"Over {format_count(len(runs), 'seed')}: {format_interval(result.mean_return, result.ci95)}")
    return fields, "\n".join([*lines, f"Report: {_format_path(report)}"])


def _unmet_limit_line(result: "Result") -> str | None:
    from offbeat.reporting.final_evaluation import cost_finding

    if result.details.get("cost_limit_met", True):
        return None
    finding = cost_finding(result.details)
    return f"{_format_path(result.run)}: {finding.title} {finding.detail}"


def sweep(result: "SweepResult") -> Description:
    settings = ", ".join(f"{name}={json.dumps(value)}" for name, value in result.settings.items())
    lines = [result.summary, f"{_format_path(result.run)}: {settings}"]
    return asdict(result), "\n".join([*lines, f"For --config: {_format_path(result.config)}", page(result.report)[1]])


def resumed(result: Any) -> Description:
    return sweep(result) if hasattr(result, "trials") else training(result)


def _training_line(result: "Result") -> str:
    from offbeat.runs.folder import RunFolder

    method = registry.get_method(RunFolder(result.run).read_config()["kind"])
    return f"{_format_path(result.run)}: {format_count(result.steps, 'step')}, {method.report.describe_result(result)}"


def evaluation(result: "Evaluation") -> Description:
    fields, lines = asdict(result), _evaluation_lines(result)
    lines += [f"  pass@{k}: {format_interval(rate.mean, rate.ci95)}" for k, rate in result.pass_at_k.items()]
    if not result.pass_at_k:
        del fields["pass_at_k"]
    if result.against is None or result.difference is None:
        return {name: value for name, value in fields.items() if name not in _PAIRED_FIELDS}, "\n".join(lines)
    other, ci95 = _evaluation_lines(result.against), result.difference_ci95
    verdict = "no clear difference"
    if ci95 is not None and not ci95[0] <= 0 <= ci95[1]:
        verdict = f"the {'first' if result.difference > 0 else 'second'} is better"
    difference = f"Difference {format_interval(result.difference, ci95)} on the same seeds: {verdict}"
    return fields, "\n".join([*lines, f"Against: {other[0].lower()}", *other[1:], difference])


def _evaluation_lines(result: "Evaluation") -> list[str]:
    text = f"Mean return {format_interval(result.mean_return, result.ci95)}"
    text += f" over {format_count(result.episodes, 'episode')} of mean length {format_number(result.mean_length)}"
    if result.success_rate is not None:
        text += f"; {format_percent(result.success_rate)} succeeded"
    return [text] + [
        f"  {escape_controls(key)}: {format_number(info.mean)} a step, {format_number(info.final)} at the end, "
        f"{format_interval(info.sum, info.sum_ci95)} an episode"
        for key, info in result.info.items()
    ]


def recording(result: "Recording") -> Description:
    size = f"{format_count(result.episodes, 'episode')}, {format_count(result.steps, 'step')}"
    return asdict(result), f"{_format_path(result.path)}: {size}, mean return {format_number(result.mean_return)}"


def export(result: "Export") -> Description:
    rows = [["Input", name, signature] for name, signature in result.inputs.items()]
    rows += [["Output", name, signature] for name, signature in result.outputs.items()]
    return asdict(result), f"{_format_path(result.path)}\n{terminal_table(['', 'Name', 'Type and shape'], rows)}"


def page(path: Path) -> Description:
    return {"report": str(path)}, f"Report: {_format_path(path)}"


def audit(result: "Audit") -> Description:
    from offbeat.auditing.report import format_audit

    return asdict(result), format_audit(result)


def costs(result: "BiasResult") -> Description:
    corrections = {
        mode: {"bias": cost.bias, "variance": cost.variance, "mse": cost.mse}
        for mode, cost in result.corrections.items()
    }
    fields = {"settings": asdict(result.settings), "gradient": result.gradient.tolist(), "corrections": corrections}
    plots = (
        f"Report: {_format_path(result.report)}"
        if result.report
        else "--out FILE.html also plots sweeps over mismatch, length and C."
    )
    return fields | {"report": result.report}, "\n\n".join(
        [textwrap.fill(result.caption(), 100), terminal_table(*result.table()), plots]
    )


def _format_path(path: Path | str) -> str:
    return escape_controls(str(path))
