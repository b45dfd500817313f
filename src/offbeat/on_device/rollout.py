"""A rollout on the device: collecting it, and the few sums of it that the host reads."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from offbeat.on_device.simulator import Simulator
from offbeat.sampling.scans import backward_scan

Act = Callable[[Tensor, Tensor], tuple[Tensor, list[Tensor]]]
"""From observations and noise to raw actions, and to the environment's: a tensor for each leaf of its space."""


class DeviceRollout(NamedTuple):
    """T steps of N environments, (T, N, ...). The fields after `actions` are those of a `Step`."""

    obs: Tensor
    actions: Tensor
    next_obs: Tensor
    rewards: Tensor
    terminated: Tensor
    done: Tensor
    valid: Tensor
    info: Tensor


def collect_rollout(simulator: Simulator, act: Act, noise: Tensor) -> DeviceRollout:
    """Take a step for each of the T rows of `noise`."""
    steps = []
    for step_noise in noise:
        obs = simulator.obs
        raw_actions, actions = act(obs, step_noise)
        steps.append((obs, raw_actions, *simulator.step(actions)))
    return DeviceRollout(*(torch.stack(field) for field in zip(*steps, strict=True)))


def running_sums(terms: Tensor, restarts: Tensor, carried: Tensor, gamma: float = 1.0) -> Tensor:
    """(T, N) float64 sums S[t] = terms[t] + gamma * S[t - 1], which start afresh after a step that `restarts`.

    `carried` is S before the first step, and is updated in place for the next call.
    """
    terms = torch.cat([terms[:1] + gamma * carried, terms[1:]])
    decays = gamma * torch.cat([restarts[:1], ~restarts[:-1]]).double()
    sums = backward_scan(terms.flip(0), decays.flip(0)).flip(0)
    carried.copy_(torch.where(restarts[-1], 0.0, sums[-1]))
    return sums


def summarise(rollout: DeviceRollout, open_episodes: Tensor) -> dict[str, Tensor]:
    """Sums and counts for the metrics. `open_episodes`, (2, N), carries each environment's return and length along."""
    valid, done, info = rollout.valid, rollout.done, rollout.info.double()
    returns = running_sums(rollout.rewards, done, open_episodes[0])
    lengths = running_sums(valid, done, open_episodes[1])
    is_given = ~info.isnan() & torch.stack([valid, done])[..., None]
    is_finite = [values.isfinite().all() for values in (rollout.obs, rollout.next_obs, rollout.rewards)]
    return {
        "transitions": valid.sum(),
        "episodes": done.sum(),
        "terminations": rollout.terminated.sum(),
        "rewarded": (rollout.rewards != 0).sum(),
        "episode_sums": (torch.stack([returns, lengths]) * done).sum(dim=(1, 2)),
        "info_sums": torch.where(is_given, info, 0.0).sum(dim=(1, 2)),  # over the transitions, and over the ends
        "info_counts": is_given.sum(dim=(1, 2)),
        "not_finite": ~torch.stack(is_finite).all(),
    }
