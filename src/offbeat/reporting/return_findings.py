"""Findings about a run's return, which claim no more than its noise allows. All methods that log one share them."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from offbeat.pages.markup import Finding, format_count, format_number
from offbeat.reporting.groups import Run
from offbeat.reporting.trend import MIN_POINTS, MIN_RELATIVE_CHANGE, WINDOW_EPISODES, Change, Trend, estimate_trend

# A collapse loses at least these fractions of the return's range and of its peak.
_COLLAPSE_FRACTION_OF_RANGE = 0.4
_COLLAPSE_FRACTION_OF_PEAK = 0.05
# The return is representative once this fraction of the steps so far lie in episodes that have ended.
_MIN_COMPLETED_FRACTION = 0.75
_SUSPICIOUS_EPISODE_LENGTH = 1000


@dataclass(frozen=True)
class Remedies:
    """A method's advice for a return that fell and for one that did not rise, as whole sentences."""

    if_fell: str
    if_flat: str


def return_trend(run: Run, *, is_rolling: bool = True) -> Trend | None:
    """The trend of `mean_return`. `is_rolling` is false if each logged value is a mean over fresh episodes."""
    if "mean_return" not in run.curves:
        return None
    steps, returns = run.curves["mean_return"]
    if not is_rolling:
        return estimate_trend((steps, returns), WINDOW_EPISODES * np.arange(1, len(steps) + 1))
    if not run.values("episodes").any():
        return estimate_trend((steps, returns), None)

    episodes = np.interp(steps, *run.curves["episodes"]).clip(0, 1e15)
    start = 0
    if "mean_length" in run.curves:
        # Skip the first episodes to end. They are the short ones, whose returns are not typical of the policy.
        completed_steps = episodes * np.interp(steps, *run.curves["mean_length"]).clip(0, 1e15)
        start = min(int(np.argmax(completed_steps >= _MIN_COMPLETED_FRACTION * steps)), len(steps) // 4)
    return estimate_trend((steps[start:], returns[start:]), episodes[start:])


def has_collapsed(trend: Trend) -> bool:
    """Whether the curve rose significantly to a peak, and then lost much of that."""
    peak, last = trend.from_peak.before, trend.from_peak.after
    min_drop = max(_COLLAPSE_FRACTION_OF_RANGE * (peak - trend.minimum), _COLLAPSE_FRACTION_OF_PEAK * abs(peak))
    return peak - last > min_drop and trend.from_peak.is_fall and trend.to_peak.is_rise


def return_finding(run: Run, trend: Trend | None, remedies: Remedies, noun: str = "return") -> Finding:
    """Say whether the return collapsed, fell, was still rising, rose or stayed flat. `noun` is what to call it."""
    if trend is None:
        detail = f"The {noun} has fewer than {MIN_POINTS} new values so far, too few to tell a change from noise."
        return Finding("note", "Too short to judge.", detail)

    if has_collapsed(trend):
        peak, last = format_number(trend.from_peak.before), format_number(trend.from_peak.after)
        detail = f"The {noun} reached {peak} and then fell to {last}. {remedies.if_fell}{_best_policy_hint(run)}"
        return Finding("problem", "The policy collapsed.", detail)

    overall, recent = trend.overall, trend.recent
    recent_rise = f"over about the last third it rose {_from_to(recent)}. {resume_advice(run)}"
    if overall.is_fall:
        advice = f"But {recent_rise}" if recent.is_rise else remedies.if_fell
        return Finding("problem", f"The {noun} fell.", f"It went {_from_to(overall)}. {advice}{_best_policy_hint(run)}")
    if recent.is_rise:
        detail = f"It averaged {format_number(overall.before)} early on, and {recent_rise}"
        if overall.is_rise:
            return Finding("good", f"The {noun} was still rising at the end.", detail)
        return Finding("note", f"The {noun} rose lately, but not clearly above its start.", detail)
    if overall.is_rise:
        return Finding("good", f"The {noun} rose.", f"It went {_from_to(overall)}. {_describe_ending(run, trend)}")
    return _no_improvement_finding(run, overall, remedies, noun)


def no_episodes_finding(run: Run) -> Finding:
    """The finding for a run that has logged no return, since none of its episodes has ended."""
    envs = max(1, int(run.number("envs") or 1))
    steps_per_env, time_limit = run.steps // envs, _time_limit(run)

    subject = f"Each of the {envs:,} copies of the environment" if envs > 1 else "The environment"
    detail = f"{subject} has taken {format_count(steps_per_env, 'step')}, and "
    detail += f"an episode can last {time_limit:,.0f}." if time_limit else "its episodes are longer than that."
    if run.is_finished:
        detail += " A larger --steps would reach further."
    if not time_limit and steps_per_env >= _SUSPICIOUS_EPISODE_LENGTH:
        detail += " Only if the simulator never ends an episode does it need --max-episode-steps."
    return Finding("problem" if run.is_finished else "note", "No episode ended.", detail)


def resume_advice(run: Run) -> str:
    """A sentence on whether and how to train the run for longer."""
    if run.has_reached_target_return:
        return "It stopped on reaching --stop-at-return."
    if run.is_finished or run.number("steps") is None:
        return "`offbeat resume` with a larger --steps may do better."
    return "The run is unfinished; if it has stopped, `offbeat resume` goes on with it."


def _no_improvement_finding(run: Run, change: Change, remedies: Remedies, noun: str) -> Finding:
    looks_higher = change.after > change.before and format_number(change.after) != format_number(change.before)
    title = f"The {noun} did not clearly improve." if looks_higher else f"The {noun} did not improve."
    returns = run.values("mean_return")
    if np.ptp(returns) == 0:
        return Finding("problem", title, f"It was {format_number(returns[0])} throughout. {remedies.if_flat}")

    if change.noise > 0 and abs(change.after - change.before) <= change.noise:
        reason = f"and noise alone could move it by {format_number(change.noise)}"
    else:
        reason = f"a change of at most {MIN_RELATIVE_CHANGE:.1%}"
    detail = f"It went {_from_to(change)}, {reason}. {remedies.if_flat}"
    # A warm start may already be as good as it can be.
    return Finding("note" if run.setting("init") else "problem", title, detail)


def _describe_ending(run: Run, trend: Trend) -> str:
    """Describe what followed a rise. A flat end is never called convergence, which the data cannot show."""
    if trend.from_peak.is_fall:
        peak, step = format_number(trend.from_peak.before), trend.from_peak.step_before
        return f"It was higher, {peak}, around step {step:,.0f}.{_best_policy_hint(run)}"
    if trend.recent.is_fall:
        return f"Over about the last third it slipped {_from_to(trend.recent)}."
    if run.has_reached_target_return or (not run.is_finished and run.number("steps") is not None):
        return resume_advice(run)
    flat = "No further rise stands out in the last third"
    if run.setting("anneal"):
        return f"{flat}, but the learning rate was annealed, which flattens any curve: a longer run may do better."
    return f"{flat}."


def _from_to(change: Change) -> str:
    return f"from {format_number(change.before)} to {format_number(change.after)}"


def _best_policy_hint(run: Run) -> str:
    """A sentence to append, with its leading space, on where the best policy is or how to keep it. It may be empty."""
    if run.folder.best.exists():
        return f" {run.folder.best.name} is the policy that scored best in evaluation."
    # GRPO evaluates by default, unless it has no held-out prompts, and then the flag would not help.
    if run.setting("eval_every") or run.config["kind"] == "tune":
        return ""
    return " --eval-every would keep the best policy beside the last."


def _time_limit(run: Run) -> float | None:
    """The maximum episode length, from the settings or Gymnasium's registry. No module that a run names is imported."""
    spec = gym.registry.get(run.config["env_name"].rpartition(":")[2])
    return run.number("max_episode_steps") or (spec.max_episode_steps if spec else None)
