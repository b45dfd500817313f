"""Each kind of result, as the fields of --json and as text."""

import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offbeat.pages.markup import readable
from offbeat.pages.plain import plain_table

if TYPE_CHECKING:
    from offbeat.auditing.result import Audit
    from offbeat.commands.exporting import Export
    from offbeat.commands.recording import Recording
    from offbeat.mismatch.calculator import Costs
    from offbeat.runs.result import Result
    from offbeat.sampling.scoring import Evaluation

Told = tuple[dict[str, Any], str]


def training(result: "Result") -> Told:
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
    lines = []
    for run in result.runs or [result]:
        outcome = "no episode ended" if run.mean_return is None else f"mean return {readable(run.mean_return)}"
        if "updates" in run.details and not run.steps:
            outcome = f"{run.details['updates']:,} updates on the replay"
        if "validation_loss" in run.details:
            loss = f"validation loss {readable(run.details['validation_loss'])}"
            outcome = loss if run.mean_return is None else f"{loss}, {outcome}"
        if run.details.get("eval_return") is not None:
            outcome += f", {readable(run.details['eval_return'])} on held-out prompts"
        lines.append(f"{run.run}: {run.steps:,} steps, {outcome}")
    return fields, "\n".join([*lines, f"Report: {report}"])


def evaluation(result: "Evaluation") -> Told:
    text = f"Mean return {readable(result.mean_return)}"
    if result.ci95 is not None:
        text += f" (95% interval {readable(result.ci95[0])} to {readable(result.ci95[1])})"
    text += f" over {result.episodes} episode{'s' * (result.episodes > 1)}"
    text += f" of mean length {readable(result.mean_length)}"
    if result.success_rate is not None:
        text += f"; {result.success_rate:.0%} succeeded"
    return asdict(result), text


def recording(result: "Recording") -> Told:
    size = f"{result.episodes:,} episode{'s' * (result.episodes > 1)}, {result.steps:,} steps"
    return asdict(result), f"{result.path}: {size}, mean return {readable(result.mean_return)}"


def export(result: "Export") -> Told:
    sides = {"Input": result.inputs, "Output": result.outputs}
    rows = [[side, name, form] for side, own in sides.items() for name, form in own.items()]
    return asdict(result), f"{result.path}\n{plain_table(['', 'Name', 'Type and shape'], rows)}"


def page(path: Path) -> Told:
    return {"report": str(path)}, f"Report: {path}"


def audit(result: "Audit") -> Told:
    from offbeat.auditing.telling import as_text

    return asdict(result), as_text(result)


def costs(result: "Costs") -> Told:
    corrections = {
        mode: {"bias": cost.bias, "variance": cost.variance, "mse": cost.mse}
        for mode, cost in result.corrections.items()
    }
    fields = {"settings": asdict(result.settings), "gradient": result.gradient.tolist(), "corrections": corrections}
    plots = (
        f"Report: {result.report}"
        if result.report
        else "--out FILE.html also plots sweeps over mismatch, length and C."
    )
    return fields | {"report": result.report}, "\n\n".join(
        [textwrap.fill(result.caption(), 100), plain_table(*result.table()), plots]
    )
