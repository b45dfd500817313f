"""SAC's replay buffer on the device: a ring of whole steps, each with a transition from every environment."""

from typing import NamedTuple

import torch
from torch import Tensor

from offbeat.on_device.rollout import DeviceRollout
from offbeat.policies.torch_utils import to_numpy
from offbeat.storage import Tensors

_COLUMNS = ("obs", "actions", "next_obs", "rewards", "terminated", "done", "valid")


class Sample(NamedTuple):
    """Transitions with n-step returns. Nothing is normalised or scaled."""

    obs: Tensor
    next_obs: Tensor
    actions: Tensor
    returns: Tensor
    discounts: Tensor


class DeviceReplay:
    """Keeps the latest `capacity` steps. `saved` is an earlier one's `tensors()`, or empty."""

    def __init__(self, capacity: int, saved: Tensors, device: torch.device) -> None:
        self._capacity, self._length = capacity, 0
        """`_length` counts every step that was ever added."""
        self._columns: dict[str, Tensor] = {}
        if saved:
            self._append({name: torch.from_numpy(saved[name]).to(device) for name in _COLUMNS})
            self._columns["done"][(self._length - 1) % capacity] = True  # episodes start afresh on resuming

    def add(self, rollout: DeviceRollout) -> None:
        self._append({name: getattr(rollout, name) for name in _COLUMNS})

    def sample(self, count: int, n_step: int, gamma: float, generator: torch.Generator) -> Sample:
        """Draw transitions uniformly. A return stops early at the end of its episode, or at the newest step."""
        columns, capacity = self._columns, self._capacity
        valid = columns["valid"][: self._length]
        device, n_envs = valid.device, valid.shape[1]
        counts = valid.flatten().cumsum(0)
        draws = torch.rand(count, generator=generator, device=device, dtype=torch.float64) * counts[-1]
        positions = torch.searchsorted(counts, draws.long(), right=True).clamp(max=len(counts) - 1)
        rows, envs = positions // n_envs, positions % n_envs

        ahead = torch.arange(n_step, device=device)
        window = ((rows[:, None] + ahead) % capacity, envs[:, None])
        ends = columns["done"][window] | (window[0] == (self._length - 1) % capacity)
        is_counted = ends.cumsum(dim=1) == ends  # no step before it ended the return
        lengths = is_counted.sum(dim=1)
        last = ((rows + lengths - 1) % capacity, envs)
        return Sample(
            obs=columns["obs"][rows, envs],
            next_obs=columns["next_obs"][last],
            actions=columns["actions"][rows, envs],
            returns=(columns["rewards"][window] * is_counted * torch.pow(gamma, ahead)).sum(dim=1),
            discounts=torch.pow(gamma, lengths) * ~columns["terminated"][last],
        )

    def tensors(self) -> Tensors:
        """The steps that are held, oldest first."""
        if not self._columns:
            return {}
        oldest = self._length % self._capacity if self._length > self._capacity else 0
        return to_numpy({name: column[: self._length].cpu().roll(-oldest, 0) for name, column in self._columns.items()})

    def _append(self, steps: dict[str, Tensor]) -> None:
        valid = steps["valid"]
        if not self._columns:  # all at once, so that memory is flat, and too little of it shows at the start
            self._columns = {name: x.new_zeros(self._capacity, *x.shape[1:]) for name, x in steps.items()}
        rows = torch.arange(self._length, self._length + len(valid), device=valid.device) % self._capacity
        for name, values in steps.items():
            self._columns[name].index_copy_(0, rows, values)
        self._length += len(valid)
