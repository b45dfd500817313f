"""Cloning's settings. None means that the size of the data decides, or that the feature is off."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from offbeat.data.demos.config import DemoConfig, RowConfig
from offbeat.errors import InputError
from offbeat.policies.config import NetworkConfig
from offbeat.runs.config import ControlConfig
from offbeat.settings import setting

Denominator = Literal["effective_batch", "actual_batch"]
Config = TypeVar("Config", bound="EpochConfig")


@dataclass(frozen=True, kw_only=True)
class EpochConfig(ControlConfig, RowConfig):
    steps: int | None = setting(
        None, "most optimiser steps (default: 5 epochs, but 20k or more; with model, 3 epochs)", at_least=1
    )
    init: str | None = setting(None, "a run or policy file to go on from, as a second stage", placeholder="RUN")

    effective_batch: int | None = setting(
        None, "rows in an optimiser step (default: 256; with images, 64; with model, 16)", at_least=1
    )
    microbatch: int | None = setting(None, "rows in a forward pass (default: the whole batch)", at_least=1)
    loss_denominator: Denominator = setting("effective_batch", "what a step's weighted loss is divided by")
    learning_rate: float | None = setting(
        None, "Adam's first rate, halved whenever progress stalls (default: by the network)", at_least=0
    )
    max_grad_norm: float = setting(1.0, "the gradient is clipped to this norm", above=0)
    validate_every: int | None = setting(
        None, "steps in a round (default: a quarter epoch, but 100 or more; with model, 10 to 100)", at_least=1
    )
    patience: int | None = setting(10, "stop after this many rounds without progress, or none", at_least=1)

    eval_episodes: int = setting(10, "episodes to play at the end, if there is an environment", at_least=0)


@dataclass(frozen=True, kw_only=True)
class CloneConfig(EpochConfig, NetworkConfig, DemoConfig):
    """For a control policy."""


@dataclass(frozen=True)
class Usual:
    """The defaults that depend on the kind of network."""

    effective_batch: int
    learning_rate: float
    epochs: int
    least_steps: int
    least_round: int
    most_round: int = sys.maxsize


def with_defaults(config: Config, usual: Usual, train_rows: int) -> Config:
    batch = config.effective_batch or usual.effective_batch
    if config.microbatch and config.microbatch > batch:
        raise InputError(f"microbatch is {config.microbatch}, but must be at most effective_batch, {batch}.")
    epoch = math.ceil(train_rows / batch)
    return replace(
        config,
        effective_batch=batch,
        learning_rate=usual.learning_rate if config.learning_rate is None else config.learning_rate,
        steps=config.steps or max(usual.least_steps, usual.epochs * epoch),
        validate_every=config.validate_every or min(usual.most_round, max(usual.least_round, epoch // 4)),
    )
