"""What a PPO run's metrics say. Each check is silent where a run lacks its metrics."""

from collections.abc import Iterator

import numpy as np

from offbeat.pages.markup import Finding, format_count, format_number, format_percent
from offbeat.ppo.start_comparison import KEY, StartComparison, read_comparison, verdict
from offbeat.reporting.groups import Group, Run, thinned
from offbeat.reporting.method_report import ChartText, MethodReport, describe_mean_return
from offbeat.reporting.return_findings import (
    Remedies,
    has_collapsed,
    how_to_go_on,
    no_episode_ended,
    return_finding,
    return_trend,
)
from offbeat.runs.result import Result

_CHARTS = {
    "action_std": ChartText("Action noise", "Standard deviation, where the bounds are ±1."),
    "explained_variance": ChartText("Explained variance", "1 is a perfect critic, and 0 a useless one."),
    "kl": ChartText("KL per update", "How far an update moved the policy."),
    "epochs": ChartText("Epochs", "Fewer when the KL limit stops the actor."),
    "value_loss": ChartText("Value loss", "Squared error, in scaled rewards."),
    "reference_kl": ChartText("KL from the starting policy", "While the KL penalty applies."),
    "clone_loss": ChartText("Demonstration loss", "Their negative log-likelihood, times its decaying coefficient."),
    "normaliser_shift": ChartText(
        "Normaliser's lag", "How far its means moved since the sampler's, in standard deviations."
    ),
}
_FEWEST_UPDATES = 10
_STRETCHES = 20
_LEAST_ACTION_NOISE = 0.02


def findings_of(run: Run) -> Iterator[Finding]:
    updates, is_warm_start = len(run.values("steps")), bool(run.setting("init"))
    against_start = _against_the_start(run) if is_warm_start and updates else None
    if against_start is not None:
        yield against_start
    if updates and "mean_return" not in run.curves:
        yield no_episode_ended(run)
        return
    if updates < _FEWEST_UPDATES:
        if against_start is None:
            yield Finding("note", "Too short to judge.", f"The run has {format_count(updates, 'update')} so far.")
        return
    trend = return_trend(run)
    if against_start is None:
        has_improved = trend is not None and (trend.overall.is_rise or trend.to_peak.is_rise)
        yield return_finding(run, trend, _remedies(run))
    else:
        # A warm start adds noise to the actions, so its training return rises as that fades, whatever it learns.
        has_improved = against_start.level == "good"
        if trend is not None and (has_collapsed(trend) or (trend.overall.is_fall and not has_improved)):
            yield return_finding(run, trend, _remedies(run), noun="training return")
    # Certainty, a weak critic and small steps are only faults in a policy that has nothing to show for them.
    is_stuck = not has_improved or (trend is not None and has_collapsed(trend))
    certainty = _lost_exploration(run) if is_stuck else None
    step_size = _large_steps(run) or (_small_steps(run) if is_stuck and certainty is None else None)
    yield from filter(None, [certainty, _weak_critic(run) if is_stuck else None, step_size, _slow_simulator(run)])


def _caveats(group: Group) -> Iterator[str]:
    comparisons = (read_comparison(run.folder) for run in group.runs if run.setting("init"))
    if any(found is not None and found.keeps_start for found in comparisons):
        yield f"For [{group.label}] that is the return in training, not that of the starting policy that was saved."


def _describe_result(result: Result) -> str:
    text = describe_mean_return(result)
    if comparison := result.details.get(KEY):
        finding = verdict(StartComparison(**comparison))
        text += f"\n  {finding.title} {finding.detail}"
    return text


def _against_the_start(run: Run) -> Finding:
    found = read_comparison(run.folder)
    if found is not None and found.steps >= run.steps:
        finding = verdict(found)
        advice = _warm_start_advice(run, is_worse=found.keeps_start) if finding.level != "good" else ""
        return Finding(finding.level, finding.title, f"{finding.detail} {advice}".strip())
    detail = "The training return cannot tell which is better, since the actions get added noise that then fades."
    if found is not None and found.keeps_start:
        detail += f" The starting policy is still the one saved, as it was the better at step {found.steps:,}."
    how = "`offbeat eval` scores either." if run.is_finished else "They are compared when the run ends."
    return Finding("note", "Not compared with the starting policy.", f"{detail} {how}")


def _warm_start_advice(run: Run, *, is_worse: bool) -> str:
    if _is_all_warm_up(run):
        return "Every step went to the critic's warm-up, so the actor has not learned yet."
    if not is_worse:
        return "" if run.is_finished else how_to_go_on(run)
    holds = "a larger --kl-coef" if run.setting("demos") else "a larger --kl-coef or --demos"
    return f"Try a lower --learning-rate, or hold it to its start with {holds}."


def _is_all_warm_up(run: Run) -> bool:
    return bool(run.setting("init")) and (run.number("warmup_steps") or 0) >= run.steps


def _remedies(run: Run) -> Remedies:
    kl_limit = " or --target-kl" if run.number("target_kl") else ", or set a --target-kl"
    if run.number("learning_rate") == 0:
        for_no_rise = "The learning rate is 0, so the actor cannot change."
    elif not run.is_finished and run.number("steps") is not None:
        for_no_rise = how_to_go_on(run)
    else:
        for_no_rise = "Check that the reward depends on the actions, then try more --steps or a larger --entropy-coef."
    return Remedies(f"Lower --learning-rate{kl_limit}.", for_no_rise)


def _stretches(run: Run, metric: str) -> np.ndarray:
    return thinned(run.curves[metric], _STRETCHES)[1] if metric in run.curves else np.empty(0)


def _lost_exploration(run: Run) -> Finding | None:
    entropies, largest, noises = _stretches(run, "entropy"), run.record.get("largest_entropy"), run.values("action_std")
    if entropies.size and largest and entropies[-1] < 0.02 * largest:
        evidence = f"Its entropy is {format_number(entropies[-1])} of a possible {format_number(largest)}."
    elif noises.size and noises[-1] < _LEAST_ACTION_NOISE:
        evidence = f"Its actions' standard deviation is {format_number(noises[-1])}."
    else:
        return None
    if _is_all_warm_up(run):  # it is the starting policy, whose logits are softened only after the warm-up
        return None
    advice = "Raise --entropy-coef or lower --learning-rate."
    if run.setting("init"):
        advice = "Raise --min-noise or --entropy-coef."
    elif noises.size and noises[0] < _LEAST_ACTION_NOISE:
        advice = "It began that low, so raise --log-std."
    return Finding("problem", "The policy stopped exploring.", f"{evidence} {advice}")


def _weak_critic(run: Run) -> Finding | None:
    # Its best stretch, because once a task is solved the returns are constant and leave nothing to explain.
    explained = _stretches(run, "explained_variance")
    if not explained.size or explained.max() >= 0.1:
        return None
    return Finding(
        "problem",
        "The critic explains nothing.",
        f"Its explained variance averaged {explained.max():.2f} in its best stretch, where 1 is perfect. "
        "The observation may lack what decides the reward, or the reward may be mostly chance.",
    )


def _large_steps(run: Run) -> Finding | None:
    epochs, asked = run.values("epochs"), run.number("epochs") or 0
    if not epochs.size or np.median(epochs) >= min(2, asked / 2):
        return None
    detail = f"The KL limit ended the typical update after {np.median(epochs):.2g} of its {asked:g} epochs."
    return Finding("problem", "The steps are too large.", f"{detail} Lower --learning-rate, or raise --target-kl.")


def _small_steps(run: Run) -> Finding | None:
    kl = _stretches(run, "kl")
    if not kl.size or kl.max() >= 1e-5 or _is_all_warm_up(run):
        return None
    detail = f"An update's KL averaged {format_number(kl.max())} at most, in any stretch. Raise --learning-rate."
    return Finding("problem", "The policy barely moves.", detail)


def _slow_simulator(run: Run) -> Finding | None:
    collecting, learning = run.values("collect_seconds").sum(), run.values("update_seconds").sum()
    if collecting <= max(30.0, 2 * learning) or run.setting("workers") != 0:
        return None
    share = collecting / max(collecting + learning, run.last("seconds") or 0)
    detail = f"Collecting took {format_percent(share)} of the time, in one process."
    if not run.record["env_name"].startswith("envpool:") and run.setting("envs") != 1:
        detail += " Unless it is a vector environment, --workers runs its copies in parallel."
    return Finding("note", "The simulator is the bottleneck.", detail)


REPORT = MethodReport(
    title="PPO", findings=findings_of, charts=_CHARTS, caveats=_caveats, describe_result=_describe_result
)
