"""PPO's part of the HTML report: chart captions, and diagnoses. A check is silent if the run lacks its metrics."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from offbeat.pages.markup import Finding, format_count, format_number
from offbeat.reporting.groups import Run, downsample
from offbeat.reporting.method_report import ChartText, MethodReport
from offbeat.reporting.return_findings import (
    Remedies,
    has_collapsed,
    no_episodes_finding,
    resume_advice,
    return_finding,
    return_trend,
)
from offbeat.training.findings import (
    check_cost,
    check_simulator_speed,
    comparison_finding,
    describe_with_comparison,
    fallback_caveats,
)

_CHARTS = {
    "action_std": ChartText("Action noise", "Standard deviation, where the bounds are ±1."),
    "explained_variance": ChartText("Explained variance", "1 is a perfect critic, and 0 a useless one."),
    "kl": ChartText("KL per update", "How far an update moved the policy."),
    "epochs": ChartText("Epochs", "Fewer when the target KL stops the actor early."),
    "value_loss": ChartText("Value loss", "Squared error, in scaled rewards."),
    "reference_kl": ChartText("KL from the starting policy", "While the KL penalty applies."),
    "clone_loss": ChartText("Demonstration loss", "Their negative log-likelihood, times its decaying coefficient."),
    "normaliser_shift": ChartText(
        "Normaliser's lag", "How far its means moved since the sampler's, in standard deviations."
    ),
}
_MIN_UPDATES = 10
_MIN_ACTION_STD = 0.02
_SMOOTHING_BINS = 20


def diagnose(run: Run) -> Iterator[Finding]:
    """Say whether the run learned and, if it did not, what the metrics suggest as the cause."""
    yield from check_cost(run)
    n_updates = len(run.values("steps"))
    versus_start = (
        comparison_finding(run, partial(_warm_start_advice, run)) if run.setting("init") and n_updates else None
    )
    if versus_start is not None:
        yield versus_start
    if n_updates and "mean_return" not in run.curves:
        yield no_episodes_finding(run)
        return
    if n_updates < _MIN_UPDATES:
        if versus_start is None:
            yield Finding("note", "Too short to judge.", f"The run has {format_count(n_updates, 'update')} so far.")
        return

    trend = return_trend(run)
    is_collapsed = trend is not None and has_collapsed(trend)
    if versus_start is None:
        has_improved = trend is not None and (trend.overall.is_rise or trend.to_peak.is_rise)
        yield return_finding(run, trend, _remedies(run))
    else:
        # A warm start adds noise to the actions, so its training return rises as that decays, whatever it learns.
        has_improved = versus_start.level == "good"
        if trend is not None and (is_collapsed or (trend.overall.is_fall and not has_improved)):
            yield return_finding(run, trend, _remedies(run), noun="training return")

    # Low entropy, a weak critic and small steps are only faults in a policy that has not improved.
    if has_improved and not is_collapsed:
        findings = [_check_large_steps(run)]
    else:
        exploration, step_size = _check_exploration(run), _check_large_steps(run)
        if exploration is None and step_size is None:
            step_size = _check_small_steps(run)
        findings = [exploration, _check_critic(run), step_size]
    yield from filter(None, [*findings, check_simulator_speed(run)])


def _warm_start_advice(run: Run, is_worse: bool) -> str:
    if _is_all_warm_up(run):
        return "Every step went to the critic's warm-up, so the actor has not learned yet."
    if not is_worse:
        return "" if run.is_finished else resume_advice(run)
    penalties = "a larger --kl-coef" if run.setting("demos") else "a larger --kl-coef or --demos"
    return f"Try a lower --learning-rate, or keep it near the starting policy with {penalties}."


def _is_all_warm_up(run: Run) -> bool:
    return bool(run.setting("init")) and (run.number("warmup_steps") or 0) >= run.steps


def _remedies(run: Run) -> Remedies:
    target_kl_advice = " or --target-kl" if run.number("target_kl") else ", or set a --target-kl"
    if run.number("learning_rate") == 0:
        no_rise_advice = "The learning rate is 0, so the actor cannot change."
    elif not run.is_finished and run.number("steps") is not None:
        no_rise_advice = resume_advice(run)
    else:
        no_rise_advice = (
            "Check that the reward depends on the actions, then try more --steps or a larger --entropy-coef."
        )
    return Remedies(f"Lower --learning-rate{target_kl_advice}.", no_rise_advice)


def _smooth(run: Run, metric: str) -> np.ndarray:
    """The metric's mean in each of a few equal parts of the run. Empty if it was not logged."""
    return downsample(run.curves[metric], _SMOOTHING_BINS)[1] if metric in run.curves else np.empty(0)


def _check_exploration(run: Run) -> Finding | None:
    entropies, max_entropy = _smooth(run, "entropy"), run.config.get("largest_entropy")
    action_stds = run.values("action_std")
    if entropies.size and max_entropy and entropies[-1] < 0.02 * max_entropy:
        evidence = f"Its entropy is {format_number(entropies[-1])} of a possible {format_number(max_entropy)}."
    elif action_stds.size and action_stds[-1] < _MIN_ACTION_STD:
        evidence = f"Its actions' standard deviation is {format_number(action_stds[-1])}."
    else:
        return None
    if _is_all_warm_up(run):  # it is the starting policy, whose logits are softened only after the warm-up
        return None
    advice = "Raise --entropy-coef or lower --learning-rate."
    if run.setting("init"):
        advice = "Raise --min-noise or --entropy-coef."
    elif action_stds.size and action_stds[0] < _MIN_ACTION_STD:
        advice = "It began that low, so raise --log-std."
    return Finding("problem", "The policy stopped exploring.", f"{evidence} {advice}")


def _check_critic(run: Run) -> Finding | None:
    # Take the maximum, because once a task is solved the returns are constant and leave nothing to explain.
    explained_variance = _smooth(run, "explained_variance")
    if not explained_variance.size or explained_variance.max() >= 0.1:
        return None
    return Finding(
        "problem",
        "The critic explains nothing.",
        f"Its explained variance averaged {explained_variance.max():.2f} in the best part of the run, where 1 is "
        "perfect. The observation may lack what decides the reward, or the reward may be mostly chance.",
    )


def _check_large_steps(run: Run) -> Finding | None:
    epochs, max_epochs = run.values("epochs"), run.number("epochs") or 0
    if not epochs.size or np.median(epochs) >= min(2, max_epochs / 2):
        return None
    detail = f"The target KL ended the typical update after {np.median(epochs):.2g} of its {max_epochs:g} epochs."
    return Finding("problem", "The steps are too large.", f"{detail} Lower --learning-rate, or raise --target-kl.")


def _check_small_steps(run: Run) -> Finding | None:
    kl = _smooth(run, "kl")
    if not kl.size or kl.max() >= 1e-5 or _is_all_warm_up(run):
        return None
    detail = (
        f"An update's KL averaged {format_number(kl.max())} at most, in any part of the run. Raise --learning-rate."
    )
    return Finding("problem", "The policy barely moves.", detail)


REPORT = MethodReport(
    title="PPO", findings=diagnose, charts=_CHARTS, caveats=fallback_caveats, describe_result=describe_with_comparison
)
