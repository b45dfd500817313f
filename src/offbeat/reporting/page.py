"""The report of one run or several: one HTML page."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from markupsafe import Markup

from offbeat import registry, storage
from offbeat.intervals import margin95
from offbeat.pages.charts import Line, legend_entry, line_chart
from offbeat.pages.markup import Finding, document, finding_list, format_count, format_number, grid, section, table, tag
from offbeat.redaction import redacted
from offbeat.reporting.comparison import compare_groups
from offbeat.reporting.groups import Group, Run, group_runs, thinned
from offbeat.reporting.method_report import TRAINING_RETURN, ChartText, MethodReport
from offbeat.runs.folder import RunFolder

_COMMON_CHARTS = {
    "eval_return": ChartText("Evaluation return", "Deterministic actions, on separate seeds."),
    "success_rate": ChartText("Success rate", "The mean of is_success over recent episodes."),
    "eval_success_rate": ChartText("Evaluation success rate", "The mean of is_success, with deterministic actions."),
    "mean_length": ChartText("Episode length", "Steps in recent training episodes."),
    "entropy": ChartText("Entropy", "Falls as the policy commits to its actions."),
    "clip_fraction": ChartText("Clip fraction", "Samples whose probability ratio left the clip range."),
    "policy_loss": ChartText("Policy loss", "The clipped surrogate objective, negated."),
    "mismatch_k3": ChartText("Mismatch", "k3, an estimate of the KL from the sampler to the trainer."),
    "mismatch_mean_weight": ChartText(
        "Mean importance weight", "Before clipping. It is 1 if the sampler reports its true probabilities."
    ),
    "mismatch_sequence_ess": ChartText("Effective sample size", "As a share, under whole-sequence weights."),
    "gradient_norm": ChartText("Gradient norm", "Before clipping."),
    "learning_rate": ChartText("Learning rate", "The actor's, where the critic has another."),
}
_NOTES_BY_PREFIX = {
    "info": "The mean over steps.",
    "final_info": "The mean at the ends of episodes.",
    "reward": "Before its weight.",
}
_UNKNOWN_METHOD = MethodReport(title="A")
_PHASES = {"collect_seconds": "Collecting", "update_seconds": "Learning", "eval_seconds": "Evaluating"}
_RATES = ("success_rate", "eval_success_rate")
# The interval of so few is too wide to draw, and hides that one of them may have failed.
_MOST_SEEDS_DRAWN = 5


def write_report(folders: Sequence[RunFolder], out: Path) -> None:
    storage.write_atomically(out, report_page(folders))


def report_page(folders: Sequence[RunFolder]) -> bytes:
    groups = group_runs(folders)
    runs = [run for group in groups for run in group.runs]
    title = ", ".join(dict.fromkeys(run.record["env_name"] for run in runs))
    if len(runs) == 1:
        subtitle = f"{_report_of(runs[0]).title} run in {runs[0].folder.path}"
    else:
        subtitle = f"{len(runs)} runs, grouped by their settings. Ranges and ± are 95% intervals."
        if any(1 < len(group.runs) <= _MOST_SEEDS_DRAWN for group in groups):
            subtitle += " Thin lines are single seeds."
    return document(
        title,
        subtitle,
        _summary(groups),
        section("Findings", finding_list([*compare_groups(groups, _caveats), *_findings(groups)])),
        section("Learning", *_headlines(groups), grid(_charts(groups))),
        *_method_sections(groups),
        section("Where the time went", _times(groups)),
        section("Settings", *map(_settings, groups)),
    )


def _report_of(run: Run) -> MethodReport:
    kind = run.record["kind"]
    return registry.get_method(kind).report if kind in registry.METHODS else _UNKNOWN_METHOD


def _caveats(group: Group) -> Iterable[str]:
    return _report_of(group.runs[0]).caveats(group)


def _method_sections(groups: list[Group]) -> Iterator[Markup]:
    for group in groups:
        run = group.runs[0]
        title_suffix = f", for {run.folder.path}" if len(groups) > 1 or len(group.runs) > 1 else ""
        yield from _report_of(run).sections(run, title_suffix)


def _return_chart_text(groups: list[Group]) -> ChartText | None:
    """None if no run logs a return as it trains. Methods that disagree on what it means get no note."""
    texts = {_report_of(group.runs[0]).return_chart(group.runs[0]) for group in groups} - {None}
    if len(texts) > 1:
        return TRAINING_RETURN._replace(note="")
    return texts.pop() if texts else None


def _headlines(groups: list[Group]) -> Iterator[Markup]:
    if (text := _return_chart_text(groups)) is not None:
        yield line_chart(text.title, text.note, _lines(groups, "mean_return", 200), "steps", wide=True)
    losses = [
        replace(line, label=f"{name} loss" + f", {line.label}" * (len(groups) > 1), colour=None)
        for name, metric in (("Training", "train_loss"), ("Validation", "validation_loss"))
        for line in _lines(groups, metric, 200)
    ]
    if losses:
        note = "Negative log-likelihood of the demonstrated action, averaged by weight."
        yield line_chart("Loss", note, losses, "optimiser steps", wide=True, keyed=True)


def _summary(groups: list[Group]) -> Markup:
    columns = {
        "mean_return": f"Final {(_return_chart_text(groups) or TRAINING_RETURN).title.lower()}",
        "eval_return": "Final evaluation",
        "success_rate": "Success rate",
        "validation_loss": "Best validation loss",
    }
    columns = {metric: title for metric, title in columns.items() if any(g.finals(metric) for g in groups)}
    rows = (
        [
            legend_entry(group.label, colour),
            len(group.runs),
            _steps(group),
            *(_final(group, metric) for metric in columns),
        ]
        for colour, group in enumerate(groups)
    )
    return table(["Settings", "Seeds", "Steps", *columns.values()], rows)


def _steps(group: Group) -> str:
    """Seeds that stop early, on reaching a target or a plateau, each stop at a step of their own."""
    steps = sorted(run.steps for run in group.runs)
    return (
        format_number(steps[0]) if steps[0] == steps[-1] else f"{format_number(steps[0])} to {format_number(steps[-1])}"
    )


def _final(group: Group, metric: str) -> str:
    values = group.finals(metric)
    if not values:
        return format_number(None)
    mean, margin = float(np.mean(values)), float(margin95(values))
    if len(values) == 1:
        text = format_number(mean)
    elif not _is_a_rate([group], metric):
        text = f"{format_number(mean)} ± {format_number(margin)}"
    elif min(values) == max(values):  # an interval of no width would claim to know the rate exactly
        text = f"{format_number(mean)} in each"
    else:
        text = (
            f"{format_number(mean)} ({format_number(max(0.0, mean - margin))} to "
            f"{format_number(min(1.0, mean + margin))})"
        )
    return text if len(values) == len(group.runs) else f"{text}, from {format_count(len(values), 'seed')}"


def _is_a_rate(groups: list[Group], metric: str) -> bool:
    """A simulator is free to give `is_success` any number."""
    logged = (run.values(metric) for group in groups for run in group.runs)
    return metric in _RATES and all(((values >= 0) & (values <= 1)).all() for values in logged)


def _findings(groups: list[Group]) -> Iterator[Finding]:
    """A finding that several seeds share is told once, with the first one's numbers."""
    for group in groups:
        shared: dict[str, tuple[Finding, list[str]]] = {}
        for run in group.runs:
            for finding in _report_of(run).findings(run):
                shared.setdefault(finding.title, (finding, []))[1].append(str(run.record["settings"].get("seed")))
        for finding, seeds in sorted(shared.values(), key=lambda entry: entry[0].level != "problem"):
            where = f"[{group.label}] " if len(groups) > 1 else ""
            if len(group.runs) > 1:
                where += f"In {len(seeds)} of {len(group.runs)} seeds. Seed {seeds[0]}: "
            yield replace(finding, detail=where + finding.detail)


def _lines(groups: list[Group], metric: str, points: int) -> list[Line]:
    """Each group's mean. Only an outcome also shows its spread, which elsewhere would only hide the lines."""
    is_outcome = metric.endswith(("_return", "success_rate"))
    lines = []
    for colour, group in enumerate(groups):
        if (curve := group.pooled(metric, points)) is None:
            continue
        steps, mean, margin = curve
        draws_each_seed = is_outcome and 1 < len(group.runs) <= _MOST_SEEDS_DRAWN
        for run in group.runs:
            if draws_each_seed and metric in run.curves:
                label = f"{group.label}, seed {run.setting('seed')}"
                lines.append(Line(label, *thinned(run.curves[metric], points), colour=colour, is_faint=True))
        lines.append(Line(group.label, steps, mean, margin if is_outcome and not draws_each_seed else np.nan, colour))
    return lines


def _chart_texts(groups: list[Group]) -> dict[str, ChartText]:
    """By metric. A method's own text for a common chart is used only if the page has no other method."""
    by_kind = {group.runs[0].record["kind"]: _report_of(group.runs[0]).charts for group in groups}
    texts = dict(_COMMON_CHARTS)
    for charts in by_kind.values():
        texts |= {metric: text for metric, text in charts.items() if len(by_kind) == 1 or metric not in texts}
    for metric in (metric for group in groups for run in group.runs for metric in run.curves):
        if note := _NOTES_BY_PREFIX.get(metric.partition("/")[0]):
            texts[metric] = ChartText(metric, note)
    return texts


def _charts(groups: list[Group]) -> Iterator[Markup]:
    for metric, (title, note) in _chart_texts(groups).items():
        lines = _lines(groups, metric, 50)
        if metric == "explained_variance":  # unbounded below, and one bad update would flatten the rest
            lines = [replace(line, y=np.maximum(line.y, -1)) for line in lines]
        if lines:
            yield line_chart(title, note, lines, "steps", y_range=(0, 1) if _is_a_rate(groups, metric) else None)


def _times(groups: list[Group]) -> Markup:
    rows = []
    for group in groups:
        total = sum(group.finals("seconds"))
        if total:
            shares = [sum(run.values(phase).sum() for run in group.runs) / total for phase in _PHASES]
            speed = [format_number(total / len(group.runs)), format_number(sum(group.finals("steps")) / total)]
            rows.append([group.label, *speed, *(f"{share:.0%}" for share in (*shares, max(0, 1 - sum(shares))))])
    return table(["Settings", "Seconds a run", "Steps a second", *_PHASES.values(), "The rest"], rows)


def _settings(group: Group) -> Markup:
    record = group.runs[0].record
    settings = redacted(record["settings"])
    rows = [(name, json.dumps(value, ensure_ascii=False)) for name, value in settings.items() if name != "seed"]
    rows += [(f"{package} version", version) for package, version in record.get("versions", {}).items()]
    rows += [(f"seed {run.record['settings'].get('seed')}", str(run.folder.path)) for run in group.runs]
    return tag("details", tag("summary", group.label), table(["Setting", "Value"], rows))
