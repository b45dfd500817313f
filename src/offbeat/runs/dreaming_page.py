"""What the report says about Dreamer runs: its losses, and imagined trajectories beside real ones."""

from collections.abc import Iterator

import numpy as np
from markupsafe import Markup

from offbeat import storage
from offbeat.pages.charts import Line, line_chart
from offbeat.pages.markup import Finding, grid, readable, section, tag
from offbeat.pages.pictures import picture
from offbeat.runs.findings import return_findings
from offbeat.runs.groups import Group, Run

CHARTS = {
    "explorer_return": (
        "Explorer's return",
        "The task's reward in the episodes that it collects, which it never sees.",
    ),
    "intrinsic_reward": ("Intrinsic reward", "The ensemble's disagreement, over imagined steps."),
    "imagined_return": ("Imagined return", "Discounted, from replayed states."),
    "reconstruction_loss": ("Reconstruction loss", "Summed over an observation."),
    "latent_kl": ("Latent KL", "What an observation adds to the prediction, in nats."),
    "reward_loss": ("Reward loss", "Two-hot cross-entropy."),
    "continue_loss": ("Continue loss", "Cross-entropy of going on."),
    "ensemble_loss": ("Ensemble loss", "Cross-entropy to the next latent."),
    "actor_loss": ("Actor loss", "In imagination."),
    "critic_loss": ("Critic loss", "In imagination."),
}
_MOST_FRAMES = 16


def findings_of(run: Run) -> Iterator[Finding]:
    if "reconstruction_loss" not in run.curves:
        yield Finding("note", "No update yet.", "The run has only filled its replay so far.")
        return
    if len(run.values("mean_return")) >= 10:
        yield from return_findings(run, "--learning-rate", "--explore bonus")
    if (bonus := run.values("intrinsic_reward")).size:
        is_spent = bonus[-1] < 0.5 * bonus.max()
        title = "The ensemble has come to agree." if is_spent else "The ensemble still disagrees."
        meaning = "Little within reach is new to it." if is_spent else "More steps may find more."
        yield Finding(
            "note",
            title,
            f"Its disagreement is {readable(bonus[-1])}, and was {readable(bonus.max())} at most. {meaning}",
        )


def sections(groups: list[Group]) -> Iterator[Markup]:
    for group in groups:
        run = group.runs[0]
        if not run.folder.foresight.exists():
            continue
        tensors, header = storage.load_tensors(run.folder.foresight)
        steps = np.arange(len(tensors["real"]))
        charts = (
            line_chart(name, "", [Line("Real", steps, real), Line("Imagined", steps, imagined)], "actions", keyed=True)
            for name, real, imagined in zip(header["names"], tensors["real"].T, tensors["imagined"].T, strict=True)
        )
        caption = f"The world model sees the first {header['seen']} observations, and after them only the actions."
        frames = [_frames(tensors["real_frames"], tensors["imagined_frames"])] if "real_frames" in tensors else []
        whose = f", for {run.folder.path}" if len(groups) > 1 or len(group.runs) > 1 else ""
        yield section(f"Imagined against real{whose}", tag("p", caption, class_="quiet"), *frames, grid(charts))


def _frames(real: np.ndarray, imagined: np.ndarray) -> Markup:
    both = np.stack([real, imagined])[:, :_MOST_FRAMES]
    both = both[..., :3] if both.shape[-1] % 3 == 0 else both[..., [-1] * 3]
    spaced = np.pad(both, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=127)
    caption = tag("figcaption", tag("strong", "Frames"), tag("span", "Real above, and imagined below."))
    return tag(
        "figure", caption, picture(np.vstack([np.hstack(list(row)) for row in spaced]), "Real and imagined frames")
    )
