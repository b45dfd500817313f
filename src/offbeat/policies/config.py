"""The settings of a control policy's preprocessing and architecture, which several methods share."""

from dataclasses import dataclass
from typing import Literal

from offbeat.settings import automatic, setting

MASKS_HELP = "require the environment's action masks, or with --no-masks ignore them (default: obey any that it gives)"


@dataclass(frozen=True, kw_only=True)
class PreprocessingConfig:
    normalise_obs: bool = setting(True, "standardise Box observations other than images")
    frames: int = automatic("observations to stack (default: 1, or 4 for Atari)", at_least=1, at_most=256)
    images: bool = setting(True, "read grids of pixels as images, with a CNN, rather than as vectors")
    image_size: int | None = automatic(
        "scale an image's sides down to at most this (default: 84, if a side is over 128)", at_least=16
    )
    atari: bool = automatic("apply the standard Atari preprocessing (default: for ale_py's games)")


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(PreprocessingConfig):
    hidden: tuple[int, ...] = setting((64, 64), "widths of the hidden layers", at_least=1)
    activation: Literal["tanh", "relu", "elu"] = setting("tanh", "activation function of the hidden layers")
    memory: Literal["none", "gru"] = setting("none", "recurrent layer, for partially observed tasks")
    memory_size: int = setting(64, "width of the recurrent layer", at_least=1)
    sequence_length: int = automatic(
        "steps of truncated backpropagation through time (default: 16, or 32 in cloning)", at_least=1
    )
    masks: bool | None = setting(None, MASKS_HELP)
