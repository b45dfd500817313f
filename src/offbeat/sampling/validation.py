"""The checks that every environment loop makes of observations, rewards and action masks."""

from typing import Protocol

import numpy as np

from offbeat.envs.layout import Layout, Leaves
from offbeat.envs.masks import MASK_PLACES, MaskReader, first_row_without_legal_action, mask_reader, provides_masks
from offbeat.envs.vec_env import InvalidEnvValue, VecEnv, VecStep
from offbeat.errors import InputError, RunError


class MaskUser(Protocol):
    """A policy or its spec, which says whether it applies action masks and whether it requires them."""

    @property
    def obeys_masks(self) -> bool: ...

    @property
    def needs_masks(self) -> bool: ...


def check_observations(layout: Layout, obs: Leaves, first_env: int = 0) -> None:
    """Raise InvalidEnvValue for a non-finite or out-of-range value. The batch starts at environment `first_env`."""
    if invalid := layout.first_invalid(obs):
        index, description = invalid
        raise InvalidEnvValue(first_env + index, description)


def transition_rewards(step: VecStep) -> np.ndarray:
    """The step's rewards, with 0 for an environment that only reset. A non-finite one raises InvalidEnvValue."""
    rewards = step.rewards
    if step.idle:
        rewards = rewards.copy()
        rewards[list(step.idle)] = 0
    if not (is_finite := np.isfinite(rewards)).all():
        env = int(is_finite.argmin())
        raise InvalidEnvValue(env, f"reward is {rewards[env]}")
    return rewards


def mask_reader_for(policy: MaskUser, envs: VecEnv, env_name: str) -> MaskReader | None:
    """A mask reader for environments that have just been reset, or None if the policy applies no masks."""
    if policy.needs_masks and not provides_masks(envs):
        raise InputError(f"The policy was trained with action masks, but {env_name} gives none in {MASK_PLACES}.")
    return mask_reader(envs, env_name) if policy.obeys_masks else None


def checked_masks(read_masks: MaskReader | None, action: Layout, obs: Leaves) -> np.ndarray | None:
    """The action masks that go with `obs`, if any. One that allows no action raises InvalidEnvValue."""
    masks = None if read_masks is None else read_masks(obs)
    if masks is not None and (env := first_row_without_legal_action(action, masks)) is not None:
        raise InvalidEnvValue(env, "the action mask leaves no legal action")
    return masks


def invalid_value_error(env_name: str, description: str, where: str) -> RunError:
    return RunError(f"{env_name} returned an unusable value: {description}, {where}.")
