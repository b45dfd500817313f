"""The charts and findings in the report of a GRPO run."""

from collections.abc import Iterator

import numpy as np
from markupsafe import Markup, escape

from offbeat.grpo.completion_log import Row, read_groups
from offbeat.pages.markup import Finding, format_count, format_number, format_percent, section, table, tag
from offbeat.reporting.groups import Run
from offbeat.reporting.method_report import ChartText, MethodReport
from offbeat.reporting.return_findings import Remedies, return_finding, return_trend
from offbeat.runs.result import Result

_CHARTS = {
    "eval_return": ChartText("Held-out reward", "With greedy decoding, unless eval-samples is set."),
    "eval_pass@1": ChartText("Held-out pass@1", "The share of sampled completions that reach pass-reward."),
    "teacher_kl": ChartText("KL to the teacher", "Per token, on the student's samples."),
    "eval_teacher_kl": ChartText("Held-out KL to the teacher", "Per token."),
    "mean_length": ChartText("Completion length", "In tokens."),
    "distinct_bigram_share": ChartText(
        "Variety", "The share of token pairs that are distinct, over different prompts."
    ),
    "mean_turns": ChartText("Turns", "The model's replies in an episode."),
    "tool_error_share": ChartText("Failed tool calls", "The share that were malformed, raised or timed out."),
    "rejected_share": ChartText("Rejected tokens", "The share that a mask gave a weight of 0."),
    "entropy": ChartText("Entropy", "Per token, in nats."),
    "reference_kl": ChartText("KL to the starting model", "Per token."),
    "equal_reward_share": ChartText("Groups with equal rewards", "The share of groups that give no policy gradient."),
    "cut_off_share": ChartText("Truncated completions", "The share that reached max-new-tokens."),
}
_MIN_BATCHES = 10
_RECENT_BATCHES = 10
_MAX_EQUAL_REWARD_SHARE = 0.8
_MAX_TRUNCATED_SHARE = 0.5
_MAX_MISMATCH_K3 = 0.1
_MIN_VARIETY = 0.15
_SUSPICIOUS_LENGTH_GROWTH = 3
_SUSPICIOUS_RISE_IN_TRUNCATION = 0.3


def _findings(run: Run) -> Iterator[Finding]:
    if run.setting("teacher") and "mean_return" not in run.curves:
        yield from _check_distillation(run)
        return
    batches = len(run.values("mean_return"))
    if batches < _MIN_BATCHES:
        detail = f"The run has {format_count(batches, 'batch', 'batches')} with a reward so far."
        yield Finding("note", "Too short to judge.", detail)
        return

    remedies = Remedies(
        f"Lower --learning-rate, or {'raise' if run.setting('kl_coef') else 'set a'} --kl-coef.",
        "Check that better completions get a higher reward, then try more --steps or a larger --group-size.",
    )
    trend = return_trend(run, is_rolling=False)
    yield return_finding(run, trend, remedies, noun="training reward")

    if trend is not None and trend.overall.is_rise:
        yield from _check_held_out_reward(run)
        yield from _check_reward_hacking(run)
    else:
        yield from _check_equal_rewards(run)
    yield from _check_truncation(run)
    yield from _check_mismatch(run)


def _check_held_out_reward(run: Run) -> Iterator[Finding]:
    rewards = run.values("eval_return")
    if len(rewards) > 1 and rewards[-1] <= rewards[0]:
        detail = f"It went from {format_number(rewards[0])} to {format_number(rewards[-1])}."
        yield Finding("note", "The held-out reward did not rise with it.", detail)


def _early_and_late(run: Run, metric: str) -> tuple[float, float]:
    """A metric's means over the first tenth of the run and over the last fifth. NaN if it was not logged."""
    values = run.values(metric) if metric in run.curves else np.array([np.nan])
    return values[: max(1, len(values) // 10)].mean(), values[-max(1, len(values) // 5) :].mean()


def _check_distillation(run: Run) -> Iterator[Finding]:
    if len(run.values("teacher_kl")) < _MIN_BATCHES:
        yield Finding("note", "Too short to judge.", f"The run has fewer than {_MIN_BATCHES} batches so far.")
        return
    early, late = _early_and_late(run, "teacher_kl")
    detail = f"The KL to it went from {format_number(early)} to {format_number(late)} a token."
    if late < 0.9 * early:
        yield Finding("good", "The student moved towards the teacher.", detail)
    else:
        yield Finding("problem", "The student did not move towards the teacher.", f"{detail} Change --learning-rate.")


def _check_reward_hacking(run: Run) -> Iterator[Finding]:
    """For a run whose reward rose. Variety within a group is not judged, since it ends once the task is solved."""
    signs = []
    early, late = _early_and_late(run, "distinct_bigram_share")
    # One reply to all of a batch's n prompts gives 1 / n, and a choice between two replies gives twice that.
    floor = max(_MIN_VARIETY, min(0.4, 1.5 / (run.number("batch_prompts") or 1)))
    if late < min(early / 2, floor):
        signs.append(
            f"the variety collapsed: of the token pairs in replies to different prompts, {format_percent(late)} are "
            f"distinct, down from {format_percent(early)}"
        )

    early, late = _early_and_late(run, "mean_length")
    truncated_early, truncated_late = _early_and_late(run, "cut_off_share")
    hits_limit = late > 1.3 * early and truncated_late > truncated_early + _SUSPICIOUS_RISE_IN_TRUNCATION
    if hits_limit or late > _SUSPICIOUS_LENGTH_GROWTH * early:
        signs.append(
            f"the length ran away, from {format_number(early)} to {format_number(late)} tokens, with "
            f"{format_percent(truncated_late)} truncated"
        )
    if signs:
        detail = f"As the reward rose, {', and '.join(signs)}. Read the last completions below: are they what you want?"
        yield Finding("problem", "This may be reward hacking.", detail)


def _check_equal_rewards(run: Run) -> Iterator[Finding]:
    shares = run.values("equal_reward_share")
    if shares.size and shares.mean() > _MAX_EQUAL_REWARD_SHARE:
        warm_start = "" if run.setting("init") else ", a clone as --init"
        detail = (
            f"The rewards were all equal in {format_percent(shares.mean())} of them, so the prompts are too hard or "
            f"too easy. If too hard, try a larger --group-size or --temperature{warm_start}, or a reward with partial "
            "credit."
        )
        yield Finding("problem", "Few groups give a gradient.", detail)


def _check_truncation(run: Run) -> Iterator[Finding]:
    shares = run.values("cut_off_share")[-_RECENT_BATCHES:]
    if shares.size and shares.mean() > _MAX_TRUNCATED_SHARE:
        effect = "they were left out of the loss" if run.setting("mask_cut_off") else "the reward saw only their start"
        detail = f"Of the latest, {format_percent(shares.mean())} reached --max-new-tokens, so {effect}."
        yield Finding("note", "Most completions are truncated.", detail)


def _check_mismatch(run: Run) -> Iterator[Finding]:
    k3 = run.values("mismatch_k3")
    if k3.size and (median := float(np.median(k3))) > _MAX_MISMATCH_K3:
        if run.setting("lag"):
            advice = "Lower --lag or --learning-rate."
        elif run.setting("sampler") == "fp32" or run.setting("server"):
            advice = "`offbeat audit` on the run looks for the cause."
        else:
            advice = "Use a --sampler of higher precision."
        detail = f"The median k3 is {format_number(median)}, which leaves bias under any correction. {advice}"
        yield Finding("problem", "The sampler is far from the trainer.", detail)


def _sections(run: Run, title_suffix: str) -> Iterator[Markup]:
    """A group from the start of the run, one from its middle, and one from its end."""
    groups = read_groups(run.folder.completions)
    if groups:
        steps = sorted({group[0]["step"] for group in groups})
        shown = dict.fromkeys([steps[0], steps[len(steps) // 2], steps[-1]])
        figures = (_group_as_text(next(group for group in groups if group[0]["step"] == step)) for step in shown)
        yield section(f"What the model wrote{title_suffix}", *figures)


def _group_as_text(group: list[Row]) -> Markup:
    """The texts are escaped here, since `tag` would also mask code such as `key=len` as a secret."""

    def number(value: object) -> str:
        return format_number(value if isinstance(value, int | float) and abs(value) < 1e300 else None)

    def cells(row: Row) -> list[object]:
        text = tag("pre", escape(row.get("completion")), tag("em", " (truncated)") if row.get("truncated") else "")
        return [number(row.get("reward")), number(row.get("advantage")), text]

    completions = table(["Reward", "Advantage", "Completion"], map(cells, group))
    return tag(
        "div",
        tag("h3", f"Step {group[0]['step']:,}"),
        tag("pre", escape(group[0].get("prompt"))),
        completions,
        class_="group",
    )


def _describe_result(result: Result) -> str:
    details, phrases = result.details, []
    if result.mean_return is not None:
        phrases.append(f"mean reward {format_number(result.mean_return)}")
    if details["eval_return"] is not None:
        phrases.append(f"{format_number(details['eval_return'])} on held-out prompts")
    if "teacher_kl" in details:
        phrases.append(f"KL to the teacher {format_number(details['teacher_kl'])}")
    return ", ".join(phrases) or "no reward was given"


REPORT = MethodReport(
    title="GRPO",
    findings=_findings,
    return_chart=lambda run: (
        ChartText("Reward", "The mean over a batch's completions.")
        if "mean_return" in run.curves or not run.setting("teacher")
        else None
    ),
    charts=_CHARTS,
    sections=_sections,
    describe_result=_describe_result,
)
