"""Starting PPO from a policy without wrecking it.

A fresh critic's advantages are noise, so the critic first learns alone. The actor's rate then ramps up while
a KL penalty, and optionally the demonstrations, hold it to where it began. Both fade to nothing.
Single updates can still tip a fragile policy over, so the one that is saved is a running mean of the actor.
"""

from dataclasses import dataclass, replace

import numpy as np

from offbeat import storage
from offbeat.data.demos.episodes import TRAIN
from offbeat.data.demos.frame_stack import FrameStackView
from offbeat.data.demos.reading import OfflineDataset
from offbeat.policies import heads
from offbeat.policies.actions import ActionMap
from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.policy import Policy, make_embedder, mlp_outputs, network_inputs
from offbeat.policies.spec import LOG_STD, PolicySpec, with_logits_scaled
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.engine import Batch, Demonstrations, Reference
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

# They go into the checkpoint, so that resuming needs no other file.
MOST_DEMONSTRATIONS, MOST_BYTES_OF_IMAGES = 50_000, 2**26
DEMONSTRATIONS_A_ROW = 0.25


@dataclass(frozen=True)
class ReferencePolicy:
    """What a run that began from a policy is held to."""

    actor: Tensors
    mean_actor: Tensors
    demos: Tensors
    """Their `NetworkInputs`, raw `actions` and any `masks`, or nothing."""
    steps: int = 0
    is_softened: bool = False

    def tensors(self) -> Tensors:
        counters = {"steps": np.array(self.steps), "is_softened": np.array(self.is_softened)}
        parts = {"held.": self.actor, "mean.": self.mean_actor, "demos.": self.demos}
        return counters | {prefix + name: values for prefix, part in parts.items() for name, values in part.items()}

    @staticmethod
    def from_tensors(saved: Tensors) -> "ReferencePolicy":
        actor, mean_actor, demos = (storage.without_prefix(prefix, saved) for prefix in ("held.", "mean.", "demos."))
        return ReferencePolicy(actor, mean_actor, demos, int(saved["steps"]), bool(saved["is_softened"]))


def anchor_at(start: Policy, demos: OfflineDataset | None, config: PPOConfig) -> ReferencePolicy:
    """The starting actor, with at least `min_noise` on each Gaussian."""
    actor = {name: values for name, values in start.weights.items() if name.startswith("actor.")}
    if config.min_noise:
        actor[LOG_STD] = np.maximum(actor[LOG_STD], np.float32(np.log(config.min_noise)))
    return ReferencePolicy(actor, actor, {} if demos is None else _drawn(demos, start, config))


def _drawn(demos: OfflineDataset, start: Policy, config: PPOConfig) -> Tensors:
    """Training rows, drawn by their weights. With memory they are pieces, begun in the starting policy's states."""
    spec, rng = start.spec, generator(config.seed, Stream.DEMONSTRATIONS)
    stacked_view, rows = FrameStackView(demos, spec.preprocessor), demos.rows(TRAIN)
    row_bytes = sum(image.nbytes for image in stacked_view.images(rows[:1]))
    count = min(MOST_DEMONSTRATIONS, 4 * len(rows), MOST_BYTES_OF_IMAGES // max(1, row_bytes))

    def inputs_at(rows: np.ndarray) -> NetworkInputs:
        return network_inputs(spec, start.normaliser, stacked_view.seen(rows))

    if spec.memory:
        chunks = stacked_view.chunks(config.sequence_length)
        memory = np.zeros((len(chunks.lengths), spec.memory), np.float32)
        chunks.unroll(start.embed, inputs_at, memory)
        totals = np.add.reduceat((demos.weights * (demos.split == TRAIN))[chunks.order], chunks.starts, dtype=float)
        chances = totals / chunks.lengths
        chosen = rng.choice(len(chances), 1 + int(count / chunks.lengths.mean()), p=chances / chances.sum())
        inputs, rows = chunks.inputs(chosen, inputs_at, memory), chunks.rows(chosen)
    else:
        chances = demos.weights[rows].astype(np.float64)
        rows = rng.choice(rows, count, p=chances / chances.sum())
        inputs = inputs_at(rows)
    actions = ActionMap(spec.action).to_raw([leaf[rows] for leaf in demos.actions])
    return inputs.tensors() | {"actions": actions} | ({} if demos.masks is None else {"masks": demos.masks[rows]})


def schedule(config: PPOConfig, steps: int, rows: int) -> tuple[float, float]:
    """For an update of `rows` more steps: the factor on the actor's rate, and that on the two holds."""
    since = steps - config.warmup_steps
    if since < 0:
        return 0.0, 1.0
    return min(1.0, (since + rows) / max(1, config.warmup_steps)), max(0.0, 1 - since / max(1, config.hold_steps))


def held(
    batch: Batch, anchor: ReferencePolicy, spec: PolicySpec, config: PPOConfig, hold: float, weights: Tensors
) -> Batch:
    """The batch with its reference distribution and its share of demonstrations. `weights` are the live ones."""
    if hold * config.kl_coef:
        outputs = mlp_outputs(
            spec, anchor.actor, "actor", make_embedder(spec, anchor.actor, config.device)(batch.inputs)
        )
        batch = replace(batch, reference=Reference(outputs, anchor.actor[LOG_STD], hold * config.kl_coef))
    if hold * config.demo_coef and anchor.demos:
        rng, gaussians = generator(config.seed, Stream.DEMONSTRATIONS, 1 + anchor.steps), spec.action.n_continuous
        kept = NetworkInputs.from_tensors(anchor.demos)
        count = 1 + int(DEMONSTRATIONS_A_ROW * len(batch.inputs) * (kept.units / len(kept)))
        inputs, rows = kept.take(rng.integers(kept.units, size=count))
        actions = anchor.demos["actions"][rows]
        # With the policy's own noise added, they pull on its mean without shrinking its exploration.
        actions[:, :gaussians] += np.exp(weights[LOG_STD]) * rng.standard_normal((len(rows), gaussians), np.float32)
        pull = np.full(len(rows), hold * config.demo_coef, np.float32)
        masks = anchor.demos["masks"][rows] if "masks" in anchor.demos else None
        batch = replace(batch, demonstrations=Demonstrations(inputs, actions, pull, masks))
    return batch


def softening(
    spec: PolicySpec, weights: Tensors, embedding: np.ndarray, masks: np.ndarray | None, min_noise: float
) -> float:
    """The factor on the logits that gives the choices `min_noise` of their largest entropy, or 1 if they have it.

    A clone of a teacher that never wavers is too sure to explore. Scaling leaves its likeliest action as it is.
    """
    layout, factor = spec.action, 1.0
    outputs = mlp_outputs(spec, weights, "actor", embedding)

    def entropy(factor: float) -> float:
        logp = heads.log_softmax(layout, factor * outputs, masks)[:, layout.n_continuous :]
        return -(np.exp(logp) * logp).sum(axis=1).mean()

    while layout.options and factor > 1e-3 and entropy(factor) < min(min_noise, 0.99) * entropy(0):
        factor *= 0.9
    return factor


def softened(anchor: ReferencePolicy, spec: PolicySpec, factor: float) -> ReferencePolicy:
    actor, mean_actor = (with_logits_scaled(spec, own, factor) for own in (anchor.actor, anchor.mean_actor))
    return replace(anchor, actor=actor, mean_actor=mean_actor, is_softened=True)


def advanced(anchor: ReferencePolicy, weights: Tensors, rows: int, config: PPOConfig) -> ReferencePolicy:
    """After an update on `rows` steps that led to `weights`."""
    share = 1 / config.averaged_updates
    moved = {name: mean for name, mean in anchor.mean_actor.items() if not np.array_equal(mean, weights[name])}
    mean_actor = anchor.mean_actor | {
        name: np.asarray(weights[name] + (1 - share) * (mean - weights[name])) for name, mean in moved.items()
    }
    return replace(anchor, mean_actor=mean_actor, steps=anchor.steps + rows)
