"""What an agent looks like: its spaces and the sizes of its networks."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from offbeat.dreamer.preprocessing import ObsPreprocessor
from offbeat.envs.layout import Layout, Leaf, Leaves, make_layout
from offbeat.envs.spaces import space_from_json, space_to_json
from offbeat.policies.actions import LARGEST_REAL_BOUND, ActionMap, bounds
from offbeat.policies.interface import check_spaces

BLOCKS = 8
UNIMIX = 0.01


@dataclass(frozen=True)
class Size:
    recurrent: int
    hidden: int
    categoricals: int
    classes: int
    channels: int
    """The unit of the convolutions' depths."""
    bins: int = 255
    """Of the two-hot heads. At the small sizes, 255 would be a third of an update."""

    @property
    def latent(self) -> int:
        return self.categoricals * self.classes

    @property
    def state(self) -> int:
        """The width of [h, z], which every head reads."""
        return self.recurrent + self.latent


_OFFICIAL_WIDTHS = {"1m": 64, "12m": 256, "25m": 384, "50m": 512, "100m": 768, "200m": 1024, "400m": 1536}
SIZES = {
    "nano": Size(32, 16, 4, 4, 2, 63),
    "micro": Size(64, 32, 8, 8, 4, 63),
    "mini": Size(128, 64, 8, 8, 4, 63),
    **{name: Size(8 * hidden, hidden, 32, hidden // 16, hidden // 16) for name, hidden in _OFFICIAL_WIDTHS.items()},
}


@dataclass(frozen=True)
class AgentSpec:
    obs: Layout
    action: Layout
    size: Size
    image_size: int = 64
    action_repeat: int = 1

    @cached_property
    def preprocessor(self) -> ObsPreprocessor:
        return ObsPreprocessor(self.obs, self.image_size)

    @property
    def raw_action_width(self) -> int:
        """A sample for each Gaussian, then an index for each choice."""
        return self.action.n_continuous + len(self.action.choice_sizes)

    @cached_property
    def _action_map(self) -> ActionMap:
        return ActionMap(self.action)

    def to_env(self, raw: np.ndarray) -> Leaves:
        """Gaussians are clipped even where the space has no bounds, since that is what the world model is told."""
        gaussians = self.action.n_continuous
        return self._action_map.to_env(np.concatenate([raw[:, :gaussians].clip(-1, 1), raw[:, gaussians:]], axis=1))

    def unbounded_action(self) -> Leaf | None:
        """The first Box with a column whose range the actor's -1 to 1 cannot be stretched over."""
        boxes = (leaf for leaf in self.action.leaves if leaf.is_continuous)
        return next((leaf for leaf in boxes if (np.abs(bounds(leaf)) > LARGEST_REAL_BOUND).any()), None)

    def check_fits(self, obs: Layout, action: Layout, env_name: str) -> None:
        check_spaces((self.obs, self.action), (obs, action), env_name)

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": space_to_json(self.obs.space),
            "action_space": space_to_json(self.action.space),
            "network": asdict(self.size),
            "preprocessing": {"image_size": self.image_size, "action_repeat": self.action_repeat},
        }

    @staticmethod
    def from_json(described: dict[str, Any]) -> "AgentSpec":
        return AgentSpec(
            make_layout(space_from_json(described["observation_space"]), "observation"),
            make_layout(space_from_json(described["action_space"]), "action"),
            Size(**described["network"]),
            **described["preprocessing"],
        )
