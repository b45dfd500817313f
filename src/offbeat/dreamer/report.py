"""What the report says about Dreamer runs: its losses, and imagined trajectories beside real ones."""

from collections.abc import Iterator

import numpy as np
from markupsafe import Markup

from offbeat import storage
from offbeat.pages.charts import Line, line_chart
from offbeat.pages.markup import Finding, format_count, format_number, grid, section, tag
from offbeat.pages.pictures import image_tag
from offbeat.reporting.groups import Run
from offbeat.reporting.method_report import TRAINING_RETURN, ChartText, MethodReport, describe_mean_return
from offbeat.reporting.return_findings import Remedies, no_episode_ended, return_finding, return_trend
from offbeat.reporting.trend import trend_of
from offbeat.runs.result import Result

_CHARTS = {
    "explorer_return": ChartText(
        "Explorer's return",
        "The task's reward in the episodes that it collects, which it never sees.",
    ),
    "intrinsic_reward": ChartText("Intrinsic reward", "The ensemble's disagreement, over imagined steps."),
    "imagined_return": ChartText("Imagined return", "Discounted, from replayed states."),
    "reconstruction_loss": ChartText("Reconstruction loss", "Summed over an observation."),
    "latent_kl": ChartText("Latent KL", "What an observation adds to the prediction, in nats."),
    "reward_loss": ChartText("Reward loss", "Two-hot cross-entropy."),
    "continue_loss": ChartText("Continue loss", "Cross-entropy of going on."),
    "ensemble_loss": ChartText("Ensemble loss", "Cross-entropy to the next latent."),
    "actor_loss": ChartText("Actor loss", "In imagination."),
    "critic_loss": ChartText("Critic loss", "In imagination."),
}
_MOST_FRAMES = 16


def findings_of(run: Run) -> Iterator[Finding]:
    if "reconstruction_loss" not in run.curves:
        yield Finding("note", "No update yet.", "The run has only collected steps so far.")
        return
    yield _task_finding(run)
    if "intrinsic_reward" in run.curves and (trend := trend_of(run.curves["intrinsic_reward"], None)):
        peak, last = trend.from_peak.before, trend.from_peak.after
        if trend.from_peak.is_fall and last < 0.5 * peak:
            detail = (
                f"It went from {format_number(peak)} at its peak to {format_number(last)}: less of what it reaches "
                "is new."
            )
            yield Finding("note", "The ensemble's disagreement has fallen.", detail)
        else:
            detail = (
                f"It ended at {format_number(last)}, and was {format_number(peak)} at its peak. More steps may find "
                "more."
            )
            yield Finding("note", "The ensemble still disagrees.", detail)


def _task_finding(run: Run) -> Finding:
    if run.setting("relabel"):
        detail = "The run learned from the rewards of --relabel, but every return here is by the environment's own."
        return Finding("note", "The return does not measure this task.", detail)
    is_pure = run.setting("explore") == "pure"
    if "mean_return" not in run.curves and (is_pure or not run.steps):
        detail = "It has played no episode so far. `offbeat eval` scores it."
        return Finding("note", "The task policy has no return.", detail)
    if "mean_return" not in run.curves:
        return no_episode_ended(run)
    exploring = " or --explore bonus" if run.setting("explore") in (None, "none") else ""
    remedies = Remedies(
        "Lower --learning-rate." if run.setting("anneal") else "Lower --learning-rate, or add --anneal.",
        f"Check that the reward depends on the actions, then try more --steps{exploring}.",
    )
    # With an explorer, and until a collected episode ends, the return is that of separate evaluations.
    is_rolling = not is_pure and run.last("episodes") != 0
    return return_finding(run, return_trend(run, is_rolling=is_rolling), remedies)


def _sections(run: Run, title_suffix: str) -> Iterator[Markup]:
    if not run.folder.foresight.exists():
        return
    tensors, header = storage.load_tensors(run.folder.foresight)
    steps = np.arange(len(tensors["real"]))
    charts = (
        line_chart(name, "", [Line("Real", steps, real), Line("Imagined", steps, imagined)], "actions", keyed=True)
        for name, real, imagined in zip(header["names"], tensors["real"].T, tensors["imagined"].T, strict=True)
    )
    caption = f"The world model sees the first {header['seen']} observations, and after them only the actions."
    frames = [_frames(tensors["real_frames"], tensors["imagined_frames"])] if "real_frames" in tensors else []
    yield section(f"Imagined against real{title_suffix}", tag("p", caption, class_="quiet"), *frames, grid(charts))


def _frames(real: np.ndarray, imagined: np.ndarray) -> Markup:
    both = np.stack([real, imagined])[:, :_MOST_FRAMES]
    both = both[..., :3] if both.shape[-1] % 3 == 0 else both[..., [-1] * 3]
    spaced = np.pad(both, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=127)
    caption = tag("figcaption", tag("strong", "Frames"), tag("span", "Real above, and imagined below."))
    return tag(
        "figure", caption, image_tag(np.vstack([np.hstack(list(row)) for row in spaced]), "Real and imagined frames")
    )


def _return_chart(run: Run) -> ChartText:
    if run.setting("explore") == "pure":
        return ChartText("Return", "Of the task policy, in evaluation, since an explorer collects.")
    return TRAINING_RETURN


def _describe_result(result: Result) -> str:
    if not result.steps:
        return f"{format_count(result.details['updates'], 'update')} on the replay buffer"
    return "no episode of the task policy ended" if result.mean_return is None else describe_mean_return(result)


REPORT = MethodReport(
    title="Dreamer",
    findings=findings_of,
    return_chart=_return_chart,
    charts=_CHARTS,
    sections=_sections,
    describe_result=_describe_result,
)
