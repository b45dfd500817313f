"""SAC's fused engine: its gradient steps in a compiled Numba kernel, on two threads."""

import math

import numpy as np

from offbeat import storage
from offbeat.offpolicy.engine import STATE_ROWS, Batches, UpdatePlan
from offbeat.offpolicy.flat_buffers import copy_of, parameter_buffers, scratch_buffers, state_views
from offbeat.offpolicy.team import Team
from offbeat.policies.compiled import aligned_zeros
from offbeat.policies.spec import PolicySpec
from offbeat.policies.squashed_gaussian import atoms
from offbeat.sac.config import SACConfig
from offbeat.sac.kernels import Networks, Objective, Workspace, train
from offbeat.sac.losses import FIRST_ACTOR_STAT, LOG_TEMPERATURE, STATS
from offbeat.storage import Tensors


class FusedEngine:
    """An `Engine` for plain MLPs on the CPU. It never imports torch."""

    def __init__(self, config: SACConfig, spec: PolicySpec, state: Tensors) -> None:
        actor_shapes, critic_shapes = spec.shapes("actor"), spec.shapes("critic")
        batch_size, dimensions = config.batch_size, spec.action.width
        n_critics = len(spec.networks) - 1
        self._networks = networks = Networks(
            actor=parameter_buffers(actor_shapes, len(STATE_ROWS)),
            actor_sizes=np.array(spec.sizes("actor")),
            critic_columns=np.flatnonzero(~spec.is_actor_input),
            critics=parameter_buffers(critic_shapes, n_critics, len(STATE_ROWS)),
            critic_sizes=np.array(spec.sizes("critic")),
            log_temperature=aligned_zeros(len(STATE_ROWS), 1),
        )
        self._workspace = Workspace(
            actor_scratch=scratch_buffers(spec.sizes("actor"), math.ceil(batch_size / 2), 2),
            actor_grads=parameter_buffers(actor_shapes, 2),
            critic_scratch=scratch_buffers(spec.sizes("critic"), batch_size, 2),
            critic_grads=parameter_buffers(critic_shapes, 2),
            actions=aligned_zeros(2, batch_size, dimensions),
            logp=aligned_zeros(2, batch_size),
            target_probs=aligned_zeros(n_critics, batch_size, spec.atoms),
            target_values=aligned_zeros(n_critics, batch_size),
            values=aligned_zeros(2, batch_size),
            action_grads=aligned_zeros(n_critics, batch_size, dimensions),
            atoms=atoms(spec.atoms),
        )
        self._config, self._dimensions = config, dimensions

        self._state: Tensors = {}
        for network, buffer in zip(spec.networks, (networks.actor, *networks.critics), strict=True):
            self._state |= state_views(buffer, spec.shapes(network))
        self._weights = storage.without_prefix("weights.", self._state)
        self._state |= state_views(networks.log_temperature, {LOG_TEMPERATURE: (1,)})
        for name, view in self._state.items():
            view[...] = state[name]
        self._team = Team()

    def update(self, batches: Batches, plan: UpdatePlan) -> np.ndarray:
        config = self._config
        pessimism = config.pessimism_for(plan.has_terminations)
        target_entropy = self._dimensions * config.target_entropy_for(plan.cost_multiplier)
        objective = Objective(config.tau, pessimism, target_entropy, config.actor_every)
        shares = np.zeros((len(batches.returns), 2, len(STATS)))
        self._team.run(train, self._networks, self._workspace, objective, batches, plan, shares)
        stats = shares.sum(axis=1)
        skips_actor = (plan.updates_before + np.arange(len(stats))) % config.actor_every != 0
        stats[skips_actor, FIRST_ACTOR_STAT:] = np.nan
        return stats

    def weights(self) -> Tensors:
        return copy_of(self._weights)

    def state(self) -> Tensors:
        return copy_of(self._state)

    def close(self) -> None:
        self._team.close()
