"""Warm-starting PPO from a trained policy, without destroying what that policy has learned.

A fresh critic's advantages are noise, so the critic first learns alone. The actor's learning rate then ramps up, while
a KL penalty towards the reference policy, and optionally a behaviour cloning loss, keep it near its start. Both decay
to 0. A single update can still break a fragile policy, so the saved actor is an exponential moving average.
"""

from dataclasses import dataclass, replace

import numpy as np

from offbeat import storage
from offbeat.data.demos.dataset import TRAIN, FrameStackView, OfflineDataset
from offbeat.policies import distributions
from offbeat.policies.actions import ActionMap
from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.policy import Policy, make_embedder, mlp_outputs, network_inputs
from offbeat.policies.spec import LOG_STD, PolicySpec, with_logits_scaled
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.engine import Batch, Demonstrations, Reference
from offbeat.ranks import ALONE, Ranks
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

# The demonstrations go into the checkpoint, so that resuming needs no other file. These bound its size.
MAX_DEMO_STEPS = 50_000
MAX_DEMO_IMAGE_BYTES = 2**26
DEMO_STEPS_PER_TRANSITION = 0.25


@dataclass(eq=False)
class WarmStart:
    """The state of a warm start: its reference policy, averaged actor, demonstrations and place in the schedule."""

    config: PPOConfig
    spec: PolicySpec
    reference_actor: Tensors
    averaged_actor: Tensors
    demos: Tensors
    """The tensors of their `NetworkInputs`, their raw `actions` and any `masks`. Empty if there are none."""
    steps: int = 0
    is_softened: bool = False
    """Whether `soften_logits` has been called."""

    @staticmethod
    def from_policy(config: PPOConfig, spec: PolicySpec, start: Policy, demos: OfflineDataset | None) -> "WarmStart":
        """The reference is the actor of `start`, with each standard deviation raised to at least `min_noise`."""
        actor = {name: values for name, values in start.weights.items() if name.startswith("actor.")}
        if config.min_noise:
            actor[LOG_STD] = np.maximum(actor[LOG_STD], np.float32(np.log(config.min_noise)))
        demo_tensors = {} if demos is None else _subsample_demos(demos, start, config)
        return WarmStart(config, spec, reference_actor=actor, averaged_actor=dict(actor), demos=demo_tensors)

    @staticmethod
    def from_tensors(config: PPOConfig, spec: PolicySpec, tensors: Tensors) -> "WarmStart":
        return WarmStart(
            config,
            spec,
            reference_actor=storage.without_prefix("held.", tensors),
            averaged_actor=storage.without_prefix("mean.", tensors),
            demos=storage.without_prefix("demos.", tensors),
            steps=int(tensors["steps"]),
            is_softened=bool(tensors["is_softened"]),
        )

    def tensors(self) -> Tensors:
        return {
            "steps": np.array(self.steps),
            "is_softened": np.array(self.is_softened),
            **storage.with_prefix("held.", self.reference_actor),
            **storage.with_prefix("mean.", self.averaged_actor),
            **storage.with_prefix("demos.", self.demos),
        }

    def learning_rate_factor(self, batch_size: int) -> float:
        """For the actor's next update: 0 in the critic's warm-up, then a linear ramp to 1 over as many steps again."""
        steps_since_warmup = self.steps - self.config.warmup_steps
        if steps_since_warmup < 0:
            return 0.0
        return min(1.0, (steps_since_warmup + batch_size) / max(1, self.config.warmup_steps))

    def add_penalties(self, batch: Batch, log_std: np.ndarray) -> Batch:
        """Add the reference distribution and a sample of demonstrations, until their coefficients have decayed to 0."""
        config = self.config
        steps_since_warmup = max(0, self.steps - config.warmup_steps)
        decay = max(0.0, 1 - steps_since_warmup / max(1, config.hold_steps))
        kl_coef, demo_coef = decay * config.kl_coef, decay * config.demo_coef

        if kl_coef:
            embed = make_embedder(self.spec, self.reference_actor, config.device)
            outputs = mlp_outputs(self.spec, self.reference_actor, "actor", embed(batch.inputs))
            batch = replace(batch, reference=Reference(outputs, self.reference_actor[LOG_STD], kl_coef))
        if demo_coef and self.demos:
            batch = replace(batch, demonstrations=self._sample_demos(len(batch.inputs), demo_coef, log_std))
        return batch

    def advance(self, weights: Tensors, batch_size: int) -> None:
        """Count an update's transitions, and move the averaged actor towards its new `weights`."""
        self.steps += batch_size
        decay = 1 - 1 / self.config.averaged_updates
        for name, average in self.averaged_actor.items():
            if not np.array_equal(average, weights[name]):  # an encoder's buffer may be an integer or an infinity
                self.averaged_actor[name] = np.asarray(weights[name] + decay * (average - weights[name]))

    def soften_logits(
        self, weights: Tensors, embedding: np.ndarray, masks: np.ndarray | None, ranks: Ranks = ALONE
    ) -> Tensors:
        """Return `weights` with the logits scaled down until they have `min_noise` of their maximum entropy.

        A clone of a deterministic expert is too confident to explore. Scaling keeps its most likely action. The
        reference and the averaged actor are scaled alike.
        """
        layout = self.spec.action
        outputs = mlp_outputs(self.spec, weights, "actor", embedding)

        def entropy(factor: float) -> float:
            logp = distributions.log_softmax(layout, factor * outputs, masks)[:, layout.n_continuous :]
            total, count = ranks.sum([-(np.exp(logp) * logp).sum(), len(logp)])
            return total / count

        factor = 1.0
        if layout.options:
            min_entropy = min(self.config.min_noise, 0.99) * entropy(0)
            while factor > 1e-3 and entropy(factor) < min_entropy:
                factor *= 0.9

        self.reference_actor = with_logits_scaled(self.spec, self.reference_actor, factor)
        self.averaged_actor = with_logits_scaled(self.spec, self.averaged_actor, factor)
        self.is_softened = True
        return with_logits_scaled(self.spec, weights, factor)

    def _sample_demos(self, batch_size: int, coef: float, log_std: np.ndarray) -> Demonstrations:
        rng = generator(self.config.seed, Stream.DEMONSTRATIONS, 1 + self.steps)
        pool = NetworkInputs.from_tensors(self.demos)
        count = 1 + int(DEMO_STEPS_PER_TRANSITION * batch_size * (pool.n_sequences / len(pool)))
        inputs, indices = pool.take_sequences(rng.integers(pool.n_sequences, size=count))

        # With the policy's own noise added, the actions pull on its mean without shrinking its standard deviation.
        actions, n_continuous = self.demos["actions"][indices], self.spec.action.n_continuous
        actions[:, :n_continuous] += np.exp(log_std) * rng.standard_normal((len(indices), n_continuous), np.float32)

        masks = self.demos["masks"][indices] if "masks" in self.demos else None
        return Demonstrations(inputs, actions, np.full(len(indices), coef, np.float32), masks)


def _subsample_demos(demos: OfflineDataset, start: Policy, config: PPOConfig) -> Tensors:
    """Sample steps from the training split, by their weights, as the tensors of `WarmStart.demos`.

    For a recurrent policy it samples BPTT chunks, each with the starting policy's hidden state before it.
    """
    spec = start.spec
    rng = generator(config.seed, Stream.DEMONSTRATIONS)
    stacked_view = FrameStackView(demos, spec.preprocessor)
    train_indices = demos.indices(TRAIN)
    image_bytes_per_step = sum(image.nbytes for image in stacked_view.images(train_indices[:1]))
    n_steps = min(MAX_DEMO_STEPS, 4 * len(train_indices), MAX_DEMO_IMAGE_BYTES // max(1, image_bytes_per_step))

    def inputs_at(indices: np.ndarray) -> NetworkInputs:
        return network_inputs(spec, start.normaliser, stacked_view.observations(indices))

    if spec.memory:
        chunks = stacked_view.chunks(config.sequence_length)
        memory = np.zeros((len(chunks.lengths), spec.memory), np.float32)
        chunks.unroll(start.embed, inputs_at, memory)
        step_weights = np.where(demos.split == TRAIN, demos.weights, 0)[chunks.order]
        weights = np.add.reduceat(step_weights, chunks.starts, dtype=float) / chunks.lengths
        chosen = rng.choice(len(weights), 1 + int(n_steps / chunks.lengths.mean()), p=weights / weights.sum())
        inputs, indices = chunks.inputs(chosen, inputs_at, memory), chunks.indices(chosen)
    else:
        weights = demos.weights[train_indices].astype(np.float64)
        indices = rng.choice(train_indices, n_steps, p=weights / weights.sum())
        inputs = inputs_at(indices)

    tensors = inputs.tensors()
    tensors["actions"] = ActionMap(spec.action).to_raw([leaf[indices] for leaf in demos.actions])
    if demos.masks is not None:
        tensors["masks"] = demos.masks[indices]
    return tensors
