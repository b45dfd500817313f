"""The Dreamer learner: replayed rows in, metrics and fresh states out. It touches no environment and no file.

`step` has fixed shapes, takes its random numbers as inputs and reads nothing on the host, so a CUDA graph
can capture it.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from offbeat import storage
from offbeat.dreamer import machine
from offbeat.dreamer.actor import Actor
from offbeat.dreamer.actor_critic import ActorCritic, ImaginationLosses, ImaginedTrajectory, dream_starts
from offbeat.dreamer.codecs import Observed
from offbeat.dreamer.config import DreamerConfig
from offbeat.dreamer.disagreement import Disagreement
from offbeat.dreamer.masks import MaskHead
from offbeat.dreamer.maths import one_hot
from offbeat.dreamer.optimiser import LaProp
from offbeat.dreamer.replay import obs_of
from offbeat.dreamer.scaling import Scaling
from offbeat.dreamer.spec import UNIMIX, AgentSpec
from offbeat.dreamer.weights import first_misfit, load_exactly
from offbeat.dreamer.world import LOSS_WEIGHTS, WorldModel
from offbeat.errors import RunError
from offbeat.policies.modules import usable_device
from offbeat.policies.seeding import seeded_torch
from offbeat.policies.tensors import to_numpy
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

REPLAY_CRITIC_WEIGHT = 0.3
# Disagreement has no natural unit, and under the usual floor of 1 it would lose to the entropy bonus.
EXPLORER_LEAST_RANGE = 1e-3
_LARGEST_UNIFORM = np.float32(1 - 2**-24)
_FOR_THE_TASK = ("task.", "world.reward.")
_FOR_EXPLORING = ("ensemble.", "explorer.")


class Batch(NamedTuple):
    """T rows of B sequences, as (T, B, ...)."""

    obs: Observed
    """With its two leading axes flattened."""
    rewards: Tensor
    first: Tensor
    last: Tensor
    terminal: Tensor
    actions: Tensor
    """(T + 1, B, columns), raw: entry t led to row t, and entry t + 1 was taken from it."""
    h: Tensor
    z: Tensor
    """(B, ...): the stored state before row 0, with z as indices."""
    posterior_noise: Tensor
    dream_noise: Tensor
    """(behaviours, H, dreams, categoricals + action columns), uniform. Any masks' options follow those."""
    masks: Tensor | None = None
    """(T, B, options): those of the actions taken from the rows."""


class Networks(nn.Module):
    def __init__(self, config: DreamerConfig, spec: AgentSpec) -> None:
        super().__init__()
        size = spec.size
        self.world, self.task = WorldModel(spec), ActorCritic(spec)
        shape = (size.recurrent, spec.action.width, size.categoricals, size.classes)
        options: dict[str, Any] = {"members": config.ensemble_size, "hidden": size.hidden, "unimix": UNIMIX}
        options["scale"] = config.intrinsic_scale
        self.ensemble = None if config.explore == "none" else Disagreement(*shape, **options)
        self.explorer = ActorCritic(spec, EXPLORER_LEAST_RANGE) if config.explore == "pure" else None
        self.mask_head: MaskHead | None = None

    def behaviours(self) -> list[ActorCritic]:
        return [self.task] if self.explorer is None else [self.task, self.explorer]

    def collector(self) -> ActorCritic:
        """The one that acts in the real environment, and so the one that any intrinsic reward is for."""
        return self.explorer or self.task


class Learner:
    def __init__(self, config: DreamerConfig, spec: AgentSpec) -> None:
        self._starts = dream_starts(config.batch_length, config.imagine_every)
        self.config, self.spec, self.device = config, spec, usable_device(config.device)
        with seeded_torch(int(generator(config.seed, Stream.WEIGHTS).integers(2**63))):
            self.networks = Networks(config, spec).to(self.device)
        self.optimiser = LaProp(self.networks.parameters(), config.learning_rate, config.warmup_updates)
        self.updates = 0
        self.reward_unit = 1.0
        """The networks' rewards and values are multiples of this."""
        self._compiler = machine.Compiler(config.compile)
        self._is_compiled = False

    def start_predicting_masks(self) -> None:
        """From now on, rows must have masks. A first mask can come at any step, so this can too."""
        if self.networks.mask_head is not None:
            return
        with seeded_torch(int(generator(self.config.seed, Stream.WEIGHTS, 1).integers(2**63))):
            self.networks.mask_head = MaskHead(self.spec).to(self.device)
        self.optimiser.add_parameters(self.networks.mask_head.parameters())
        for behaviour in self.networks.behaviours():
            behaviour.actor.is_trained_with_masks = True
        self._is_compiled = False

    def fit_scaling(self, low: np.ndarray, high: np.ndarray) -> None:
        """To the range of each of the observation's real numbers."""
        encoder, is_untrained = self.networks.world.encoder, self.updates == 0 and self.config.init is None
        encoder.scaling = encoder.scaling.fitted(low, high, is_untrained=is_untrained)

    def state(self) -> Tensors:
        parts = {"weights.": self.networks, "optimiser.": self.optimiser}
        tensors = {prefix + name: own for prefix, part in parts.items() for name, own in part.state_dict().items()}
        units = self.networks.world.encoder.scaling.tensors()
        if self.reward_unit != 1:
            units["reward_unit"] = np.array(self.reward_unit)
        return to_numpy(tensors) | units | {"updates": np.array(self.updates)}

    def restore(self, saved: Tensors) -> None:
        """Raises ValueError unless `saved` has exactly this learner's tensors."""
        for prefix, part in {"weights.": self.networks, "optimiser.": self.optimiser}.items():
            load_exactly(part.state_dict(), storage.without_prefix(prefix, saved))
        self.networks.world.encoder.scaling = Scaling.from_tensors(saved, self.spec.preprocessor.vector_width)
        self.updates, self.reward_unit = int(saved["updates"]), float(saved.get("reward_unit", 1))

    def adopt(self, saved: Tensors, *, is_new_task: bool) -> None:
        """Take another learner's world model, and its task policy unless the task is new.

        Those must fit, as for `restore`. Its ensemble and explorer depend on its settings, and are taken if they fit.
        """
        tensors, weights = self.networks.state_dict(), storage.without_prefix("weights.", saved)
        fresh = [*_FOR_THE_TASK] if is_new_task else []
        if self.networks.mask_head is None:
            fresh.append("mask_head.")
        fresh += [prefix for prefix in _FOR_EXPLORING if first_misfit(tensors, weights, prefix)]
        load_exactly(tensors, weights, skipped=tuple(fresh))
        self.reward_unit = 1.0 if is_new_task else float(saved.get("reward_unit", 1))
        self.networks.world.encoder.scaling = Scaling.from_tensors(saved, self.spec.preprocessor.vector_width)

    def compile(self, rows: Tensors, interruptible: machine.Interruptible) -> None:
        """Compile the update for such rows, if that is still to do. Nothing is learned, so a signal may stop it."""
        if self._compiler.is_on and not self._is_compiled:
            self._compiler.compile(lambda: self._gradients(self.batch_of(rows)), interruptible)
            self._is_compiled = True

    def update(self, rows: Tensors, rate_factor: float = 1.0) -> tuple[dict[str, float], Tensors]:
        """One update on a sample of the replay. Returns metrics, and its rows' new h, z and novelty."""
        self.optimiser.factor.fill_(rate_factor)
        with machine.flushed_denormals():
            metrics, fresh = self._compiler.run(self.step, self.batch_of(rows))
        self.updates += 1
        told = dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))
        if broken := [name for name, value in told.items() if not np.isfinite(value)]:
            raise RunError(
                f"Update {self.updates} made {broken[0]} non-finite, although the environment's numbers were finite. "
                "Lower the learning rate."
            )
        told["imagined_return"] *= self.reward_unit
        return told, to_numpy(fresh)

    def batch_of(self, rows: Tensors) -> Batch:
        size, (length, count) = self.spec.size, rows["reward"][1:].shape
        rng = generator(self.config.seed, Stream.IMAGINATION, self.updates)
        dreams = (len(self.networks.behaviours()), self.config.horizon, len(range(length)[self._starts]) * count)
        has_masks = self.networks.mask_head is not None
        action_columns = slice(size.categoricals, size.categoricals + self.spec.raw_action_width)
        mask_columns = self.spec.action.options if has_masks else 0
        dream_noise = rng.random((*dreams, action_columns.stop + mask_columns), np.float32)
        if self.config.paired_dreams:
            dream_noise = with_mirror_images(dream_noise, action_columns)
        kept = [leaf[1:].reshape(-1, *leaf.shape[2:]) for leaf in obs_of(rows)]
        obs = self.spec.preprocessor.sense(kept, (length * count,), self.networks.world.encoder.scaling)
        arrays = (
            rows["reward"][1:] / np.float32(self.reward_unit),
            *(rows[name][1:] for name in ("first", "last", "terminal")),
            *(rows["action"], rows["h"][0], rows["z"][0]),
            rng.random((length, count, size.categoricals), np.float32),
            dream_noise,
        )
        batch = Batch(Observed(*map(self._tensor, obs)), *map(self._tensor, arrays))
        return batch._replace(masks=self._tensor(rows["mask"][1:])) if has_masks else batch

    def step(self, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        gradients, metrics, fresh, judged = self._gradients(batch)
        metrics["gradient_norm"] = self.optimiser.step(gradients)
        for behaviour, judgement in judged:
            behaviour.settle(judgement.return_range)
        return {name: value.detach() for name, value in metrics.items()}, fresh

    def losses(
        self, batch: Batch
    ) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor], list[tuple[ActorCritic, ImaginationLosses]]]:
        """The one loss of all networks, its parts, what to store in the replay, and each behaviour's judgement."""
        config = self.config
        nets, fast = self.networks, self._compiler
        actions, is_pure = nets.task.actor.encode(batch.actions), nets.explorer is not None
        states, posterior = self._observe(batch, actions[:-1])
        discounts = config.gamma * (~batch.terminal).float()
        by_row = fast(WorldModel.losses)(
            nets.world,
            states.flatten(0, 1),
            posterior.flatten(0, 1),
            batch.obs,
            batch.rewards.flatten(),
            discounts.flatten(),
            config.vector_weight,
            config.free_nats,
            is_pure,
        )
        metrics = {name: rows.mean() for name, rows in by_row.items()}
        loss = torch.stack([weight * metrics[name] for name, weight in LOSS_WEIGHTS.items()]).sum()
        if nets.mask_head is not None and batch.masks is not None:
            metrics["mask_loss"] = fast(MaskHead.loss)(nets.mask_head, states, batch.masks).mean()
            loss = loss + metrics["mask_loss"]

        h, z = self._split(states.detach())
        fresh = {"h": h, "z": z.unflatten(-1, (-1, self.spec.size.classes)).argmax(dim=-1)}
        real_rewards = batch.rewards[1:]
        if nets.ensemble is not None:
            novelty, probs = fast(Disagreement.forward)(nets.ensemble, h, z, actions[1:])
            fresh["novelty"], real_bonus = novelty * ~batch.last, novelty[:-1]
            metrics["ensemble_loss"] = (nets.ensemble.loss(probs[:, :-1], posterior[1:]) * ~batch.first[1:]).mean()
            loss = loss + metrics["ensemble_loss"]

        copies, judged = 1 + bool(config.paired_dreams), []
        starts = states.detach()[self._starts].flatten(0, 1).repeat(copies, 1)
        for behaviour, noise in zip(nets.behaviours(), batch.dream_noise, strict=True):
            dream = self._dream(behaviour.actor, starts, noise, behaviour is nets.task)
            if nets.ensemble is not None and behaviour is nets.collector():
                bonus = fast(_bonus)(nets.ensemble, behaviour.actor, dream, self.spec.size.recurrent)
                metrics["intrinsic_reward"] = self._usual_bonus(bonus, dream.discounts, batch.rewards.shape[1])
                # One offset for real and imagined rows, since one critic learns from both.
                offset = metrics["intrinsic_reward"] * bool(config.centre_intrinsic)
                dream = dream._replace(rewards=dream.rewards + bonus - offset)
                real_rewards = real_rewards if is_pure else real_rewards + real_bonus - offset
            judgement, prefix = self._judge(behaviour, dream), "" if behaviour is nets.task else "explorer_"
            metrics |= {prefix + name: value for name, value in judgement.losses.items()}
            loss = loss + judgement.losses["actor_loss"] + judgement.losses["critic_loss"]
            judged.append((behaviour, judgement))

        # The replay critic also shapes the states, except where rewards must not reach them.
        by_state = fast(ActorCritic.replay_loss)(
            nets.task,
            states.detach() if is_pure else states,
            real_rewards,
            discounts[1:],
            config.return_lambda * ~batch.last[1:],
            judged[0][1].first_returns.view(copies, -1).mean(dim=0),
            config.imagine_every,
        )
        metrics["replay_critic_loss"] = (by_state * ~batch.last[:-1]).mean()
        return loss + REPLAY_CRITIC_WEIGHT * metrics["replay_critic_loss"], metrics, fresh, judged

    @torch.enable_grad()
    def _gradients(
        self, batch: Batch
    ) -> tuple[tuple[Tensor, ...], dict[str, Tensor], dict[str, Tensor], list[tuple[ActorCritic, ImaginationLosses]]]:
        """What `losses` returns, with the loss's gradients in its place."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.config.precision == "bf16"):
            loss, metrics, fresh, judged = self.losses(batch)
        return self.optimiser.gradients_of(loss), metrics, fresh, judged

    def _judge(self, behaviour: ActorCritic, dream: ImaginedTrajectory) -> ImaginationLosses:
        config = self.config
        barrier_coef = config.barrier_coef
        if behaviour is self.networks.explorer:
            barrier_coef = config.explorer_barrier
            # The continue head has the task's discount inside.
            dream = dream._replace(discounts=dream.discounts * (config.explorer_gamma / config.gamma))
        judge = self._compiler(ActorCritic.judge)
        return judge(behaviour, dream, config.return_lambda, config.entropy_coef, barrier_coef)

    def _usual_bonus(self, bonus: Tensor, discounts: Tensor, sequences: int) -> Tensor:
        """The mean that life can expect. A higher one, once subtracted, would pay the agent to end its episodes.

        So it leaves out the dreams from the frontier, and the steps past an end, where all is novel.
        """
        usual = max(1, sequences - frontier_sequences(self.config))
        reach, bonus = (
            own.unflatten(1, (-1, sequences))[..., :usual] for own in (discounts[:-1].cumprod(dim=0), bonus)
        )
        return (reach * bonus).sum() / reach.sum().clamp(min=1e-8)

    def _observe(self, batch: Batch, actions: Tensor) -> tuple[Tensor, Tensor]:
        world = self.networks.world
        observe = self._compiler(type(world.rssm).observe)
        embeddings = world.encoder(batch.obs).unflatten(0, batch.rewards.shape)
        # As every later state does, so that one compiled step serves them all.
        h, z = batch.h.requires_grad_(), one_hot(batch.z, self.spec.size.classes).flatten(1).requires_grad_()
        steps = []
        for inputs in zip(actions, embeddings, batch.first, batch.posterior_noise, strict=True):
            h, z, probs = observe(world.rssm, h, z, *inputs)
            steps.append((h, z, probs))
        all_h, all_z, posterior = map(torch.stack, zip(*steps, strict=True))
        return torch.cat([all_h, all_z], dim=-1), posterior

    @torch.no_grad()
    def _dream(self, actor: Actor, starts: Tensor, noise: Tensor, is_rewarded: bool) -> ImaginedTrajectory:
        world, imagine = self.networks.world, self._compiler(_imagine)
        mask_head, size = self.networks.mask_head, self.spec.size
        first_mask_column = size.categoricals + self.spec.raw_action_width
        steps, masks = [(starts, starts, starts, world.discounts(starts))], []
        for step_noise in noise:
            state, mask = steps[-1][0], None
            if mask_head is not None:
                mask = self._compiler(MaskHead.sample)(mask_head, state, step_noise[:, first_mask_column:])
                masks.append(mask)
            steps.append(
                imagine(world, actor, state, mask, step_noise[:, :first_mask_column], size.recurrent, is_rewarded)
            )
        states, actions, rewards, discounts = zip(*steps, strict=True)
        dream = ImaginedTrajectory(
            torch.stack(states), torch.stack(actions[1:]), torch.stack(rewards[1:]), torch.stack(discounts)
        )
        return dream._replace(masks=torch.stack(masks)) if masks else dream

    def _split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        return states[..., : self.spec.size.recurrent], states[..., self.spec.size.recurrent :]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def frontier_sequences(config: DreamerConfig) -> int:
    """How many of a batch's sequences, the last ones, end where the ensemble disagrees."""
    return 0 if config.explore == "none" else round(config.frontier_share * config.batch_size)


def with_mirror_images(noise: np.ndarray, action_columns: slice) -> np.ndarray:
    """(..., n, columns) to (..., 2n, columns): a second dream with the same luck in its latents, and opposite actions.

    Each is still a fair sample. But in the actor's gradient, what the two returns share cancels: the latents'
    noise and the critic's error, which otherwise drown the effect of one small action.
    """
    mirrored = noise.copy()
    mirrored[..., action_columns] = _LARGEST_UNIFORM - noise[..., action_columns]
    return np.concatenate([noise, mirrored], axis=-2)


def _imagine(
    world: WorldModel,
    actor: Actor,
    states: Tensor,
    mask: Tensor | None,
    noise: Tensor,
    recurrent: int,
    is_rewarded: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One step: the next states, the raw actions that led there, and the task's rewards and the discounts there."""
    categoricals = world.rssm.prior_latent.categoricals
    actions = actor(states, mask).sample(noise[:, categoricals:])
    h = world.rssm.advance(states[:, :recurrent], states[:, recurrent:], actor.encode(actions))
    states = torch.cat([h, world.rssm.prior(h, noise[:, :categoricals])[0]], dim=1)
    discounts = world.discounts(states)
    return states, actions, world.rewards(states) if is_rewarded else torch.zeros_like(discounts), discounts


@torch.no_grad()
def _bonus(ensemble: Disagreement, actor: Actor, dream: ImaginedTrajectory, recurrent: int) -> Tensor:
    """Credited to the action whose outcome is in doubt, so that the actor's score function sees it."""
    states = dream.states[:-1]
    return ensemble(states[..., :recurrent], states[..., recurrent:], actor.encode(dream.actions))[0]
