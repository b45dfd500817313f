"""The PPO learner: a rollout in, metrics out. It touches no environment and no file."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat import storage
from offbeat.data.demos.reading import Demos
from offbeat.errors import RunError
from offbeat.policies import heads
from offbeat.policies.normaliser import Normaliser, features
from offbeat.policies.policy import Policy
from offbeat.policies.spec import LOG_STD, PolicySpec, initial_weights, with_logits_scaled
from offbeat.ppo import handover
from offbeat.ppo.advantages import gae
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.contract import ACTOR_STATS, CRITIC_STATS, Batch, Descent, Engine, Plan, Stats
from offbeat.ppo.rewards import RewardScale
from offbeat.sampling.rollout import Rollout
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

KL_STOP_FACTOR = 1.5


class Learner:
    """`config` has been through `defaults.resolve`. `saved` is an earlier learner's `state()`.

    Without one, it begins from `start` and is held to it and to `demos`, or else from fresh weights.
    """

    def __init__(
        self,
        config: PPOConfig,
        spec: PolicySpec,
        saved: Tensors | None = None,
        start: Policy | None = None,
        demos: Demos | None = None,
    ) -> None:
        assert config.gamma is not None
        self.config, self.spec, self.gamma = config, spec, config.gamma
        self._anchor: handover.Anchor | None = None
        if saved is None:
            gains = {"actor_gain": config.actor_gain, "critic_gain": config.critic_gain}
            self.weights = initial_weights(
                spec, generator(config.seed, Stream.WEIGHTS), log_std=config.log_std, **gains
            )
            self.updates = 0
            self._obs_moments, self._reward_scale = Normaliser.identity(spec.obs.n_continuous), RewardScale()
            if start is not None:
                self._anchor = handover.anchor_at(start, demos, config)
                self.weights |= ({} if start.value_scale is None else start.weights) | self._anchor.actor
                self._obs_moments = start.normaliser or self._obs_moments
        else:
            self.weights = storage.under("weights.", saved)
            self.updates = int(saved["updates"])
            self._obs_moments = Normaliser.from_tensors(storage.under("obs_moments.", saved))
            self._reward_scale = RewardScale.from_tensors(storage.under("reward_scale.", saved))
            if anchor := storage.under("anchor.", saved):
                self._anchor = handover.Anchor.from_tensors(anchor)
        self._engine = _engine(config, spec, self.weights, storage.under("optimiser.", saved or {}))

    @property
    def normaliser(self) -> Normaliser | None:
        return self._obs_moments if self.config.normalise_obs else None

    def policy(self, metadata: Mapping[str, Any] | None = None) -> Policy:
        weights = self.weights | (self._anchor.mean_actor if self._anchor else {})
        return Policy(self.spec, weights, self.normaliser, value_scale=self._reward_scale.unit, metadata=metadata)

    def state(self) -> Tensors:
        return {
            "updates": np.array(self.updates),
            **storage.prefixed("weights.", self.weights),
            **storage.prefixed("optimiser.", self._engine.optimiser_state()),
            **storage.prefixed("obs_moments.", self._obs_moments.tensors()),
            **storage.prefixed("reward_scale.", self._reward_scale.tensors()),
            **storage.prefixed("anchor.", self._anchor.tensors() if self._anchor else {}),
        }

    def close(self) -> None:
        self._engine.close()

    def learn(self, rollout: Rollout, rate_factor: float = 1.0) -> dict[str, float]:
        """One PPO update, with both rates multiplied by `rate_factor`."""
        if self.config.scale_rewards:
            self._reward_scale = self._reward_scale.updated(rollout, self.gamma)
        batch, seen, explained_variance = self.prepare(rollout)
        plan = self._plan(len(batch.features), rate_factor)
        if self._anchor is not None:
            ramp, hold = handover.schedule(self.config, self._anchor.steps, len(batch.features))
            plan = replace(plan, actor=plan.actor._replace(rate=ramp * plan.actor.rate))
            batch = handover.held(batch, self._anchor, self.spec, self.config, hold, self.weights)
        stats = self._engine.update(batch, plan)
        self.weights = _finite(self._engine.weights(), self.updates + 1)
        if self._anchor is None:
            # Only now, so that the sampler and this update saw the same features and the first ratio was 1.
            self._obs_moments = self._obs_moments.updated(seen)
        else:  # moving the normaliser would change the starting policy's actions behind its back
            self._advance(self._anchor, batch, has_actor_moved=plan.actor.rate > 0)
        self.updates += 1
        metrics = {"updates": self.updates, **_summary(stats, plan), "learning_rate": plan.actor.rate}
        if explained_variance is not None:
            metrics["explained_variance"] = explained_variance
        if self.spec.action.n_continuous:
            metrics["action_std"] = float(np.exp(self.weights[LOG_STD]).mean())
        return metrics

    def prepare(self, rollout: Rollout) -> tuple[Batch, np.ndarray, float | None]:
        """The batch, its raw continuous observations, and how much of its targets' variance the critic explains."""
        config, layout = self.config, self.spec.obs
        length, envs = rollout.rewards.shape
        leaves = zip(rollout.obs, rollout.final_obs, strict=True)
        continuous, choices = layout.flatten([np.concatenate([_rows(obs), final]) for obs, final in leaves])
        inputs = features(layout, self.normaliser, continuous, choices)

        all_values = self._engine.outputs("critic", inputs)[:, 0]
        values = all_values[: (length + 1) * envs].reshape(length + 1, envs)
        next_values = values[1:].copy()
        next_values[rollout.done] = all_values[(length + 1) * envs :]
        rewards = rollout.rewards / self._reward_scale.unit
        estimates = gae(
            rewards,
            values[:-1],
            next_values,
            rollout.terminated,
            rollout.truncated,
            self.gamma,
            config.gae_lambda,
        )

        kept = slice(length * envs) if rollout.valid.all() else rollout.valid.ravel().nonzero()[0]
        advantages, targets = (estimate.ravel()[kept] for estimate in estimates)
        advantage_variance, target_variance = advantages.var(), targets.var()
        if config.normalise_advantages and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (math.sqrt(advantage_variance) + 1e-8)
        inputs, actions = inputs[kept], _rows(rollout.actions)[kept]
        masks = None if rollout.masks is None else _rows(rollout.masks)[kept]
        outputs = self._engine.outputs("actor", inputs)
        batch = Batch(
            features=inputs,
            actions=actions,
            logp_train=heads.log_prob(self.spec.action, outputs, self.weights[LOG_STD], actions, masks),
            advantages=advantages.astype(np.float32),
            targets=targets.astype(np.float32),
            weights=np.ones(len(inputs), np.float32),
            masks=masks,
        )
        return (
            batch,
            continuous[kept],
            float(1 - advantage_variance / target_variance) if target_variance else None,
        )

    def _advance(self, anchor: handover.Anchor, batch: Batch, *, has_actor_moved: bool) -> None:
        self._anchor = handover.advanced(anchor, self.weights, len(batch.features), self.config)
        if has_actor_moved and not anchor.is_softened:
            factor = handover.softening(self.spec, self.weights, batch.features, self.config.min_noise)
            self._anchor = handover.softened(self._anchor, self.spec, factor)
            self.weights = with_logits_scaled(self.spec, self.weights, factor)
            self._engine.close()
            self._engine = _engine(self.config, self.spec, self.weights, self._engine.optimiser_state())

    def _plan(self, rows: int, rate_factor: float) -> Plan:
        config: Any = self.config  # resolved, so none of these is None
        rng = generator(config.seed, Stream.MINIBATCHES, self.updates)
        return Plan(
            order=rng.permuted(np.tile(np.arange(rows), (config.epochs, 1)), axis=1),
            minibatches=math.ceil(rows / config.minibatch_size),
            clip=config.clip,
            entropy_coef=config.entropy_coef,
            value_coef=config.value_coef,
            max_kl=math.inf if config.target_kl is None else KL_STOP_FACTOR * config.target_kl,
            actor=Descent(config.learning_rate * rate_factor, config.max_grad_norm),
            critic=Descent(config.critic_learning_rate * rate_factor, config.critic_max_grad_norm),
        )


def _engine(config: PPOConfig, spec: PolicySpec, weights: Tensors, optimiser_state: Tensors) -> Engine:
    if config.engine == "torch":
        from offbeat.ppo.autograd import TorchEngine

        return TorchEngine(spec, weights, optimiser_state, config.device)
    from offbeat.ppo.fused import FusedEngine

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


def _finite(weights: Tensors, update: int) -> Tensors:
    for name, values in weights.items():
        if not np.isfinite(values).all():
            raise RunError(
                f"Update {update} made {name} non-finite, although the environment's numbers were finite. "
                "Lower the learning rate, or leave normalise_obs and scale_rewards on."
            )
    return weights
