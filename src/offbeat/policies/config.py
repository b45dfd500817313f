"""The settings that shape a policy, the same for PPO and for cloning. None means that the spaces decide."""

from dataclasses import dataclass
from typing import Literal

from offbeat.settings import setting


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    hidden: tuple[int, ...] = setting((64, 64), "widths of the hidden layers", at_least=1)
    activation: Literal["tanh", "relu"] = setting("tanh", "of the hidden layers")
    normalise_obs: bool = setting(True, "standardise Box observations other than images")
    frames: int | None = setting(None, "observations to stack (default: 1, or 4 for Atari)", at_least=1, at_most=256)
    images: bool = setting(True, "read grids of pixels as images, rather than as vectors")
    image_size: int | None = setting(
        None, "scale longer sides of images down to this (default: 84, if one is over 128)", at_least=16
    )
    atari: bool | None = setting(None, "the usual preprocessing (default: for ale_py's games)")
    memory: Literal["none", "gru"] = setting("none", "what the policy remembers an episode with")
    memory_size: int = setting(64, "its width", at_least=1)
    sequence_length: int | None = setting(
        None, "steps that its gradients reach back (default: 16, or 32 in cloning)", at_least=1
    )
    masks: bool | None = setting(None, "obey action masks (default: if there are any)")
