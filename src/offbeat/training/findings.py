"""The parts of a report that all of `train`'s algorithms share: a warm start's outcome, and a slow simulator."""

import contextlib
from collections.abc import Callable, Iterator

from offbeat import storage
from offbeat.errors import InputError
from offbeat.pages.markup import Finding, format_count, format_number, format_percent
from offbeat.reporting.final_evaluation import cost_details, cost_finding
from offbeat.reporting.groups import Group, Run
from offbeat.reporting.method_report import describe_mean_return
from offbeat.runs.folder import RunFolder
from offbeat.runs.result import Result
from offbeat.training.fallback import COMPARISON_KEY, StartComparison

# Two or three episodes that happen to agree have no spread, and so an interval of no width.
_MIN_COMPARISON_EPISODES = 5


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


def fallback_caveats(group: Group) -> Iterator[str]:
    """A warning if any of the group's runs saved its starting policy."""
    comparisons = (_read_comparison(run.folder) for run in group.runs if run.setting("init"))
    if any(comparison is not None and comparison.keeps_start for comparison in comparisons):
        yield f"For [{group.label}] that is the return in training, not that of the starting policy that was saved."


def describe_with_comparison(result: Result) -> str:
    """The mean return, any cost, and any comparison with the starting policy."""
    text = describe_mean_return(result)
    if result.details.get("cost_limit_met"):
        text += f"\n  {cost_finding(result.details).detail}"
    if record := result.details.get(COMPARISON_KEY):
        finding = describe_comparison(StartComparison(**record))
        text += f"\n  {finding.title} {finding.detail}"
    return text


def comparison_finding(run: Run, advise: Callable[[bool], str]) -> Finding:
    """A warm start's comparison with advice, or a note that its latest policy has not been compared.

    `advise` is told whether the trained policy is the worse, unless it is clearly the better.
    """
    comparison = _read_comparison(run.folder)
    if comparison is not None and comparison.steps >= run.steps:
        finding = describe_comparison(comparison)
        advice = advise(comparison.keeps_start) if finding.level != "good" else ""
        return Finding(finding.level, finding.title, f"{finding.detail} {advice}".strip())

    detail = "The training return cannot tell which is better, since the actions get added noise that then decays."
    if comparison is not None and comparison.keeps_start:
        detail += f" The starting policy is still the one saved, as it was the better at step {comparison.steps:,}."
    advice = "`offbeat eval` scores either." if run.is_finished else "They are compared when the run ends."
    return Finding("note", "Not compared with the starting policy.", f"{detail} {advice}")


def check_cost(run: Run) -> Iterator[Finding]:
    """Whether a finished run met its cost limit, if it has one."""
    if (limit := run.number("cost_limit")) is not None and (run.evaluation or run.is_finished):
        details = run.evaluation.cost_details(limit) if run.evaluation else cost_details(limit, run.last("mean_cost"))
        yield cost_finding(details)


def check_simulator_speed(run: Run) -> Finding | None:
    """A note if a run without workers spent most of its time in the simulator."""
    collect_seconds, update_seconds = run.values("collect_seconds").sum(), run.values("update_seconds").sum()
    if collect_seconds <= max(30.0, 2 * update_seconds) or run.setting("workers") != 0:
        return None
    share = collect_seconds / max(collect_seconds + update_seconds, run.last("seconds") or 0)
    detail = f"Collecting took {format_percent(share)} of the time, in one process."
    if not run.config["env_name"].startswith("envpool:") and run.setting("envs") != 1:
        detail += " Unless it is a vector environment, --workers runs its copies in parallel."
    return Finding("note", "The simulator is the bottleneck.", detail)
