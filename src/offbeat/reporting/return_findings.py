"""What a run's return did, in words that claim no more than its noise allows. Every method that has one uses these."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from offbeat.pages.markup import Finding, format_count, format_number
from offbeat.reporting.groups import Run
from offbeat.reporting.trend import FEWEST_ROWS, SMALLEST_CHANGE, WINDOW, Change, Trend, trend_of

# A collapse loses this share of the return's range, and this share of its size.
_COLLAPSE_OF_RANGE, _COLLAPSE_OF_SIZE = 0.4, 0.05
_SHARE_OF_STEPS_IN_ENDED_EPISODES = 0.75
_STEPS_THAT_SUGGEST_NO_END = 1000


@dataclass(frozen=True)
class Remedies:
    """A method's own advice for one run, as whole sentences."""

    for_a_fall: str
    for_no_rise: str


def return_trend(run: Run, *, is_rolling: bool = True) -> Trend | None:
    """`is_rolling` is false where each row's `mean_return` is of episodes of its own."""
    if "mean_return" not in run.curves:
        return None
    steps, returns = run.curves["mean_return"]
    if not is_rolling:
        return trend_of((steps, returns), WINDOW * np.arange(1, len(steps) + 1))
    if not run.values("episodes").any():
        return trend_of((steps, returns), None)
    episodes, first = np.interp(steps, *run.curves["episodes"]).clip(0, 1e15), 0
    if "mean_length" in run.curves:
        # The first episodes to end are the short ones, whose returns are not typical of the policy.
        ended_steps = episodes * np.interp(steps, *run.curves["mean_length"]).clip(0, 1e15)
        first = min(int(np.argmax(ended_steps >= _SHARE_OF_STEPS_IN_ENDED_EPISODES * steps)), len(steps) // 4)
    return trend_of((steps[first:], returns[first:]), episodes[first:])


def has_collapsed(trend: Trend) -> bool:
    peak, last = trend.from_peak.before, trend.from_peak.after
    is_large = peak - last > max(_COLLAPSE_OF_RANGE * (peak - trend.lowest), _COLLAPSE_OF_SIZE * abs(peak))
    return is_large and trend.from_peak.is_fall and trend.to_peak.is_rise


def return_finding(run: Run, trend: Trend | None, remedies: Remedies, noun: str = "return") -> Finding:
    if trend is None:
        detail = f"The {noun} has fewer than {FEWEST_ROWS} new values so far, too few to tell a change from noise."
        return Finding("note", "Too short to judge.", detail)
    overall, lately, path = trend.overall, trend.lately, f"It went {from_to(trend.overall)}"
    if has_collapsed(trend):
        fall = (
            f"The {noun} reached {format_number(trend.from_peak.before)} and then fell to "
            f"{format_number(trend.from_peak.after)}."
        )
        return Finding("problem", "The policy collapsed.", f"{fall} {remedies.for_a_fall}{_best_policy(run)}")
    late_rise = f"over about the last third it rose {from_to(lately)}. {how_to_go_on(run)}"
    if overall.is_fall:
        advice = f"But {late_rise}" if lately.is_rise else remedies.for_a_fall
        return Finding("problem", f"The {noun} fell.", f"{path}. {advice}{_best_policy(run)}")
    if lately.is_rise:
        detail = f"It averaged {format_number(overall.before)} early on, and {late_rise}"
        if overall.is_rise:
            return Finding("good", f"The {noun} was still rising at the end.", detail)
        return Finding("note", f"The {noun} rose lately, but not clearly above its start.", detail)
    if overall.is_rise:
        return Finding("good", f"The {noun} rose.", f"{path}. {_after_the_rise(run, trend)}")
    looks_higher = overall.after > overall.before and format_number(overall.after) != format_number(overall.before)
    title = f"The {noun} did not {'clearly ' if looks_higher else ''}improve."
    if np.ptp(returns := run.values("mean_return")) == 0:
        return Finding("problem", title, f"It was {format_number(returns[0])} throughout. {remedies.for_no_rise}")
    detail = f"{path}{_why_unclear(overall)}. {remedies.for_no_rise}"
    # A policy that began well has no need to improve.
    return Finding("note" if run.setting("init") else "problem", title, detail)


def no_episode_ended(run: Run) -> Finding:
    envs = max(1, int(run.number("envs") or 1))
    steps_each, limit = run.steps // envs, _episode_limit(run)
    who = f"Each of the {envs:,} copies of the environment" if envs > 1 else "The environment"
    detail = f"{who} has taken {format_count(steps_each, 'step')}"
    detail += f", and an episode can last {limit:,.0f}." if limit else ", and its episodes are longer than that."
    if run.is_finished:
        detail += " A larger --steps would reach further."
    if not limit and steps_each >= _STEPS_THAT_SUGGEST_NO_END:
        detail += " Only if the simulator never ends an episode does it need --max-episode-steps."
    return Finding("problem" if run.is_finished else "note", "No episode ended.", detail)


def how_to_go_on(run: Run) -> str:
    if run.has_reached_its_target:
        return "It stopped on reaching --stop-at-return."
    if run.is_finished or run.number("steps") is None:
        return "`offbeat resume` with a larger --steps may do better."
    return "The run is unfinished; if it has stopped, `offbeat resume` goes on with it."


def from_to(change: Change) -> str:
    return f"from {format_number(change.before)} to {format_number(change.after)}"


def _why_unclear(change: Change) -> str:
    if abs(change.after - change.before) <= change.noise and change.noise > 0:
        return f", and noise alone could move it by {format_number(change.noise)}"
    return f", a change of at most {SMALLEST_CHANGE:.1%}"


def _after_the_rise(run: Run, trend: Trend) -> str:
    """A flat end is never called a limit: the data show only that no further rise stands out."""
    if trend.from_peak.is_fall:
        peak = trend.from_peak
        return f"It was higher, {format_number(peak.before)}, around step {peak.steps_before:,.0f}.{_best_policy(run)}"
    if trend.lately.is_fall:
        return f"Over about the last third it slipped {from_to(trend.lately)}."
    if run.has_reached_its_target or (not run.is_finished and run.number("steps") is not None):
        return how_to_go_on(run)
    flat = "No further rise stands out in the last third"
    if run.setting("anneal"):
        return f"{flat}, but the learning rate was annealed, which flattens any curve: a longer run may do better."
    return f"{flat}."


def _best_policy(run: Run) -> str:
    if run.folder.best.exists():
        return f" {run.folder.best.name} is the policy that scored best in evaluation."
    # A tuning run evaluates unless it has no prompts to do so with.
    can_be_asked_for = not run.setting("eval_every") and run.record["kind"] != "tune"
    return " --eval-every would keep the best policy beside the last." if can_be_asked_for else ""


def _episode_limit(run: Run) -> float | None:
    """From the settings, or from Gymnasium's registry as it stands: a report imports nothing that a run names."""
    registration = gym.registry.get(run.record["env_name"].rpartition(":")[2])
    return run.number("max_episode_steps") or (registration.max_episode_steps if registration else None)
