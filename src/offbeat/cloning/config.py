"""Behaviour cloning's settings, and the rules for the automatic ones."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from offbeat.data.demos.config import DatasetConfig, DemoConfig
from offbeat.errors import InputError
from offbeat.policies.config import NetworkConfig
from offbeat.runs.config import EnvConfig
from offbeat.settings import automatic, setting

Denominator = Literal["effective_batch", "actual_batch"]


@dataclass(frozen=True, kw_only=True)
class SupervisedConfig(EnvConfig, DatasetConfig):
    """The settings that behaviour cloning shares with the supervised fine-tuning of a language model."""

    steps: int = automatic(
        "maximum optimiser steps (default: 5 epochs, but 20k or more; with --model, 3 epochs)", at_least=1
    )
    init: str | None = setting(None, "run or policy file to continue from, as a second stage", placeholder="RUN")
    effective_batch: int = automatic(
        "examples in an optimiser step (default: 256; with images, 64; with --model, 16)", at_least=1
    )
    microbatch: int | None = setting(
        None, "examples in a forward pass, for gradient accumulation (default: the whole batch)", at_least=1
    )
    loss_denominator: Denominator = setting("effective_batch", "what a batch's weighted loss is divided by")
    learning_rate: float = automatic(
        "Adam's initial learning rate, halved whenever the loss plateaus (default: by the network)", at_least=0
    )
    max_grad_norm: float = setting(1.0, "clip the gradient to this norm", above=0)
    validate_every: int = automatic(
        "optimiser steps between validations (default: a quarter epoch, but 100 or more; with --model, 10 to 100)",
        at_least=1,
    )
    patience: int | None = setting(10, "stop early after this many validations without progress, or none", at_least=1)
    eval_episodes: int = setting(10, "episodes to evaluate on at the end, if there is an environment", at_least=0)


@dataclass(frozen=True, kw_only=True)
class CloneConfig(SupervisedConfig, NetworkConfig, DemoConfig):
    """The settings for cloning into a control policy."""


@dataclass(frozen=True)
class Preset:
    """The defaults that depend on the kind of network."""

    effective_batch: int
    learning_rate: float
    epochs: int
    min_steps: int
    min_validate_every: int
    max_validate_every: int = sys.maxsize


def automatic_settings(given: Mapping[str, Any], preset: Preset, train_examples: int) -> dict[str, Any]:
    """The values of `SupervisedConfig`'s automatic settings, for the user's `given` ones to be layered over."""
    batch_size = given.get("effective_batch", preset.effective_batch)
    if (given.get("microbatch") or 0) > batch_size:
        raise InputError(f"microbatch is {given['microbatch']}, but must be at most effective_batch, {batch_size}.")
    steps_per_epoch = math.ceil(train_examples / batch_size)
    return {
        "effective_batch": batch_size,
        "learning_rate": preset.learning_rate,
        "steps": max(preset.min_steps, preset.epochs * steps_per_epoch),
        "validate_every": min(preset.max_validate_every, max(preset.min_validate_every, steps_per_epoch // 4)),
    }
