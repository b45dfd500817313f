"""An MLP policy as one torch module, from raw observations to the environment's actions, for export to ONNX.

Each step mirrors one that `Policy` takes in NumPy, and a test checks that the two agree.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.policies.export_parts import FIRST, VALID, GraphInputs, env_actions, is_valid, leaf_names, resize_image
from offbeat.policies.networks import MLP
from offbeat.policies.policy import Policy
from offbeat.policies.preprocessing import FEATURE_CLIP
from offbeat.policies.q_values import QHeads
from offbeat.policies.spec import TRUNK, PolicySpec
from offbeat.policies.torch_utils import copy_into
from offbeat.policies.trunk import new_trunk

MEMORY = "state.memory"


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

        self._inputs = GraphInputs(spec.obs, spec.action, uses_masks=spec.uses_masks)
        self.examples = self._inputs.examples(batch_size)

        stacked_leaves = preprocessor.order if preprocessor.frames > 1 else []
        self._stack_names = [f"state.{self._inputs.obs_names[index]}" for index in stacked_leaves]
        state = dict(zip(self._stack_names, preprocessor.output_layout.zeros(batch_size), strict=False))
        if spec.memory:
            state[MEMORY] = np.zeros((batch_size, spec.memory), np.float32)
        if state:
            self.examples |= {FIRST: np.ones(batch_size, bool), **state}
        self.outputs = [*leaf_names(spec.action, "action"), *(f"next_{name}" for name in state), VALID]

        # Evaluate the cached properties now, since torch cannot trace them.
        _ = spec.action.width, preprocessor.vectors.width
        if spec.head == "q_values" and spec.q_heads.is_joint:
            _ = spec.q_heads.joint_options
        for image in preprocessor.image_fields:
            _ = image.resize_matrices, image.gain

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        spec, preprocessor = self._spec, self._spec.preprocessor
        named_inputs = dict(zip(self.examples, inputs, strict=True))
        obs, mask = self._inputs.read(named_inputs)
        n_vectors = len(preprocessor.vectors.leaves)

        frames = [obs[index] for index in preprocessor.order]
        frames[n_vectors:] = map(resize_image, preprocessor.image_fields, frames[n_vectors:])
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

        outputs = self.actor(x)
        return (
            *_deterministic_actions(spec, outputs, mask),
            *next_state,
            is_valid(spec.obs, spec.action, obs, mask, outputs),
        )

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
    logit_ranges = itertools.pairwise((layout.choice_offsets - n_gaussians).tolist())
    chosen = [logits[:, first:last].argmax(dim=1) for first, last in logit_ranges]
    return env_actions(layout, outputs, torch.stack(chosen, dim=1) if chosen else logits)


def _best_joint_action(heads: QHeads, outputs: Tensor, mask: Tensor | None) -> Tensor:
    """(batch size, options): 1 for the options of the legal column with the highest Q-value, and 0 for the others."""
    options = torch.zeros(len(heads.joint_options), sum(heads.choice_sizes))
    options = options.scatter(1, torch.tensor(heads.joint_options), 1.0)
    advantages = outputs[:, :-1]
    if mask is not None:
        advantages = advantages.masked_fill((~mask).float() @ options.T > 0, -torch.inf)
    return options.index_select(0, advantages.argmax(dim=1))
