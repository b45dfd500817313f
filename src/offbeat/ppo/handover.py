"""Starting PPO from a policy without wrecking it.

A fresh critic's advantages are noise, so the critic first learns alone. The actor's rate then ramps up while
a KL penalty, and optionally the demonstrations, hold it to where it began. Both fade to nothing.
Single updates can still tip a fragile policy over, so the one that is saved is a running mean of the actor.
"""

from dataclasses import dataclass, replace

import numpy as np

from offbeat import storage
from offbeat.data.demos.episodes import TRAIN
from offbeat.data.demos.reading import Demos
from offbeat.policies import heads
from offbeat.policies.actions import ActionMap
from offbeat.policies.normaliser import features
from offbeat.policies.policy import Policy, mlp_outputs
from offbeat.policies.spec import LOG_STD, PolicySpec, with_logits_scaled
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.contract import Batch, Demonstrations, Reference
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

# They go into the checkpoint, so that resuming needs no other file.
MOST_DEMONSTRATIONS = 50_000
DEMONSTRATIONS_A_ROW = 0.25


@dataclass(frozen=True)
class Anchor:
    """What a run that began from a policy is held to."""

    actor: Tensors
    mean_actor: Tensors
    demos: Tensors
    """`features` and raw `actions`, or nothing."""
    steps: int = 0
    is_softened: bool = False

    def tensors(self) -> Tensors:
        counters = {"steps": np.array(self.steps), "is_softened": np.array(self.is_softened)}
        parts = {"held.": self.actor, "mean.": self.mean_actor, "demos.": self.demos}
        return counters | {prefix + name: values for prefix, part in parts.items() for name, values in part.items()}

    @staticmethod
    def from_tensors(saved: Tensors) -> "Anchor":
        actor, mean_actor, demos = (storage.under(prefix, saved) for prefix in ("held.", "mean.", "demos."))
        return Anchor(actor, mean_actor, demos, int(saved["steps"]), bool(saved["is_softened"]))


def anchor_at(start: Policy, demos: Demos | None, config: PPOConfig) -> Anchor:
    """The starting actor, with at least `min_noise` on each Gaussian."""
    actor = {name: values for name, values in start.weights.items() if name.startswith("actor.")}
    if config.min_noise:
        actor[LOG_STD] = np.maximum(actor[LOG_STD], np.float32(np.log(config.min_noise)))
    if demos is None:
        return Anchor(actor, actor, {})
    rows, layout = demos.rows(TRAIN), start.spec.obs
    chances = demos.weights[rows].astype(np.float64)
    rng = generator(config.seed, Stream.DEMONSTRATIONS)
    rows = rng.choice(rows, min(MOST_DEMONSTRATIONS, 4 * len(rows)), p=chances / chances.sum())
    inputs = features(layout, start.normaliser, *layout.flatten([leaf[rows] for leaf in demos.obs]))
    actions = ActionMap(start.spec.action).to_raw([leaf[rows] for leaf in demos.actions])
    return Anchor(actor, actor, {"features": inputs, "actions": actions})


def schedule(config: PPOConfig, steps: int, rows: int) -> tuple[float, float]:
    """For an update of `rows` more steps: the factor on the actor's rate, and that on the two holds."""
    assert config.warmup_steps is not None and config.hold_steps is not None
    since = steps - config.warmup_steps
    if since < 0:
        return 0.0, 1.0
    return min(1.0, (since + rows) / max(1, config.warmup_steps)), max(0.0, 1 - since / max(1, config.hold_steps))


def held(batch: Batch, anchor: Anchor, spec: PolicySpec, config: PPOConfig, hold: float, weights: Tensors) -> Batch:
    """The batch with its reference distribution and its share of demonstrations. `weights` are the live ones."""
    if hold * config.kl_coef:
        outputs = mlp_outputs(spec, anchor.actor, "actor", batch.features)
        batch = replace(batch, reference=Reference(outputs, anchor.actor[LOG_STD], hold * config.kl_coef))
    if hold * config.demo_coef and anchor.demos:
        rng, gaussians = generator(config.seed, Stream.DEMONSTRATIONS, 1 + anchor.steps), spec.action.n_continuous
        rows = rng.integers(len(anchor.demos["actions"]), size=1 + int(DEMONSTRATIONS_A_ROW * len(batch.features)))
        actions = anchor.demos["actions"][rows]
        # With the policy's own noise added, they pull on its mean without shrinking its exploration.
        actions[:, :gaussians] += np.exp(weights[LOG_STD]) * rng.standard_normal((len(rows), gaussians), np.float32)
        pull = np.full(len(rows), hold * config.demo_coef, np.float32)
        batch = replace(batch, demonstrations=Demonstrations(anchor.demos["features"][rows], actions, pull))
    return batch


def softening(spec: PolicySpec, weights: Tensors, inputs: np.ndarray, min_noise: float) -> float:
    """The factor on the logits that gives the choices `min_noise` of their largest entropy, or 1 if they have it.

    A clone of a teacher that never wavers is too sure to explore. Scaling leaves its likeliest action as it is.
    """
    layout, factor = spec.action, 1.0
    outputs = mlp_outputs(spec, weights, "actor", inputs)
    while len(layout.choice_sizes) and factor > 1e-3:
        logp = heads.log_softmax(layout, factor * outputs)[:, layout.n_continuous :]
        if -(np.exp(logp) * logp).sum(axis=1).mean() >= min(min_noise, 0.99) * heads.largest_entropy(layout):
            break
        factor *= 0.9
    return factor


def softened(anchor: Anchor, spec: PolicySpec, factor: float) -> Anchor:
    actor, mean_actor = (with_logits_scaled(spec, own, factor) for own in (anchor.actor, anchor.mean_actor))
    return replace(anchor, actor=actor, mean_actor=mean_actor, is_softened=True)


def advanced(anchor: Anchor, weights: Tensors, rows: int, config: PPOConfig) -> Anchor:
    """After an update on `rows` steps that led to `weights`."""
    share = 1 / (config.averaged_updates or 1)
    mean_actor = {
        name: weights[name] + (1 - share) * (mean - weights[name]) for name, mean in anchor.mean_actor.items()
    }
    return replace(anchor, mean_actor=mean_actor, steps=anchor.steps + rows)
