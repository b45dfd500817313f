"""SAC's torch engine: the losses of `offbeat.sac.losses` in autograd, for a trunk or a GPU."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.cuda.graphs import Graphed
from offbeat.offpolicy.engine import Batches, UpdatePlan
from offbeat.offpolicy.torch_parts import Batch, Networks, TorchState
from offbeat.policies.distributions import HALF_LOG_TWO_PI
from offbeat.policies.spec import PolicySpec
from offbeat.policies.squashed_gaussian import LOG_STD_CENTRE, LOG_STD_RADIUS, MAX_VALUE, atoms
from offbeat.sac.config import SACConfig
from offbeat.sac.losses import FIRST_ACTOR_STAT, LOG_TEMPERATURE, MAX_LOG_TEMPERATURE, MIN_LOG_TEMPERATURE, STATS
from offbeat.storage import Tensors


def sample_actions(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Raw actions, (batch size, dimensions), and their log-densities, (batch size,)."""
    mean, unbounded_log_std = outputs.chunk(2, dim=1)
    log_std = LOG_STD_CENTRE + LOG_STD_RADIUS * unbounded_log_std.tanh()
    u = mean + log_std.exp() * noise
    log_jacobian = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))  # log(1 - tanh(u)^2), for any u
    return u.tanh(), -(0.5 * noise.square() + log_std + HALF_LOG_TWO_PI + log_jacobian).sum(dim=1)


def project(returns: Tensor, probs: Tensor) -> Tensor:
    """Spread each probability over the two atoms around its return. All three are (batch size, atoms)."""
    last_atom = probs.shape[1] - 1
    positions = ((returns + MAX_VALUE) * (last_atom / (2 * MAX_VALUE))).nan_to_num().clamp(0, last_atom)
    below = positions.floor().clamp(max=last_atom - 1)
    mass_above, index = probs * (positions - below), below.long()
    return torch.zeros_like(probs).scatter_add(1, index, probs - mass_above).scatter_add(1, index + 1, mass_above)


class TorchEngine:
    """An `Engine` for any architecture, on any device."""

    def __init__(self, config: SACConfig, spec: PolicySpec, state: Tensors, updates: int) -> None:
        self._config, self._dimensions = config, spec.action.width
        self._state = torch_state = TorchState(config, spec, state, LOG_TEMPERATURE)
        self._log_temperature = torch_state.online.get_parameter(LOG_TEMPERATURE)
        self._critic_optimiser = torch_state.optimiser(spec.networks[1:], updates, has_trunk=True)
        actor_steps = math.ceil(updates / config.actor_every)
        self._actor_optimiser = torch_state.optimiser(("actor", LOG_TEMPERATURE), actor_steps, has_trunk=False)
        self._atoms = torch.tensor(atoms(spec.atoms), device=torch_state.device)
        self._pessimism = torch.tensor(config.pessimism_for(has_terminations=False), device=torch_state.device)
        self._target_entropy = torch.tensor(self._dimensions * config.target_entropy, device=torch_state.device)
        self._no_actor_stats = torch.full((len(STATS) - FIRST_ACTOR_STAT,), math.nan, device=torch_state.device)
        self.networks, self._graphed_step = torch_state.online, Graphed(self.step, torch_state.device)

    def update(self, batches: Batches, plan: UpdatePlan) -> np.ndarray:
        return self.update_on_device(batches, plan).cpu().numpy()

    def update_on_device(self, batches: Batches, plan: UpdatePlan) -> Tensor:
        """`update`, for batches that may be tensors already. It reads nothing from the device."""
        self._pessimism.fill_(self._config.pessimism_for(plan.has_terminations))
        self._target_entropy.fill_(self._dimensions * self._config.target_entropy_for(plan.cost_multiplier))
        return self._state.run(self._graphed_step, batches, plan, period=self._config.actor_every)

    def step(self, batch: Batch, updates_before: int) -> Tensor:
        """One gradient step. Return its `STATS`."""
        online = self._state.online
        target_probs, clipped_mass = self._target_distributions(batch)
        embedding = online.embed(batch.features, batch.images)
        log_probs = _critic_logits(online, embedding, batch.actions).log_softmax(dim=3)
        losses = -(target_probs[:, None] * log_probs).sum(dim=3).mean(dim=2)
        self._critic_optimiser.minimise(losses.sum())
        self._critic_optimiser.update_targets()

        critic_stats = torch.stack([losses[0].mean(), (log_probs[0].exp() @ self._atoms).mean(), clipped_mass])
        steps_actor = updates_before % self._config.actor_every == 0
        actor_stats = self._step_actor(embedding.detach(), batch) if steps_actor else self._no_actor_stats
        return torch.cat([critic_stats, actor_stats]).detach()

    def weights(self) -> Tensors:
        return self._state.weights()

    def state(self) -> Tensors:
        return self._state.state()

    def close(self) -> None:
        pass

    @torch.no_grad()
    def _target_distributions(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The target of each pair of critics, (pairs, batch size, atoms), and the first's mass beyond the atoms."""
        online, target, pessimism = self._state.online, self._state.target, self._pessimism
        actor_outputs = online.mlps[0](online.embed(batch.next_features, batch.next_images))
        actions, logp = sample_actions(actor_outputs, batch.next_noise)
        next_embedding = target.embed(batch.next_features, batch.next_images)
        probs, *cost_probs = _critic_logits(target, next_embedding, actions).softmax(dim=3)

        values = probs @ self._atoms
        first_weight = (1 - pessimism) / 2 + pessimism * (values[0] <= values[1]).float()
        mixture = torch.lerp(probs[1], probs[0], first_weight[:, None])
        soft_values = self._atoms - self._state.schedules.entropy_coef * self._log_temperature.exp() * logp[:, None]
        returns = batch.returns[:, None] + batch.discounts[:, None] * soft_values
        targets = [project(returns, mixture)]
        for pair in cost_probs:
            targets.append(project(batch.cost_returns + batch.discounts[:, None] * self._atoms, pair.mean(dim=0)))
        return torch.stack(targets), (mixture * (returns.abs() > MAX_VALUE)).sum(dim=1).mean()

    def _step_actor(self, embedding: Tensor, batch: Batch) -> Tensor:
        online, schedules = self._state.online, self._state.schedules
        temperature = schedules.entropy_coef * self._log_temperature.detach().exp()[0]
        actions, logp = sample_actions(online.mlps[0](embedding), batch.noise)
        values = (_critic_logits(online, embedding, actions).softmax(dim=3) @ self._atoms).mean(dim=(1, 2))
        q_value = (values[0] - schedules.cost_multiplier * values[1:].sum()) / (1 + schedules.cost_multiplier)
        entropy = -logp.mean()
        starting_actions = batch.starting_actions if batch.starting_actions.shape[1] else actions.detach()
        imitation_loss = (actions - starting_actions).square().sum(dim=1).mean()

        actor_loss = -temperature * entropy - schedules.q_coef * q_value + schedules.imitation_coef * imitation_loss
        temperature_loss = self._log_temperature[0] * (entropy.detach() - self._target_entropy)
        self._actor_optimiser.minimise(actor_loss + temperature_loss)
        self._log_temperature.detach().clamp_(MIN_LOG_TEMPERATURE, MAX_LOG_TEMPERATURE)
        return torch.stack([entropy, temperature, imitation_loss])


def _critic_logits(networks: Networks, embedding: Tensor, actions: Tensor) -> Tensor:
    """(pairs, 2, batch size, atoms): the reward's critics, and then any of the cost."""
    inputs = torch.cat([embedding, actions], dim=1)
    return torch.stack([critic(inputs) for critic in networks.mlps[1:]]).unflatten(0, (-1, 2))
