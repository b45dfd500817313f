"""PPO's part of the HTML report: chart captions, and diagnoses. A check is silent if the run lacks its metrics."""

import contextlib
from collections.abc import Iterator

import numpy as np

from offbeat import storage
from offbeat.errors import InputError
from offbeat.pages.markup import Finding, format_count, format_number, format_percent
from offbeat.ppo.fallback import COMPARISON_KEY, StartComparison
from offbeat.reporting.groups import Group, Run, downsample
from offbeat.reporting.method_report import ChartText, MethodReport, describe_mean_return
from offbeat.reporting.return_findings import (
    Remedies,
    has_collapsed,
    no_episodes_finding,
    resume_advice,
    return_finding,
    return_trend,
)
from offbeat.runs.folder import RunFolder
from offbeat.runs.result import Result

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
# Two or three episodes that happen to agree have no spread, and so an interval of no width.
_MIN_COMPARISON_EPISODES = 5


def diagnose(run: Run) -> Iterator[Finding]:
    """Say whether the run learned and, if it did not, what the metrics suggest as the cause."""
    n_updates = len(run.values("steps"))
    versus_start = _comparison_finding(run) if run.setting("init") and n_updates else None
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
    yield from filter(None, [*findings, _check_simulator_speed(run)])


def describe_comparison(comparison: StartComparison) -> Finding:
    """Put a warm start's comparison of the trained and the starting policy into words."""
    start, trained, margin = comparison.start_return, comparison.trained_return, comparison.margin95
    if start is None or trained is None or margin is None:
        return Finding(
            "note",
            "Too short to compare with the starting policy.",
            "Two episodes of each would take far longer than the run did. The trained policy is saved.",
        )

    gain = trained - start
    is_clear = abs(gain) > margin and comparison.episodes >= _MIN_COMPARISON_EPISODES
    episodes = format_count(comparison.episodes, "paired episode")
    if comparison.cut_off_at is not None:
        episodes += f" of at most {comparison.cut_off_at:,} steps"
    detail = (
        f"On {episodes} it scored {format_number(trained)} against {format_number(start)}, a difference of "
        f"{format_number(gain)} ± {format_number(margin)}: better in {comparison.better:,}, worse in "
        f"{comparison.worse:,}."
    )

    if comparison.keeps_start:
        title = f"The trained policy {'is' if is_clear else 'may be'} worse than the starting policy."
        return Finding("problem", title, f"{detail} So the starting policy is the one saved.")
    if is_clear:
        return Finding("good", "The trained policy beats the starting policy.", detail)
    if comparison.episodes < _MIN_COMPARISON_EPISODES:
        return Finding("note", "Too few episodes to tell the trained policy from the starting policy.", detail)
    return Finding("note", "No clear difference between the trained policy and the starting policy.", detail)


def _read_comparison(folder: RunFolder) -> StartComparison | None:
    """The comparison in the run's policy file. None if it has none, or cannot be read."""
    with contextlib.suppress(InputError, LookupError, TypeError):
        _, header = storage.load_tensors(folder.policy)
        return StartComparison(**header["provenance"][COMPARISON_KEY])
    return None


def _caveats(group: Group) -> Iterator[str]:
    comparisons = (_read_comparison(run.folder) for run in group.runs if run.setting("init"))
    if any(comparison is not None and comparison.keeps_start for comparison in comparisons):
        yield f"For [{group.label}] that is the return in training, not that of the starting policy that was saved."


def _describe_result(result: Result) -> str:
    text = describe_mean_return(result)
    if record := result.details.get(COMPARISON_KEY):
        finding = describe_comparison(StartComparison(**record))
        text += f"\n  {finding.title} {finding.detail}"
    return text


def _comparison_finding(run: Run) -> Finding:
    """A warm start's comparison with advice, or a note that its latest policy has not been compared."""
    comparison = _read_comparison(run.folder)
    if comparison is not None and comparison.steps >= run.steps:
        finding = describe_comparison(comparison)
        advice = _warm_start_advice(run, is_worse=comparison.keeps_start) if finding.level != "good" else ""
        return Finding(finding.level, finding.title, f"{finding.detail} {advice}".strip())

    detail = "The training return cannot tell which is better, since the actions get added noise that then decays."
    if comparison is not None and comparison.keeps_start:
        detail += f" The starting policy is still the one saved, as it was the better at step {comparison.steps:,}."
    advice = "`offbeat eval` scores either." if run.is_finished else "They are compared when the run ends."
    return Finding("note", "Not compared with the starting policy.", f"{detail} {advice}")


def _warm_start_advice(run: Run, *, is_worse: bool) -> str:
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


def _check_simulator_speed(run: Run) -> Finding | None:
    collect_seconds, update_seconds = run.values("collect_seconds").sum(), run.values("update_seconds").sum()
    if collect_seconds <= max(30.0, 2 * update_seconds) or run.setting("workers") != 0:
        return None
    share = collect_seconds / max(collect_seconds + update_seconds, run.last("seconds") or 0)
    detail = f"Collecting took {format_percent(share)} of the time, in one process."
    if not run.config["env_name"].startswith("envpool:") and run.setting("envs") != 1:
        detail += " Unless it is a vector environment, --workers runs its copies in parallel."
    return Finding("note", "The simulator is the bottleneck.", detail)


REPORT = MethodReport(
    title="PPO", findings=diagnose, charts=_CHARTS, caveats=_caveats, describe_result=_describe_result
)
