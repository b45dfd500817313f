"""From raw actions to the environment's, on the device. `offbeat.policies.actions` has the rules."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from offbeat.envs.layout import Layout, Leaf
from offbeat.policies.actions import bounds, centre_and_radius


def action_converter(layout: Layout, device: torch.device) -> Callable[[Tensor], list[Tensor]]:
    """A function from (N, action columns) to a new tensor for each leaf of the space."""
    converters = [_leaf_converter(leaf, layout.n_continuous, device) for leaf in layout.leaves]
    return lambda raw: [convert(raw) for convert in converters]


def _leaf_converter(leaf: Leaf, n_continuous: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    dtype, shape, columns = torch.from_numpy(np.empty(0, leaf.dtype)).dtype, (-1, *leaf.shape), leaf.columns
    if not leaf.is_continuous:
        starts = torch.tensor(leaf.starts, device=device)
        return lambda raw: (raw[:, n_continuous:][:, columns].long() + starts).to(dtype).reshape(shape)

    centre, radius, low, high = torch.tensor(np.array([*centre_and_radius(leaf), *bounds(leaf)]), device=device)

    def convert(raw: Tensor) -> Tensor:
        values = (raw[:, columns] * radius + centre).clamp(low, high)
        return (values if dtype.is_floating_point else values.round()).to(dtype).reshape(shape)

    return convert
