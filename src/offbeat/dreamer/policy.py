"""The part of Dreamer that acts, which is the encoder, the RSSM and an actor, and its policy file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from offbeat import storage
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


class Agent(nn.Module):
    """Chooses and repeats actions. It shares the networks that it is given, so it acts with their newest weights."""

    def __init__(self, spec: AgentSpec, encoder: Encoder, rssm: RSSM, actor: Actor) -> None:
        super().__init__()
        self.spec = spec
        self.encoder, self.rssm, self.actor = encoder, rssm, actor

    @property
    def device(self) -> torch.device:
        return self.rssm.activation.gain.device

    @torch.no_grad()
    def forward(
        self,
        obs: Leaves,
        state: AgentState | None,
        is_first: np.ndarray,
        rng: np.random.Generator | None,
        mask: np.ndarray | None = None,
    ) -> AgentState:
        """The next state, with its action, after `obs` in their stored form. Without `rng`, it takes the modes."""
        count, device = len(is_first), self.device
        if state is None:
            state, is_first = self._initial_state(count), np.ones(count, bool)

        repeats = np.where(is_first, 0, (state.repeats + 1) % self.spec.action_repeat)
        if mask is not None and repeats.any():  # an action that has become illegal is not repeated
            repeats = np.where(self._is_legal(state.action, mask), repeats, 0)
        if repeats.all():
            return state._replace(repeats=repeats)

        def to_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.array(array)).to(device)  # a copy, since the caller's may be read-only

        def noise(width: int) -> Tensor | None:
            return None if rng is None else to_device(rng.random((count, width), np.float32))

        inputs = self.spec.preprocessor.model_inputs(obs, self.encoder.scaling)
        embedding = self.encoder(ObsTensors.from_arrays(inputs, device))
        previous_action = self.actor.encode(state.action)
        latent_noise = noise(self.spec.size.categoricals)
        h, z, _ = self.rssm.observe(state.h, state.z, previous_action, embedding, to_device(is_first), latent_noise)
        distribution = self.actor(torch.cat([h, z], dim=1), None if mask is None else to_device(mask))
        action = distribution.sample(noise(self.spec.raw_action_width))

        is_deciding = to_device(repeats == 0)[:, None]
        return AgentState(
            h=torch.where(is_deciding, h, state.h),
            z=torch.where(is_deciding, z, state.z),
            action=torch.where(is_deciding, action, state.action),
            repeats=repeats,
        )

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
        self._agent, self._masks = agent, masks
        self._rng = np.random.default_rng(seed)

    def step(
        self, obs: Leaves, state: AgentState | None, first: np.ndarray, mask: np.ndarray | None, deterministic: bool
    ) -> tuple[Leaves, AgentState]:
        rng = None if deterministic else self._rng
        next_state = self._agent(self.spec.preprocessor.to_stored(obs), state, first, rng, mask)
        return self.spec.to_env(next_state.action.cpu().numpy()), next_state

    def accepts_state(self, state: object, batch_size: int) -> bool:
        return isinstance(state, AgentState) and len(state.repeats) == batch_size

    def for_spaces(self, obs: Layout, action: Layout, env_name: str) -> "DreamerPolicy":
        self.spec.check_fits(obs, action, env_name)
        return self

    def save(self, path: Path, provenance: Mapping[str, Any]) -> None:
        tensors = to_numpy(self._agent.state_dict()) | self._agent.encoder.scaling.to_tensors()
        header = {
            "kind": KIND,
            **self.spec.to_json(),
            "action_mapping": "scale_and_clip",
            "masks": self._masks,
            "trained_with_masks": self._agent.actor.is_trained_with_masks,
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
