"""Running means and variances that stay on the device, pooled over the ranks."""

import numpy as np
import torch
from torch import Tensor

from offbeat.cuda.transfers import read
from offbeat.policies.preprocessing import FEATURE_CLIP, MIN_RELATIVE_STD, MIN_STD, RunningMeanStd
from offbeat.ranks import ALONE, Ranks


def mean_and_variance(values: Tensor, valid: Tensor, ranks: Ranks = ALONE) -> tuple[Tensor, Tensor, Tensor]:
    """Of each column of the (rows, columns) `values`, over every rank's `valid` rows. Then the number of those."""
    weights, values = valid.double(), values.double()
    sums = torch.cat([weights @ values, weights.sum()[None]])
    ranks.sum_in_place(sums)
    count = sums[-1]
    mean = sums[:-1] / count.clamp(min=1)
    squares = weights @ (values - mean).square()
    ranks.sum_in_place(squares)
    return mean, squares / count.clamp(min=1), count


class DeviceMoments:
    """`RunningMeanStd` as float64 tensors that change in place, so that a CUDA graph sees their latest values."""

    def __init__(self, start: RunningMeanStd, device: torch.device, ranks: Ranks = ALONE) -> None:
        self._ranks = ranks
        self.mean, self.var, self._scale, self._count = (
            torch.tensor(np.asarray(values, np.float64), device=device)
            for values in (start.mean, start.var, start.scale, start.count)
        )

    def update(self, values: Tensor, valid: Tensor) -> None:
        """Add the `valid` rows of (rows, columns) `values`, by Chan's parallel formula."""
        mean, var, count = mean_and_variance(values, valid, self._ranks)
        self._count += count
        fraction, delta = count / self._count.clamp(min=1), mean - self.mean
        self.var.copy_((1 - fraction) * self.var + fraction * var + fraction * (1 - fraction) * delta.square())
        self.mean += fraction * delta
        self._scale.copy_(1 / torch.hypot(self.var.sqrt(), MIN_RELATIVE_STD * self.mean.abs() + MIN_STD))

    def features(self, obs: Tensor, *, normalises: bool) -> Tensor:
        """What the networks read. A NaN is reported after the rollout, and must not reach the simulator before."""
        if normalises:
            obs = ((obs - self.mean) * self._scale).clamp(-FEATURE_CLIP, FEATURE_CLIP)
        return obs.float().nan_to_num(0.0, 0.0, 0.0)

    def to_host(self) -> RunningMeanStd:
        values = read({"mean": self.mean, "var": self.var, "count": self._count})
        return RunningMeanStd(values["mean"], values["var"], int(values["count"]))
