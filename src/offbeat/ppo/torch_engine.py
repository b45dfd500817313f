"""The torch engine: PPO's epochs by autograd, on any device and any number of ranks.

A minibatch's step has fixed shapes and reads nothing from the device, so that a CUDA graph can capture it. So the
early stop cannot leave the loop there: it sets a flag on the device, after which the actor's steps change nothing.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offbeat.cuda import graphs, transfers
from offbeat.cuda.graphs import Graphed, map_tensors, tf32
from offbeat.cuda.transfers import to_device
from offbeat.policies.actions import raw_bounds
from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.networks import ActorCritic
from offbeat.policies.spec import Network, PolicySpec
from offbeat.policies.torch_utils import limit_threads, usable_device
from offbeat.policies.trunk import embed_in_batches
from offbeat.ppo import engine
from offbeat.ppo.engine import ACTOR_LOSS_STATS, Batch, MinibatchStats, Objective, UpdatePlan, split_evenly
from offbeat.ppo.flat_adam import FlatAdam
from offbeat.ppo.torch_losses import Penalties, Transitions, actor_terms, cloning_losses, embed
from offbeat.ranks import ALONE, Ranks
from offbeat.storage import Tensors


class _StepSettings(NamedTuple):
    """The constants of a minibatch's step. Each combination has its own graph."""

    objective: Objective
    actor_max_grad_norm: float
    critic_max_grad_norm: float
    trains_actor: bool
    trains_critic: bool
    evaluates_actor: bool = True


class TorchEngine:
    """An `Engine` for any policy: with images, a GRU or the user's encoder too."""

    def __init__(
        self,
        spec: PolicySpec,
        weights: Tensors,
        optimiser_state: Tensors | None = None,
        device: str = "cpu",
        minibatch_size: int = 1,
        ranks: Ranks = ALONE,
    ) -> None:
        self.device, self._spec, self._ranks = usable_device(device), spec, ranks
        self.model = ActorCritic(spec, weights).to(self.device)
        self._optimisers = [self._make_adam(network, optimiser_state or {}) for network in spec.networks]
        self._bounds = to_device(raw_bounds(spec.action), self.device)

        self._schedules = torch.zeros(4, device=self.device)
        self._actor_learning_rate, self._critic_learning_rate, self._entropy_coef, self._reference_coef = (
            self._schedules
        )
        self._is_actor_active, self._always = torch.ones(2, dtype=torch.bool, device=self.device)

        # Ranks exchange their gradients between two graphs. A lone rank's step is one.
        self._step_alone = Graphed(self._sum_and_step, self.device, captures=not spec.memory)
        self._sum_graphed = Graphed(self._sum_over_minibatch, self.device, captures=not spec.memory)
        self._step_graphed = Graphed(self._step, self.device)

        # The limit also holds for a trunk that acts in this process. Convolutions and the user's encoder are exempt,
        # since they do far more work than their parameter count suggests.
        self._thread_limit = contextlib.ExitStack()
        if not (spec.preprocessor.image_fields or spec.encoder_width):
            n_parameters = sum(parameter.numel() for parameter in self.model.parameters())
            self._thread_limit.enter_context(limit_threads(n_parameters * minibatch_size))

    def embed(self, inputs: NetworkInputs) -> np.ndarray:
        trunk = self.model.actor.trunk
        return inputs.features if trunk is None else embed_in_batches(trunk, inputs, self.device)

    @torch.no_grad()
    def outputs(self, network: Network, embedding: np.ndarray) -> np.ndarray:
        with tf32(self.device):
            return self.model.get_submodule(network)(to_device(embedding, self.device)).cpu().numpy()

    def update(self, batch: Batch, plan: UpdatePlan) -> MinibatchStats:
        table = self.run_epochs(self._minibatches(batch, plan), plan, batch.reference.coef if batch.reference else 0.0)
        return self.split_stats(table.cpu().numpy())

    def run_epochs(
        self, minibatches: Iterable[tuple[Transitions, Penalties]], plan: UpdatePlan, reference_coef: float = 0.0
    ) -> Tensor:
        """Take a step on each minibatch. Return a table that is still on the device, for `split_stats`."""
        schedules = [plan.actor.learning_rate, plan.critic.learning_rate, plan.entropy_coef, reference_coef]
        self._schedules.copy_(to_device(np.array(schedules, np.float32), self.device))
        self._is_actor_active.fill_(True)
        settings = _StepSettings(
            plan.objective,
            plan.actor.max_grad_norm,
            plan.critic.max_grad_norm,
            trains_actor=plan.actor.learning_rate > 0,
            trains_critic=plan.critic.learning_rate > 0,
        )

        rows = []
        for transitions, penalties in minibatches:
            if self._ranks.count == 1:
                rows.append(self._step_alone(transitions, penalties, settings))
            else:
                sums = self._sum_graphed(transitions, penalties, settings)
                self._ranks.sum_in_place(sums)
                rows.append(self._step_graphed(sums, settings))
            if transfers.reads_are_free(self.device) and not self._is_actor_active:
                if self._spec.has_trunk:
                    break
                settings = settings._replace(trains_actor=False, evaluates_actor=False)
        return torch.stack(rows)

    def split_stats(self, table: np.ndarray) -> MinibatchStats:
        """The rows of `run_epochs` up to each network's stop."""
        was_active, actor, critic = np.split(table.astype(np.float64), [1, 1 + len(engine.ACTOR_STATS)], axis=1)
        n_evaluated = int(was_active.sum())
        return MinibatchStats(actor[:n_evaluated], critic[:n_evaluated] if self._spec.has_trunk else critic)

    @torch.no_grad()
    def shift_values(self, offset: float | Tensor) -> None:
        self.model.critic.layers[-1].get_parameter("bias").add_(offset)

    def weights(self) -> Tensors:
        return self.model.weights()

    def optimiser_state(self) -> Tensors:
        return {name: values for optimiser in self._optimisers for name, values in optimiser.state().items()}

    def close(self) -> None:
        self._thread_limit.close()

    def _sum_and_step(self, batch: Transitions, penalties: Penalties, settings: _StepSettings) -> Tensor:
        return self._step(self._sum_over_minibatch(batch, penalties, settings), settings)

    @torch.enable_grad()
    def _sum_over_minibatch(self, batch: Transitions, penalties: Penalties, settings: _StepSettings) -> Tensor:
        """One vector of sums over the transitions: their count, the statistics, and both networks' gradients."""
        actor, objective = self.model.actor, settings.objective
        with torch.set_grad_enabled(settings.trains_actor):
            embedding, terms = embed(actor, batch.inputs), {}
            if settings.evaluates_actor:
                terms = actor_terms(actor, embedding, batch, penalties, self._bounds, objective)
            cloning = cloning_losses(actor, penalties) if settings.evaluates_actor else None
        terms["value_loss"] = (self.model.critic(embedding)[:, 0] - batch.returns).square()

        count = batch.is_counted.sum()
        sums = dict.fromkeys(ACTOR_LOSS_STATS, torch.zeros_like(count))
        sums |= zip(terms, (torch.stack(list(terms.values())) * batch.is_counted).sum(dim=1), strict=True)
        if cloning is not None:
            sums["clone_loss"] = count * cloning.mean()
        loss = objective.value_coef * sums["value_loss"] + sums["policy_loss"] + sums["clone_loss"]
        loss = loss - self._entropy_coef * sums["entropy"] + self._reference_coef * sums["reference_kl"]
        loss = loss + objective.bound_coef * sums["bound_loss"]

        trained = self._optimisers if settings.trains_actor else self._optimisers[1:]
        parameters = [parameter for optimiser in trained for parameter in optimiser.parameters]
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return torch.cat(
            [torch.stack([count, *sums.values()]).detach(), *(part.detach().flatten() for part in gradients)]
        )

    def _step(self, sums: Tensor, settings: _StepSettings) -> Tensor:
        """Step both optimisers. Return whether the actor was still active, the `ACTOR_STATS` and the `CRITIC_STATS`."""
        (actor, critic), objective = self._optimisers, settings.objective
        means = sums[1:] / sums[0].clamp(min=1)
        actor_stats, value_loss = means[: len(ACTOR_LOSS_STATS)], means[len(ACTOR_LOSS_STATS)]
        kl = actor_stats[ACTOR_LOSS_STATS.index("kl")]

        was_active = self._is_actor_active.clone()
        self._is_actor_active &= ~(kl > objective.max_kl)
        actor_norm = critic_norm = torch.zeros_like(kl)
        if settings.trains_actor:
            learning_rate = self._actor_learning_rate
            if objective.desired_kl:
                adapted = adapted_learning_rate(learning_rate, kl, objective.desired_kl)
                learning_rate.copy_(torch.where(self._is_actor_active, adapted, learning_rate))
            gradient = means[-critic.size - actor.size : -critic.size]
            actor_norm = actor.step(gradient, learning_rate, settings.actor_max_grad_norm, self._is_actor_active)
        if settings.trains_critic:
            is_active = was_active if self._spec.has_trunk else self._always
            gradient = means[-critic.size :]
            critic_norm = critic.step(gradient, self._critic_learning_rate, settings.critic_max_grad_norm, is_active)
        others = torch.stack([actor_norm, self._actor_learning_rate, value_loss, critic_norm])
        return torch.cat([was_active[None].float(), actor_stats, others])

    def _minibatches(self, batch: Batch, plan: UpdatePlan) -> Iterator[tuple[Transitions, Penalties]]:
        """Move the batch to the device once, and take every minibatch from it there."""
        reference, demos, is_recurrent = batch.reference, batch.demonstrations, bool(self._spec.memory)
        arrays = Transitions._make(
            (
                () if is_recurrent else (batch.inputs.features, *batch.inputs.images),
                batch.actions,
                batch.logp_train,
                batch.advantages,
                batch.returns,
                None,
                batch.importance_weights,
                batch.masks,
                reference and reference.outputs,
            )
        )
        transitions = to_device(arrays, self.device)

        penalties = []
        for minibatch in range(plan.n_minibatches):
            fields: list[object] = [reference and reference.log_std]
            sequences = split_evenly(np.arange(demos.inputs.n_sequences if demos else 0), minibatch, plan.n_minibatches)
            if demos is not None and len(sequences):
                inputs, rows = demos.inputs.take_sequences(sequences)
                fields += [inputs if is_recurrent else (inputs.features, *inputs.images), demos.actions[rows]]
                fields += [demos.loss_weights[rows], None if demos.masks is None else demos.masks[rows]]
            penalties.append(Penalties(*to_device(fields, self.device)))

        for permutation in plan.permutations:
            for minibatch in range(plan.n_minibatches):
                rows = split_evenly(permutation, minibatch, plan.n_minibatches)
                if is_recurrent:
                    chunks, rows = batch.inputs.take_sequences(rows)
                # Where environments idle while they reset, sizes vary. Rounding them up keeps the graphs few.
                size = _rounded_up(len(rows)) if graphs.can_capture(self.device) and not is_recurrent else len(rows)
                is_counted = (np.arange(size) < len(rows)).astype(np.float32)
                indices, counted = to_device((np.resize(rows, size), is_counted), self.device)
                taken = take_rows(transitions, indices)._replace(is_counted=counted)
                yield taken._replace(inputs=chunks) if is_recurrent else taken, penalties[minibatch]

    def _make_adam(self, network: Network, saved: Tensors) -> FlatAdam:
        parameters = self.model.get_submodule(network).named_parameters(prefix=network)
        return FlatAdam(network, {name: parameter for name, parameter in parameters if parameter.requires_grad}, saved)


def take_rows(transitions: Transitions, indices: Tensor) -> Transitions:
    return map_tensors(lambda values: values.index_select(0, indices), transitions)


def adapted_learning_rate(learning_rate: Tensor, kl: Tensor, desired_kl: float) -> Tensor:
    """The rule that `offbeat.ppo.engine` states."""
    lower = (learning_rate / engine.ADAPTATION_FACTOR).clamp(min=engine.MIN_ADAPTED_RATE)
    higher = (learning_rate * engine.ADAPTATION_FACTOR).clamp(max=engine.MAX_ADAPTED_RATE)
    is_too_small = (kl > engine.ROUNDING_KL) & (kl < desired_kl / 2)
    return torch.where(kl > 2 * desired_kl, lower, torch.where(is_too_small, higher, learning_rate))


def _rounded_up(size: int) -> int:
    """To four significant bits, which adds at most an eighth."""
    unit = 1 << max(0, size.bit_length() - 4)
    return -(-size // unit) * unit
