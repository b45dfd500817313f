"""PPO's critic of the cost, under a cost limit. It reads what the other critic does, and trains no trunk."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from offbeat import storage
from offbeat.envs.layout import make_layout
from offbeat.policies.spec import PolicySpec, initial_weights
from offbeat.ppo.advantages import RewardScaler, gae
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.engine import UpdatePlan
from offbeat.ppo.fused_engine import FusedEngine
from offbeat.ranks import Ranks
from offbeat.sampling.rollout import Rollout
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors


class CostCritic:
    """Continues from `saved`, an earlier one's `tensors()`, unless that is empty."""

    def __init__(self, config: PPOConfig, spec: PolicySpec, saved: Tensors, ranks: Ranks) -> None:
        embedding = make_layout(spaces.Box(-np.inf, np.inf, spec.sizes("critic")[:1]), "observation")
        spec = PolicySpec(embedding, spec.action, spec.hidden, spec.activation)
        rng = generator(config.seed, Stream.WEIGHTS, counter=1)
        weights = initial_weights(spec, rng, actor_gain=0.0, critic_gain=0.01, log_std=0.0)
        weights |= storage.without_prefix("weights.", saved)
        self._engine = FusedEngine(spec, weights, storage.without_prefix("optimiser.", saved), ranks)
        self._scaler = RewardScaler.from_tensors(storage.without_prefix("scale.", saved)) if saved else RewardScaler()
        self._config, self.close = config, self._engine.close

    def update(
        self, rollout: Rollout, all_embeddings: np.ndarray, indices: slice | np.ndarray, plan: UpdatePlan
    ) -> np.ndarray:
        """Return the cost advantages of the transitions at `indices`, and train on them.

        `all_embeddings` are those of the rollout's (T + 1) * N observations, and then of its final ones.
        """
        config, outcomes = self._config, rollout.outcomes
        assert rollout.costs is not None and outcomes.costs is not None
        self._scaler.update(replace(outcomes, rewards=outcomes.costs), config.gamma)
        values, next_values = rollout.split_values(self._engine.outputs("critic", all_embeddings)[:, 0])
        costs = rollout.costs / self._scaler.scale
        advantages, returns = (
            array.ravel()[indices]
            for array in gae(
                costs, values, next_values, rollout.terminated, rollout.truncated, config.gamma, config.gae_lambda
            )
        )

        if plan.permutations.shape[1] != len(returns):  # they shuffle a recurrent policy's chunks
            rng = np.random.default_rng(plan.permutations[0])
            plan = replace(plan, permutations=np.array([rng.permutation(len(returns)) for _ in plan.permutations]))
        self._engine.update_critic(np.ascontiguousarray(all_embeddings[indices]), returns.astype(np.float32), plan)
        return advantages

    def tensors(self) -> Tensors:
        return {
            **storage.with_prefix("weights.", self._engine.weights()),
            **storage.with_prefix("optimiser.", self._engine.optimiser_state()),
            **storage.with_prefix("scale.", self._scaler.tensors()),
        }
