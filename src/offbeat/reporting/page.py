"""Builds the HTML report of one run or several."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from markupsafe import Markup

from offbeat import registry, storage
from offbeat.intervals import margin95
from offbeat.pages.charts import Line, legend_entry, line_chart
from offbeat.pages.markup import Finding, document, finding_list, format_count, format_number, grid, section, table, tag
from offbeat.redaction import redacted
from offbeat.reporting.across_tasks import across_tasks_section
from offbeat.reporting.baselines import Baseline, compare_with_baselines
from offbeat.reporting.final_evaluation import UNMET_COST_LIMIT
from offbeat.reporting.groups import FINAL_RETURN, Group, compare_groups, downsample, group_runs
from offbeat.reporting.method_report import TRAINING_RETURN, ChartText, MethodReport
from offbeat.runs.folder import RunFolder

_COMMON_CHARTS = {
    "eval_return": ChartText("Evaluation return", "Deterministic actions, on separate seeds."),
    "success_rate": ChartText("Success rate", "The mean of is_success over recent episodes."),
    "eval_success_rate": ChartText("Evaluation success rate", "The mean of is_success, with deterministic actions."),
    "mean_cost": ChartText("Cost", "The sum of info['cost'] over recent training episodes."),
    "cost_multiplier": ChartText("Cost multiplier", "Rises while the cost is over its limit."),
    "mean_length": ChartText("Episode length", "Steps in recent training episodes."),
    "entropy": ChartText("Entropy", "Falls as the policy commits to its actions."),
    "clip_fraction": ChartText("Clip fraction", "The fraction of samples whose probability ratio left the clip range."),
    "policy_loss": ChartText("Policy loss", "The clipped surrogate objective, negated."),
    "mismatch_k3": ChartText("Mismatch", "k3, an estimate of the KL from the sampler to the trainer."),
    "mismatch_mean_weight": ChartText(
        "Mean importance weight", "Before clipping. It is 1 if the sampler reports its true probabilities."
    ),
    "mismatch_sequence_ess": ChartText("Effective sample size", "As a fraction, under sequence-level weights."),
    "gradient_norm": ChartText("Gradient norm", "Before clipping."),
    "learning_rate": ChartText("Learning rate", "The actor's, if the critic has a separate one."),
}
_NOTES_BY_PREFIX = {
    "info": "The mean over steps.",
    "final_info": "The mean at the ends of episodes.",
    "user": "Logged by the callback.",
    "reward": "Before it is multiplied by its weight.",
}
_UNKNOWN_METHOD = MethodReport(title="A")  # as in "A run in FOLDER"
_PHASES = {"collect_seconds": "Collecting", "update_seconds": "Learning", "eval_seconds": "Evaluating"}
_SUCCESS_RATES = ("success_rate", "eval_success_rate")
_MAIN_CHART_POINTS = 200
_SMALL_CHART_POINTS = 50
# With so few seeds a confidence band is too wide to read, and hides that one of them may have failed.
_MAX_SEEDS_DRAWN = 5


def write_report(folders: Sequence[RunFolder], out: Path) -> None:
    storage.write_atomically(out, report_page(folders))


def report_page(folders: Sequence[RunFolder], baselines: Sequence[Baseline] = ()) -> bytes:
    """The HTML report of these runs, with seeds pooled."""
    groups = group_runs(folders)
    env_names = dict.fromkeys(run.config["env_name"] for group in groups for run in group.runs)
    comparisons = compare_groups(groups, lambda group: _method_report(group).caveats(group))
    comparisons += compare_with_baselines(groups, baselines)
    return document(
        ", ".join(env_names),
        _subtitle(groups),
        _summary_table(groups, baselines),
        section("Findings", finding_list(sorted([*comparisons, *_findings(groups)], key=_is_not_about_an_unmet_limit))),
        *across_tasks_section(groups, baselines),
        section("Learning", *_main_charts(groups, baselines), grid(_small_charts(groups))),
        *_method_sections(groups),
        section("Where the time went", _timing_table(groups)),
        section("Settings", *map(_settings_table, groups)),
    )


def _is_not_about_an_unmet_limit(finding: Finding) -> bool:
    return not finding.title.startswith(UNMET_COST_LIMIT)


def _method_report(group: Group) -> MethodReport:
    kind = group.runs[0].config["kind"]
    return registry.get_method(kind).report if kind in registry.METHODS else _UNKNOWN_METHOD


def _subtitle(groups: list[Group]) -> str:
    runs = [run for group in groups for run in group.runs]
    if len(runs) == 1:
        return f"{_method_report(groups[0]).title} run in {runs[0].folder.path}"
    subtitle = f"{len(runs)} runs, grouped by their settings. Ranges and ± are 95% intervals."
    if any(map(_draws_each_seed, groups)):
        subtitle += " Thin lines are single seeds."
    return subtitle


def _findings(groups: list[Group]) -> Iterator[Finding]:
    """Each group's findings, problems first. One that several seeds share appears once, with the first's numbers."""
    for group in groups:
        first_by_title: dict[str, Finding] = {}
        seeds_by_title = defaultdict(list)
        for run in group.runs:
            for finding in _method_report(group).findings(run):
                first_by_title.setdefault(finding.title, finding)
                seeds_by_title[finding.title].append(run.setting("seed"))

        for finding in sorted(first_by_title.values(), key=lambda finding: finding.level != "problem"):
            prefix = f"[{group.label}] " if len(groups) > 1 else ""
            if len(group.runs) > 1:
                seeds = seeds_by_title[finding.title]
                prefix += f"In {len(seeds)} of {len(group.runs)} seeds. Seed {seeds[0]}: "
            yield replace(finding, detail=prefix + finding.detail)


def _method_sections(groups: list[Group]) -> Iterator[Markup]:
    """The sections that each method adds, for the first run of each group."""
    for group in groups:
        run = group.runs[0]
        title_suffix = f", for {run.folder.path}" if len(groups) > 1 or len(group.runs) > 1 else ""
        yield from _method_report(group).sections(run, title_suffix)


# Tables


def _summary_table(groups: list[Group], baselines: Sequence[Baseline]) -> Markup:
    return_title = (_return_chart_text(groups) or TRAINING_RETURN).title
    titles = {
        FINAL_RETURN: "Saved policy, on fresh episodes",
        "mean_return": f"Final {return_title.lower()}",
        "eval_return": "Final evaluation",
        "success_rate": "Success rate",
        "validation_loss": "Best validation loss",
    }
    metrics = [metric for metric in titles if any(group.final_values(metric) for group in groups)]
    if baselines and FINAL_RETURN not in metrics:
        metrics.insert(0, FINAL_RETURN)
    rows = []
    for colour, group in enumerate(groups):
        final_values = [_format_final_value(group, metric) for metric in metrics]
        rows.append([legend_entry(group.label, colour), len(group.runs), _format_steps(group), *final_values])
    for colour, baseline in enumerate(baselines, len(groups)):
        mean = _format_mean(baseline.returns)
        rows.append([legend_entry(baseline.name, colour), "", "", mean, *[""] * (len(metrics) - 1)])
    return table(["Settings", "Seeds", "Steps", *(titles[metric] for metric in metrics)], rows)


def _format_mean(values: Sequence[float]) -> str:
    return f"{format_number(float(np.mean(values)))} ± {format_number(float(margin95(values)))}"


def _format_steps(group: Group) -> str:
    """The group's number of steps, which is a range if its seeds stopped early at different steps."""
    steps = [run.steps for run in group.runs]
    low, high = min(steps), max(steps)
    return format_number(low) if low == high else f"{format_number(low)} to {format_number(high)}"


def _format_final_value(group: Group, metric: str) -> str:
    """The mean over seeds of a metric's final value, with its 95% confidence interval."""
    values = group.final_values(metric)
    if not values:
        return format_number(None)
    mean, margin = float(np.mean(values)), float(margin95(values))
    if metric == FINAL_RETURN and len(group.runs) == 1 and (evaluation := group.runs[0].evaluation):
        text = f"{_format_mean(evaluation.returns)}, over {format_count(len(evaluation.returns), 'episode')}"
    elif len(values) == 1:
        text = format_number(mean)
    elif not _is_proportion([group], metric):
        text = _format_mean(values)
    elif min(values) == max(values):  # an interval of no width would claim to know the proportion exactly
        text = f"{format_number(mean)} in each"
    else:
        low, high = max(0.0, mean - margin), min(1.0, mean + margin)
        text = f"{format_number(mean)} ({format_number(low)} to {format_number(high)})"
    return text if len(values) == len(group.runs) else f"{text}, from {format_count(len(values), 'seed')}"


def _is_proportion(groups: list[Group], metric: str) -> bool:
    """Whether the metric is a success rate within [0, 1]. An environment is free to give `is_success` any number."""
    curves = (run.values(metric) for group in groups for run in group.runs)
    return metric in _SUCCESS_RATES and all(((values >= 0) & (values <= 1)).all() for values in curves)


def _timing_table(groups: list[Group]) -> Markup:
    rows = []
    for group in groups:
        total_seconds = sum(group.final_values("seconds"))
        if not total_seconds:
            continue
        seconds_per_run = format_number(total_seconds / len(group.runs))
        steps_per_second = format_number(sum(group.final_values("steps")) / total_seconds)
        fractions = [sum(run.values(phase).sum() for run in group.runs) / total_seconds for phase in _PHASES]
        fractions.append(max(0, 1 - sum(fractions)))
        rows.append([group.label, seconds_per_run, steps_per_second, *(f"{fraction:.0%}" for fraction in fractions)])
    return table(["Settings", "Seconds per run", "Steps per second", *_PHASES.values(), "Other"], rows)


def _settings_table(group: Group) -> Markup:
    config = group.runs[0].config
    settings = redacted(config["settings"])
    rows = [(name, json.dumps(value, ensure_ascii=False)) for name, value in settings.items() if name != "seed"]
    rows += [(f"{package} version", version) for package, version in config.get("versions", {}).items()]
    rows += [(f"seed {run.setting('seed')}", str(run.folder.path)) for run in group.runs]
    return tag("details", tag("summary", group.label), table(["Setting", "Value"], rows))


# Charts


def _main_charts(groups: list[Group], baselines: Sequence[Baseline]) -> Iterator[Markup]:
    """The wide charts: the return, and the losses of supervised runs."""
    if (text := _return_chart_text(groups)) is not None:
        lines, last_step = _lines(groups, "mean_return", _MAIN_CHART_POINTS), max(g.runs[0].steps for g in groups)
        for colour, baseline in enumerate(baselines, len(groups)):
            lines.append(Line(baseline.name, [0, last_step], float(np.mean(baseline.returns)), colour=colour))
        yield line_chart(text.title, text.note, lines, "steps", wide=True)

    losses = []
    for name, metric in (("Training loss", "train_loss"), ("Validation loss", "validation_loss")):
        for line in _lines(groups, metric, _MAIN_CHART_POINTS):
            losses.append(replace(line, label=f"{name}, {line.label}" if len(groups) > 1 else name, colour=None))
    if losses:
        note = "Negative log-likelihood of the demonstrated action, averaged by weight."
        yield line_chart("Loss", note, losses, "optimiser steps", wide=True, legend=True)


def _small_charts(groups: list[Group]) -> Iterator[Markup]:
    for metric, (title, note) in _small_chart_texts(groups).items():
        lines = _lines(groups, metric, _SMALL_CHART_POINTS)
        if metric == "explained_variance":  # unbounded below, and one bad update would flatten the rest
            lines = [replace(line, y=np.maximum(line.y, -1)) for line in lines]
        if lines:
            yield line_chart(title, note, lines, "steps", y_range=(0, 1) if _is_proportion(groups, metric) else None)


def _return_chart_text(groups: list[Group]) -> ChartText | None:
    """The text of the return's chart, or None if no run logs a return. If methods disagree on it, there is no note."""
    texts = {_method_report(group).return_chart(group.runs[0]) for group in groups} - {None}
    if len(texts) > 1:
        return TRAINING_RETURN._replace(note="")
    return texts.pop() if texts else None


def _small_chart_texts(groups: list[Group]) -> dict[str, ChartText]:
    """The text of each metric's chart. A method overrides a common chart's text only if it is alone on the page."""
    charts_by_kind = {group.runs[0].config["kind"]: _method_report(group).charts for group in groups}
    texts = dict(_COMMON_CHARTS)
    for charts in charts_by_kind.values():
        texts |= {metric: text for metric, text in charts.items() if len(charts_by_kind) == 1 or metric not in texts}

    logged_metrics = (metric for group in groups for run in group.runs for metric in run.curves)
    for metric in logged_metrics:
        if note := _NOTES_BY_PREFIX.get(metric.partition("/")[0]):
            texts[metric] = ChartText(metric, note)
    return texts


def _lines(groups: list[Group], metric: str, max_points: int) -> list[Line]:
    """Each group's mean curve. Only returns and success rates show their spread, which elsewhere would be clutter."""
    shows_spread = metric.endswith(("_return", "success_rate"))
    lines = []
    for colour, group in enumerate(groups):
        if (curve := group.mean_curve(metric, max_points)) is None:
            continue
        mean_line = Line(group.label, curve.steps, curve.mean, colour=colour)
        if not shows_spread:
            lines.append(mean_line)
        elif _draws_each_seed(group):
            for run in group.runs:
                if metric in run.curves:
                    steps, values = downsample(run.curves[metric], max_points)
                    label = f"{group.label}, seed {run.setting('seed')}"
                    lines.append(Line(label, steps, values, colour=colour, is_faint=True))
            lines.append(mean_line)
        else:
            lines.append(replace(mean_line, margin=curve.margin))
    return lines


def _draws_each_seed(group: Group) -> bool:
    return 1 < len(group.runs) <= _MAX_SEEDS_DRAWN
