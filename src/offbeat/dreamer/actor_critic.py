"""An actor and its critic, and their losses on imagined trajectories."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offbeat.dreamer.actor import Actor
from offbeat.dreamer.layers import head
from offbeat.dreamer.maths import lambda_returns, two_hot_bins, two_hot_loss, two_hot_mean
from offbeat.dreamer.spec import AgentSpec

SLOW_CRITIC_RATE = 0.02
RANGE_RATE = 0.01
RANGE_PERCENTILES = (0.05, 0.95)


class ImaginedTrajectory(NamedTuple):
    """H steps from each of n states."""

    states: Tensor
    """(H + 1, n, state)"""
    actions: Tensor
    """(H, n, columns), raw: each taken from the state with its index."""
    rewards: Tensor
    """(H, n): each for taking the action with its index."""
    discounts: Tensor
    """(H + 1, n)"""
    masks: Tensor | None = None
    """(H, n, options): those that the actions were chosen under."""


class ImaginationLosses(NamedTuple):
    losses: dict[str, Tensor]
    """Means, and with them what is only logged."""
    first_returns: Tensor
    """(n,): from each state that a dream began at."""
    return_range: Tensor
    """The running percentiles, with these returns taken in."""


def dream_starts(length: int, every: int) -> slice:
    """The rows of a sequence to imagine from. The last is among them, since the replay's returns all lean on it."""
    return slice((length - 1) % every, None, every)


class ActorCritic(nn.Module):
    """Advantages are divided by the range of the returns, but never by less than `least_range`."""

    bins: Tensor
    return_range: Tensor

    def __init__(self, spec: AgentSpec, least_range: float = 1.0) -> None:
        super().__init__()
        self._least_range = least_range
        self.actor = Actor(spec)
        self.critic = head(spec.size.state, spec.size.hidden, 3, spec.size.bins, scale=0.0)
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("return_range", torch.zeros(2))
        self.register_buffer("bins", two_hot_bins(spec.size.bins), persistent=False)

    def judge(
        self, dream: ImaginedTrajectory, trace: float, entropy_coef: float, barrier_coef: float = 0.0
    ) -> ImaginationLosses:
        states, logits = dream.states[:-1], self.critic(dream.states)
        with torch.no_grad():
            values = two_hot_mean(logits, self.bins)
            returns = lambda_returns(dream.rewards, dream.discounts[1:], values[1:], torch.full_like(values[1:], trace))
            ordered = returns.flatten().sort().values
            percentiles = torch.stack([ordered[round(share * (len(ordered) - 1))] for share in RANGE_PERCENTILES])
            return_range = self.return_range.lerp(percentiles, RANGE_RATE)
            advantages = (returns - values[:-1]) / (return_range[1] - return_range[0]).clamp(min=self._least_range)
            reach = dream.discounts[:-1].cumprod(dim=0)
        law = self.actor(states, dream.masks)
        entropy = law.entropy()
        spread = entropy_coef * entropy - barrier_coef * law.barrier()
        losses = {
            "actor_loss": -reach * (advantages * law.log_prob(dream.actions) + spread),
            "critic_loss": reach * self._critic_loss(logits[:-1], states, returns),
            "entropy": entropy.detach(),
            "imagined_return": returns[0],
        }
        return ImaginationLosses({name: rows.mean() for name, rows in losses.items()}, returns[0], return_range)

    def replay_loss(
        self, states: Tensor, rewards: Tensor, discounts: Tensor, traces: Tensor, dreamt: Tensor, every: int
    ) -> Tensor:
        """The critic's loss on all but the last of (T, B) real states. The next three are for `lambda_returns`.

        Returns bootstrap from `dreamt` at the rows that dreams began at, and from the critic at the others.
        """
        logits = self.critic(states)
        with torch.no_grad():
            values = two_hot_mean(logits, self.bins)
            values[dream_starts(len(states), every)] = dreamt.view(-1, states.shape[1])
            returns = lambda_returns(rewards, discounts, values[1:], traces)
        return self._critic_loss(logits[:-1], states[:-1], returns)

    @torch.no_grad()
    def settle(self, return_range: Tensor) -> None:
        """After the optimiser's step."""
        self.return_range.copy_(return_range)
        torch._foreach_lerp_(list(self.slow_critic.parameters()), list(self.critic.parameters()), SLOW_CRITIC_RATE)

    def _critic_loss(self, logits: Tensor, states: Tensor, returns: Tensor) -> Tensor:
        """The slow critic is only a second target, which steadies the first. Nothing bootstraps from it."""
        with torch.no_grad():
            slow_values = two_hot_mean(self.slow_critic(states), self.bins)
        return two_hot_loss(logits, torch.stack([returns, slow_values], dim=-1), self.bins)
