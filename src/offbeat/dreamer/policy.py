"""A Dreamer that acts: the encoder, the RSSM and an actor, and their file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from offbeat import storage
from offbeat.dreamer.actor import Actor
from offbeat.dreamer.codecs import Encoder, Observed
from offbeat.dreamer.rssm import RSSM
from offbeat.dreamer.scaling import Scaling
from offbeat.dreamer.spec import AgentSpec
from offbeat.envs.layout import Layout, Leaves
from offbeat.policies.interface import ControlPolicy
from offbeat.policies.modules import usable_device
from offbeat.policies.seeding import seeded_torch
from offbeat.policies.tensors import copy_into, to_numpy
from offbeat.storage import Tensors

KIND = "dreamer"


class AgentState(NamedTuple):
    """What n copies of an agent carry from one call to the next."""

    h: Tensor
    z: Tensor
    action: Tensor
    """Raw."""
    age: np.ndarray
    """How many times the action has been repeated: 0 if it was just chosen."""


class Agent(nn.Module):
    """It shares its networks with whoever gave them, so a learner's agent always acts with the newest weights."""

    def __init__(self, spec: AgentSpec, encoder: Encoder, rssm: RSSM, actor: Actor) -> None:
        super().__init__()
        self.spec, self.encoder, self.rssm, self.actor = spec, encoder, rssm, actor

    @torch.no_grad()
    def forward(
        self,
        kept: Leaves,
        memory: AgentState | None,
        first: np.ndarray,
        rng: np.random.Generator | None,
        mask: np.ndarray | None = None,
    ) -> AgentState:
        """The memory after observations that have been through `Senses.shrink`. Without `rng` it takes the modes."""
        size, count, device = self.spec.size, len(first), self.rssm.activation.gain.device
        if memory is None:
            widths = (size.recurrent, size.latent, self.spec.raw_action_width)
            h, z, action = (torch.zeros(count, width, device=device) for width in widths)
            memory, first = AgentState(h, z, action, np.zeros(count, np.int64)), np.ones(count, bool)
        age = np.where(first, 0, (memory.age + 1) % self.spec.action_repeat)
        if mask is not None and age.any():  # an action that has become illegal is not repeated
            layout = self.spec.action
            chosen = memory.action[:, layout.n_continuous :].long().cpu().numpy()
            options = chosen + layout.choice_offsets[:-1] - layout.n_continuous
            age = np.where(np.take_along_axis(mask, options, 1).all(axis=1), age, 0)
        if age.all():
            return memory._replace(age=age)

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.array(array)).to(device)

        def noise(width: int) -> Tensor | None:
            return None if rng is None else tensor(rng.random((count, width), np.float32))

        embedding = self.encoder(
            Observed(*map(tensor, self.spec.preprocessor.sense(kept, (count,), self.encoder.scaling)))
        )
        action = self.actor.encode(memory.action)
        h, z, _ = self.rssm.observe(memory.h, memory.z, action, embedding, tensor(first), noise(size.categoricals))
        law = self.actor(torch.cat([h, z], dim=1), None if mask is None else tensor(mask))
        new = h, z, law.sample(noise(self.spec.raw_action_width))
        h, z, action = (torch.where(tensor(age == 0)[:, None], *pair) for pair in zip(new, memory[:3], strict=True))
        return AgentState(h, z, action, age)


class DreamerPolicy(ControlPolicy[AgentState]):
    """Call it at every step, since it repeats actions itself. Deterministic means the modes of latent and action."""

    def __init__(
        self,
        agent: Agent,
        metadata: Mapping[str, Any] | None = None,
        seed: int | None = None,
        masks: bool | None = None,
    ) -> None:
        """`masks` is the run's setting, which is None if its environment gave none at the start."""
        super().__init__(agent.spec.obs, agent.spec.action, metadata)
        self.spec, self._agent, self._masks = agent.spec, agent, masks
        self.obeys_masks = self.reads_observed_masks = masks is not False
        self.needs_masks = masks is True
        self._rng = np.random.default_rng(seed)

    def step(
        self, obs: Leaves, state: AgentState | None, first: np.ndarray, mask: np.ndarray | None, deterministic: bool
    ) -> tuple[Leaves, AgentState]:
        next_state = self._agent(
            self.spec.preprocessor.shrink(obs), state, first, None if deterministic else self._rng, mask
        )
        return self.spec.to_env(next_state.action.cpu().numpy()), next_state

    def accepts_state(self, state: object, batch_size: int) -> bool:
        return isinstance(state, AgentState) and len(state.age) == batch_size

    def for_spaces(self, obs: Layout, action: Layout, env_name: str) -> "DreamerPolicy":
        self.spec.check_fits(obs, action, env_name)
        return self

    def save(self, path: Path, provenance: Mapping[str, Any]) -> None:
        tensors = to_numpy(self._agent.state_dict()) | self._agent.encoder.scaling.tensors()
        header = {"kind": KIND, **self.spec.to_json(), "action_mapping": "scale_and_clip"}
        header |= {"masks": self._masks, "trained_with_masks": self._agent.actor.is_trained_with_masks}
        storage.save_tensors(path, tensors, header | {"provenance": provenance, "metadata": self.metadata})


def load_policy(path: Path, tensors: Tensors, header: dict[str, Any], seed: int | None, device: str) -> DreamerPolicy:
    spec = AgentSpec.from_json(header)
    with seeded_torch(0):
        encoder = Encoder(spec.preprocessor, spec.size)
        agent = Agent(spec, encoder, RSSM(spec.size, spec.action.width, encoder.width), Actor(spec))
    copy_into(agent.state_dict(), tensors)
    encoder.scaling = Scaling.from_tensors(tensors, spec.preprocessor.vector_width)
    agent.actor.is_trained_with_masks = header.get("trained_with_masks", False)
    return DreamerPolicy(agent.to(usable_device(device)), header["metadata"], seed, header.get("masks"))
