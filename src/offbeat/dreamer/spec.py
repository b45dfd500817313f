"""The description of a Dreamer agent that is saved with it: its spaces and the sizes of its networks."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from offbeat.dreamer.preprocessing import ObsPreprocessor
from offbeat.envs.layout import Layout, Leaf, Leaves, make_layout
from offbeat.envs.spaces import space_from_json, space_to_json
from offbeat.policies.actions import MAX_FINITE_BOUND, ActionMap, bounds
from offbeat.policies.interface import check_spaces

BLOCKS = 8
"""The number of blocks in a block-diagonal layer."""
UNIMIX = 0.01
"""The share of the uniform distribution in every categorical latent and action."""


@dataclass(frozen=True)
class ModelSize:
    """The widths of the networks."""

    recurrent: int
    hidden: int
    categoricals: int
    classes: int
    channels: int
    """The base number of channels, of which each convolution has a multiple."""
    bins: int = 255
    """The number of two-hot bins. At the small sizes, 255 would take a third of an update's time."""

    @property
    def latent(self) -> int:
        """The width of the flattened z."""
        return self.categoricals * self.classes

    @property
    def state(self) -> int:
        """The width of the model state [h, z], which every head reads."""
        return self.recurrent + self.latent


_PAPER_HIDDEN_WIDTHS = {"1m": 64, "12m": 256, "25m": 384, "50m": 512, "100m": 768, "200m": 1024, "400m": 1536}
SIZES = {
    "nano": ModelSize(recurrent=32, hidden=16, categoricals=4, classes=4, channels=2, bins=63),
    "micro": ModelSize(recurrent=64, hidden=32, categoricals=8, classes=8, channels=4, bins=63),
    "mini": ModelSize(recurrent=128, hidden=64, categoricals=8, classes=8, channels=4, bins=63),
    **{
        name: ModelSize(recurrent=8 * width, hidden=width, categoricals=32, classes=width // 16, channels=width // 16)
        for name, width in _PAPER_HIDDEN_WIDTHS.items()
    },
}


@dataclass(frozen=True)
class AgentSpec:
    """All that is needed to build an agent's networks, and to connect them to an environment."""

    obs: Layout
    action: Layout
    size: ModelSize
    image_size: int = 64
    action_repeat: int = 1

    @cached_property
    def preprocessor(self) -> ObsPreprocessor:
        return ObsPreprocessor(self.obs, self.image_size)

    @property
    def raw_action_width(self) -> int:
        """The number of continuous and discrete dimensions in an action."""
        return self.action.n_continuous + len(self.action.choice_sizes)

    @cached_property
    def _action_map(self) -> ActionMap:
        return ActionMap(self.action)

    def to_env(self, raw_actions: np.ndarray) -> Leaves:
        """Convert the actor's raw actions to the environment's.

        Continuous ones are clipped to [-1, 1] even if the space is unbounded, since the world model reads them so.
        """
        continuous, discrete = raw_actions[:, : self.action.n_continuous], raw_actions[:, self.action.n_continuous :]
        return self._action_map.to_env(np.concatenate([continuous.clip(-1, 1), discrete], axis=1))

    def unbounded_action(self) -> Leaf | None:
        """The first Box action that lacks a bound to map the actor's -1 or 1 to, if there is one."""
        for leaf in self.action.leaves:
            if leaf.is_continuous and (np.abs(bounds(leaf)) > MAX_FINITE_BOUND).any():
                return leaf
        return None

    def check_fits(self, obs: Layout, action: Layout, env_name: str) -> None:
        """Raise InputError unless an environment with these spaces suits the agent."""
        check_spaces((self.obs, self.action), (obs, action), env_name)

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": space_to_json(self.obs.space),
            "action_space": space_to_json(self.action.space),
            "network": asdict(self.size),
            "preprocessing": {"image_size": self.image_size, "action_repeat": self.action_repeat},
        }

    @staticmethod
    def from_json(record: dict[str, Any]) -> "AgentSpec":
        return AgentSpec(
            obs=make_layout(space_from_json(record["observation_space"]), "observation"),
            action=make_layout(space_from_json(record["action_space"]), "action"),
            size=ModelSize(**record["network"]),
            **record["preprocessing"],
        )
