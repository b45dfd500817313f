"""The part of the HTML report that SAC and DQN share. A check is silent if the run lacks its metrics."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from offbeat.pages.markup import Finding, format_count, format_number
from offbeat.reporting.groups import Run
from offbeat.reporting.method_report import ChartText, MethodReport
from offbeat.reporting.return_findings import Remedies, no_episodes_finding, resume_advice, return_finding, return_trend
from offbeat.training.findings import (
    check_cost,
    check_simulator_speed,
    comparison_finding,
    describe_with_comparison,
    fallback_caveats,
)

_CHARTS = {
    "q_value": ChartText("Q-value", "The mean over replayed transitions, as a discounted return."),
    "largest_return": ChartText("Largest return", "The largest discounted sum of rewards so far, in size."),
    "imitation_loss": ChartText("Imitation loss", "The distance from the starting policy, while that is penalised."),
    "learning_rate": ChartText("Learning rate", "The same for all the networks."),
}
# A mean Q-value can rightly come close to the largest return. SAC's critics stop at 1.25 times it.
_MAX_Q_OVER_LARGEST_RETURN = 1.15
_RECENT_FRACTION = 0.1


def method_report(title: str, charts: Mapping[str, ChartText], exploration_advice: str) -> MethodReport:
    """An algorithm's report. `exploration_advice` is a noun phrase, such as "more --exploration-steps"."""
    return MethodReport(
        title=title,
        findings=partial(_diagnose, exploration_advice=exploration_advice),
        charts={**_CHARTS, **charts},
        caveats=fallback_caveats,
        describe_result=describe_with_comparison,
    )


def _diagnose(run: Run, exploration_advice: str) -> Iterator[Finding]:
    """Say whether the run learned and, if it did not, what the metrics suggest as the cause."""
    yield from check_cost(run)
    if run.steps and run.setting("init"):
        yield comparison_finding(run, partial(_warm_start_advice, run))
    if run.steps and "mean_return" not in run.curves:
        yield no_episodes_finding(run)
    elif not run.last("updates"):
        detail = f"The run has {format_count(run.steps, 'step')}, and updates begin after --learning-starts."
        yield Finding("note", "Nothing has been learned yet.", detail)
    elif not run.setting("init"):  # there the first steps go to imitation, so the return rises whatever is learned
        yield return_finding(run, return_trend(run), _remedies(run, exploration_advice))
    yield from filter(None, [_check_q_values(run), _check_rewards(run), check_simulator_speed(run)])


def _remedies(run: Run, exploration_advice: str) -> Remedies:
    if run.number("learning_rate") == 0:
        if_flat = "The learning rate is 0, so the policy cannot change."
    elif not run.is_finished and run.number("steps") is not None:
        if_flat = resume_advice(run)
    else:
        if_flat = f"Check that the reward depends on the actions, then try more --steps or {exploration_advice}."
    return Remedies("Lower --learning-rate or --update-ratio.", if_flat)


def _warm_start_advice(run: Run, is_worse: bool) -> str:
    if is_worse:
        return "Keep it near the starting policy with a larger --imitation-coef or more --hold-steps."
    return "" if run.is_finished else resume_advice(run)


def _check_q_values(run: Run) -> Finding | None:
    """Bootstrapping from its own errors can carry a Q-value past any return that the rewards add up to."""
    q_values, largest_return = run.values("q_value"), run.last("largest_return")
    if not q_values.size or not largest_return:
        return None
    recent = float(np.median(q_values[-max(1, int(_RECENT_FRACTION * len(q_values))) :]))
    if abs(recent) <= _MAX_Q_OVER_LARGEST_RETURN * largest_return:
        return None
    return Finding(
        "problem",
        "The Q-values have diverged.",
        f"They now average {format_number(recent)}, but no discounted sum of rewards has been larger in size than "
        f"{format_number(largest_return)}. Lower --gamma, --update-ratio or --learning-rate. If the simulator ends "
        "episodes on success or failure, check that it returns terminated there, and not truncated.",
    )


def _check_rewards(run: Run) -> Finding | None:
    if run.last("largest_return") != 0 or not run.last("updates"):
        return None
    return Finding(
        "problem",
        "Every reward has been 0.",
        "There is nothing to learn from until one is not. Give --demos that reach the reward or, if the task has "
        "goals, use --her.",
    )
