"""The PPO learner: a rollout in, metrics out. It touches no environment and no file."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from offbeat import storage
from offbeat.data.demos.reading import OfflineDataset
from offbeat.errors import RunError
from offbeat.policies import heads
from offbeat.policies.actions import nearest_to_zero
from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.normaliser import RunningMeanStd, features
from offbeat.policies.policy import Policy
from offbeat.policies.spec import LOG_STD, PolicySpec, initial_weights, with_actions_mapped, with_logits_scaled
from offbeat.ppo import warm_start
from offbeat.ppo.advantages import vtrace
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.engine import ACTOR_STATS, CRITIC_STATS, Batch, Descent, Engine, Plan, Stats
from offbeat.ppo.rewards import RewardScale
from offbeat.ppo.sequences import Sequences, corrections, recalled
from offbeat.sampling.rollout import Rollout
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

KL_STOP_FACTOR = 1.5


class Prepared(NamedTuple):
    batch: Batch
    embedding: np.ndarray
    continuous: np.ndarray
    """The batch's Box observations, raw."""
    explained_variance: float | None
    sequences: Sequences | None
    """Where the sampler may differ from the learner."""


class Learner:
    """`saved` is an earlier learner's `state()`.

    Without one, it begins from `start` and is held to it and to `demos`, or else from fresh weights.
    """

    def __init__(
        self,
        config: PPOConfig,
        spec: PolicySpec,
        saved: Tensors | None = None,
        start: Policy | None = None,
        demos: OfflineDataset | None = None,
    ) -> None:
        self.config, self.spec, self.gamma = config, spec, config.gamma
        self._anchor: warm_start.ReferencePolicy | None = None
        if saved is None:
            gains = {"actor_gain": config.actor_gain, "critic_gain": config.critic_gain}
            self.weights = initial_weights(
                spec, generator(config.seed, Stream.WEIGHTS), log_std=config.log_std, **gains
            )
            # Around 0, every sample for a Box(3, inf) would be clipped to 3, and nothing could be learned.
            ones = np.ones(spec.action.n_continuous)
            self.weights = with_actions_mapped(spec, self.weights, ones, nearest_to_zero(spec.action))
            self.updates = 0
            self._obs_moments, self._reward_scale = (
                RunningMeanStd.identity(spec.preprocessor.vectors.n_continuous),
                RewardScale(),
            )
            if start is not None:
                self._anchor = warm_start.anchor_at(start, demos, config)
                self.weights |= ({} if start.value_scale is None else start.weights) | self._anchor.actor
                self._obs_moments = start.normaliser or self._obs_moments
                self._reward_scale = RewardScale(inherited_unit=start.value_scale or 0.0)
        else:
            self.weights = storage.without_prefix("weights.", saved)
            self.updates = int(saved["updates"])
            self._obs_moments = RunningMeanStd.from_tensors(storage.without_prefix("obs_moments.", saved))
            self._reward_scale = RewardScale.from_tensors(storage.without_prefix("reward_scale.", saved))
            if saved.get("has_late_masks", False):
                self._note_late_masks()
            if anchor := storage.without_prefix("anchor.", saved):
                self._anchor = warm_start.ReferencePolicy.from_tensors(anchor)
        self._engine = _engine(config, spec, self.weights, storage.without_prefix("optimiser.", saved or {}))

    @property
    def normaliser(self) -> RunningMeanStd | None:
        return self._obs_moments if self.config.normalise_obs else None

    def policy(self, metadata: Mapping[str, Any] | None = None) -> Policy:
        weights = self.weights | (self._anchor.mean_actor if self._anchor else {})
        return Policy(self.spec, weights, self.normaliser, value_scale=self._reward_scale.unit, metadata=metadata)

    def state(self) -> Tensors:
        return {
            "updates": np.array(self.updates),
            "has_late_masks": np.array(self.spec.has_late_masks),
            **storage.with_prefix("weights.", self.weights),
            **storage.with_prefix("optimiser.", self._engine.optimiser_state()),
            **storage.with_prefix("obs_moments.", self._obs_moments.tensors()),
            **storage.with_prefix("reward_scale.", self._reward_scale.tensors()),
            **storage.with_prefix("anchor.", self._anchor.tensors() if self._anchor else {}),
        }

    def close(self) -> None:
        self._engine.close()

    def update(self, rollout: Rollout, rate_factor: float = 1.0) -> tuple[dict[str, float], Sequences | None]:
        """One PPO update, with both rates multiplied by `rate_factor`."""
        if rollout.masks is not None and not self.spec.uses_masks:
            self._note_late_masks()
        if self.spec.preprocessing.atari:  # scores differ by orders of magnitude, within a game too
            rollout = replace(rollout, rewards=np.sign(rollout.rewards))
        if self.config.scale_rewards:
            self._reward_scale = self._reward_scale.updated(rollout, self.gamma)
        batch, embedding, seen, explained_variance, sequences = self.prepare(rollout)
        staleness = {} if sequences is None else self._staleness(rollout)
        plan = self._plan(batch.inputs, rate_factor)
        if self._anchor is not None:
            ramp, hold = warm_start.schedule(self.config, self._anchor.steps, len(batch.inputs))
            plan = replace(plan, actor=plan.actor._replace(rate=ramp * plan.actor.rate))
            batch = warm_start.held(batch, self._anchor, self.spec, self.config, hold, self.weights)
        stats = self._engine.update(batch, plan)
        self.weights = _finite(self._engine.weights(), self.weights, self.updates + 1)
        if self._anchor is None:
            # Only now, so that the sampler and this update saw the same features and the first ratio was 1.
            self._obs_moments = self._obs_moments.updated(seen)
        else:  # moving the normaliser would change the starting policy's actions behind its back
            self._advance(self._anchor, embedding, batch.masks, has_actor_moved=plan.actor.rate > 0)
        self.updates += 1
        metrics = {"updates": self.updates, **_summary(stats, plan), "learning_rate": plan.actor.rate, **staleness}
        if explained_variance is not None:
            metrics["explained_variance"] = explained_variance
        if self.spec.action.n_continuous:
            metrics["action_std"] = float(np.exp(self.weights[LOG_STD]).mean())
        return metrics, sequences

    def prepare(self, rollout: Rollout) -> Prepared:
        config = self.config
        spec, (length, envs) = self.spec, rollout.rewards.shape
        seen = [np.concatenate([_rows(obs), final]) for obs, final in zip(rollout.obs, rollout.final_obs, strict=True)]
        continuous, choices = spec.preprocessor.flatten(seen)
        rows = NetworkInputs(
            features(spec.preprocessor.vectors, self.normaliser, continuous, choices), spec.preprocessor.images(seen)
        )
        kept: Any = slice(length * envs) if rollout.valid.all() else rollout.valid.ravel().nonzero()[0]
        if spec.memory:
            embedding, inputs, kept = recalled(rollout, rows, self._engine.embed, spec, config.sequence_length)
        else:
            embedding, inputs = self._engine.embed(rows), rows.rows(kept)

        actions, masks = _rows(rollout.actions)[kept], None if rollout.masks is None else _rows(rollout.masks)[kept]
        outputs = self._engine.outputs("actor", embedding[kept])
        logp_train = heads.log_prob(spec.action, outputs, self.weights[LOG_STD], actions, masks)
        weights, log_ratios, sequences = np.ones(len(inputs), np.float32), None, None
        if config.lag or config.vtrace or config.correction != "none":
            by_step = rollout.logp_sampler.copy()
            by_step.ravel()[kept] = logp_train
            all_weights, sequences = corrections(rollout, by_step, config.correction, config.C)
            weights = all_weights.ravel()[kept]
            log_ratios = by_step - rollout.logp_sampler if config.vtrace else None

        estimates = self._estimates(rollout, embedding, log_ratios)
        advantages, targets, values = (estimate.ravel()[kept] for estimate in estimates)
        if config.normalise_advantages and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (math.sqrt(advantages.var()) + 1e-8)
        batch = Batch(
            inputs, actions, logp_train, advantages.astype(np.float32), targets.astype(np.float32), weights, masks
        )
        explained_variance = float(1 - (targets - values).var() / targets.var()) if targets.var() else None
        return Prepared(batch, embedding[kept], continuous[kept], explained_variance, sequences)

    def _note_late_masks(self) -> None:
        self.spec = replace(self.spec, uses_masks=True, has_late_masks=True)

    def _estimates(
        self, rollout: Rollout, embedding: np.ndarray, log_ratios: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Advantages, value targets and the critic's values, each (T, N). Without `log_ratios` it is GAE."""
        length, envs = rollout.rewards.shape
        all_values = self._engine.outputs("critic", embedding)[:, 0]
        values = all_values[: (length + 1) * envs].reshape(length + 1, envs)
        next_values = values[1:].copy()
        next_values[rollout.done] = all_values[(length + 1) * envs :]
        rewards, ends = rollout.rewards / self._reward_scale.unit, (rollout.terminated, rollout.truncated)
        decay = self.config.gae_lambda
        advantages, targets = vtrace(rewards, values[:-1], next_values, *ends, log_ratios, self.gamma, decay)
        return advantages, targets, values[:-1]

    def _staleness(self, rollout: Rollout) -> dict[str, float]:
        """The two sources of the mismatch: the updates since the sampler's weights, and the normaliser's move."""
        told: dict[str, float] = {"lag": self.updates - rollout.version}
        if (ours := self.normaliser) and (theirs := rollout.normaliser) and len(ours.mean):
            told["normaliser_shift"] = float(np.abs((ours.mean - theirs.mean) * ours.scale).mean())
        return told

    def _advance(
        self,
        anchor: warm_start.ReferencePolicy,
        embedding: np.ndarray,
        masks: np.ndarray | None,
        *,
        has_actor_moved: bool,
    ) -> None:
        self._anchor = warm_start.advanced(anchor, self.weights, len(embedding), self.config)
        if has_actor_moved and not anchor.is_softened:
            factor = warm_start.softening(self.spec, self.weights, embedding, masks, self.config.min_noise)
            self._anchor = warm_start.softened(self._anchor, self.spec, factor)
            self.weights = with_logits_scaled(self.spec, self.weights, factor)
            self._engine.close()
            self._engine = _engine(self.config, self.spec, self.weights, self._engine.optimiser_state())

    def _plan(self, inputs: NetworkInputs, rate_factor: float) -> Plan:
        config = self.config
        rng = generator(config.seed, Stream.MINIBATCHES, self.updates)
        return Plan(
            order=rng.permuted(np.tile(np.arange(inputs.units), (config.epochs, 1)), axis=1),
            minibatches=min(inputs.units, math.ceil(len(inputs) / config.minibatch_size)),
            clip=config.clip,
            entropy_coef=config.entropy_coef,
            value_coef=config.value_coef,
            max_kl=math.inf if config.target_kl is None else KL_STOP_FACTOR * config.target_kl,
            actor=Descent(config.learning_rate * rate_factor, config.max_grad_norm),
            critic=Descent(config.critic_learning_rate * rate_factor, config.critic_max_grad_norm),
        )


def _engine(config: PPOConfig, spec: PolicySpec, weights: Tensors, optimiser_state: Tensors) -> Engine:
    if config.engine == "torch":
        from offbeat.ppo.torch_engine import TorchEngine

        return TorchEngine(spec, weights, optimiser_state, config.device, config.minibatch_size)
    from offbeat.ppo.fused_engine import FusedEngine

    return FusedEngine(spec, weights, optimiser_state)


def _rows(array: np.ndarray) -> np.ndarray:
    """(T, N, ...) as (T * N, ...)."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _summary(stats: Stats, plan: Plan) -> dict[str, float]:
    """Means over each network's last epoch's worth of minibatches, which are nearest to the new policy."""
    means = [*stats.actor[-plan.minibatches :].mean(axis=0), *stats.critic[-plan.minibatches :].mean(axis=0)]
    summary = {name: float(mean) for name, mean in zip(ACTOR_STATS + CRITIC_STATS, means, strict=True)}
    for optional in ("reference_kl", "clone_loss"):
        if summary[optional] == 0:
            del summary[optional]
    return summary | {"epochs": len(stats.actor) / plan.minibatches}


def _finite(weights: Tensors, before: Tensors, update: int) -> Tensors:
    for name, values in weights.items():
        # An encoder's buffer may hold an infinity by design.
        if not (np.isfinite(values).all() or np.array_equal(values, before[name])):
            raise RunError(
                f"Update {update} made {name} non-finite, although the environment's numbers were finite. "
                "Lower the learning rate, or leave normalise_obs and scale_rewards on."
            )
    return weights
