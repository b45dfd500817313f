"""DreamerV3's actor and critic, and their losses.

An action has a Gaussian for each continuous dimension, and a categorical for each discrete one. A raw action holds
the unclipped Gaussian samples, then the class indices. An encoded action, which the world model and the ensemble
read, holds those samples clipped to [-1, 1], then the classes one-hot.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offbeat.dreamer.layers import TwoHot, mlp_head
from offbeat.dreamer.maths import (
    lambda_returns,
    masked_unimix_softmax,
    one_hot,
    sample_categorical,
    standard_normal,
    unimix_softmax,
)
from offbeat.dreamer.spec import UNIMIX, AgentSpec
from offbeat.policies.distributions import HALF_LOG_TWO_PI

MIN_STD = 0.1
SLOW_CRITIC_EMA_RATE = 0.02
RETURN_PERCENTILES = (0.05, 0.95)
RETURN_PERCENTILE_EMA_RATE = 0.01
# These bound an explorer's advantage where its value is near 0.
EXPLORER_SPREAD_SHARE = 0.03
EXPLORER_MIN_RETURN_SCALE = 1e-3


class ActionDistribution(NamedTuple):
    """Independent Gaussians and categoricals. The last three fields have an entry for each discrete dimension."""

    mean: Tensor
    std: Tensor
    probs: Sequence[Tensor]
    logits: Sequence[Tensor] = ()
    masks: Sequence[Tensor] = ()
    """True for legal actions. Empty without action masks."""

    def sample(self, noise: Tensor | None) -> Tensor:
        """Draw raw actions with uniform `noise` of their shape, or take the mode if it is None."""
        n_continuous = self.mean.shape[-1]
        continuous = self.mean
        if noise is not None:
            continuous = self.mean + self.std * standard_normal(noise[..., :n_continuous])

        discrete = []
        for i, probs in enumerate(self.probs):
            index = sample_categorical(probs, None if noise is None else noise[..., n_continuous + i])
            if self.masks:  # rounding in a GPU's cumulative sum can select an action of probability 0
                is_legal = self.masks[i].gather(-1, index[..., None])[..., 0]
                index = torch.where(is_legal, index, probs.argmax(dim=-1))
            discrete.append(index[..., None].float())
        return torch.cat([continuous, *discrete], dim=-1)

    def log_prob(self, raw_actions: Tensor) -> Tensor:
        n_continuous = self.mean.shape[-1]
        standardised = (raw_actions[..., :n_continuous] - self.mean) / self.std
        log_prob = -(0.5 * standardised.square() + self.std.log() + HALF_LOG_TWO_PI).sum(dim=-1)
        for i, probs in enumerate(self.probs):
            index = raw_actions[..., n_continuous + i, None].long()
            log_prob = log_prob + probs.gather(-1, index)[..., 0].log()
        return log_prob

    def entropy(self) -> Tensor:
        gaussian_entropy = (self.std.log() + 0.5 + HALF_LOG_TWO_PI).sum(dim=-1)
        sum_p_log_p = sum(
            (probs * self._fill_illegal(i, probs, 1).log()).sum(dim=-1) for i, probs in enumerate(self.probs)
        )
        return gaussian_entropy - sum_p_log_p

    def log_barrier(self) -> Tensor:
        """The mean of -log p over the legal actions, summed over the discrete dimensions.

        Unlike the entropy's, its gradient does not vanish as a probability approaches 0.
        """
        barrier = self.mean.new_zeros(())
        for i, logits in enumerate(self.logits):
            log_probs = self._fill_illegal(i, logits, -torch.inf).log_softmax(dim=-1)
            if self.masks:
                barrier = barrier - self._fill_illegal(i, log_probs, 0).sum(dim=-1) / self.masks[i].sum(dim=-1)
            else:
                barrier = barrier - log_probs.mean(dim=-1)
        return barrier

    def _fill_illegal(self, dimension: int, values: Tensor, fill: float) -> Tensor:
        return values.masked_fill(~self.masks[dimension], fill) if self.masks else values


class Actor(nn.Module):
    """An MLP from model states to action distributions."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__()
        self._n_continuous = spec.action.n_continuous
        self._discrete_sizes = spec.action.choice_sizes.tolist()
        outputs = 2 * self._n_continuous + sum(self._discrete_sizes)
        self.layers = mlp_head(spec.size.state, spec.size.hidden, outputs, depth=3, output_scale=0.01)
        self.is_trained_with_masks = False

    def forward(self, states: Tensor, mask: Tensor | None = None) -> ActionDistribution:
        """The action distribution at each state. `mask` joins the action masks of all discrete dimensions."""
        widths = [self._n_continuous, self._n_continuous, *self._discrete_sizes]
        raw_mean, raw_std, *logits = self.layers(states).float().split(widths, dim=-1)

        if mask is None:
            masks = []
            probs = [unimix_softmax(part, UNIMIX) for part in logits]
        else:
            masks = list(mask.split(self._discrete_sizes, dim=-1))
            probs = [self._masked_probs(*pair) for pair in zip(logits, masks, strict=True)]
        mean = raw_mean.tanh()
        std = MIN_STD + (1 - MIN_STD) * (raw_std + 2).sigmoid()
        return ActionDistribution(mean, std, probs, logits, masks)

    def encode(self, raw_actions: Tensor) -> Tensor:
        """Clip the continuous dimensions to [-1, 1], and make the discrete ones one-hot."""
        continuous, discrete = raw_actions[..., : self._n_continuous], raw_actions[..., self._n_continuous :]
        one_hots = [one_hot(discrete[..., i], size) for i, size in enumerate(self._discrete_sizes)]
        return torch.cat([continuous.clamp(-1, 1), *one_hots], dim=-1)

    def _masked_probs(self, logits: Tensor, mask: Tensor) -> Tensor:
        if self.is_trained_with_masks:
            # Mask before mixing. If the likeliest action were illegal, only the uniform part would remain.
            return masked_unimix_softmax(logits, mask, UNIMIX)
        probs = unimix_softmax(logits, UNIMIX) * mask
        return probs / probs.sum(dim=-1, keepdim=True)


class ImaginedTrajectory(NamedTuple):
    """N rollouts of H steps in the world model."""

    states: Tensor
    """(H + 1, N, state)"""
    actions: Tensor
    """(H, N, raw action): `actions[t]` is taken from `states[t]`."""
    rewards: Tensor
    """(H, N): `rewards[t]` is the reward for `actions[t]`."""
    discounts: Tensor
    """(H + 1, N): gamma times the probability of continuing from each state."""
    masks: Tensor | None = None
    """(H, N, mask): the masks that the actions were sampled under."""

    def loss_weights(self) -> Tensor:
        """(H, N): the discounted probability that the episode lasts until each action."""
        return self.discounts[:-1].cumprod(dim=0)


class ImaginationLosses(NamedTuple):
    """What an actor and its critic make of an `ImaginedTrajectory`."""

    metrics: dict[str, Tensor]
    """The means of `actor_loss` and `critic_loss`, and of two diagnostics."""
    start_returns: Tensor
    """(N,): the lambda-return from each start state."""
    return_percentiles: Tensor
    """The running 5th and 95th percentiles, updated with these returns but not yet stored."""


def imagination_starts(length: int, imagine_every: int) -> slice:
    """The steps of a replayed sequence that imagined rollouts start from.

    The last step is always one of them, since every return of the replay critic loss bootstraps from it.
    """
    return slice((length - 1) % imagine_every, None, imagine_every)


class ActorCritic(nn.Module):
    """An actor, its two-hot critic, the slow critic that regularises it, and the state of return normalisation."""

    return_range: Tensor
    """Exponential moving averages of the returns' 5th and 95th percentiles."""

    def __init__(self, spec: AgentSpec, *, is_explorer: bool = False) -> None:
        super().__init__()
        self._is_explorer = is_explorer
        self.actor = Actor(spec)
        self.critic = mlp_head(spec.size.state, spec.size.hidden, spec.size.bins, depth=3, output_scale=0.0)
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("return_range", torch.zeros(2))
        self.two_hot = TwoHot(spec.size.bins)

    def imagination_losses(
        self, trajectory: ImaginedTrajectory, *, return_lambda: float, entropy_coef: float, barrier_coef: float = 0.0
    ) -> ImaginationLosses:
        """The actor's REINFORCE loss and the critic's loss, on imagined lambda-returns R.

        advantage  = (R - value) / max(1, percentile(R, 95) - percentile(R, 5))
        actor_loss = -weight * (advantage * log pi(action) + entropy_coef * entropy - barrier_coef * log_barrier)

        An explorer's advantage is relative to its value instead. That value is small far from anything new, where the
        regularisers would otherwise outweigh it and leave the explorer wandering.
        """
        states = trajectory.states[:-1]
        value_logits = self.critic(trajectory.states)
        with torch.no_grad():
            values = self.two_hot.mean(value_logits)
            lambdas = torch.full_like(values[1:], return_lambda)
            returns = lambda_returns(trajectory.rewards, trajectory.discounts[1:], values[1:], lambdas)
            percentiles = self._updated_percentiles(returns)
            spread = percentiles[1] - percentiles[0]
            return_scale = spread.clamp(min=1)
            if self._is_explorer:
                return_scale = (values[:-1].abs() + EXPLORER_SPREAD_SHARE * spread).clamp(min=EXPLORER_MIN_RETURN_SCALE)
            advantages = (returns - values[:-1]) / return_scale
            weights = trajectory.loss_weights()

        distribution = self.actor(states, trajectory.masks)
        entropy = distribution.entropy()
        regulariser = entropy_coef * entropy - barrier_coef * distribution.log_barrier()
        actor_loss = -weights * (advantages * distribution.log_prob(trajectory.actions) + regulariser)
        critic_loss = weights * self._critic_loss(value_logits[:-1], states, returns)

        metrics = {
            "actor_loss": actor_loss.mean(),
            "critic_loss": critic_loss.mean(),
            "entropy": entropy.detach().mean(),
            "imagined_return": returns[0].mean(),
        }
        return ImaginationLosses(metrics, returns[0], percentiles)

    def replay_critic_loss(
        self,
        states: Tensor,
        *,
        rewards: Tensor,
        discounts: Tensor,
        lambdas: Tensor,
        imagined_returns: Tensor,
        imagine_every: int,
    ) -> Tensor:
        """The critic's (T - 1, B) losses on the lambda-returns of all but the last of (T, B) replayed states.

        `rewards`, `discounts` and `lambdas` are as for `lambda_returns`. The returns bootstrap from `imagined_returns`
        at the steps that imagined rollouts started from, and from the critic's values at the others.
        """
        length, batch_size = states.shape[:2]
        value_logits = self.critic(states)
        with torch.no_grad():
            values = self.two_hot.mean(value_logits)
            values[imagination_starts(length, imagine_every)] = imagined_returns.view(-1, batch_size)
            returns = lambda_returns(rewards, discounts, values[1:], lambdas)
        return self._critic_loss(value_logits[:-1], states[:-1], returns)

    @torch.no_grad()
    def update_targets(self, return_percentiles: Tensor) -> None:
        """Store the running return percentiles, and move the slow critic towards the critic."""
        self.return_range.copy_(return_percentiles)
        torch._foreach_lerp_(list(self.slow_critic.parameters()), list(self.critic.parameters()), SLOW_CRITIC_EMA_RATE)

    def _updated_percentiles(self, returns: Tensor) -> Tensor:
        ordered = returns.flatten().sort().values
        percentiles = torch.stack([ordered[round(share * (len(ordered) - 1))] for share in RETURN_PERCENTILES])
        return self.return_range.lerp(percentiles, RETURN_PERCENTILE_EMA_RATE)

    def _critic_loss(self, value_logits: Tensor, states: Tensor, returns: Tensor) -> Tensor:
        """The two-hot loss to the returns, plus that to the slow critic's values, which only regularise."""
        with torch.no_grad():
            slow_values = self.two_hot.mean(self.slow_critic(states))
        return self.two_hot.loss(value_logits, torch.stack([returns, slow_values], dim=-1))
