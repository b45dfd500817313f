"""Each kind of result, as the fields of --json and as text."""

import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offbeat import registry
from offbeat.pages.markup import format_count, format_number, format_percent
from offbeat.pages.terminal import escape_controls, terminal_table

if TYPE_CHECKING:
    from offbeat.auditing.report import Audit
    from offbeat.commands.exporting import Export
    from offbeat.commands.recording import Recording
    from offbeat.mismatch.calculator import BiasResult
    from offbeat.runs.result import Result
    from offbeat.sampling.evaluation import Evaluation

Description = tuple[dict[str, Any], str]
"""The fields of --json, and the text for a terminal."""


def training(result: "Result") -> Description:
    report = result.run / "report.html"
    fields = {
        "run": str(result.run),
        "steps": result.steps,
        "mean_return": result.mean_return,
        "report": str(report),
        **result.details,
    }
    if result.runs:
        fields["runs"] = [training(run)[0] for run in result.runs]
    lines = map(_training_line, result.runs or [result])
    return fields, "\n".join([*lines, f"Report: {_format_path(report)}"])


def _training_line(result: "Result") -> str:
    from offbeat.runs.folder import RunFolder

    method = registry.get_method(RunFolder(result.run).read_config()["kind"])
    return f"{_format_path(result.run)}: {format_count(result.steps, 'step')}, {method.report.describe_result(result)}"


def evaluation(result: "Evaluation") -> Description:
    text = f"Mean return {format_number(result.mean_return)}"
    if result.ci95 is not None:
        text += f" (95% interval {format_number(result.ci95[0])} to {format_number(result.ci95[1])})"
    text += f" over {format_count(result.episodes, 'episode')} of mean length {format_number(result.mean_length)}"
    if result.success_rate is not None:
        text += f"; {format_percent(result.success_rate)} succeeded"
    return asdict(result), text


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
