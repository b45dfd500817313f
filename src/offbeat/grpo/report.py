"""What the report says about runs that tune a language model."""

from collections.abc import Iterator

import numpy as np

from offbeat.pages.markup import Finding, format_count, format_number, format_percent
from offbeat.reporting.groups import Run
from offbeat.reporting.method_report import ChartText, MethodReport
from offbeat.reporting.return_findings import Remedies, return_finding, return_trend
from offbeat.runs.result import Result

_CHARTS = {
    "eval_return": ChartText("Held-out reward", "With the likeliest token at each step."),
    "mean_length": ChartText("Completion length", "In tokens."),
    "entropy": ChartText("Entropy", "Of a token, in nats."),
    "reference_kl": ChartText("KL to the starting model", "For a token."),
    "equal_reward_share": ChartText("Groups with equal rewards", "Their share. They give no gradient."),
    "cut_off_share": ChartText("Completions cut off", "The share that reached max-new-tokens."),
}
_FEWEST_BATCHES = 10
_SEVERE_K3 = 0.1


def findings_of(run: Run) -> Iterator[Finding]:
    batches = len(run.values("mean_return"))
    if batches < _FEWEST_BATCHES:
        detail = f"The run has {format_count(batches, 'batch', 'batches')} with a reward so far."
        yield Finding("note", "Too short to judge.", detail)
        return
    remedies = Remedies(
        f"Lower --learning-rate, or {'raise' if run.setting('kl_coef') else 'set a'} --kl-coef.",
        "Check that better completions get a higher reward, then try more --steps or a larger --group-size.",
    )
    trend = return_trend(run, is_rolling=False)
    yield return_finding(run, trend, remedies, noun="training reward")
    held_out, has_risen = run.values("eval_return"), trend is not None and trend.overall.is_rise
    if len(held_out) > 1 and has_risen and held_out[-1] <= held_out[0]:
        detail = (
            f"It went from {format_number(held_out[0])} to {format_number(held_out[-1])}, with the likeliest tokens."
        )
        yield Finding("note", "The held-out reward did not rise with it.", detail)
    if not has_risen:
        yield from _equal_rewards(run)
    yield from _cut_off(run)
    yield from _mismatch(run)


def _equal_rewards(run: Run) -> Iterator[Finding]:
    shares = run.values("equal_reward_share")
    if shares.size and shares.mean() > 0.8:
        start = "" if run.setting("init") else ", a clone as --init"
        yield Finding(
            "problem",
            "Few groups teach anything.",
            f"The rewards were all equal in {format_percent(shares.mean())} of them, so the prompts are too "
            "hard or too "
            f"easy. If too hard, try a larger --group-size or --temperature{start}, or a reward with partial credit.",
        )


def _cut_off(run: Run) -> Iterator[Finding]:
    shares = run.values("cut_off_share")[-_FEWEST_BATCHES:]
    if shares.size and shares.mean() > 0.5:
        effect = "they were left out of the loss" if run.setting("mask_cut_off") else "the reward saw only their start"
        detail = f"Of the latest, {format_percent(shares.mean())} reached --max-new-tokens, so {effect}."
        yield Finding("note", "Most completions are cut off.", detail)


def _mismatch(run: Run) -> Iterator[Finding]:
    k3 = run.values("mismatch_k3")
    if k3.size and np.median(k3) > _SEVERE_K3:
        is_finest = run.setting("sampler") == "fp32"
        advice = "`offbeat audit` on the run looks for the cause." if is_finest else "Use a finer --sampler."
        detail = (
            f"k3 is usually {format_number(float(np.median(k3)))}, which leaves bias under any correction. {advice}"
        )
        yield Finding("problem", "The sampler is far from the trainer.", detail)


def _describe_result(result: Result) -> str:
    text = "no reward was given" if result.mean_return is None else f"mean reward {format_number(result.mean_return)}"
    if (held_out_reward := result.details["eval_return"]) is not None:
        text += f", {format_number(held_out_reward)} on held-out prompts"
    return text


REPORT = MethodReport(
    title="GRPO",
    findings=findings_of,
    return_chart=lambda run: ChartText("Reward", "The mean over a batch's completions."),
    charts=_CHARTS,
    describe_result=_describe_result,
)
