"""DQN's torch engine: the loss of `offbeat.dqn.losses` in autograd, for a trunk or a GPU."""

import numpy as np
import torch
from torch import Tensor

from offbeat.cuda.graphs import Graphed
from offbeat.dqn.columns import in_columns
from offbeat.dqn.config import DQNConfig
from offbeat.dqn.losses import MARGIN
from offbeat.offpolicy.engine import Batches, UpdatePlan
from offbeat.offpolicy.torch_parts import Batch, Networks, TorchState
from offbeat.policies.spec import PolicySpec
from offbeat.storage import Tensors


class TorchEngine:
    """An `Engine` for any architecture, on any device."""

    def __init__(self, config: DQNConfig, spec: PolicySpec, state: Tensors, updates: int) -> None:
        self._heads = spec.q_heads
        self._state = TorchState(config, spec, state)
        self._optimiser = self._state.optimiser(spec.networks, updates, has_trunk=True)
        # The mean over heads of each head's mean advantage is a product with these.
        sizes = np.diff(self._heads.offsets)
        shares = np.repeat(1 / (sizes * len(sizes)), sizes)
        self._column_shares = torch.tensor(shares, dtype=torch.float32, device=self._state.device)
        self._graphed_step = Graphed(self.step, self._state.device)

    def update(self, batches: Batches, plan: UpdatePlan) -> np.ndarray:
        return self._state.run(self._graphed_step, in_columns(batches, self._heads), plan).cpu().numpy()

    def step(self, batch: Batch, updates_before: int) -> Tensor:
        """One gradient step. Return its `STATS`."""
        online, target = self._state.online, self._state.target
        with torch.no_grad():
            next_columns = self._best_columns(
                _outputs(online, batch.next_features, batch.next_images), batch.next_masks
            )
            next_values = self._q_values(_outputs(target, batch.next_features, batch.next_images), next_columns)

        outputs = _outputs(online, batch.features, batch.images)
        values = self._q_values(outputs, batch.actions)
        td_loss = 0.5 * (values - batch.returns - batch.discounts * next_values).square().mean()
        imitation_loss = self._margin_loss(outputs, batch) if batch.starting_actions.shape[1] else td_loss.new_zeros(())

        self._optimiser.minimise(td_loss + self._state.schedules.imitation_coef * imitation_loss)
        self._optimiser.update_targets()
        return torch.stack([td_loss, values.mean(), imitation_loss]).detach()

    def weights(self) -> Tensors:
        return self._state.weights()

    def state(self) -> Tensors:
        return self._state.state()

    def close(self) -> None:
        pass

    def _best_columns(self, outputs: Tensor, legal: Tensor) -> Tensor:
        advantages = outputs[:, :-1].masked_fill(~legal, -torch.inf) if legal.shape[1] else outputs[:, :-1]
        return torch.stack([first + advantages[:, first:last].argmax(dim=1) for first, last in self._heads.ranges], 1)

    def _q_values(self, outputs: Tensor, columns: Tensor) -> Tensor:
        return outputs[:, -1] + outputs.gather(1, columns).mean(dim=1) - outputs[:, :-1] @ self._column_shares

    def _margin_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        # Taking the margin from the starting action is as good as adding it to the others.
        lowered = outputs - torch.zeros_like(outputs).scatter(1, batch.starting_actions, MARGIN)
        rivals = self._best_columns(lowered, batch.masks)
        return (lowered.gather(1, rivals) - lowered.gather(1, batch.starting_actions)).mean()


def _outputs(networks: Networks, features: Tensor, images: tuple[Tensor, ...]) -> Tensor:
    return networks.mlps[0](networks.embed(features, images))
