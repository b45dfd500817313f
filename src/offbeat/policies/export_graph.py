"""A whole policy as one torch module, from raw observations to the environment's actions, for export to ONNX.

Each step mirrors one that `Policy` takes in NumPy, and a test checks that the two agree.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.envs.layout import Layout, Leaf, is_channel_first
from offbeat.envs.masks import has_multibinary_mask, mask_leaves, multibinary_mask_columns
from offbeat.policies.actions import bounds, centre_and_radius
from offbeat.policies.networks import MLP
from offbeat.policies.policy import Policy
from offbeat.policies.preprocessing import FEATURE_CLIP, LUMINANCE, ImageField
from offbeat.policies.q_values import QHeads
from offbeat.policies.spec import TRUNK, PolicySpec
from offbeat.policies.torch_utils import copy_into
from offbeat.policies.trunk import new_trunk

MASK, FIRST, MEMORY, VALID = "mask", "first", "state.memory", "valid"


class ExportGraph(nn.Module):
    """A policy's deterministic `act_batch`, as a module that torch can trace.

    `examples` maps the name of each input, in order, to an example array. `outputs` lists the names of the results.
    """

    def __init__(self, policy: Policy, batch_size: int) -> None:
        super().__init__()
        spec, preprocessor = policy.spec, policy.spec.preprocessor
        self._spec, self._normaliser = spec, policy.normaliser
        self.actor = MLP(spec, "actor")
        copy_into(self.actor.state_dict(prefix="actor."), policy.weights)
        self.trunk = new_trunk(spec) if spec.has_trunk else None
        if self.trunk is not None:
            copy_into(self.trunk.state_dict(prefix=TRUNK), policy.weights)

        self._obs_names = _leaf_names(spec.obs, "obs")
        self.examples = dict(zip(self._obs_names, spec.obs.zeros(batch_size), strict=True))

        self._mask_leaves = mask_leaves(spec.obs, spec.action) if spec.uses_masks else []
        self._bit_form = (
            multibinary_mask_columns(spec.action)
            if self._mask_leaves and has_multibinary_mask(spec.obs, spec.action)
            else None
        )
        if spec.uses_masks and not self._mask_leaves:
            self.examples[MASK] = np.ones((batch_size, spec.action.options), bool)

        stacked_leaves = preprocessor.order if preprocessor.frames > 1 else []
        self._stack_names = [f"state.{self._obs_names[index]}" for index in stacked_leaves]
        state = dict(zip(self._stack_names, preprocessor.output_layout.zeros(batch_size), strict=False))
        if spec.memory:
            state[MEMORY] = np.zeros((batch_size, spec.memory), np.float32)
        if state:
            self.examples |= {FIRST: np.ones(batch_size, bool), **state}
        self.outputs = [*_leaf_names(spec.action, "action"), *(f"next_{name}" for name in state), VALID]

        # Evaluate the cached properties now, since torch cannot trace them.
        _ = spec.action.width, preprocessor.vectors.width
        if spec.head == "q_values" and spec.q_heads.is_joint:
            _ = spec.q_heads.joint_options
        for image in preprocessor.image_fields:
            _ = image.resize_matrices, image.gain

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        spec, preprocessor = self._spec, self._spec.preprocessor
        named_inputs = dict(zip(self.examples, inputs, strict=True))
        obs = [named_inputs[name] for name in self._obs_names]
        n_vectors = len(preprocessor.vectors.leaves)

        frames = [obs[index] for index in preprocessor.order]
        frames[n_vectors:] = map(_resize_image, preprocessor.image_fields, frames[n_vectors:])
        stacks = [frame[:, None] for frame in frames]
        for index, name in enumerate(self._stack_names):
            stacks[index] = _push_frame(named_inputs[name], stacks[index], named_inputs[FIRST])
        next_state = stacks[: len(self._stack_names)]

        x = self._features(stacks[:n_vectors], batch_size=obs[0].shape[0])
        if (trunk := self.trunk) is not None:
            x = trunk.encode(x, stacks[n_vectors:])
            if trunk.gru is not None:
                memory = _gru_step(trunk.gru, x, named_inputs[MEMORY] * ~named_inputs[FIRST][:, None])
                next_state.append(memory)
                x = torch.cat([x, memory], dim=1)

        mask = self._mask_from_obs(obs) if self._mask_leaves else named_inputs.get(MASK)
        outputs = self.actor(x)
        return *_deterministic_actions(spec, outputs, mask), *next_state, _is_valid(spec, obs, mask, outputs)

    def _mask_from_obs(self, obs: Sequence[Tensor]) -> Tensor:
        entries = torch.cat([obs[index][:, None].flatten(1).float() for index in self._mask_leaves], dim=1)
        if self._bit_form is None:
            return entries != 0
        columns, ruled_out_by = map(torch.tensor, self._bit_form)
        return entries.index_select(1, columns) != ruled_out_by.float()

    def _features(self, stacks: Sequence[Tensor], batch_size: int) -> Tensor:
        """The normalised continuous columns, then the one-hot discrete ones."""
        continuous, one_hot = [], []
        for leaf, values in zip(self._spec.preprocessor.vectors.leaves, stacks, strict=True):
            flat = values.flatten(1)
            if leaf.is_continuous:
                continuous.append(self._normalise(flat, leaf.columns))
            else:
                columns = np.repeat(np.arange(len(leaf.sizes)), leaf.sizes)
                options = np.concatenate([np.arange(size) for size in leaf.sizes]) + leaf.starts[columns]
                repeated = flat.long().index_select(1, torch.tensor(columns))
                one_hot.append((repeated == torch.tensor(options)).float())
        return torch.cat([*continuous, *one_hot], dim=1) if stacks else torch.zeros(batch_size, 0)

    def _normalise(self, flat: Tensor, columns: slice) -> Tensor:
        if self._normaliser is None:
            return flat.float()
        mean, scale = torch.tensor(self._normaliser.mean[columns]), torch.tensor(self._normaliser.scale[columns])
        # In float64, as in training: a reading may vary by far less than its size.
        return ((flat.double() - mean) * scale).float().clamp(-FEATURE_CLIP, FEATURE_CLIP)


def _resize_image(image: ImageField, values: Tensor) -> Tensor:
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


def _push_frame(stack: Tensor, frame: Tensor, first: Tensor) -> Tensor:
    """Drop the stack's oldest frame and append `frame`. Where an episode is at its `first` step, `frame` fills it."""
    # onnxruntime selects among only a few dtypes.
    wide_dtype = torch.float64 if stack.dtype.is_floating_point else torch.int64
    earlier = torch.where(first.view(-1, *[1] * (stack.ndim - 1)), frame.to(wide_dtype), stack[:, 1:].to(wide_dtype))
    return torch.cat([earlier.to(stack.dtype), frame], dim=1)


def _gru_step(gru: nn.GRU, x: Tensor, h: Tensor) -> Tensor:
    """One step of `gru` from the hidden state `h`, in operations that export without a sequence axis."""
    from_x = nn.functional.linear(x, gru.weight_ih_l0, gru.bias_ih_l0).chunk(3, dim=1)  # type: ignore[arg-type]
    from_h = nn.functional.linear(h, gru.weight_hh_l0, gru.bias_hh_l0).chunk(3, dim=1)  # type: ignore[arg-type]
    reset, update = (from_x[0] + from_h[0]).sigmoid(), (from_x[1] + from_h[1]).sigmoid()
    return (1 - update) * (from_x[2] + reset * from_h[2]).tanh() + update * h


def _deterministic_actions(spec: PolicySpec, outputs: Tensor, mask: Tensor | None) -> list[Tensor]:
    """The deterministic action in the environment's form, with a tensor for each leaf of the action space."""
    layout, n_gaussians = spec.action, spec.action.n_continuous
    if spec.head == "squashed_gaussian":
        outputs = outputs[:, :n_gaussians].tanh()
    elif spec.head == "q_values":
        outputs = _best_joint_action(spec.q_heads, outputs, mask) if spec.q_heads.is_joint else outputs[:, :-1]
    logits = outputs[:, n_gaussians:] if mask is None else outputs[:, n_gaussians:].masked_fill(~mask, -torch.inf)
    logit_ranges = list(itertools.pairwise((layout.choice_offsets - n_gaussians).tolist()))

    def action(leaf: Leaf) -> Tensor:
        if leaf.is_continuous:
            centre, radius, low, high = map(torch.tensor, (*centre_and_radius(leaf), *bounds(leaf)))
            values = torch.minimum(torch.maximum(outputs[:, leaf.columns].double() * radius + centre, low), high)
            values = values if leaf.dtype.kind == "f" else values.round()
        else:
            chosen = [logits[:, first:last].argmax(dim=1) for first, last in logit_ranges[leaf.columns]]
            values = torch.stack(chosen, dim=1) + torch.tensor(leaf.starts)
        return values.to(torch.from_numpy(np.empty(0, leaf.dtype)).dtype).reshape(-1, *leaf.shape)

    return list(map(action, layout.leaves))


def _best_joint_action(heads: QHeads, outputs: Tensor, mask: Tensor | None) -> Tensor:
    """(batch size, options): 1 for the options of the legal column with the highest Q-value, and 0 for the others."""
    options = torch.zeros(len(heads.joint_options), sum(heads.choice_sizes))
    options = options.scatter(1, torch.tensor(heads.joint_options), 1.0)
    advantages = outputs[:, :-1]
    if mask is not None:
        advantages = advantages.masked_fill((~mask).float() @ options.T > 0, -torch.inf)
    return options.index_select(0, advantages.argmax(dim=1))


def _is_valid(spec: PolicySpec, obs: Sequence[Tensor], mask: Tensor | None, outputs: Tensor) -> Tensor:
    """False for each observation that `Policy.act` would refuse. A graph cannot raise, so it still gives an action."""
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


def _leaf_names(layout: Layout, prefix: str) -> list[str]:
    """A name for each leaf, such as `obs` or `obs.arm.0`. If keys with dots make two clash, all are numbered."""
    names = [".".join(map(str, (prefix, *leaf.path))) for leaf in layout.leaves]
    return names if len(set(names)) == len(names) else [f"{name}.{index}" for index, name in enumerate(names)]
