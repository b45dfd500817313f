"""Cloning's settings. None means that the size of the data decides, or that the feature is off."""

from dataclasses import dataclass
from typing import Any, Literal

from offbeat.data.demos.config import DemoConfig
from offbeat.settings import setting

Denominator = Literal["effective_batch", "actual_batch"]


@dataclass(frozen=True, kw_only=True)
class CloneConfig(DemoConfig):
    steps: int | None = setting(None, "most optimiser steps (default: 20k, or 5 epochs if that is more)", at_least=1)
    init: str | None = setting(None, "a run or policy file to go on from, as a second stage", placeholder="RUN")

    env_kwargs: dict[str, Any] | None = setting(None, "keyword arguments for the environment")
    max_episode_steps: int | None = setting(None, "cut episodes off at this length", at_least=1)
    device: str = setting("cpu", "where the network learns")
    hidden: tuple[int, ...] = setting((64, 64), "widths of the hidden layers", at_least=1)
    activation: Literal["tanh", "relu"] = setting("tanh", "of the hidden layers")
    normalise_obs: bool = setting(True, "standardise Box observations by the training rows' moments")

    effective_batch: int = setting(256, "rows in an optimiser step", at_least=1)
    microbatch: int | None = setting(None, "rows in a forward pass (default: the whole batch)", at_least=1)
    loss_denominator: Denominator = setting("effective_batch", "what a step's weighted loss is divided by")
    learning_rate: float = setting(3e-3, "Adam's first rate, halved whenever progress stalls", at_least=0)
    max_grad_norm: float = setting(1.0, "the gradient is clipped to this norm", above=0)
    validate_every: int | None = setting(None, "steps in a round (default: 100, or a quarter epoch)", at_least=1)
    patience: int | None = setting(10, "stop after this many rounds without progress, or none", at_least=1)

    eval_episodes: int = setting(10, "episodes to play at the end, if there is an environment", at_least=0)
    checkpoint_seconds: float = setting(10.0, "time between checkpoints", at_least=0)
    tensorboard: bool = setting(False, "also write TensorBoard events")
