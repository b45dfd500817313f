"""One DreamerV3 update (Hafner et al., 2023), with Plan2Explore's ensemble and explorer (Sekar et al., 2020).

Read `Learner.step` and `Learner.losses` first. They have fixed shapes, take their random numbers as inputs and read
nothing on the host, so a CUDA graph can capture them. The learner touches no environment and no file.
"""

import math
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from offbeat.cuda.graphs import Graphed, tf32
from offbeat.dreamer.acceleration import Compiler, Interruptible, flush_denormals
from offbeat.dreamer.actor_critic import ActorCritic, ImaginationLosses, ImaginedTrajectory, imagination_starts
from offbeat.dreamer.batch import Batch, make_batch
from offbeat.dreamer.config import DreamerConfig
from offbeat.dreamer.disagreement import Disagreement
from offbeat.dreamer.engine import Engine
from offbeat.dreamer.fused.engine import FusedEngine
from offbeat.dreamer.maths import one_hot
from offbeat.dreamer.networks import Networks
from offbeat.dreamer.optimiser import LaProp
from offbeat.dreamer.policy import Agent
from offbeat.dreamer.spec import AgentSpec
from offbeat.dreamer.torch_engine import TorchEngine
from offbeat.dreamer.world_model import LOSS_WEIGHTS, BonusHead, MaskHead, WorldModel
from offbeat.errors import RunError
from offbeat.exploration.bonus import BONUS_COEF, optimistic_bonus
from offbeat.policies.torch_utils import seeded_torch, to_numpy, usable_device
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

REPLAY_CRITIC_WEIGHT = 0.3


class Losses(NamedTuple):
    """The result of an update's forward pass."""

    terms: list[Tensor]
    """They sum to the loss: any explorer's term, and then the rest. They reach no parameter in common."""
    metrics: dict[str, Tensor]
    replay_updates: dict[str, Tensor]
    """(T, B, ...) values to write back to the replayed steps: `h`, `z`, and a latent ensemble's `novelty`."""
    imagination: list[ImaginationLosses]
    """One for each of `Networks.actor_critics`."""


class Learner:
    """Trains all the networks on replayed sequences, with one loss and one optimiser."""

    def __init__(self, config: DreamerConfig, spec: AgentSpec) -> None:
        self.config, self.spec = config, spec
        self.device = usable_device(config.device)
        with seeded_torch(int(generator(config.seed, Stream.WEIGHTS).integers(2**63))):
            self.networks = Networks(config, spec).to(self.device)
        self.optimiser = LaProp(self.networks.parameters(), config.learning_rate, config.warmup_updates)
        self.updates = 0
        self.reward_unit = 1.0
        """The networks' rewards and values are multiples of this."""

        self._inverse_largest_reward = torch.zeros((), device=self.device)
        self._rollouts_per_start = 2 if config.paired_dreams else 1
        self._compiler = Compiler(config.compile)
        self._engine = self._make_engine()
        self._graphed_step = Graphed(self.step, self.device)

    def enable_masks(self) -> None:
        """Add the mask head, after which sequences must have action masks. The first mask can come at any step."""
        if self.networks.mask_head is not None:
            return
        with seeded_torch(int(generator(self.config.seed, Stream.WEIGHTS, 1).integers(2**63))):
            self.networks.mask_head = MaskHead(self.spec).to(self.device)
        self.optimiser.add_parameters(self.networks.mask_head.parameters())
        for actor_critic in self.networks.actor_critics():
            actor_critic.actor.is_trained_with_masks = True
        self._engine = self._make_engine()

    def make_collecting_agent(self) -> Agent:
        """An agent with the newest weights and any explorer, which must be given noise."""
        networks = self.networks
        explorer = None if networks.explorer is None else networks.explorer.actor
        agent = Agent(self.spec, networks.world.encoder, networks.world.rssm, networks.task.actor, explorer)
        if self.config.engine == "fused":  # the engine is replaced when masks begin
            agent.fast_step = lambda *inputs: cast("FusedEngine", self._engine).act(agent, *inputs)
        return agent

    def fit_obs_scaling(self, low: np.ndarray, high: np.ndarray) -> None:
        """Fit the encoder's units to the range of each entry of the observation's vector part."""
        encoder = self.networks.world.encoder
        is_untrained = self.updates == 0 and self.config.init is None
        encoder.scaling = encoder.scaling.refit(low, high, is_untrained=is_untrained)

    def compile(self, sequences: Tensors, interruptible: Interruptible) -> None:
        """Compile the update for such sequences, unless that is done. Nothing is learned, so a signal may stop it."""
        with tf32(self.device):  # as the update runs, or it would be compiled again
            self._engine.warm_up(lambda: self._forward_backward(self.make_batch(sequences)), interruptible)

    def update(
        self, sequences: Tensors, learning_rate_factor: float = 1.0, largest_reward: float = 1.0
    ) -> tuple[dict[str, float], Tensors]:
        """Make one update on a sample of the replay buffer. Returns the metrics, and `Losses.replay_updates`.

        `largest_reward` is the largest magnitude of a reward so far, in the environment's units.
        """
        self._inverse_largest_reward.fill_(self.reward_unit / largest_reward if largest_reward else 0)
        self.optimiser.learning_rate_factor.fill_(learning_rate_factor)
        with flush_denormals():
            device_metrics, replay_updates = self._engine.run(self._graphed_step, self.make_batch(sequences))
        self.updates += 1

        values = torch.stack(list(device_metrics.values())).tolist()  # one transfer for all of them
        metrics = dict(zip(device_metrics, values, strict=True))
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise RunError(
                    f"Update {self.updates} made {name} non-finite, although the environment's numbers were finite. "
                    "Lower the learning rate."
                )
        metrics["imagined_return"] *= self.reward_unit
        return metrics, to_numpy(replay_updates)

    def make_batch(self, sequences: Tensors) -> Batch:
        return make_batch(
            sequences,
            self.config,
            self.spec,
            rng=generator(self.config.seed, Stream.IMAGINATION, self.updates),
            obs_scaling=self.networks.world.encoder.scaling,
            reward_unit=self.reward_unit,
            has_masks=self.networks.mask_head is not None,
            device=self.device,
        )

    def step(self, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The part of `update` that runs on the device: the losses, the optimiser's step and the target update."""
        losses = self._forward_backward(batch)
        gradient_norm = self._engine.optimiser_step()
        for actor_critic, imagination in zip(self.networks.actor_critics(), losses.imagination, strict=True):
            actor_critic.update_targets(imagination.return_percentiles)

        metrics = {name: value.detach() for name, value in losses.metrics.items()}
        return metrics | {"gradient_norm": gradient_norm}, losses.replay_updates

    def losses(self, batch: Batch) -> Losses:
        """The forward pass of an update, in the paper's order."""
        networks = self.networks
        actions = networks.task.actor.encode(batch.actions)
        discounts = self.config.gamma * (~batch.is_terminal).float()

        # World model learning, on the replayed sequences. An explorer may learn from them on another core meanwhile.
        states, posterior = self._observe(batch, previous_actions=actions[:-1])
        start_states, noise = self._start_states(states), batch.imagination_noise
        if networks.explorer is not None:
            explorers_losses = self._engine.start(partial(self._explorers_losses, start_states, noise[1]))
        total, metrics = self._world_model_loss(batch, states, posterior, discounts)
        replay_updates = self._states_to_store(states)

        # The source of the intrinsic reward, on the same sequences.
        if networks.ensemble is not None:
            metrics["ensemble_loss"], disagreement = self._ensemble_loss(batch, states, actions[1:], posterior)
            total = total + metrics["ensemble_loss"]
            replay_updates["novelty"] = disagreement * ~batch.is_last
        if networks.bonus_head is not None and batch.disagreement is not None:
            bonus_loss = self._engine.compiled(BonusHead.loss)
            metrics["bonus_loss"] = bonus_loss(networks.bonus_head, states.detach(), batch.disagreement).mean()
            total = total + metrics["bonus_loss"]

        # Actor and critic learning, on rollouts that are imagined from the replayed states.
        task = self._actor_critic_losses(networks.task, self._imagine(networks.task, start_states, noise[0]))
        total = total + task.metrics["actor_loss"] + task.metrics["critic_loss"]
        metrics |= task.metrics

        # The task's critic also learns on the replayed sequences.
        metrics["replay_critic_loss"] = self._replay_critic_loss(batch, states, discounts, task)
        total = total + REPLAY_CRITIC_WEIGHT * metrics["replay_critic_loss"]
        if networks.explorer is None:
            return Losses([total], metrics, replay_updates, [task])

        explorer, metrics["intrinsic_reward"] = explorers_losses()
        metrics |= {f"explorer_{name}": value for name, value in explorer.metrics.items()}
        explorers_term = explorer.metrics["actor_loss"] + explorer.metrics["critic_loss"]
        return Losses([explorers_term, total], metrics, replay_updates, [task, explorer])

    def _make_engine(self) -> Engine:
        if self.config.engine == "torch":
            return TorchEngine(self.spec, self.networks, self.optimiser, self._compiler)
        return FusedEngine(self.spec, self.networks, self.optimiser)

    @torch.enable_grad()
    def _forward_backward(self, batch: Batch) -> Losses:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.config.precision == "bf16"):
            losses = self.losses(batch)
        self._engine.backward(losses.terms)
        return losses

    def _observe(self, batch: Batch, previous_actions: Tensor) -> tuple[Tensor, Tensor]:
        """Run the RSSM over the sequences. Returns (T, B, state) model states, and the posterior's probabilities."""
        embeddings = self.networks.world.encoder(batch.obs).unflatten(0, batch.rewards.shape)
        h, z = batch.initial_h, one_hot(batch.initial_z, self.spec.size.classes).flatten(1)
        return self._engine.observe(embeddings, h, z, previous_actions, batch.is_first, batch.posterior_noise)

    def _world_model_loss(
        self, batch: Batch, states: Tensor, posterior: Tensor, discounts: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum of the world model's losses, and the mean of each."""
        config, networks = self.config, self.networks
        per_step = self._engine.compiled(WorldModel.losses)(
            networks.world,
            states.flatten(0, 1),
            posterior.flatten(0, 1),
            obs=batch.obs,
            rewards=batch.rewards.flatten(),
            discounts=discounts.flatten(),
            vector_weight=config.vector_weight,
            free_nats=config.free_nats,
            detach_reward_head=config.explore == "pure",
        )
        metrics = {name: values.mean() for name, values in per_step.items()}
        loss = torch.stack([weight * metrics[name] for name, weight in LOSS_WEIGHTS.items()]).sum()

        if networks.mask_head is not None and batch.masks is not None:
            mask_loss = self._engine.compiled(MaskHead.loss)
            metrics["mask_loss"] = mask_loss(networks.mask_head, states, batch.masks).mean()
            loss = loss + metrics["mask_loss"]
        return loss, metrics

    def _states_to_store(self, states: Tensor) -> dict[str, Tensor]:
        """Model states as the replay buffer keeps them, with z as class indices."""
        h, z = self.networks.world.split_state(states.detach())
        return {"h": h, "z": z.unflatten(-1, (-1, self.spec.size.classes)).argmax(dim=-1)}

    def _ensemble_loss(self, batch: Batch, states: Tensor, actions: Tensor, posterior: Tensor) -> tuple[Tensor, Tensor]:
        """The ensemble's loss at predicting the next posterior, and its (T, B) disagreement about each action."""
        ensemble = self.networks.ensemble
        assert ensemble is not None
        h, z = self.networks.world.split_state(states.detach())
        disagreement, predictions = self._engine.compiled(Disagreement.forward)(ensemble, h, z, actions)
        is_same_episode = ~batch.is_first[1:]
        loss = ensemble.loss(predictions[:, :-1], posterior[1:]) * is_same_episode
        return loss.mean(), disagreement

    def _start_states(self, states: Tensor) -> Tensor:
        """The (N, state) replayed states that imagined rollouts start from, ordered by (pair, step, sequence)."""
        starts = imagination_starts(self.config.batch_length, self.config.imagine_every)
        return states.detach()[starts].flatten(0, 1).repeat(self._rollouts_per_start, 1)

    @torch.no_grad()
    def _imagine(self, actor_critic: ActorCritic, start_states: Tensor, noise: Tensor) -> ImaginedTrajectory:
        """Roll the actor out in the world model. A pure explorer gets none of the task's rewards."""
        world = self.networks.world
        states, actions, masks = self._engine.imagine(actor_critic.actor, start_states, noise)
        discounts = self._engine.compiled(WorldModel.predict_discounts)(world, states)
        rewards = torch.zeros_like(discounts[1:])
        if actor_critic is self.networks.task or self.config.explore == "bonus":
            rewards = self._engine.compiled(WorldModel.predict_rewards)(world, states[1:])
        return ImaginedTrajectory(states, actions, rewards, discounts, masks)

    @torch.no_grad()
    def _with_explorers_rewards(self, trajectory: ImaginedTrajectory) -> tuple[ImaginedTrajectory, Tensor]:
        """Put the rewards in units of the largest, and add the bonus. Also returns the mean disagreement.

        The bonus is never negative, so it never pays the explorer to end an episode.
        """
        disagreement = self._engine.compiled(_imagined_disagreement)(self.networks, trajectory)
        weights = trajectory.loss_weights()
        mean = (weights * disagreement).sum() / weights.sum().clamp(min=1e-8)

        config = self.config
        discounts = trajectory.discounts * (config.explorer_gamma / config.gamma)  # they include the task's gamma
        bonus = BONUS_COEF * disagreement
        if config.ensemble == "states":  # only then is the disagreement a probability, which is 1 for the untried
            bonus = optimistic_bonus(disagreement, config.explorer_gamma)
            discounts[1:] *= 1 - disagreement
        rewards = trajectory.rewards * self._inverse_largest_reward + config.intrinsic_scale * bonus
        return trajectory._replace(rewards=rewards, discounts=discounts), mean

    def _explorers_losses(self, start_states: Tensor, noise: Tensor) -> tuple[ImaginationLosses, Tensor]:
        """The explorer's losses in imagination, and the mean disagreement that it met."""
        explorer = self.networks.explorer
        assert explorer is not None
        trajectory, disagreement = self._with_explorers_rewards(self._imagine(explorer, start_states, noise))
        return self._actor_critic_losses(explorer, trajectory), disagreement

    def _actor_critic_losses(self, actor_critic: ActorCritic, trajectory: ImaginedTrajectory) -> ImaginationLosses:
        config = self.config
        is_explorer = actor_critic is self.networks.explorer
        return self._engine.compiled(ActorCritic.imagination_losses)(
            actor_critic,
            trajectory,
            return_lambda=config.return_lambda,
            entropy_coef=config.entropy_coef,
            barrier_coef=config.explorer_barrier if is_explorer else config.barrier_coef,
        )

    def _replay_critic_loss(
        self, batch: Batch, states: Tensor, discounts: Tensor, imagination: ImaginationLosses
    ) -> Tensor:
        """The task critic's mean loss on the replayed steps. It shapes the states too, except in pure exploration."""
        config = self.config
        per_step = self._engine.compiled(ActorCritic.replay_critic_loss)(
            self.networks.task,
            states.detach() if config.explore == "pure" else states,
            rewards=batch.rewards[1:],
            discounts=discounts[1:],
            lambdas=config.return_lambda * ~batch.is_last[1:],
            imagined_returns=imagination.start_returns.view(self._rollouts_per_start, -1).mean(dim=0),
            imagine_every=config.imagine_every,
        )
        return (per_step * ~batch.is_last[:-1]).mean()


def _imagined_disagreement(networks: Networks, trajectory: ImaginedTrajectory) -> Tensor:
    """The (H, N) disagreement about each imagined action's outcome. It is that action's reward, for REINFORCE."""
    states, actions = trajectory.states[:-1], networks.task.actor.encode(trajectory.actions)
    if networks.bonus_head is not None:
        return networks.bonus_head(states, actions)
    assert networks.ensemble is not None
    disagreement, _ = networks.ensemble(*networks.world.split_state(states), actions)
    return disagreement
