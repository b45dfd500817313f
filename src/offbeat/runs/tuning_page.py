"""What the report says about runs that tune a language model."""

from collections.abc import Iterator

import numpy as np

from offbeat.pages.markup import Finding, readable
from offbeat.runs.findings import return_findings
from offbeat.runs.groups import Run

CHARTS = {
    "eval_return": ("Held-out reward", "With the likeliest token at each step."),
    "mean_length": ("Completion length", "In tokens."),
    "entropy": ("Entropy", "Of a token, in nats."),
    "reference_kl": ("KL to the starting model", "For a token."),
    "equal_reward_share": ("Groups with equal rewards", "Their share. They give no gradient."),
    "cut_off_share": ("Completions cut off", "The share that reached max-new-tokens."),
}
_FEWEST_BATCHES = 10
_SEVERE_K3 = 0.1


def findings_of(run: Run) -> Iterator[Finding]:
    rewards, k3 = run.values("mean_return"), run.values("mismatch_k3")
    if len(rewards) < _FEWEST_BATCHES:
        yield Finding("note", "Too short to judge.", f"The run has {len(rewards)} batches so far.")
        return
    yield from return_findings(run, "--learning-rate", "a larger --group-size")
    if (equal := run.values("equal_reward_share")).min() > 0.8:
        detail = "Try a larger --group-size or --temperature, a reward with partial credit, or a clone as --init."
        yield Finding("problem", "Few groups teach anything.", f"{equal.mean():.0%} had equal rewards. {detail}")
    if (cut := run.values("cut_off_share")[-_FEWEST_BATCHES:].mean()) > 0.5:
        detail = f"{cut:.0%} of the latest reached --max-new-tokens, so the reward saw only how they began."
        yield Finding("note", "Most completions are cut off.", detail)
    if (usual := float(np.median(k3))) > _SEVERE_K3:
        detail = f"k3 is usually {readable(usual)}, which leaves bias under any correction. Use a finer --sampler."
        yield Finding("problem", "The sampler is far from the trainer.", detail)
