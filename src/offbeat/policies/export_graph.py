"""A whole policy as one torch module, from raw observations to the environment's actions, for exporting.

Each step here mirrors one that `Policy` takes in NumPy, and a test holds the two together.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.envs.images import is_channel_first
from offbeat.envs.layout import Layout, Leaf
from offbeat.envs.masks import bit_form, can_free_bits, mask_leaves
from offbeat.policies.actions import bounds, centre_and_radius
from offbeat.policies.modules import ActorCritic
from offbeat.policies.normaliser import FEATURE_CLIP
from offbeat.policies.policy import Policy
from offbeat.policies.preprocessing import LUMINANCE, ImageField
from offbeat.policies.spec import PolicySpec

MASK, FIRST, MEMORY, VALID = "mask", "first", "state.memory", "valid"


class ExportGraph(nn.Module):
    """`examples` has an array for each of its inputs, by name and in order, and `outputs` the names of its results."""

    def __init__(self, policy: Policy, rows: int) -> None:
        super().__init__()
        spec = self._spec = policy.spec
        self._normaliser, self.actor = policy.normaliser, ActorCritic(spec, policy.weights).actor
        self._obs_names = _names(spec.obs, "obs")
        stacked = spec.preprocessor.order if spec.preprocessor.frames > 1 else []
        self._stack_names = [f"state.{self._obs_names[index]}" for index in stacked]
        self.examples = dict(zip(self._obs_names, spec.obs.zeros(rows), strict=True))
        self._mask_leaves = mask_leaves(spec.obs, spec.action) if spec.uses_masks else []
        self._bit_form = bit_form(spec.action) if self._mask_leaves and can_free_bits(spec.obs, spec.action) else None
        if spec.uses_masks and not self._mask_leaves:
            self.examples[MASK] = np.ones((rows, spec.action.options), bool)
        state = dict(zip(self._stack_names, spec.preprocessor.seen.zeros(rows), strict=False))
        state |= {MEMORY: np.zeros((rows, spec.memory), np.float32)} if spec.memory else {}
        self.examples |= {FIRST: np.ones(rows, bool), **state} if state else {}
        self.outputs = [*_names(spec.action, "action"), *(f"next_{name}" for name in state), VALID]
        # Only so that torch, which traces what follows, meets no lazy attribute.
        _ = (
            spec.action.width,
            spec.preprocessor.vectors.width,
            [(own.scalers, own.gain) for own in spec.preprocessor.image_fields],
        )

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        spec, given = self._spec, dict(zip(self.examples, inputs, strict=True))
        obs, vectors = [given[name] for name in self._obs_names], len(spec.preprocessor.vectors.leaves)
        frames = [obs[index] for index in spec.preprocessor.order]
        frames[vectors:] = map(_shrunk, spec.preprocessor.image_fields, frames[vectors:])
        seen = [frame[:, None] for frame in frames]
        for index, name in enumerate(self._stack_names):
            seen[index] = _pushed(given[name], seen[index], given[FIRST])
        state = seen[: len(self._stack_names)]

        x, trunk = self._features(seen[:vectors], obs[0].shape[0]), self.actor.trunk
        if trunk is not None:
            x = trunk.encode(x, seen[vectors:])
        if trunk is not None and trunk.gru is not None:
            state.append(_gru_step(trunk.gru, x, given[MEMORY] * ~given[FIRST][:, None]))
            x = torch.cat([x, state[-1]], dim=1)

        mask, outputs = self._mask_in(obs) if self._mask_leaves else given.get(MASK), self.actor(x)
        return *_actions(spec.action, outputs, mask), *state, _valid(spec, obs, mask, outputs)

    def _mask_in(self, obs: Sequence[Tensor]) -> Tensor:
        entries = torch.cat([obs[index][:, None].flatten(1).float() for index in self._mask_leaves], dim=1)
        if self._bit_form is None:
            return entries != 0
        columns, ruled_out_by = map(torch.tensor, self._bit_form)
        return entries.index_select(1, columns) != ruled_out_by.float()

    def _features(self, seen: Sequence[Tensor], rows: int) -> Tensor:
        continuous, one_hot = [], []
        for leaf, values in zip(self._spec.preprocessor.vectors.leaves, seen, strict=True):
            flat = values.flatten(1)
            if leaf.is_continuous:
                continuous.append(self._standardised(flat, leaf.columns))
            else:
                owners = np.repeat(np.arange(len(leaf.sizes)), leaf.sizes)
                options = np.concatenate([np.arange(size) for size in leaf.sizes]) + leaf.starts[owners]
                one_hot.append((flat.long().index_select(1, torch.tensor(owners)) == torch.tensor(options)).float())
        return torch.cat([*continuous, *one_hot], dim=1) if seen else torch.zeros(rows, 0)

    def _standardised(self, flat: Tensor, columns: slice) -> Tensor:
        if self._normaliser is None:
            return flat.float()
        mean, scale = (torch.tensor(own[columns]) for own in (self._normaliser.mean, self._normaliser.scale))
        # In float64, as in training: a reading may vary by far less than its size.
        return ((flat.double() - mean) * scale).float().clamp(-FEATURE_CLIP, FEATURE_CLIP)


def _shrunk(picture: ImageField, values: Tensor) -> Tensor:
    x = values.float()
    x = x[:, None] if x.ndim == 3 else x if is_channel_first(picture.leaf) else x.permute(0, 3, 1, 2)
    if picture.turns_grey:
        x = (x * torch.tensor(LUMINANCE)[:, None, None]).sum(dim=1, keepdim=True)
    if picture.scalers is not None:
        x = torch.tensor(picture.scalers[0]) @ x @ torch.tensor(picture.scalers[1])
    return (x * picture.gain).clamp(0, 255).round().permute(0, 2, 3, 1).to(torch.uint8)


def _pushed(stack: Tensor, frame: Tensor, first: Tensor) -> Tensor:
    # onnxruntime selects among only a few dtypes.
    wide = torch.float64 if stack.dtype.is_floating_point else torch.int64
    earlier = torch.where(first.view(-1, *[1] * (stack.ndim - 1)), frame.to(wide), stack[:, 1:].to(wide))
    return torch.cat([earlier.to(stack.dtype), frame], dim=1)


def _gru_step(gru: nn.GRU, x: Tensor, h: Tensor) -> Tensor:
    from_x = nn.functional.linear(x, gru.weight_ih_l0, gru.bias_ih_l0).chunk(3, dim=1)  # type: ignore[arg-type]
    from_h = nn.functional.linear(h, gru.weight_hh_l0, gru.bias_hh_l0).chunk(3, dim=1)  # type: ignore[arg-type]
    reset, update = (from_x[0] + from_h[0]).sigmoid(), (from_x[1] + from_h[1]).sigmoid()
    return (1 - update) * (from_x[2] + reset * from_h[2]).tanh() + update * h


def _actions(layout: Layout, outputs: Tensor, mask: Tensor | None) -> list[Tensor]:
    gaussians = layout.n_continuous
    logits = outputs[:, gaussians:] if mask is None else outputs[:, gaussians:].masked_fill(~mask, -torch.inf)
    edges = list(itertools.pairwise((layout.choice_offsets - gaussians).tolist()))

    def action(leaf: Leaf) -> Tensor:
        if leaf.is_continuous:
            centre, radius, low, high = map(torch.tensor, (*centre_and_radius(leaf), *bounds(leaf)))
            values = torch.minimum(torch.maximum(outputs[:, leaf.columns].double() * radius + centre, low), high)
            values = values if leaf.dtype.kind == "f" else values.round()
        else:
            chosen = [logits[:, first:last].argmax(dim=1) for first, last in edges[leaf.columns]]
            values = torch.stack(chosen, dim=1) + torch.tensor(leaf.starts)
        return values.to(torch.from_numpy(np.empty(0, leaf.dtype)).dtype).reshape(-1, *leaf.shape)

    return list(map(action, layout.leaves))


def _valid(spec: PolicySpec, obs: Sequence[Tensor], mask: Tensor | None, outputs: Tensor) -> Tensor:
    """False for each row that `Policy.act` would refuse. A graph cannot raise, and gives such a row some action."""
    faults = [~outputs.isfinite()]  # which a NaN in the state leads to
    for leaf, values in zip(spec.obs.leaves, obs, strict=True):
        flat = values[:, None].flatten(1)
        if not leaf.is_continuous:
            index = flat.long() - torch.tensor(leaf.starts)
            faults.append((index < 0) | (index >= torch.tensor(leaf.sizes)))
        elif leaf.dtype.kind == "f":
            faults.append(~flat.double().isfinite())
    if mask is not None:
        for first, last in itertools.pairwise((spec.action.choice_offsets - spec.action.n_continuous).tolist()):
            faults.append(mask[:, first:last].float().sum(dim=1, keepdim=True) == 0)
    return torch.cat(faults, dim=1).float().sum(dim=1) == 0


def _names(layout: Layout, prefix: str) -> list[str]:
    """`obs`, or `obs.arm.0` in a tree. Keys that hold dots could clash, and are then numbered."""
    names = [".".join(map(str, (prefix, *leaf.path))) for leaf in layout.leaves]
    return names if len(set(names)) == len(names) else [f"{name}.{index}" for index, name in enumerate(names)]
