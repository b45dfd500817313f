"""The charts and findings in the report of a GRPO run."""

from collections.abc import Iterator

import numpy as np

from offbeat.pages.markup import Finding, format_count, format_number, format_percent
from offbeat.reporting.groups import Run
from offbeat.reporting.method_report import ChartText, MethodReport
from offbeat.reporting.return_findings import Remedies, return_finding, return_trend
from offbeat.runs.result import Result

_CHARTS = {
    "eval_return": ChartText("Held-out reward", "With greedy decoding."),
    "mean_length": ChartText("Completion length", "In tokens."),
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


def _findings(run: Run) -> Iterator[Finding]:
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
    else:
        yield from _check_equal_rewards(run)
    yield from _check_truncation(run)
    yield from _check_mismatch(run)


def _check_held_out_reward(run: Run) -> Iterator[Finding]:
    rewards = run.values("eval_return")
    if len(rewards) > 1 and rewards[-1] <= rewards[0]:
        detail = f"It went from {format_number(rewards[0])} to {format_number(rewards[-1])}, with greedy decoding."
        yield Finding("note", "The held-out reward did not rise with it.", detail)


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
        if run.setting("sampler") == "fp32":
            advice = "`offbeat audit` on the run looks for the cause."
        else:
            advice = "Use a --sampler of higher precision."
        detail = f"The median k3 is {format_number(median)}, which leaves bias under any correction. {advice}"
        yield Finding("problem", "The sampler is far from the trainer.", detail)


def _describe_result(result: Result) -> str:
    text = "no reward was given" if result.mean_return is None else f"mean reward {format_number(result.mean_return)}"
    if (held_out_reward := result.details["eval_return"]) is not None:
        text += f", {format_number(held_out_reward)} on held-out prompts"
    return text


REPORT = MethodReport(
    title="GRPO",
    findings=_findings,
    return_chart=lambda run: ChartText("Reward", "The mean over a batch's completions."),
    charts=_CHARTS,
    describe_result=_describe_result,
)
