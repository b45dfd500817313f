"""The part of Dreamer that acts, which is the encoder, the RSSM and an actor, and its policy file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from offbeat import storage
from offbeat.cuda.graphs import Graphed
from offbeat.cuda.transfers import to_device
from offbeat.dreamer.actor_critic import Actor
from offbeat.dreamer.preprocessing import ObsScaling
from offbeat.dreamer.spec import AgentSpec
from offbeat.dreamer.world_model import RSSM, Encoder, ObsTensors
from offbeat.envs.layout import Layout, Leaves
from offbeat.policies.interface import ControlPolicy
from offbeat.policies.torch_utils import copy_into, seeded_torch, to_numpy, usable_device
from offbeat.storage import Tensors

KIND = "dreamer"


class AgentState(NamedTuple):
    """What an agent carries from one step of N environments to the next."""

    h: Tensor
    z: Tensor
    action: Tensor
    """The raw action to take."""
    repeats: np.ndarray
    """How many times that action has been repeated: 0 if it was just chosen."""


class Noise(NamedTuple):
    """Uniform numbers for one step of N environments."""

    latent: np.ndarray
    action: np.ndarray

    @staticmethod
    def draw(spec: AgentSpec, count: int, rng: np.random.Generator) -> "Noise":
        return Noise(
            *(rng.random((count, width), np.float32) for width in (spec.size.categoricals, spec.raw_action_width))
        )


class Agent(nn.Module):
    """Chooses and repeats actions. It shares the networks that it is given, so it acts with their newest weights."""

    def __init__(
        self, spec: AgentSpec, encoder: Encoder, rssm: RSSM, actor: Actor, explorer: Actor | None = None
    ) -> None:
        super().__init__()
        self.spec = spec
        self.encoder, self.rssm, self.actor, self.explorer = encoder, rssm, actor, explorer
        self.fast_step: Callable[..., Any] | None = None
        """What runs `step`: by default a CUDA graph of it, where there is a GPU."""

    @property
    def device(self) -> torch.device:
        return self.rssm.activation.gain.device

    @torch.no_grad()
    def forward(
        self,
        obs: Leaves,
        state: AgentState | None,
        is_first: np.ndarray,
        noise: Noise | None,
        mask: np.ndarray | None = None,
        is_exploring: np.ndarray | None = None,
    ) -> AgentState:
        """The next state, with its action, after `obs` in their stored form. Without `noise`, it takes the modes.

        The explorer chooses the action wherever `is_exploring`.
        """
        count, device = len(is_first), self.device
        if state is None:
            state, is_first = self._initial_state(count), np.ones(count, bool)

        repeats = np.where(is_first, 0, (state.repeats + 1) % self.spec.action_repeat)
        if mask is not None and repeats.any():  # an action that has become illegal is not repeated
            repeats = np.where(self._is_legal(state.action, mask), repeats, 0)
        if repeats.all():
            return state._replace(repeats=repeats)

        inputs = ObsTensors.from_arrays(self.spec.preprocessor.model_inputs(obs, self.encoder.scaling), device)
        flags = np.array(is_first), repeats == 0, None if mask is None else np.array(mask)  # theirs may be read-only
        arrays = *flags, is_exploring, *(noise or (None, None))
        self.fast_step = self.fast_step or Graphed(self.step, device)
        h, z, action = self.fast_step(inputs, state[:3], *to_device(arrays, device))
        return AgentState(h, z, action, repeats)

    def step(
        self,
        obs: ObsTensors,
        state: tuple[Tensor, Tensor, Tensor],
        is_first: Tensor,
        is_deciding: Tensor,
        mask: Tensor | None,
        is_exploring: Tensor | None,
        latent_noise: Tensor | None,
        action_noise: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The part of `forward` that runs on the device, from `(h, z, action)` to the next."""
        old_h, old_z, old_action = state
        embedding = self.encoder(obs)
        h, z, _ = self.rssm.observe(old_h, old_z, self.actor.encode(old_action), embedding, is_first, latent_noise)
        states = torch.cat([h, z], dim=1)
        action = self.actor(states, mask).sample(action_noise)
        if self.explorer is not None and is_exploring is not None:
            action = self.explorer(states, mask).sample(action_noise).where(is_exploring[:, None], action)
        decides = is_deciding[:, None]
        return h.where(decides, old_h), z.where(decides, old_z), action.where(decides, old_action)

    def _initial_state(self, count: int) -> AgentState:
        return AgentState(
            h=torch.zeros(count, self.spec.size.recurrent, device=self.device),
            z=torch.zeros(count, self.spec.size.latent, device=self.device),
            action=torch.zeros(count, self.spec.raw_action_width, device=self.device),
            repeats=np.zeros(count, np.int64),
        )

    def _is_legal(self, raw_actions: Tensor, mask: np.ndarray) -> np.ndarray:
        layout = self.spec.action
        classes = raw_actions[:, layout.n_continuous :].long().cpu().numpy()
        mask_columns = classes + layout.choice_offsets[:-1] - layout.n_continuous
        return np.asarray(np.take_along_axis(mask, mask_columns, axis=1).all(axis=1))


class DreamerPolicy(ControlPolicy[AgentState]):
    """A trained Dreamer agent. Call it at every step of the environment, since it repeats actions itself.

    Acting deterministically takes the modes of both the latent and the action. `masks` is the run's setting, which is
    None if its environment gave no mask at the start.
    """

    def __init__(
        self,
        agent: Agent,
        metadata: Mapping[str, Any] | None = None,
        seed: int | None = None,
        masks: bool | None = None,
    ) -> None:
        super().__init__(agent.spec.obs, agent.spec.action, metadata)
        self.spec = agent.spec
        self.obeys_masks = self.reads_observed_masks = masks is not False
        self.needs_masks = masks is True
        self.agent, self._masks = agent, masks
        self._rng = np.random.default_rng(seed)

    def step(
        self, obs: Leaves, state: AgentState | None, first: np.ndarray, mask: np.ndarray | None, deterministic: bool
    ) -> tuple[Leaves, AgentState]:
        noise = None if deterministic else Noise.draw(self.spec, len(first), self._rng)
        next_state = self.agent(self.spec.preprocessor.to_stored(obs), state, first, noise, mask)
        return self.spec.to_env(next_state.action.cpu().numpy()), next_state

    def accepts_state(self, state: object, batch_size: int) -> bool:
        return isinstance(state, AgentState) and len(state.repeats) == batch_size

    def for_spaces(self, obs: Layout, action: Layout, env_name: str) -> "DreamerPolicy":
        self.spec.check_fits(obs, action, env_name)
        return self

    def save(self, path: Path, provenance: Mapping[str, Any]) -> None:
        tensors = to_numpy(self.agent.state_dict()) | self.agent.encoder.scaling.to_tensors()
        header = {
            "kind": KIND,
            **self.spec.to_json(),
            "action_mapping": "scale_and_clip",
            "masks": self._masks,
            "trained_with_masks": self.agent.actor.is_trained_with_masks,
            "provenance": provenance,
            "metadata": self.metadata,
        }
        storage.save_tensors(path, tensors, header)


def load_policy(path: Path, tensors: Tensors, header: dict[str, Any], seed: int | None, device: str) -> DreamerPolicy:
    """Build the policy from the contents of its file. The registry calls this for `offbeat.load`."""
    spec = AgentSpec.from_json(header)
    with seeded_torch(0):  # so that loading leaves the caller's random state alone
        encoder = Encoder(spec.preprocessor, spec.size)
        agent = Agent(spec, encoder, RSSM(spec.size, spec.action.width, encoder.width), Actor(spec))

    copy_into(agent.state_dict(), tensors)
    encoder.scaling = ObsScaling.from_tensors(tensors, spec.preprocessor.vector_width)
    agent.actor.is_trained_with_masks = header.get("trained_with_masks", False)
    return DreamerPolicy(agent.to(usable_device(device)), header["metadata"], seed, header.get("masks"))
