"""What the report says about Dreamer runs: its losses, and imagined trajectories beside real ones."""

from collections.abc import Iterator

import numpy as np
from markupsafe import Markup

from offbeat import storage
from offbeat.pages.charts import Line, line_chart
from offbeat.pages.markup import Finding, format_count, format_number, grid, image_tag, section, tag
from offbeat.reporting.groups import Run
from offbeat.reporting.method_report import TRAINING_RETURN, ChartText, MethodReport, describe_mean_return
from offbeat.reporting.return_findings import Remedies, no_episodes_finding, return_finding, return_trend
from offbeat.reporting.trend import estimate_trend
from offbeat.runs.result import Result

_CHARTS = {
    "explorer_return": ChartText(
        "Explorer's return",
        "The task's return in the episodes that the explorer collects.",
    ),
    "intrinsic_reward": ChartText("Intrinsic reward", "The ensemble's disagreement, over imagined steps."),
    "imagined_return": ChartText("Imagined return", "The lambda-return of rollouts from replayed states."),
    "reconstruction_loss": ChartText("Reconstruction loss", "Summed over an observation."),
    "latent_kl": ChartText("Latent KL", "From the posterior to the prior, in nats."),
    "reward_loss": ChartText("Reward loss", "Two-hot cross-entropy."),
    "continue_loss": ChartText("Continue loss", "Cross-entropy of whether the episode continues."),
    "ensemble_loss": ChartText("Ensemble loss", "Cross-entropy to the next latent."),
    "bonus_loss": ChartText("Bonus loss", "Cross-entropy to the ensemble's disagreement."),
    "actor_loss": ChartText("Actor loss", "On imagined rollouts."),
    "critic_loss": ChartText("Critic loss", "On imagined rollouts."),
}
_MAX_FRAMES = 16


def _findings(run: Run) -> Iterator[Finding]:
    if "reconstruction_loss" not in run.curves:
        yield Finding("note", "No update yet.", "The run has only collected steps so far.")
        return
    yield _task_finding(run)
    if "intrinsic_reward" in run.curves and (finding := _exploration_finding(run)):
        yield finding


def _exploration_finding(run: Run) -> Finding | None:
    """Whether the ensemble's disagreement has fallen from its peak, if there is enough of its curve to say."""
    trend = estimate_trend(run.curves["intrinsic_reward"], None)
    if not trend:
        return None
    peak, last = format_number(trend.from_peak.before), format_number(trend.from_peak.after)
    if trend.from_peak.is_fall and trend.from_peak.after < 0.5 * trend.from_peak.before:
        detail = f"It went from {peak} at its peak to {last}: less of what it reaches is new."
        return Finding("note", "The ensemble's disagreement has fallen.", detail)
    detail = f"It ended at {last}, and was {peak} at its peak. More steps may find more."
    return Finding("note", "The ensemble still disagrees.", detail)


def _task_finding(run: Run) -> Finding:
    """How the task policy's return has developed, or why there is none."""
    if run.setting("relabel"):
        detail = (
            "The run learned from the rewards of --relabel, but every return here is from the environment's rewards."
        )
        return Finding("note", "The return does not measure this task.", detail)

    is_pure = run.setting("explore") == "pure"
    if "mean_return" not in run.curves and (is_pure or not run.steps):
        detail = "It has played no episode so far. `offbeat eval` scores it."
        return Finding("note", "The task policy has no return.", detail)
    if "mean_return" not in run.curves:
        return no_episodes_finding(run)

    exploration_hint = " or --explore bonus" if run.setting("explore") in (None, "none") else ""
    remedies = Remedies(
        "Lower --learning-rate." if run.setting("anneal") else "Lower --learning-rate, or add --anneal.",
        f"Check that the reward depends on the actions, then try more --steps{exploration_hint}.",
    )
    # With an explorer, and until a collected episode ends, the return is that of separate evaluations.
    is_rolling = not is_pure and run.last("episodes") != 0
    return return_finding(run, return_trend(run, is_rolling=is_rolling), remedies)


def _sections(run: Run, title_suffix: str) -> Iterator[Markup]:
    """The open-loop prediction, if the run has saved one."""
    if not run.folder.open_loop.exists():
        return
    tensors, header = storage.load_tensors(run.folder.open_loop)
    steps = np.arange(len(tensors["real"]))
    charts = (
        line_chart(name, "", [Line("Real", steps, real), Line("Imagined", steps, imagined)], "actions", legend=True)
        for name, real, imagined in zip(header["names"], tensors["real"].T, tensors["imagined"].T, strict=True)
    )
    caption = f"The world model sees the first {header['seen']} observations, and after them only the actions."
    frames = [_frames_figure(tensors["real_frames"], tensors["imagined_frames"])] if "real_frames" in tensors else []
    yield section(f"Imagined against real{title_suffix}", tag("p", caption, class_="quiet"), *frames, grid(charts))


def _frames_figure(real: np.ndarray, imagined: np.ndarray) -> Markup:
    """One picture of (T, height, width, channels) real frames above the imagined ones."""
    frames = np.stack([real, imagined])[:, :_MAX_FRAMES]
    is_colour = frames.shape[-1] % 3 == 0
    rgb = frames[..., :3] if is_colour else frames[..., [-1, -1, -1]]
    bordered = np.pad(rgb, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=127)
    picture = np.vstack([np.hstack(list(row)) for row in bordered])

    caption = tag("figcaption", tag("strong", "Frames"), tag("span", "Real above, and imagined below."))
    return tag("figure", caption, image_tag(picture, "Real and imagined frames"))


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
    findings=_findings,
    return_chart=_return_chart,
    charts=_CHARTS,
    sections=_sections,
    describe_result=_describe_result,
)
