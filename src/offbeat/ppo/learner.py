"""The PPO update (Schulman et al., 2017): a rollout in, metrics out. It touches no environment and no file.

Shapes are in T steps and N environments. The batch is the rollout's B valid transitions.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from offbeat import storage
from offbeat.data.demos.dataset import OfflineDataset
from offbeat.errors import RunError
from offbeat.policies import distributions
from offbeat.policies.actions import nearest_to_zero
from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.policy import Policy
from offbeat.policies.preprocessing import RunningMeanStd, encode_features, mean_and_variance
from offbeat.policies.spec import LOG_STD, PolicySpec, initial_weights, with_actions_mapped
from offbeat.ppo.advantages import (
    BASELINE_SHARE_FOR_CRITIC,
    RewardScaler,
    terminates_early,
    time_baseline,
    value_offset,
    vtrace,
)
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.engine import Batch, Engine, UpdatePlan
from offbeat.ppo.schedules import Stage, update_metrics, update_plan
from offbeat.ppo.sequences import SequenceLogProbs, rollout_importance_weights, unroll_recurrent
from offbeat.ppo.warm_start import WarmStart
from offbeat.ranks import ALONE, Ranks
from offbeat.sampling.rollout import Rollout
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors
from offbeat.training.followers import check_same_weights


class UpdateResult(NamedTuple):
    metrics: dict[str, float]
    batch: Batch
    """What the networks were trained on."""
    logprobs: SequenceLogProbs | None
    """For the mismatch log. None in plain on-policy PPO."""


class _ForwardPass(NamedTuple):
    """A rollout's valid transitions, and what the networks make of them before the update."""

    indices: slice | np.ndarray
    """Where the B transitions lie in a flattened (T, N) array."""
    inputs: NetworkInputs
    continuous_obs: np.ndarray
    """(B, columns): the Box observations, not normalised."""
    all_embeddings: np.ndarray
    """Of the (T + 1) * N observations, and then of each episode's final one."""
    actions: np.ndarray
    masks: np.ndarray | None
    logp: np.ndarray
    values: np.ndarray
    """(T, N)"""
    next_values: np.ndarray
    """(T, N). Where an episode ended, it is the value of the true final observation."""

    def select(self, array: np.ndarray) -> np.ndarray:
        """(T, N) to (B,)."""
        return array.ravel()[self.indices]


class Learner:
    """Holds the actor, the critic, their optimisers and the running statistics, and updates them on rollouts.

    It continues from `saved`, an earlier learner's `state()`. Without that, it warm-starts from the policy `start`
    and keeps imitating `demos`, or begins from fresh weights.
    """

    def __init__(
        self,
        config: PPOConfig,
        spec: PolicySpec,
        saved: Tensors | None = None,
        start: Policy | None = None,
        demos: OfflineDataset | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        self.config, self.spec, self._ranks = config, spec, ranks
        self.updates, self._adapted_rate = 0, config.learning_rate
        self._has_terminations = self._has_early_terminations = False
        self.weights: Tensors = fresh_weights(config, spec) if saved is None else {}
        self._obs_stats = RunningMeanStd.identity(spec.preprocessor.vectors.n_continuous)
        self._reward_scaler = RewardScaler()
        self._warm_start: WarmStart | None = None
        if saved is not None:
            self._load_state(saved)
        elif start is not None:
            self._start_from(start, demos)
        check_same_weights(self.weights, ranks)
        self._engine = self._make_engine(storage.without_prefix("optimiser.", saved or {}))
        self._cost_critic = None
        if config.cost_limit is not None:
            from offbeat.ppo.cost_critic import CostCritic  # only now, so that a torch run never loads Numba for it

            self._cost_critic = CostCritic(config, spec, storage.without_prefix("cost_critic.", saved or {}), ranks)

    def update(self, rollout: Rollout, stage: Stage, cost_multiplier: float = 0.0) -> UpdateResult:
        """Run one PPO update on `rollout`. With several ranks, it is the update of one learner on all their rollouts.

        Under a cost limit, `cost_multiplier` weighs the cost's advantages against the reward's, both standardised.
        """
        config, warm_start = self.config, self._warm_start
        if rollout.masks is not None and not self.spec.uses_masks:
            self._enable_late_masks()

        # 1. Scale the rewards.
        rewards = self._scale_rewards(rollout)

        # 2. Compute values and log-probabilities with the current weights, and set the level of the values.
        forward = self._forward(rollout)
        self._has_terminations |= bool(rollout.outcomes.terminated.any())
        self._has_early_terminations |= terminates_early(rollout.outcomes)
        if config.centre_rewards and config.critic_learning_rate and not self._has_terminations:
            forward = self._centre(forward, rewards, share=stage.learning_rate_factor)

        # 3. Compute importance weights, which are 1 unless the sampler's weights may be older than these.
        importance_weights, log_ratios, logprobs = self._importance_weights(rollout, forward)

        # 4. Estimate advantages and returns. Without `log_ratios`, V-trace is exactly GAE.
        advantages, returns = vtrace(
            rewards,
            forward.values,
            forward.next_values,
            rollout.terminated,
            rollout.truncated,
            log_ratios,
            gamma=config.gamma,
            lam=config.gae_lambda,
        )
        fit = self._explained_variance(forward.select(forward.values), forward.select(returns))
        if config.time_baseline and not self._has_early_terminations:
            baseline = time_baseline(advantages, rollout.valid, self._ranks)
            advantages, returns = advantages - baseline, returns - BASELINE_SHARE_FOR_CRITIC * baseline
        advantages, returns = forward.select(advantages), forward.select(returns)

        plan, batch_size = self._plan(forward.inputs, stage)
        if self._cost_critic is not None:
            cost_advantages = self._cost_critic.update(rollout, forward.all_embeddings, forward.indices, plan)
            advantages = self._standardised(advantages) - cost_multiplier * self._standardised(cost_advantages)
            advantages /= 1 + cost_multiplier
        if config.normalise_advantages:
            advantages = self._standardised(advantages)

        # 5. Run the epochs of minibatch gradient steps. `offbeat.ppo.engine` states the losses.
        batch = Batch(
            inputs=forward.inputs,
            actions=forward.actions,
            logp_train=forward.logp,
            advantages=advantages.astype(np.float32),
            returns=returns.astype(np.float32),
            importance_weights=importance_weights,
            masks=forward.masks,
        )
        if warm_start is not None:
            batch = warm_start.add_penalties(batch, log_std=self.weights[LOG_STD])
        stats = self._engine.update(batch, plan)
        self._accept_weights(self._engine.weights())

        metrics = update_metrics(stats, plan.n_minibatches, self.weights[LOG_STD]) | fit
        self._adapted_rate = metrics["learning_rate"] or self._adapted_rate  # a warm-up's is 0
        if logprobs is not None:
            metrics |= self._lag_metrics(rollout)

        # 6. Update the normaliser. It comes last, so that the sampler and the epochs saw the same features.
        if warm_start is None:
            self._obs_stats = self._obs_stats.combine(forward.continuous_obs, self._ranks)
        else:  # the normaliser stays frozen, since moving it would change the starting policy's actions
            self._advance_warm_start(warm_start, forward, batch_size, has_actor_moved=plan.actor.learning_rate > 0)
        self.updates += 1
        return UpdateResult({"updates": self.updates, **metrics}, batch, logprobs)

    def _scale_rewards(self, rollout: Rollout) -> np.ndarray:
        """Update the reward scaler, and return the (T, N) rewards in the critic's scale."""
        rewards, outcomes = rollout.rewards, rollout.outcomes
        if self.spec.preprocessing.atari:  # scores differ by orders of magnitude, within a game too
            rewards, outcomes = np.sign(rewards), replace(outcomes, rewards=np.sign(outcomes.rewards))
        if self.config.scale_rewards:
            self._reward_scaler.update(outcomes, self.config.gamma)
        return rewards / self._reward_scaler.scale

    def _forward(self, rollout: Rollout) -> _ForwardPass:
        """Run the critic on every observation, and the actor on those of valid transitions."""
        spec, preprocessor, engine = self.spec, self.spec.preprocessor, self._engine
        n_steps, n_envs = rollout.rewards.shape

        # All the observations in one batch: the (T + 1) * N of the rollout, then each episode's final one.
        obs = [
            np.concatenate([_flatten_time(leaf), final_leaf])
            for leaf, final_leaf in zip(rollout.obs, rollout.final_obs, strict=True)
        ]
        continuous_obs, discrete_obs = preprocessor.flatten(obs)
        all_inputs = NetworkInputs(
            encode_features(preprocessor.vectors, self.normaliser, continuous_obs, discrete_obs),
            preprocessor.images(obs),
        )

        indices: slice | np.ndarray
        if spec.memory:
            all_embeddings, inputs, indices = unroll_recurrent(
                rollout, all_inputs, engine.embed, spec, self.config.sequence_length
            )
        else:
            indices = slice(n_steps * n_envs) if rollout.valid.all() else np.flatnonzero(rollout.valid)
            all_embeddings, inputs = engine.embed(all_inputs), all_inputs.select(indices)

        actions = _flatten_time(rollout.actions)[indices]
        masks = None if rollout.masks is None else _flatten_time(rollout.masks)[indices]
        if self.config.engine == "fused" and not self.config.lag and rollout.version == self.updates:
            logp = rollout.logp_sampler.ravel()[indices]  # the sampler ran the same kernels on the same weights
        else:
            outputs = engine.outputs("actor", all_embeddings[indices])
            logp = distributions.log_prob(spec.action, outputs, self.weights[LOG_STD], actions, masks)

        values, next_values = rollout.split_values(engine.outputs("critic", all_embeddings)[:, 0])

        return _ForwardPass(
            indices=indices,
            inputs=inputs,
            continuous_obs=continuous_obs[indices],
            all_embeddings=all_embeddings,
            actions=actions,
            masks=masks,
            logp=logp,
            values=values,
            next_values=next_values,
        )

    def _centre(self, forward: _ForwardPass, rewards: np.ndarray, share: float) -> _ForwardPass:
        """Shift the critic by a `share` of `value_offset`. As that anneals, the level stops following the noise."""
        values, next_values = forward.select(forward.values), forward.select(forward.next_values)
        offset = share * value_offset(forward.select(rewards), values, next_values, self.config.gamma, self._ranks)
        self._engine.shift_values(offset)
        return forward._replace(values=forward.values + offset, next_values=forward.next_values + offset)

    def _importance_weights(
        self, rollout: Rollout, forward: _ForwardPass
    ) -> tuple[np.ndarray, np.ndarray | None, SequenceLogProbs | None]:
        """The (B,) weights of the policy loss, V-trace's (T, N) log-ratios, and the log-probabilities behind both."""
        config = self.config
        if not config.lag and not config.vtrace and config.correction == "none":
            return np.ones(len(forward.inputs), np.float32), None, None

        logp_train = rollout.logp_sampler.copy()  # so that an invalid step's ratio is 1
        logp_train.ravel()[forward.indices] = forward.logp
        weights, logprobs = rollout_importance_weights(rollout, logp_train, config.correction, config.C)
        log_ratios = logp_train - rollout.logp_sampler if config.vtrace else None
        return forward.select(weights), log_ratios, logprobs

    def _plan(self, inputs: NetworkInputs, stage: Stage) -> tuple[UpdatePlan, int]:
        """Shuffle the batch for each epoch, and settle the hyperparameters. Also returns all ranks' batch size."""
        config, ranks = self.config, self._ranks
        sizes, n_sequences = zip(*ranks.gather((len(inputs), inputs.n_sequences)), strict=True)
        rng = generator(config.seed, Stream.MINIBATCHES, self.updates * ranks.count + ranks.index)
        permutations = rng.permuted(np.tile(np.arange(inputs.n_sequences), (config.epochs, 1)), axis=1)
        n_minibatches = min(*n_sequences, math.ceil(sum(sizes) / config.minibatch_size))
        plan = update_plan(config, stage, permutations, n_minibatches, self._adapted_rate)

        if self._warm_start is not None:
            factor = self._warm_start.learning_rate_factor(sum(sizes))
            factor = float(factor > 0) if config.desired_kl else factor  # which needs no ramp
            plan = replace(plan, actor=plan.actor._replace(learning_rate=factor * plan.actor.learning_rate))
        return plan, sum(sizes)

    def _standardised(self, advantages: np.ndarray) -> np.ndarray:
        mean, variance, count = mean_and_variance(advantages[:, None], self._ranks)
        return advantages if count == 1 else (advantages - mean) / (np.sqrt(variance) + 1e-8)

    def _explained_variance(self, values: np.ndarray, returns: np.ndarray) -> dict[str, float]:
        total, unexplained = mean_and_variance(np.stack([returns, returns - values]).T, self._ranks)[1]
        return {"explained_variance": float(1 - unexplained / total)} if total else {}

    def _make_engine(self, optimiser_state: Tensors) -> Engine:
        """The imports are local, so that a fused run never loads torch."""
        config, spec, ranks = self.config, self.spec, self._ranks
        if config.engine == "torch":
            from offbeat.ppo.torch_engine import TorchEngine

            return TorchEngine(spec, self.weights, optimiser_state, config.device, config.minibatch_size, ranks)
        from offbeat.ppo.fused_engine import FusedEngine

        return FusedEngine(spec, self.weights, optimiser_state, ranks)

    def _accept_weights(self, weights: Tensors) -> None:
        """Adopt an update's weights, unless it diverged."""
        for name, values in weights.items():
            # An encoder's buffer may hold an infinity by design.
            if not (np.isfinite(values).all() or np.array_equal(values, self.weights[name])):
                raise RunError(
                    f"Update {self.updates + 1} made {name} non-finite, although the environment's numbers were "
                    "finite. Lower the learning rate, or leave normalise_obs and scale_rewards on."
                )
        self.weights = weights

    def _lag_metrics(self, rollout: Rollout) -> dict[str, float]:
        """The two sources of mismatch: the updates since the sampler's weights, and the normaliser's drift."""
        metrics: dict[str, float] = {"lag": self.updates - rollout.version}
        current, stale = self.normaliser, rollout.normaliser
        if current is not None and stale is not None and len(current.mean):
            metrics["normaliser_shift"] = float(np.abs((current.mean - stale.mean) * current.scale).mean())
        return metrics

    @property
    def normaliser(self) -> RunningMeanStd | None:
        return self._obs_stats if self.config.normalise_obs else None

    def policy(self, metadata: Mapping[str, Any] | None = None) -> Policy:
        """The policy to evaluate and save. In a warm start, its actor is the moving average."""
        weights = self.weights | (self._warm_start.averaged_actor if self._warm_start else {})
        return Policy(self.spec, weights, self.normaliser, value_scale=self._reward_scaler.scale, metadata=metadata)

    def state(self) -> Tensors:
        """All that a new learner needs to continue from here."""
        return {
            "updates": np.array(self.updates),
            "has_terminations": np.array(self._has_terminations),
            "has_early_terminations": np.array(self._has_early_terminations),
            "adapted_learning_rate": np.array(self._adapted_rate),
            "has_late_masks": np.array(self.spec.has_late_masks),
            **storage.with_prefix("weights.", self.weights),
            **storage.with_prefix("optimiser.", self._engine.optimiser_state()),
            **storage.with_prefix("obs_moments.", self._obs_stats.tensors()),
            **storage.with_prefix("reward_scale.", self._reward_scaler.tensors()),
            **storage.with_prefix("anchor.", self._warm_start.tensors() if self._warm_start else {}),
            **storage.with_prefix("cost_critic.", self._cost_critic.tensors() if self._cost_critic else {}),
        }

    def close(self) -> None:
        if self._cost_critic is not None:
            self._cost_critic.close()
        self._engine.close()

    def _load_state(self, saved: Tensors) -> None:
        self.updates, self._has_terminations = int(saved["updates"]), bool(saved.get("has_terminations", False))
        self._has_early_terminations = bool(saved.get("has_early_terminations", False))
        self._adapted_rate = float(saved.get("adapted_learning_rate", self._adapted_rate))
        self.weights = storage.without_prefix("weights.", saved)
        self._obs_stats = RunningMeanStd.from_tensors(storage.without_prefix("obs_moments.", saved))
        self._reward_scaler = RewardScaler.from_tensors(storage.without_prefix("reward_scale.", saved))
        if saved.get("has_late_masks", False):
            self._enable_late_masks()
        if warm_start_tensors := storage.without_prefix("anchor.", saved):
            self._warm_start = WarmStart.from_tensors(self.config, self.spec, warm_start_tensors)

    def _enable_late_masks(self) -> None:
        """Record that the environment gives action masks, although its first reset gave none."""
        self.spec = replace(self.spec, uses_masks=True, has_late_masks=True)

    def _start_from(self, start: Policy, demos: OfflineDataset | None) -> None:
        self._warm_start = WarmStart.from_policy(self.config, self.spec, start, demos)
        if start.value_scale is not None:  # it has a trained critic
            self.weights |= start.weights
            self._reward_scaler = RewardScaler(inherited_scale=start.value_scale)
        self.weights |= self._warm_start.reference_actor
        self._obs_stats = start.normaliser or self._obs_stats

    def _advance_warm_start(
        self, warm_start: WarmStart, forward: _ForwardPass, batch_size: int, *, has_actor_moved: bool
    ) -> None:
        warm_start.advance(self.weights, batch_size)
        if has_actor_moved and not warm_start.is_softened:
            self.weights = warm_start.soften_logits(
                self.weights, forward.all_embeddings[forward.indices], forward.masks, self._ranks
            )
            self._engine.close()
            self._engine = self._make_engine(self._engine.optimiser_state())


def fresh_weights(config: PPOConfig, spec: PolicySpec) -> Tensors:
    rng = generator(config.seed, Stream.WEIGHTS)
    weights = initial_weights(
        spec, rng, actor_gain=config.actor_gain, critic_gain=config.critic_gain, log_std=config.log_std
    )
    # Around 0, every sample for a Box(3, inf) would be clipped to 3, and nothing could be learned.
    return with_actions_mapped(
        spec, weights, scale=np.ones(spec.action.n_continuous), shift=nearest_to_zero(spec.action)
    )


def _flatten_time(array: np.ndarray) -> np.ndarray:
    """(T, N, ...) to (T * N, ...)."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
