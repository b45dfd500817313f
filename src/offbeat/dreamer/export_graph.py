"""A Dreamer policy as one torch module, from raw observations and its state to actions, for export to ONNX."""

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.dreamer.policy import DreamerPolicy
from offbeat.dreamer.world_model import ObsTensors
from offbeat.policies.export_parts import FIRST, VALID, GraphInputs, env_actions, is_valid, leaf_names, resize_image
from offbeat.storage import Tensors

H, Z, ACTION, REPEATS = "state.h", "state.z", "state.action", "state.repeats"
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class ExportGraph(nn.Module):
    """The policy's deterministic `act_batch`. It has `examples` and `outputs`, as the graph of an MLP policy does."""

    def __init__(self, policy: DreamerPolicy, batch_size: int) -> None:
        super().__init__()
        self.agent, spec = policy.agent, policy.spec
        self._inputs = GraphInputs(
            spec.obs,
            spec.action,
            uses_masks=policy.needs_masks or self.agent.actor.is_trained_with_masks,
        )
        widths = {H: spec.size.recurrent, Z: spec.size.latent, ACTION: spec.raw_action_width}
        state: Tensors = {name: np.zeros((batch_size, width), np.float32) for name, width in widths.items()}
        if spec.action_repeat > 1:
            state[REPEATS] = np.zeros(batch_size, np.int64)
        self.examples = self._inputs.examples(batch_size) | {FIRST: np.ones(batch_size, bool), **state}
        self.outputs = [*leaf_names(spec.action, "action"), *(f"next_{name}" for name in state), VALID]

        # Evaluate the cached properties now, since torch cannot trace them.
        for image in spec.preprocessor.image_fields.values():
            _ = image.resize_matrices, image.gain, image.converts_to_grey

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        spec, named = self.agent.spec, dict(zip(self.examples, inputs, strict=True))
        (obs, mask), is_first = self._inputs.read(named), named[FIRST]

        is_deciding, repeats = torch.ones_like(is_first), []
        if REPEATS in named:
            goes_on = ~is_first & (named[REPEATS] + 1 < spec.action_repeat) & self._is_legal(named[ACTION], mask)
            is_deciding, repeats = ~goes_on, [(named[REPEATS] + 1) * goes_on]

        state = named[H], named[Z], named[ACTION]
        h, z, action = self.agent.step(self._model_inputs(obs), state, is_first, is_deciding, mask, None, None, None)
        continuous, choices = action[:, : spec.action.n_continuous], action[:, spec.action.n_continuous :].long()
        valid = is_valid(spec.obs, spec.action, obs, mask, torch.cat([h, action], dim=1))
        return *env_actions(spec.action, continuous.clamp(-1, 1), choices), h, z, action, *repeats, valid

    def _model_inputs(self, obs: list[Tensor]) -> ObsTensors:
        """As `ObsPreprocessor.model_inputs`."""
        preprocessor, scaling = self.agent.spec.preprocessor, self.agent.encoder.scaling
        vectors, classes, images = [], [], []
        for index, (leaf, values) in enumerate(zip(preprocessor.layout.leaves, obs, strict=True)):
            if index in preprocessor.image_fields:
                images.append(resize_image(preprocessor.image_fields[index], values))
            elif leaf.is_continuous:
                vectors.append(values[:, None].flatten(1).double())
            else:
                classes.append(values[:, None].flatten(1).long() - torch.tensor(leaf.starts))

        vector, discrete, image = (
            torch.cat(parts, dim=-1) if parts else torch.zeros(obs[0].shape[0], 0)
            for parts in (vectors, classes, images)
        )
        if vectors:
            scaled = (vector - torch.tensor(scaling.centre)) / torch.tensor(scaling.radius)
            vector = scaled.float().clamp(-_MAX_FLOAT32, _MAX_FLOAT32)
        return ObsTensors(vector, discrete, image.float())

    def _is_legal(self, raw_actions: Tensor, mask: Tensor | None) -> Tensor | bool:
        if mask is None:
            return True
        options = self.agent.actor.encode(raw_actions)[:, self.agent.spec.action.n_continuous :]
        return (options * ~mask).sum(dim=1) == 0
