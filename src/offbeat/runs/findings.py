"""What the metrics say, in plain words. Each check is silent where a run lacks its metrics."""

from collections.abc import Iterator, Sequence

import numpy as np

from offbeat.intervals import difference_margin95
from offbeat.pages.markup import Finding, readable
from offbeat.runs.groups import Group, Run, thinned

_FEWEST_UPDATES = 10
_STRETCHES = 20


def findings_of(run: Run) -> list[Finding]:
    updates = len(run.values("steps"))
    if updates and "mean_return" not in run.curves:
        detail = "There is no return to show. If the simulator runs for ever, bound it with --max-episode-steps."
        return [Finding("problem", "No episode ended.", detail)]
    if updates < _FEWEST_UPDATES:
        return [Finding("note", "Too short to judge.", f"The run has {updates} updates so far.")]
    return [
        *return_findings(run, "--learning-rate or --target-kl", "a larger --entropy-coef"),
        *_exploration(run),
        *_critic(run),
        *_step_size(run),
        *_time(run),
    ]


def comparison(groups: Sequence[Group]) -> list[Finding]:
    """Whether the best settings for each environment really beat the runner-up."""
    findings = []
    for env in dict.fromkeys(group.runs[0].record["env_name"] for group in groups):
        rivals = [g for g in groups if g.runs[0].record["env_name"] == env and g.finals("mean_return")]
        if len(rivals) > 1:
            rivals.sort(key=lambda group: -np.mean(group.finals("mean_return")))
            findings.append(_duel(*rivals[:2]))
    return findings


def _duel(first: Group, second: Group) -> Finding:
    ahead, behind = first.finals("mean_return"), second.finals("mean_return")
    gap, margin = np.mean(ahead) - np.mean(behind), difference_margin95(ahead, behind)
    lead = f"[{first.label}] leads [{second.label}] by {readable(float(gap))}"
    if np.isnan(margin):
        return Finding("note", "Too few seeds to compare.", f"{lead}, which may be luck. Run each with --seeds 0,1,2.")
    if gap > margin:
        return Finding("good", "One setting is clearly ahead.", f"{lead} ± {readable(margin)} (95% interval).")
    return Finding("note", "No clear winner.", f"{lead} ± {readable(margin)}, which seeds alone could explain.")


def _stretches(run: Run, metric: str) -> np.ndarray:
    return thinned(run.curves[metric], _STRETCHES)[1] if metric in run.curves else np.empty(0)


def _trend(run: Run) -> tuple[float, float, float, float]:
    """The first, best and last stretch of the return, and how far it wanders with nothing learned."""
    stretches = _stretches(run, "mean_return")
    jitter = 4 * float(np.median(np.abs(np.diff(stretches, 2)))) if len(stretches) > 2 else 0.0
    rounding = 1e-9 * float(np.abs(stretches).max())
    return float(stretches[0]), float(stretches.max()), float(stretches[-1]), max(jitter, rounding)


def _has_improved(run: Run) -> bool:
    """A slow rise in a noisy return shows only over several stretches, whose means wander half as far."""
    (first, _, last, jitter), stretches = _trend(run), _stretches(run, "mean_return")
    return last - first > jitter or bool(stretches[-5:].mean() - stretches[:4].mean() > jitter / 2)


def return_findings(run: Run, to_lower: str, to_explore: str) -> Iterator[Finding]:
    """The two texts name the method's own remedies."""
    first, best, last, jitter = _trend(run)
    stretches = _stretches(run, "mean_return")
    path = f"It went from {readable(first)} to {readable(last)}."
    if best - last > max(jitter, 0.4 * (best - stretches.min())):
        yield Finding(
            "problem",
            "The policy collapsed.",
            f"The return reached {readable(best)} and then fell to {readable(last)}. Lower {to_lower}; "
            "--eval-every keeps the best policy beside the last.",
        )
    elif not _has_improved(run):
        advice = f"Check that random play ever meets a reward, then try more --steps or {to_explore}."
        yield Finding("problem", "The return did not improve.", f"{path} {advice}")
    elif last - stretches[len(stretches) * 7 // 10] > max(jitter, 0.1 * (last - first)):
        advice = "`offbeat resume` with a larger --steps should do better."
        yield Finding("good", "The return was still rising at the end.", f"{path} {advice}")
    else:
        yield Finding("good", "The return rose and levelled off.", path)


def _exploration(run: Run) -> Iterator[Finding]:
    # Certainty is only a fault in a policy that has nothing to show for it.
    if _has_improved(run):
        return
    entropy, largest, std = run.last("entropy"), run.record.get("largest_entropy"), run.last("action_std")
    if entropy is not None and largest and entropy < 0.02 * largest:
        evidence = f"Its entropy is {readable(entropy)} of a possible {readable(largest)}."
    elif std is not None and std < 0.02:
        evidence = f"Its actions' standard deviation is {readable(std)}."
    else:
        return
    advice = "Raise --entropy-coef or lower --learning-rate."
    yield Finding("problem", "The policy collapsed to one action and stopped exploring.", f"{evidence} {advice}")


def _critic(run: Run) -> Iterator[Finding]:
    # Its best stretch, because once a task is solved the returns are constant and leave nothing to explain.
    explained = _stretches(run, "explained_variance")
    if explained.size and explained.max() < 0.1:
        yield Finding(
            "problem",
            "The critic explains nothing.",
            f"Its explained variance never passed {explained.max():.2f}, so advantages are little better than "
            "noise. The observation may lack what decides the reward, or the reward may be mostly chance.",
        )


def _step_size(run: Run) -> Iterator[Finding]:
    epochs, kl = run.values("epochs"), run.values("kl")
    if epochs.size and np.median(epochs) < min(2, run.record["settings"].get("epochs", 0) / 2):
        detail = f"The KL limit ended the typical update after {np.median(epochs):.1f} epochs. Lower --learning-rate."
        yield Finding("problem", "The steps are too large.", detail)
    elif kl.size and _stretches(run, "kl").max() < 1e-5:
        yield Finding("problem", "The policy barely moves.", "No update changed it much. Raise --learning-rate.")


def _time(run: Run) -> Iterator[Finding]:
    collecting, learning = run.values("collect_seconds").sum(), run.values("update_seconds").sum()
    if collecting > max(30.0, 2 * learning) and run.record["settings"].get("workers") == 0:
        detail = f"It took {collecting / (collecting + learning):.0%} of the time, in one process. Try --workers."
        yield Finding("note", "The simulator is the bottleneck.", detail)
