"""DQN's fused engine: its gradient steps in a compiled Numba kernel, on two threads."""

import math

import numpy as np

from offbeat import storage
from offbeat.dqn.columns import in_columns
from offbeat.dqn.config import DQNConfig
from offbeat.dqn.kernels import QNetwork, train
from offbeat.dqn.losses import STATS
from offbeat.offpolicy.engine import STATE_ROWS, Batches, UpdatePlan
from offbeat.offpolicy.flat_buffers import copy_of, parameter_buffers, scratch_buffers, state_views
from offbeat.offpolicy.team import Team
from offbeat.policies.spec import PolicySpec
from offbeat.storage import Tensors


class FusedEngine:
    """An `Engine` for plain MLPs on the CPU. It never imports torch."""

    def __init__(self, config: DQNConfig, spec: PolicySpec, state: Tensors) -> None:
        shapes, sizes = spec.shapes("actor"), spec.sizes("actor")
        self._heads = spec.q_heads
        self._network = QNetwork(
            state=parameter_buffers(shapes, len(STATE_ROWS)),
            sizes=np.array(sizes),
            offsets=self._heads.offsets,
            tau=config.tau,
            scratch=scratch_buffers(sizes, math.ceil(config.batch_size / 2), 2),
            grads=parameter_buffers(shapes, 2),
        )
        self._state = state_views(self._network.state, shapes)
        for name, view in self._state.items():
            view[...] = state[name]
        self._team = Team()

    def update(self, batches: Batches, plan: UpdatePlan) -> np.ndarray:
        shares = np.zeros((len(batches.returns), 2, len(STATS)))
        self._team.run(train, self._network, in_columns(batches, self._heads), plan, shares)
        return shares.sum(axis=1)

    def weights(self) -> Tensors:
        return copy_of(storage.without_prefix("weights.", self._state))

    def state(self) -> Tensors:
        return copy_of(self._state)

    def close(self) -> None:
        self._team.close()
