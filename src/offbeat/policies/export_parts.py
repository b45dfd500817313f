"""What every policy's ONNX graph begins and ends with: raw observations and masks in, the environment's actions out."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from offbeat.envs.layout import Layout, Leaf, is_channel_first
from offbeat.envs.masks import has_multibinary_mask, mask_leaves, multibinary_mask_columns
from offbeat.policies.actions import bounds, centre_and_radius
from offbeat.policies.preprocessing import LUMINANCE, ImageField

MASK, FIRST, VALID = "mask", "first", "valid"


class GraphInputs:
    """The inputs for the observation's leaves, and for an action mask that the observation does not hold."""

    def __init__(self, obs: Layout, action: Layout, *, uses_masks: bool) -> None:
        self._obs, self._options = obs, action.options
        self.obs_names = leaf_names(obs, "obs")
        self._mask_leaves = mask_leaves(obs, action) if uses_masks else []
        self._has_mask_input = uses_masks and not self._mask_leaves
        has_bit_form = self._mask_leaves and has_multibinary_mask(obs, action)
        self._bit_form = multibinary_mask_columns(action) if has_bit_form else None

    def examples(self, batch_size: int) -> dict[str, np.ndarray]:
        mask = {MASK: np.ones((batch_size, self._options), bool)} if self._has_mask_input else {}
        return dict(zip(self.obs_names, self._obs.zeros(batch_size), strict=True)) | mask

    def read(self, inputs: Mapping[str, Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """The observation's leaves, and the mask if there is one."""
        obs = [inputs[name] for name in self.obs_names]
        if not self._mask_leaves:
            return obs, inputs.get(MASK)
        entries = torch.cat([obs[index][:, None].flatten(1).float() for index in self._mask_leaves], dim=1)
        if self._bit_form is None:
            return obs, entries != 0
        columns, ruled_out_by = map(torch.tensor, self._bit_form)
        return obs, entries.index_select(1, columns) != ruled_out_by.float()


def resize_image(image: ImageField, values: Tensor) -> Tensor:
    x = values.float()
    if x.ndim == 3:
        x = x[:, None]
    elif not is_channel_first(image.leaf):
        x = x.permute(0, 3, 1, 2)
    if image.converts_to_grey:
        x = (x * torch.tensor(LUMINANCE)[:, None, None]).sum(dim=1, keepdim=True)
    if image.resize_matrices is not None:
        left, right = image.resize_matrices
        x = torch.tensor(left) @ x @ torch.tensor(right)
    return (x * image.gain).clamp(0, 255).round().permute(0, 2, 3, 1).to(torch.uint8)


def env_actions(layout: Layout, continuous: Tensor, choices: Tensor) -> list[Tensor]:
    """Raw actions in the environment's form, with a tensor for each leaf of the action space."""

    def action(leaf: Leaf) -> Tensor:
        if leaf.is_continuous:
            centre, radius, low, high = map(torch.tensor, (*centre_and_radius(leaf), *bounds(leaf)))
            values = torch.minimum(torch.maximum(continuous[:, leaf.columns].double() * radius + centre, low), high)
            values = values if leaf.dtype.kind == "f" else values.round()
        else:
            values = choices[:, leaf.columns] + torch.tensor(leaf.starts)
        return values.to(torch.from_numpy(np.empty(0, leaf.dtype)).dtype).reshape(-1, *leaf.shape)

    return list(map(action, layout.leaves))


def is_valid(obs_layout: Layout, action: Layout, obs: Sequence[Tensor], mask: Tensor | None, outputs: Tensor) -> Tensor:
    """False for each observation that `Policy.act` would refuse. A graph cannot raise, so it still gives an action."""
    faults = [~outputs.isfinite()]  # which a NaN in the state leads to
    for leaf, values in zip(obs_layout.leaves, obs, strict=True):
        flat = values[:, None].flatten(1)
        if not leaf.is_continuous:
            index = flat.long() - torch.tensor(leaf.starts)
            faults.append((index < 0) | (index >= torch.tensor(leaf.sizes)))
        elif leaf.dtype.kind == "f":
            faults.append(~flat.double().isfinite())
    if mask is not None:
        for first, last in itertools.pairwise((action.choice_offsets - action.n_continuous).tolist()):
            faults.append(mask[:, first:last].float().sum(dim=1, keepdim=True) == 0)
    return torch.cat(faults, dim=1).float().sum(dim=1) == 0


def leaf_names(layout: Layout, prefix: str) -> list[str]:
    """A name for each leaf, such as `obs` or `obs.arm.0`. If keys with dots make two clash, all are numbered."""
    names = [".".join(map(str, (prefix, *leaf.path))) for leaf in layout.leaves]
    return names if len(set(names)) == len(names) else [f"{name}.{index}" for index, name in enumerate(names)]
